"""Turns the comparisons within one replica set into findings and verifications."""

from dataclasses import dataclass

from ..core import kinds
from ..core.findings import Explanation, Finding
from ..core.frames import Stack
from ..observe.fingerprint import Narrow, fits
from ..observe.trained import blame_parameters, parameter_of
from ..step.context import Context
from ..step.step import MissedAveraging, Recovery
from ..step.verification import Verification, some_of
from .averaging import Averaging
from .exchange import Comparison, Fingerprints
from .groups import Member
from .verdict import Mismatch, is_outlier, mismatch, own_mismatch

# Steps under no_sync() after which a script that has not averaged its weights is not going to.
_LONGEST_LOCAL_STRETCH = 2048
_FINAL_LOCAL_STRETCH = 16  # the same limit, for a run that has ended
_NARROW: tuple[Narrow, ...] = ("bfloat16", "float16")


@dataclass
class Unverified:
    recovery: Recovery
    step: int
    prints: Fingerprints


class Drift:
    def __init__(self, averaging: Averaging, context: Context) -> None:
        self._averaging = averaging
        self._findings = context.findings
        self._log = context.log
        self.unverified: Unverified | None = None  # a recovery that awaits its comparison
        self._agreed_at: int | None = None  # a step, before its update
        self._agreements = 0
        self._finding: Finding | None = None  # while the replicas differ
        # Peers that report their own mismatch. Later updates would hide which side caused it.
        self._outliers: set[Member] = set()
        self._local_mismatch: tuple[Mismatch, Comparison, MissedAveraging] | None = None

    def judge(self, comparison: Comparison, order: list[Member], site: Stack) -> None:
        own, peers, step = comparison.own, comparison.peers, comparison.step
        pending = self.unverified if self.unverified and own.has_recovered else None
        if not peers:
            return
        differing = [m for peer in peers if (m := mismatch(own, peer))]
        self._outliers -= {peer.owner for peer in peers if not is_outlier(peer, own)}
        found = own_mismatch(own, [p for p in peers if p.owner not in self._outliers], order)
        if found is None:
            if not self._finding:
                self._outliers.update(peer.owner for peer in peers if is_outlier(peer, own))
            if len(differing) < len(peers):
                self._agreed(comparison, pending, [m.peer for m in differing])
            elif pending:  # and the peer reports it
                self._verify(pending, differing[0], _differs(own, differing[0]), None)
            elif self._finding:
                self._findings.recur(self._finding, step)
            return
        if self._finding and not pending:
            self._findings.recur(self._finding, step)
            return
        if (local := self._averaging.local_step) and local.step < step and not pending:
            self._local_mismatch = (found, comparison, local)
            self._report_local(_LONGEST_LOCAL_STRETCH)
            return
        if pending is None:
            finding = self._drifted(found, comparison, self._averaging.mistake, site)
            self._finding = self._findings.report(finding)
            return

        finding = _badly_recovered(found, comparison, pending, site)
        if earlier := self._findings.since(pending.step, "checkpoint"):  # a load that lost values
            self._findings.add_consequence(earlier, finding.explanation.message)
            self._finding = earlier
        else:
            self._finding = self._findings.report(finding)
        self._verify(pending, found, finding.explanation.message, self._finding)

    def finish(self) -> None:
        self._report_local(_FINAL_LOCAL_STRETCH)
        if pending := self.unverified:
            message = "No other replica's fingerprints could be compared with this one's."
            after = pending.recovery.kind
            Verification(pending.step, after, "replicas", "unverified", message).emit(self._log)

    def _agreed(
        self, comparison: Comparison, pending: Unverified | None, outliers: list[Fingerprints]
    ) -> None:
        own, step = comparison.own, comparison.step
        # Only a comparison that includes the optimizer's state can clear a finding.
        if self._finding and own.state is not None:
            self._findings.add_consequence(self._finding, f"They agreed again on step {step}.")
            self._finding = None
        self._agreed_at, self._local_mismatch = step, None
        self._averaging.replicas_agreed(step)
        self._agreements += 1
        if pending or self._agreements.bit_count() == 1:
            same = [peer for peer in comparison.peers if peer not in outliers]
            count = len(own.weights) + len((own.state or {}).keys() & (same[0].state or {}).keys())
            titles = ", ".join(sorted(prints.owner.title for prints in (own, *same)))
            titles = " and ".join(titles.rsplit(", ", 1))
            message = f"All {count:,} tensors were the same on {titles}, before step {step}."
            at, after = (pending.step, pending.recovery.kind) if pending else (step, "routine")
            Verification(at, after, "replicas", "same", message, count).emit(self._log)  # type: ignore[arg-type]
            if pending:
                self.unverified = None

    def _verify(
        self, pending: Unverified, found: Mismatch, message: str, finding: Finding | None
    ) -> None:
        self.unverified = None
        step, after = pending.step, pending.recovery.kind
        details = (found.compared, found.names, _rounding(found, pending), finding)
        Verification(step, after, "replicas", "differs", message, *details).emit(self._log)

    def _report_local(self, stretch: int) -> None:
        if not self._local_mismatch or self._finding or self._averaging.is_by_hand:
            return
        found, comparison, missed = self._local_mismatch
        if comparison.step - missed.step < stretch:
            return
        finding = self._drifted(found, comparison, missed, (), severity="warning")
        self._finding = self._findings.report(finding)

    def _drifted(
        self,
        found: Mismatch,
        comparison: Comparison,
        missed: MissedAveraging | None,
        site: Stack,
        severity: kinds.Severity | None = None,
    ) -> Finding:
        own, step, agreed = comparison.own, comparison.step, self._agreed_at
        what = f"The replicas diverged, and drift apart: {_differs(own, found)}"
        if missed and missed.step < step:
            explanation = Explanation(
                kinds.REPLICA_DRIFT, f"{what} {missed.why}", missed.fix, severity
            )
            finding = Finding(explanation, "backward", missed.step, missed.stack)
            finding.also_concerns = [parameter_of(name).name for name in found.names]
            return finding
        explanation = Explanation(kinds.REPLICA_DRIFT, what)
        if found.rounded:
            explanation = Explanation(kinds.LOSSY_TRANSFER, _rounded(own, found, found.rounded))
        finding = blame_parameters(found.names, Finding(explanation, "optimizer", step, site))
        if agreed is not None:
            finding.consequences = [f"They were the same before step {agreed}'s update."]
        return finding


def _badly_recovered(
    found: Mismatch, comparison: Comparison, pending: Unverified, site: Stack
) -> Finding:
    own, after = comparison.own, f"After the {pending.recovery.kind},"
    fix = "Restore every replica from the same step, with its optimizer state."
    if rounded := _rounding(found, pending):
        message = _rounded(own, found, rounded)
        message = f"{after} {message[0].lower()}{message[1:]}"
        explanation = Explanation(kinds.LOSSY_TRANSFER, message)
    else:
        message = f"{after} the replicas have diverged: {_differs(own, found)}"
        explanation = Explanation(kinds.REPLICA_DRIFT, message, fix)
    stack = pending.recovery.stack or site
    return blame_parameters(found.names, Finding(explanation, "checkpoint", pending.step, stack))


def _rounding(found: Mismatch, pending: Unverified) -> Narrow | None:
    """Returns the dtype that a recovery rounded the weights to, if any.

    Updates hide the rounding, so a late comparison uses the weights as they were loaded.
    """
    arrived, theirs = pending.prints.weights, found.peer.weights
    names = [name for name in found.names if name in arrived]
    if found.rounded or not names or not 0 < found.gap < 2**-6:
        return found.rounded
    for dtype in _NARROW:
        if all(fits(arrived[name], dtype) for name in names):
            return None if all(fits(theirs[name], dtype) for name in names) else dtype
    return None


def _differs(own: Fingerprints, found: Mismatch) -> str:
    if found.lacks_state:
        return f"{own.owner.title} has no optimizer state, and {found.peer.owner.title} has."
    verb = "differs" if len(found.names) == 1 else "differ"
    size = f", by about {found.gap:.1g} of the values' size" if found.gap else ""
    between = f"between {own.owner.title} and {found.peer.owner.title}"
    return f"{some_of(found.names)} {verb} {between}{size}."


def _rounded(own: Fingerprints, found: Mismatch, dtype: Narrow) -> str:
    return (
        f"{own.owner.title[0].upper()}{own.owner.title[1:]} holds {some_of(found.names)} rounded "
        f"to {dtype}, while {found.peer.owner.title} kept full precision, so the replicas diverge."
    )

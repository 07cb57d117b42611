"""Tells a loss scaler's routine skips from those that no loss scale would cure."""

import functools

from ..core import kinds
from ..core.findings import Explanation, Finding
from ..replay.explain import finding_for
from ..replay.not_found import not_found
from ..replay.search import Search, is_scaled_overflow
from ..step.context import Context
from ..step.step import Fault, Update
from .agreement import agreed_origin, is_own
from .diagnoses import Diagnoses, origin_at_own_scale, outcome_of
from .discarded import computes_in_half
from .unexplained_skips import UnexplainedSkips

# A scaler finds its scale by overflowing, and a healthy scale may be far below 1.
COLLAPSED_SCALE = 2.0**-14


class SkippedSteps:
    def __init__(self, context: Context, diagnoses: Diagnoses) -> None:
        self._context = context
        self._diagnoses = diagnoses
        self._unexplained = UnexplainedSkips(context)
        self._last_skip, self._in_a_row = -1, 0

    def check(self, update: Update) -> Fault | None:
        """Checks a skipped step. It is routine unless no loss scale would make it finite."""
        vitals, trace, step = update.vitals, update.step.trace, update.step.number
        scale, search = vitals.loss_scale, Search(trace)
        if not vitals.loss_finite:
            return None
        if scale is None:  # Some frameworks skip in bfloat16 too, where no overflow is routine.
            origin, peers = functools.partial(origin_at_own_scale, search), self._diagnoses.peers()
            may_search = self._diagnoses.budget.has_room and not (peers and peers.began_elsewhere)
            found = self._diagnoses.timed(origin) if may_search else None
            found, is_partners = agreed_origin(found, search, peers, is_skipped=True)
            if not found:
                return None if is_partners else self._report_unsearched_skip(update, search)
            finding = finding_for(found, step)
            finding.consequences = [outcome_of(update)]
            remote = peers and peers.remote_finding(finding, update.stack, is_local=is_own(found))
            return self._diagnoses.report(remote or finding)
        collapsed = scale < COLLAPSED_SCALE
        if collapsed and self._diagnoses.latest:  # the cause of the skips has been reported
            return self._diagnoses.recur(self._diagnoses.latest, step)
        may_search = (
            collapsed or self._diagnoses.budget.has_room or any(call.live for call in trace.calls)
        )
        if may_search and (found := self._diagnoses.timed(search.origin_at_any_scale)):
            finding = finding_for(found, step)
            finding.consequences = [outcome_of(update)]
            return self._diagnoses.report(finding)
        if not collapsed:
            self._in_a_row = self._in_a_row + 1 if step == self._last_skip + 1 else 1
            self._last_skip = step
            if self._in_a_row > 1 and any(call.failure for call in trace.calls):
                self._context.tracing.follow_up()
            if may_search and self._in_a_row == 1 and (vague := self._unexplained.finding(update)):
                return self._diagnoses.report(vague)
            return None
        message = f"The loss scale has collapsed to {scale:.3g}, and steps are still skipped."
        explanation = Explanation(kinds.LOSS_SCALE_COLLAPSE, message)
        finding = Finding(explanation, "backward", step, update.stack)
        if found := self._diagnoses.timed(search.origin):
            finding = finding_for(found, step)
            finding.consequences, finding.explanation = [finding.explanation.message], explanation
        elif mismatch := self._diagnoses.compiler.finding(update, self._diagnoses.peers()):
            finding, mismatch.consequences = mismatch, [message]
        return self._diagnoses.report(finding)

    def _report_unsearched_skip(self, update: Update, search: Search) -> Fault | None:
        """Reports a job's first fault, if its search was cut short and no rank has the origin."""
        peers, trace = self._diagnoses.peers(), search.trace
        is_cut_short = search.is_out_of_time or (trace.suspect and trace.suspect.failure)
        if self._diagnoses.latest or not (peers and is_cut_short) or computes_in_half(trace):
            return None
        facts = {"loss_finite": True, "before_reduction": False}
        finding = not_found(search, None, update.step.number, update.stack, **facts)
        finding.consequences = [outcome_of(update)]
        return self._diagnoses.report(
            peers.remote_finding(finding, update.stack, is_local=False) or finding
        )

    def is_scaled_penalty(self, update: Update) -> bool:
        """Returns whether a gradient penalty carried a routine scaler overflow into the loss."""
        vitals, trace = update.vitals, update.step.trace
        if not trace.has_scaled_penalty or (vitals.loss_scale or 0) < COLLAPSED_SCALE:
            return False
        found = self._diagnoses.timed(Search(trace).origin)
        return not (found and found.operation) or is_scaled_overflow(found.operation)

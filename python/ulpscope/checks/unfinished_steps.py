"""Finds NaN or Inf in a batch that gets no update: the script drops it, raises, or ends."""

import functools
import weakref
from collections.abc import Callable

from ..core.gaps import NO_STEPS, STEPS
from ..observe.measure import all_finite
from ..replay.explain import finding_for
from ..replay.not_found import not_found
from ..replay.provenance import Blame
from ..replay.search import Search
from ..replay.step_trace import StepTrace
from ..step.context import Context
from ..step.listener import Listener
from .agreement import agreed_origin, is_own
from .diagnoses import Diagnoses, first_to_fail, origin_at_own_scale
from .discarded import computes_in_half


class UnfinishedSteps(Listener):
    part = STEPS

    def __init__(self, context: Context, diagnoses: Diagnoses) -> None:
        super().__init__(context)
        self._diagnoses = diagnoses
        # A step that was checked as the script left, and not again at exit.
        self._abandoned: Callable[[], StepTrace | None] = lambda: None
        self._asked: Callable[[], StepTrace | None] = lambda: None  # about which it asked the ranks

    def training_ends(self, failed: bool) -> None:
        self._check_last_step("script", failed)

    def script_leaves(self, failed: bool) -> None:
        """Checks the last step while the model exists, and the ranks can agree on an origin."""
        if self._check_last_step("script", failed):
            self._abandoned = weakref.ref(self.context.step.trace)

    def cell_ends(self, failed: bool) -> None:
        self._check_last_step("cell", failed)

    def batch_dropped(self) -> None:
        diagnoses = self._diagnoses
        if not diagnoses.broken_weights.cause() and diagnoses.budget.has_room:
            search = Search(self.context.step.trace)
            origin = functools.partial(origin_at_own_scale, search)
            outcome = "The script went on to another batch before its update."
            self._diagnose_abandoned(search, functools.partial(diagnoses.timed, origin), outcome)

    def finite_batch_dropped(self) -> None:
        peers = self._diagnoses.peers()
        if peers and peers.splits_gradients and peers.has_another_abandoned():
            self.batch_dropped()

    def _check_last_step(self, of: str, failed: bool) -> bool:
        """Returns whether it has diagnosed a fault."""
        step = self.context.step
        # A script may also leave its loop at a NaN, or skip every batch from then on.
        was_training = any(
            it.grad_enabled and it.was_training for it in list(step.trace.calls)[-1:]
        )
        is_unfinished = failed or (was_training and not step.is_over)
        return is_unfinished and self._check_unfinished_step(step.trace, of, has_raised=failed)

    def _check_unfinished_step(self, trace: StepTrace, of: str, *, has_raised: bool) -> bool:
        """Looks for a NaN in the last step, at which the script may have quit before any update."""
        search = Search(trace)
        if self._diagnoses.broken_weights.cause() or trace is self._abandoned():
            return False
        if bad := search.bad_loss(trace.loss_code.last_scalar):
            origin = functools.partial(search.origin_of, bad)
        elif trace.losses and _has_bad_gradients(trace):  # as when it asserts a finite norm
            origin = functools.partial(Search.origin if has_raised else origin_at_own_scale, search)
        elif self._has_another_failed(trace):
            origin = functools.partial(origin_at_own_scale, search)
        else:
            return False
        # An update that was not watched may have spoiled a weight, long after the true origin.
        models = [it.module for it in trace.calls if it.grad_enabled]
        is_repeated = len(set(map(id, models))) < len(models)
        was_unseen = is_repeated and not self.context.optimizers.has_stepped
        doubts_weights = was_unseen or self.context.gaps.has(NO_STEPS)
        outcome = f"The {of} ended before this step finished."
        self._diagnose_abandoned(search, origin, outcome, has_raised, doubts_weights, is_last=True)
        return True

    def _has_another_failed(self, trace: StepTrace) -> bool:
        """Asks the other ranks, if the script has read a value on which all may have quit."""
        peers = self._diagnoses.peers()
        if not (peers and (trace.read_loss or trace.has_norm)) or trace is self._asked():
            return False
        self._asked = weakref.ref(trace)
        return peers.has_another_abandoned()

    def _diagnose_abandoned(
        self,
        search: Search,
        origin: Callable[[], Blame | None],
        outcome: str,
        has_raised: bool = False,
        doubts_weights: bool = False,
        is_last: bool = False,
    ) -> None:
        """Reports a fault in a batch that gets no update, at which the ranks would have met."""
        trace, step, peers = search.trace, self.context.step_number, self._diagnoses.peers()
        is_loss_bad = search.bad_loss(trace.loss_code.last_scalar) is not None
        if peers:
            peers.step_abandoned(loss_finite=not is_loss_bad)
        with self.context.replayer.jointly(True):
            found, is_partners = agreed_origin(origin(), search, peers, is_skipped=not has_raised)
        has_failed_here = is_loss_bad or (has_raised and bool(trace.losses))
        # Bad gradients in float16 may be a routine overflow under a hand-written loss scale.
        is_sure = has_failed_here or (not computes_in_half(trace) and _has_bad_gradients(trace))
        # Without a loss, the latest scalar may be one that is infinite by design.
        has_loss = bool(trace.losses or trace.read_loss)
        # If a replay passed, the fault may be another rank's, which reports it.
        is_unreplayed = trace.suspect and trace.suspect.failure
        is_reported = is_sure and (is_unreplayed or (has_loss and not peers))
        finding = None
        if found and not (doubts_weights and found.value.role == "parameter"):
            finding = finding_for(found, step)
        elif is_partners or (not found and is_reported):
            facts = {"loss_finite": not is_loss_bad, "before_reduction": False}
            finding = not_found(search, first_to_fail(self.context.step), step, (), **facts)
        if finding:
            finding.consequences = [outcome]
            is_local = (is_own(found) if found else has_failed_here) and not is_partners
            echo = peers and peers.remote_finding(finding, finding.stack, is_local=is_local)
            # A rank whose loss is bad has more to say, and may still be searching.
            is_others = peers and not (echo or is_local or is_partners) and peers.has_bad_loss()
            finding = None if is_others else self._diagnoses.report(echo or finding).finding
        if peers:
            peers.diagnosed(finding, ruined=False, is_last=is_last)


def _has_bad_gradients(trace: StepTrace) -> bool:
    """The norm that the script took still shows it if the model has been freed."""
    return trace.has_failed() or not all_finite(it.norm for it in trace.clips)

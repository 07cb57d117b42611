"""Detects a step with NaN or Inf, finds the origin, and reports it."""

import functools
import math
import weakref
from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..core import kinds
from ..core.budget import TimeBudget
from ..core.findings import Explanation, Finding, listed
from ..core.frames import Frame, Stack
from ..core.gaps import NO_STEPS, STEPS
from ..observe.measure import Reading, resolve
from ..observe.models import join
from ..observe.vitals import Vitals, fetch
from ..replay.explain import finding_for
from ..replay.not_found import not_found
from ..replay.provenance import Blame
from ..replay.search import SEARCH_SECONDS, Search, is_scaled_overflow
from ..replay.step_trace import StepTrace
from ..step.context import Context
from ..step.listener import Listener
from ..step.step import BY_SCRIPT, Fault, Step, Update
from .agreement import Peers, agreed_origin, is_own
from .broken_weights import BrokenWeights
from .compiler import CompilerCheck
from .discarded import computes_in_half
from .revisit import Revisit
from .unexplained_skips import UnexplainedSkips
from .weights import WeightCheck

# A scaler finds its scale by overflowing, and a healthy scale may be far below 1.
_COLLAPSED_SCALE = 2.0**-14


class NonFinite(Listener):
    part = STEPS

    def __init__(
        self,
        context: Context,
        peers: Callable[[], Peers | None],
        is_awaited: Callable[[int | None, int], bool],
    ) -> None:
        """`is_awaited` returns whether an editor would stop for a finding id on a step."""
        super().__init__(context)
        self._peers = peers
        self._is_awaited = is_awaited
        self._findings = context.findings
        self._weights = WeightCheck(context)
        self._compiler = CompilerCheck(context)
        self._skips = UnexplainedSkips(context)
        self._revisit = Revisit(context)
        self._latest: Finding | None = None
        # After a fault that no replay could locate, the next step's layer ranges are taken live.
        self._wants_live_ranges = False
        self._broken = BrokenWeights(context)
        self._ruined_by: Finding | None = None  # what broke weights that the latest update used
        self._unlocated: Finding | None = None  # a finding whose origin a live trace may yet show
        self._reached_weights: set[int] = set()  # ids of the findings that reached the weights
        self._bad_gradients_at: int | None = None
        self._last_skip, self._skips_in_a_row = -1, 0
        # A step that was checked as the script left its process group, and not again at exit.
        self._abandoned: Callable[[], StepTrace | None] = lambda: None
        self._budget = TimeBudget(up_front=SEARCH_SECONDS, share=0.01)

    def step_begins(self, step: Step) -> None:
        step.needs_ranges |= self._wants_live_ranges

    def before_update(self, update: Update) -> None:
        step, vitals, peers = update.step, update.vitals, self._peers()
        if peers and peers.take_revisit():
            self._check_previous_step(peers, update.stack)
        self._revisit.keep_step(update, peers)
        from_weights, from_step = self._check_weights(update.weight_norms), None
        self._ruined_by = self._broken.cause(update.optimizer)
        self._wants_live_ranges = False
        if not vitals.gradients_finite and not vitals.skipped:
            self._bad_gradients_at = step.number
        elif vitals.grad_norm == 0:
            self.context.listeners.tell(Listener.gradients_discarded, False)
        # Otherwise this is a second optimizer, which the same bad backward pass has fed.
        if vitals.loss is not None or not step.trace.had_bad_loss:
            step.trace.had_bad_loss = not vitals.loss_finite
            if not (vitals.loss_finite and vitals.gradients_finite):
                from_step = self._check_with_ranges(update)
        update.fault, update.has_ruined_weights = from_weights or from_step, bool(self._ruined_by)
        self._weights.before_update(update.optimizer)

    def after_update(self, update: Update) -> None:
        self._weights.after_update(update)

    def optimizer_loaded(self, optimizer: Optimizer) -> None:
        self._weights.check_in_full(optimizer)

    def training_ends(self, failed: bool) -> None:
        self._check_last_step("script", failed)

    def group_ends_on_error(self) -> None:
        self._check_unfinished_step(self.context.step.trace, "script", has_raised=True)
        self._abandoned = weakref.ref(self.context.step.trace)

    def cell_ends(self, failed: bool) -> None:
        self._check_last_step("cell", failed)

    def _check_last_step(self, of: str, failed: bool) -> None:
        step = self.context.step
        self._check_weights(fetch(self.context.weight_norms)[0])
        # A script may also leave its loop at a NaN, or skip every batch from then on.
        was_training = any(
            it.grad_enabled and it.was_training for it in list(step.trace.calls)[-1:]
        )
        if failed or (was_training and not step.is_over):
            self._check_unfinished_step(step.trace, of, has_raised=failed)

    def batch_dropped(self) -> None:
        if not self._broken.cause() and self._budget.has_room:
            search = Search(self.context.step.trace)
            origin = functools.partial(_origin_at_own_scale, search)
            outcome = "The script went on to another batch before its update."
            self._diagnose_abandoned(search, functools.partial(self._timed, origin), outcome)

    def _check_previous_step(self, peers: Peers, stack: Stack) -> None:
        """Replaces the finding with no line that a rank has made, if its origin is found now."""
        vague = self._unlocated
        vague = vague if vague and vague.step == self._revisit.step else None
        finding = self.context.gaps.attempt("diagnosis", self._revisit.finding, peers, self._timed)
        if vague and not finding:
            finding = peers.remote_finding(vague, stack, is_local=False)
        if finding:
            finding, self._unlocated = self._report(finding, replacing=vague).finding, None
            self.context.tracing.end_follow_up()
        peers.diagnosed(finding, ruined=False)
        peers.revisit_ends()

    def _check_weights(self, weight_norms: list[float]) -> Fault | None:
        """Checks the previous update, whose weights have only now been read."""
        if (damage := self._weights.read(weight_norms)) is None:
            return None
        (update, broken), cause, fault = damage, self._ruined_by, None
        if not cause and self._latest and self._bad_gradients_at == update.step:
            cause = self._latest
            if cause.id not in self._reached_weights:
                self._reached_weights.add(cause.id)
                sentence = f"On step {update.step} the optimizer wrote it into the weights."
                self._findings.add_consequence(cause, sentence)
        elif not cause:
            cause = (fault := self._report(self._weights.finding(update, broken))).finding
        self._broken.add(broken, cause)
        return fault

    def _check_with_ranges(self, update: Update) -> Fault | None:
        """Diagnoses a failed step. If an editor may stop here, the same replay measures layers."""
        step = update.step
        force = self._is_awaited(self._latest.id if self._latest else None, step.number)
        # A model that is spread over ranks is not replayed a second time for its ranges.
        is_split = (peers := self._peers()) is not None and peers.splits_model
        with self.context.replayer.auditing(force or is_split) as audits:
            fault = self._check_failed_step(update, force=force)
        if fault and (step.ranges is None or step.ranges.lacks_counts):
            step.ranges = audits.get((step.trace.suspect, update.vitals.loss_finite), step.ranges)
        return fault

    def _check_failed_step(self, update: Update, *, force: bool) -> Fault | None:
        """Reports a failed step. `force` searches for its origin even over the time budget."""
        vitals, trace, peers = update.vitals, update.step.trace, self._peers()
        is_skip = vitals.skipped and (vitals.loss_finite or self._is_scaled_penalty(vitals, trace))
        is_awaited = any(call.live for call in trace.calls) and self._unlocated is not None
        may_search = force or is_awaited or self._budget.has_room
        known = self._ruined_by or (None if may_search else self._latest)
        if peers:
            is_routine = is_skip and (vitals.loss_scale or 0) >= _COLLAPSED_SCALE
            loss_finite = None if vitals.loss is None else vitals.loss_finite
            peers.step_failed(is_routine=is_routine, loss_finite=loss_finite)
        with self.context.replayer.jointly(bool(peers and peers.allows_joint_replays)):
            if is_skip and not (peers and peers.began_elsewhere and vitals.loss_scale is not None):
                fault = self._check_skip(update)
            elif is_skip:
                fault = None
            elif known:
                fault = self._recur(known, update.step.number)
            else:
                fault = self._diagnose(update)
        if peers:
            peers.diagnosed(fault.finding if fault else None, ruined=bool(self._ruined_by))
            vague = fault.finding if fault and fault.finding.kind is kinds.NON_FINITE else None
            is_new = vague and vague.step == update.step.number and vitals.loss_finite
            if is_new and peers.ask_to_revisit():
                self._revisit.keep_weights(update)
        return fault

    def _is_scaled_penalty(self, vitals: Vitals, trace: StepTrace) -> bool:
        """Returns whether a gradient penalty carried a routine scaler overflow into the loss."""
        if not trace.has_scaled_penalty or (vitals.loss_scale or 0) < _COLLAPSED_SCALE:
            return False
        found = self._timed(Search(trace).origin)
        return not (found and found.operation) or is_scaled_overflow(found.operation)

    def _diagnose(self, update: Update) -> Fault:
        vitals, trace, step = update.vitals, update.step.trace, update.step.number
        peers, search = self._peers(), Search(trace)
        found = None if peers and peers.began_elsewhere else self._timed(search.origin)
        is_harmful = not (vitals.gradients_finite or vitals.skipped)
        if not found and is_harmful and any(call.needs_force for call in trace.calls):
            # The update is about to ruin the run, so a second run of its code can do no more harm.
            trace.forget_replays()
            with trace.replayer.forced(by_user=False):
                found = self._timed((search := Search(trace)).origin)
        if peers and not found and not trace.losses:
            found = self._timed(search.origin_of_outputs)
        found, is_partners = agreed_origin(found, search, peers)
        layer = None
        if found:
            finding, is_local = finding_for(found, step), is_own(found)
        elif not is_partners and (mismatch := self._compiler.finding(update, peers)):
            finding, is_local = mismatch, True
        else:
            layer = _first_to_fail(update.step)
            unreduced = _last_bad_before_averaging(update.step) if vitals.loss_finite else None
            if unreduced and not layer:
                tensors = self.context.models.tensors()
                layer = next((at for at, tensor in tensors if tensor is unreduced()), None)
            is_local = bool(layer or unreduced or not vitals.loss_finite) and not is_partners
            facts = {"loss_finite": vitals.loss_finite, "before_reduction": bool(unreduced)}
            finding = not_found(search, layer, step, update.stack, **facts)
        if peers and (remote := peers.remote_finding(finding, update.stack, is_local=is_local)):
            # The weights that this rank's own fault has spoiled may all be other ranks'.
            own = self._latest if remote.from_rank == self.context.identity.rank else None
            if own and remote.from_finding and remote.from_finding["id"] == own.id:
                return self._recur(own, step)
            return self._report(remote)

        vague = self._findings.of_kind(kinds.NON_FINITE)
        if finding.kind is kinds.NON_FINITE:
            self._wants_live_ranges = layer is None and vague is None
            self.context.tracing.follow_up()
            if vague and (vague.place.module or not layer):
                return self._recur(vague, step)
        finding.also_concerns = poisoned = self._poisoned_buffers(trace)
        finding.consequences = [_outcome(update)]
        if poisoned:
            stay = "which stay non-finite until they are restored"
            finding.consequences.append(f"It also reached the buffers {listed(poisoned)}, {stay}.")
        if finding.kind is kinds.NON_FINITE:
            finding.step = vague.step if vague else step
            self._unlocated = (fault := self._report(finding, replacing=vague)).finding
            return fault
        earlier = self._unlocated
        # This origin explains the earlier finding only if replays failed on this step too.
        if earlier and earlier.phase == finding.phase and trace.needed_live_trace:
            self._unlocated, finding.step = None, earlier.step
            self.context.tracing.end_follow_up()
            finding.consequences.append(f"The origin is that of step {step}, when it failed again.")
            return self._report(finding, replacing=earlier)
        return self._report(finding)

    def _check_skip(self, update: Update) -> Fault | None:
        """Checks a skipped step. It is routine unless no loss scale would make it finite."""
        vitals, trace, step = update.vitals, update.step.trace, update.step.number
        scale, search = vitals.loss_scale, Search(trace)
        if not vitals.loss_finite:
            return None
        if scale is None:  # Some frameworks skip in bfloat16 too, where no overflow is routine.
            origin, peers = functools.partial(_origin_at_own_scale, search), self._peers()
            may_search = self._budget.has_room and not (peers and peers.began_elsewhere)
            found = self._timed(origin) if may_search else None
            found, is_partners = agreed_origin(found, search, peers, is_skipped=True)
            if not found:
                return None if is_partners else self._report_unsearched_skip(update, search)
            finding = finding_for(found, step)
            finding.consequences = [_outcome(update)]
            return self._report(finding)
        collapsed = scale < _COLLAPSED_SCALE
        if collapsed and self._latest:  # the cause of the skips has been reported
            return self._recur(self._latest, step)
        may_search = collapsed or self._budget.has_room or any(call.live for call in trace.calls)
        if may_search and (found := self._timed(search.origin_at_any_scale)):
            finding = finding_for(found, step)
            finding.consequences = [_outcome(update)]
            return self._report(finding)
        if not collapsed:
            self._skips_in_a_row = self._skips_in_a_row + 1 if step == self._last_skip + 1 else 1
            self._last_skip = step
            if self._skips_in_a_row > 1 and any(call.failure for call in trace.calls):
                self.context.tracing.follow_up()
            if may_search and self._skips_in_a_row == 1 and (vague := self._skips.finding(update)):
                return self._report(vague)
            return None
        message = f"The loss scale has collapsed to {scale:.3g}, and steps are still skipped."
        explanation = Explanation(kinds.LOSS_SCALE_COLLAPSE, message)
        finding = Finding(explanation, "backward", step, update.stack)
        if found := self._timed(search.origin):
            finding = finding_for(found, step)
            finding.consequences, finding.explanation = [finding.explanation.message], explanation
        elif mismatch := self._compiler.finding(update, self._peers()):
            finding, mismatch.consequences = mismatch, [message]
        return self._report(finding)

    def _report_unsearched_skip(self, update: Update, search: Search) -> Fault | None:
        """Reports a job's first fault, if its search was cut short and no rank has the origin."""
        peers, trace = self._peers(), search.trace
        is_cut_short = search.is_out_of_time or (trace.suspect and trace.suspect.failure)
        if self._latest or not (peers and is_cut_short) or computes_in_half(trace):
            return None
        facts = {"loss_finite": True, "before_reduction": False}
        finding = not_found(search, None, update.step.number, update.stack, **facts)
        finding.consequences = [_outcome(update)]
        return self._report(peers.remote_finding(finding, update.stack, is_local=False) or finding)

    def _recur(self, finding: Finding, step: int) -> Fault:
        self._findings.recur(finding, step)
        return Fault(finding, finding.stack, is_new=False)

    def _timed(self, search: Callable[[], Blame | None]) -> Blame | None:
        with self._budget.charged():
            return self.context.gaps.attempt("diagnosis", search)

    def _check_unfinished_step(self, trace: StepTrace, of: str, *, has_raised: bool) -> None:
        """Looks for a NaN in the last step, at which the script may have quit before any update."""
        search = Search(trace)
        if self._broken.cause() or trace is self._abandoned():
            return
        if bad := search.bad_loss(trace.loss_code.last_scalar):
            origin = functools.partial(search.origin_of, bad)
        elif not (trace.losses and trace.has_failed()):
            return
        else:  # The script may have asserted that the gradients' norm is finite, or left its loop.
            origin = functools.partial(
                Search.origin if has_raised else _origin_at_own_scale, search
            )
        # An update that was not watched may have spoiled a weight, long after the true origin.
        models = [it.module for it in trace.calls if it.grad_enabled]
        is_repeated = len(set(map(id, models))) < len(models)
        was_unseen = is_repeated and not self.context.optimizers.has_stepped
        doubts_weights = was_unseen or self.context.gaps.has(NO_STEPS)
        outcome = f"The {of} ended before this step finished."
        self._diagnose_abandoned(search, origin, outcome, has_raised, doubts_weights)

    def _diagnose_abandoned(
        self,
        search: Search,
        origin: Callable[[], Blame | None],
        outcome: str,
        has_raised: bool = False,
        doubts_weights: bool = False,
    ) -> None:
        """Reports a fault in a batch that gets no update, at which the ranks would have met."""
        trace, step, peers = search.trace, self.context.step_number, self._peers()
        if peers:
            peers.step_abandoned()
        with self.context.replayer.jointly(True):
            found, is_partners = agreed_origin(origin(), search, peers, is_skipped=not has_raised)
        is_loss_bad = search.bad_loss(trace.loss_code.last_scalar) is not None
        is_sure = (has_raised and bool(trace.losses)) or (is_loss_bad and peers is not None)
        finding = None
        if found and not (doubts_weights and found.value.role == "parameter"):
            finding = finding_for(found, step)
        elif is_partners or (not found and is_sure and trace.suspect and trace.suspect.failure):
            facts = {"loss_finite": not is_loss_bad, "before_reduction": False}
            finding = not_found(search, _first_to_fail(self.context.step), step, (), **facts)
        if finding:
            finding.consequences = [outcome]
            echo = peers and peers.remote_finding(finding, finding.stack, is_local=not is_partners)
            finding = self._report(echo or finding).finding
        if peers:
            peers.diagnosed(finding, ruined=False)

    def _report(self, finding: Finding, replacing: Finding | None = None) -> Fault:
        self._latest = self._findings.report(finding, replacing=replacing)
        return Fault(self._latest, finding.stack, is_new=self._latest is finding)

    def _poisoned_buffers(self, trace: StepTrace) -> list[str]:
        """Returns the buffers that turned non-finite, as batch norm's can on a skipped step."""
        names = {
            join(label.module or "", name): None
            for call in trace.calls
            for layer in call.layers()
            if (label := self.context.models.label(layer))
            for name, now in layer.named_buffers(recurse=False)
            if (before := call.buffers.get((id(layer), name))) is not None
            and Reading(before).is_finite
            and not Reading(now).is_finite
        }
        return list(names)


def _first_to_fail(step: Step) -> Frame | None:
    """Returns the first layer, or else the first sharded block, whose output was bad."""
    if step.ranges:
        return step.ranges.first_to_fail()
    resolve(reading for _, reading in step.block_outputs)
    return next((block for block, reading in step.block_outputs if reading.is_harmful), None)


def _last_bad_before_averaging(step: Step) -> weakref.ref[Tensor] | None:
    """Returns the parameter nearest the loss whose gradient was not finite on this very rank."""
    if step.unreduced is None:
        return None
    pairs = zip(step.unreduced[0], *fetch([step.unreduced[1]]), strict=True)
    return next((weight for weight, norm in reversed(list(pairs)) if not math.isfinite(norm)), None)


def _origin_at_own_scale(search: Search) -> Blame | None:
    """Finds an origin, unless it is a routine overflow under a hand-written loss scale."""
    found = search.origin()
    is_half = found and found.value.reading.dtype == torch.float16 and not search.bad_loss()
    if is_half and found and found.operation and is_scaled_overflow(found.operation):
        return search.origin_at_any_scale()
    return found


def _outcome(update: Update) -> str:
    vitals = update.vitals
    if vitals.loss is None:
        what = "The gradients were not finite"
    elif vitals.loss_finite:
        what = "The loss stayed finite, but the gradients did not"
    else:
        what = f"The loss became {'NaN' if math.isnan(vitals.loss or 0) else 'infinite'}"
    if vitals.skipped and update.made_by == BY_SCRIPT:
        return f"{what}. The script skipped the update."
    if vitals.skipped and vitals.loss_scale is not None:
        return f"{what}. The scaler skipped the step, but a lower loss scale does not cure this."
    return f"{what}."

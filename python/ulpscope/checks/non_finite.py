"""Detects a step with NaN or Inf, finds the origin, and reports it."""

import math
import weakref
from collections.abc import Callable

from torch import Tensor
from torch.optim import Optimizer

from ..core import kinds
from ..core.findings import Finding, listed
from ..core.frames import Stack
from ..core.gaps import STEPS
from ..observe.measure import Reading
from ..observe.models import join
from ..observe.vitals import fetch
from ..replay.explain import finding_for
from ..replay.not_found import not_found
from ..replay.search import Search
from ..replay.step_trace import StepTrace
from ..step.context import Context
from ..step.listener import Listener
from ..step.step import Fault, Step, Update
from .agreement import Peers, agreed_origin, is_own
from .diagnoses import Diagnoses, first_to_fail, outcome_of
from .revisit import Revisit
from .skipped_steps import COLLAPSED_SCALE, SkippedSteps
from .weights import WeightCheck


class NonFinite(Listener):
    part = STEPS

    def __init__(
        self,
        context: Context,
        diagnoses: Diagnoses,
        is_awaited: Callable[[int | None, int], bool],
    ) -> None:
        """`is_awaited` returns whether an editor would stop for a finding id on a step."""
        super().__init__(context)
        self._diagnoses = diagnoses
        self._peers = diagnoses.peers
        self._is_awaited = is_awaited
        self._findings = context.findings
        self._weights = WeightCheck(context)
        self._skips = SkippedSteps(context, diagnoses)
        self._revisit = Revisit(context)
        # After a fault that no replay could locate, the next step's layer ranges are taken live.
        self._wants_live_ranges = False
        self._broken = diagnoses.broken_weights
        self._ruined_by: Finding | None = None  # what broke weights that the latest update used
        self._unlocated: Finding | None = None  # a finding whose origin a live trace may yet show
        self._reached_weights: set[int] = set()  # ids of the findings that reached the weights
        self._bad_gradients_at: int | None = None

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
        self._check_weights(fetch(self.context.weight_norms)[0])

    cell_ends = training_ends

    def _check_previous_step(self, peers: Peers, stack: Stack) -> None:
        """Replaces the finding with no line that a rank has made, if its origin is found now."""
        vague = self._unlocated
        vague = vague if vague and vague.step == self._revisit.step else None
        finding = self.context.gaps.attempt(
            "diagnosis", self._revisit.finding, peers, self._diagnoses.timed
        )
        if vague and not finding:
            finding = peers.remote_finding(vague, stack, is_local=False)
        if finding:
            finding, self._unlocated = (
                self._diagnoses.report(finding, replacing=vague).finding,
                None,
            )
            self.context.tracing.end_follow_up()
        peers.diagnosed(finding, ruined=False)
        peers.revisit_ends()

    def _check_weights(self, weight_norms: list[float]) -> Fault | None:
        """Checks the previous update, whose weights have only now been read."""
        if (damage := self._weights.read(weight_norms)) is None:
            return None
        (update, broken), cause, fault = damage, self._ruined_by, None
        if not cause and self._diagnoses.latest and self._bad_gradients_at == update.step:
            cause = self._diagnoses.latest
            if cause.id not in self._reached_weights:
                self._reached_weights.add(cause.id)
                sentence = f"On step {update.step} the optimizer wrote it into the weights."
                self._findings.add_consequence(cause, sentence)
        elif not cause:
            cause = (fault := self._diagnoses.report(self._weights.finding(update, broken))).finding
        self._broken.add(broken, cause)
        return fault

    def _check_with_ranges(self, update: Update) -> Fault | None:
        """Diagnoses a failed step. If an editor may stop here, the same replay measures layers."""
        step, latest = update.step, self._diagnoses.latest
        force = self._is_awaited(latest.id if latest else None, step.number)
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
        is_skip = vitals.skipped and (vitals.loss_finite or self._skips.is_scaled_penalty(update))
        is_awaited = any(call.live for call in trace.calls) and self._unlocated is not None
        may_search = force or is_awaited or self._diagnoses.budget.has_room
        known = self._ruined_by or (None if may_search else self._diagnoses.latest)
        if peers:
            is_routine = is_skip and (vitals.loss_scale or 0) >= COLLAPSED_SCALE
            loss_finite = None if vitals.loss is None else vitals.loss_finite
            peers.step_failed(is_routine=is_routine, loss_finite=loss_finite)
        with self.context.replayer.jointly(bool(peers and peers.allows_joint_replays)):
            if is_skip and not (peers and peers.began_elsewhere and vitals.loss_scale is not None):
                fault = self._skips.check(update)
            elif is_skip:
                fault = None
            elif known:
                fault = self._diagnoses.recur(known, update.step.number)
            else:
                fault = self._diagnose(update)
        if peers:
            peers.diagnosed(fault.finding if fault else None, ruined=bool(self._ruined_by))
            vague = fault.finding if fault and fault.finding.kind is kinds.NON_FINITE else None
            is_new = vague and vague.step == update.step.number and vitals.loss_finite
            if is_new and peers.ask_to_revisit():
                self._revisit.keep_weights(update)
        return fault

    def _diagnose(self, update: Update) -> Fault:
        vitals, trace, step = update.vitals, update.step.trace, update.step.number
        peers, search = self._peers(), Search(trace)
        found = None if peers and peers.began_elsewhere else self._diagnoses.timed(search.origin)
        is_harmful = not (vitals.gradients_finite or vitals.skipped)
        if not found and is_harmful and any(call.needs_force for call in trace.calls):
            # The update is about to ruin the run, so a second run of its code can do no more harm.
            trace.forget_replays()
            with trace.replayer.forced(by_user=False):
                found = self._diagnoses.timed((search := Search(trace)).origin)
        if peers and not found and not trace.losses:
            found = self._diagnoses.timed(search.origin_of_outputs)
        found, is_partners = agreed_origin(found, search, peers)
        layer = None
        if found:
            finding, is_local = finding_for(found, step), is_own(found)
        elif not is_partners and (mismatch := self._diagnoses.compiler.finding(update, peers)):
            finding, is_local = mismatch, True
        else:
            layer = first_to_fail(update.step)
            unreduced = _last_bad_before_averaging(update.step) if vitals.loss_finite else None
            if unreduced and not layer:
                tensors = self.context.models.tensors()
                layer = next((at for at, tensor in tensors if tensor is unreduced()), None)
            is_local = bool(layer or unreduced or not vitals.loss_finite) and not is_partners
            facts = {"loss_finite": vitals.loss_finite, "before_reduction": bool(unreduced)}
            finding = not_found(search, layer, step, update.stack, **facts)
        if peers and (remote := peers.remote_finding(finding, update.stack, is_local=is_local)):
            # The weights that this rank's own fault has spoiled may all be other ranks'.
            own = self._diagnoses.latest if remote.from_rank == self.context.identity.rank else None
            if own and remote.from_finding and remote.from_finding["id"] == own.id:
                return self._diagnoses.recur(own, step)
            return self._diagnoses.report(remote)

        vague = self._findings.of_kind(kinds.NON_FINITE)
        if finding.kind is kinds.NON_FINITE:
            self._wants_live_ranges = layer is None and vague is None
            self.context.tracing.follow_up()
            if vague and (vague.place.module or not layer):
                return self._diagnoses.recur(vague, step)
        finding.also_concerns = poisoned = self._poisoned_buffers(trace)
        finding.consequences = [outcome_of(update)]
        if poisoned:
            stay = "which stay non-finite until they are restored"
            finding.consequences.append(f"It also reached the buffers {listed(poisoned)}, {stay}.")
        if finding.kind is kinds.NON_FINITE:
            finding.step = vague.step if vague else step
            self._unlocated = (fault := self._diagnoses.report(finding, replacing=vague)).finding
            return fault
        earlier = self._unlocated
        # This origin explains the earlier finding only if replays failed on this step too.
        if earlier and earlier.phase == finding.phase and trace.needed_live_trace:
            self._unlocated, finding.step = None, earlier.step
            self.context.tracing.end_follow_up()
            finding.consequences.append(f"The origin is that of step {step}, when it failed again.")
            return self._diagnoses.report(finding, replacing=earlier)
        return self._diagnoses.report(finding)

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


def _last_bad_before_averaging(step: Step) -> weakref.ref[Tensor] | None:
    """Returns the parameter nearest the loss whose gradient was not finite on this very rank."""
    if step.unreduced is None:
        return None
    pairs = zip(step.unreduced[0], *fetch([step.unreduced[1]]), strict=True)
    return next((weight for weight, norm in reversed(list(pairs)) if not math.isfinite(norm)), None)

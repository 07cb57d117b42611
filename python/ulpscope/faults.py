"""Decides whether a step went wrong, and makes a finding of it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from .diagnose import kinds
from .diagnose.explain import finding_for
from .diagnose.findings import Explanation, Finding, Findings, listed
from .diagnose.live_tracing import LiveTracing
from .diagnose.not_found import not_found
from .diagnose.provenance import Blame
from .diagnose.search import SEARCH_SECONDS, Search, is_scaled_overflow
from .diagnose.step_trace import StepTrace
from .diagnose.weights import WeightCheck
from .gaps import NO_STEPS, Gaps
from .observe.audit import Audit
from .observe.measure import Reading
from .observe.models import Models, join
from .observe.source import Frame, Stack
from .observe.vitals import Vitals
from .pacing import TimeBudget
from .ranks.spread import Spread

# A scaler finds its level by overflowing, and that level may honestly be far below 1.
_HOPELESS_SCALE = 2.0**-14


@dataclass
class Fault:
    finding: Finding
    stack: Stack  # on this step, which may not be the finding's first
    is_new: bool

    @property
    def is_non_finite(self) -> bool:
        return self.finding.kind in kinds.NON_FINITE_KINDS


class Faults:
    def __init__(
        self, findings: Findings, models: Models, gaps: Gaps, tracing: LiveTracing
    ) -> None:
        self._tracing = tracing
        self._findings = findings
        self._models = models
        self._gaps = gaps
        self.weights = WeightCheck(models, gaps)
        self.spread: Spread | None = None  # while there are other ranks
        self.latest: Finding | None = None
        # After a fault that no replay could place, the next step is measured as it happens.
        self.wants_live_ranges = False
        # Once the weights are ruined, every later step fails for that reason alone.
        self._ruined_by: Finding | None = None
        self._unlocated: Finding | None = None  # whose origin a live trace may yet show
        self._bad_gradients_at: int | None = None
        self._last_skip, self._skips_in_a_row = -1, 0
        self._budget = TimeBudget(up_front=SEARCH_SECONDS, share=0.01)

    @property
    def has_ruined_weights(self) -> bool:
        return self._ruined_by is not None

    def check_update(self, weight_norms: list[float]) -> Fault | None:
        """Judges the previous update, whose weights have only now been read."""
        damage = self.weights.read(weight_norms)
        if weight_norms and all(map(math.isfinite, weight_norms)) and not damage:
            self._ruined_by = None  # a checkpoint was loaded, or it never was so
        if damage is None or self._ruined_by:
            return None
        update, broken = damage
        if self.latest and self._bad_gradients_at == update.step:
            self._ruined_by = self.latest
            if not any("optimizer" in sentence for sentence in self.latest.consequences):
                sentence = f"On step {update.step} the optimizer wrote it into the weights."
                self._findings.add_consequence(self.latest, sentence)
            return None
        fault = self._report(self.weights.finding(update, broken))
        self._ruined_by = fault.finding
        return fault

    def check_step(
        self,
        vitals: Vitals,
        trace: StepTrace,
        ranges: Audit | None,
        step: int,
        stack: Stack,
        *,
        insist: bool,
    ) -> Fault | None:
        """`insist` asks for the origin even when replays have used up their time."""
        self.wants_live_ranges = False
        if not vitals.gradients_finite and not vitals.skipped:
            self._bad_gradients_at = step
        if vitals.loss is None and trace.had_bad_loss:
            return None  # a second optimizer, fed by the same backward
        trace.had_bad_loss = not vitals.loss_finite
        if vitals.loss_finite and vitals.gradients_finite:
            return None
        is_skip = vitals.skipped and (vitals.loss_finite or self._is_scaled_penalty(vitals, trace))
        is_awaited = any(call.live for call in trace.calls) and self._unlocated is not None
        may_search = insist or is_awaited or self._budget.has_room
        known = self._ruined_by or (None if may_search else self.latest)
        if self.spread:
            is_routine = is_skip and (vitals.loss_scale or 0) >= _HOPELESS_SCALE
            self.spread.step_failed(is_routine=is_routine, wants_replay=not (known or is_routine))
        if is_skip:
            fault = self._check_skip(vitals, trace, step, stack)
        elif known:
            fault = self._recur(known, step)
        else:
            fault = self._diagnose(vitals, trace, ranges, step, stack)
        if self.spread:
            self.spread.diagnosed(fault.finding if fault else None, ruined=self.has_ruined_weights)
        return fault

    def _is_scaled_penalty(self, vitals: Vitals, trace: StepTrace) -> bool:
        """A penalty on scaled gradients takes their routine overflow into the loss."""
        if not trace.has_scaled_penalty or (vitals.loss_scale or 0) < _HOPELESS_SCALE:
            return False
        found = self._timed(Search(trace).origin)
        return not (found and found.operation) or is_scaled_overflow(found.operation)

    def _diagnose(
        self, vitals: Vitals, trace: StepTrace, ranges: Audit | None, step: int, stack: Stack
    ) -> Fault:
        spread, search = self.spread, Search(trace)
        found = self._timed(search.origin)
        is_harmful = not (vitals.gradients_finite or vitals.skipped)
        if not found and is_harmful and any(call.needs_force for call in trace.calls):
            # The update is about to ruin the run, so a second run of its code can do no more harm.
            trace.forget_replays()
            with trace.replayer.forced(by_user=False):
                found = self._timed((search := Search(trace)).origin)
        if spread and not found and not trace.losses:
            found = self._timed(search.origin_of_outputs)
        layer = None
        if found:
            finding = finding_for(found, step)
            has_seen_it = not (found.operation and found.operation.unseen == "collective")
        else:
            layer = self._first_to_fail(ranges)
            unreduced = trace.reduction.first_bad() if vitals.loss_finite else None
            if unreduced and not layer:
                layer = next((at for at, t in self._models.tensors() if t is unreduced()), None)
            has_seen_it = bool(layer or unreduced or not vitals.loss_finite)
            facts = {"loss_finite": vitals.loss_finite, "before_reduction": bool(unreduced)}
            finding = not_found(search, trace, layer, step, stack, **facts)
        if spread and (echo := spread.echo(finding, vitals, stack, has_seen_it=has_seen_it)):
            return self._report(echo)

        vague = self._findings.of_kind(kinds.NON_FINITE)
        if finding.kind is kinds.NON_FINITE:
            self.wants_live_ranges = layer is None and vague is None
            self._tracing.follow_up()
            if vague and (vague.place.module or not layer):
                return self._recur(vague, step)
        finding.also_concerns = poisoned = self._poisoned_buffers(trace)
        finding.consequences = [_outcome(vitals)]
        if poisoned:
            stay = "which stay non-finite until they are restored"
            finding.consequences.append(f"It also reached the buffers {listed(poisoned)}, {stay}.")
        if finding.kind is kinds.NON_FINITE:
            finding.step = vague.step if vague else step
            self._unlocated = (fault := self._report(finding, replacing=vague)).finding
            return fault
        earlier = self._unlocated
        # Only a step that, like that one, could not be placed by a replay stands for it.
        if earlier and earlier.phase == finding.phase and trace.needed_live_trace:
            self._unlocated, finding.step = None, earlier.step
            self._tracing.end_follow_up()
            finding.consequences.append(f"The origin is that of step {step}, when it failed again.")
            return self._report(finding, replacing=earlier)
        return self._report(finding)

    def _check_skip(
        self, vitals: Vitals, trace: StepTrace, step: int, stack: Stack
    ) -> Fault | None:
        """A skip is routine, unless its gradients would be non-finite at any scale."""
        scale, search = vitals.loss_scale, Search(trace)
        if not vitals.loss_finite:
            return None
        if scale is None:  # DeepSpeed skips in bfloat16 too, where no overflow is routine
            found = self._timed(search.origin) if self._budget.has_room else None
            return self._report(finding_for(found, step)) if found else None
        collapsed = scale < _HOPELESS_SCALE
        if collapsed and self.latest:  # the cause of the skips has been told
            return self._recur(self.latest, step)
        may_search = collapsed or self._budget.has_room or any(call.live for call in trace.calls)
        if may_search and (found := self._timed(search.origin_at_any_scale)):
            finding = finding_for(found, step)
            finding.consequences = [_outcome(vitals)]
            return self._report(finding)
        if not collapsed:
            self._skips_in_a_row = self._skips_in_a_row + 1 if step == self._last_skip + 1 else 1
            self._last_skip = step
            if self._skips_in_a_row > 1 and any(call.failure for call in trace.calls):
                self._tracing.follow_up()
            return None
        message = f"The loss scale has collapsed to {scale:.3g}, and steps are still skipped."
        finding = Finding(Explanation(kinds.LOSS_SCALE_COLLAPSE, message), "backward", step, stack)
        if found := self._timed(search.origin):
            explanation, finding = finding.explanation, finding_for(found, step)
            finding.consequences, finding.explanation = [finding.explanation.message], explanation
        return self._report(finding)

    def _recur(self, finding: Finding, step: int) -> Fault:
        self._findings.recur(finding, step)
        return Fault(finding, finding.stack, is_new=False)

    def _first_to_fail(self, ranges: Audit | None) -> Frame | None:
        if ranges:
            return ranges.first_to_fail()
        return self.spread.blocks.first_to_fail() if self.spread else None

    def _timed(self, search: Callable[[], Blame | None]) -> Blame | None:
        started = time.monotonic()
        found = self._gaps.attempt("diagnosis", search)
        self._budget.spend(time.monotonic() - started)
        return found

    def check_unfinished_step(self, trace: StepTrace, step: int) -> None:
        """The script may have stopped at a NaN of its own accord, before any optimizer saw it."""
        search = Search(trace)
        bad = search.bad_loss(trace.loss_code.last_scalar)
        if bad and not self._ruined_by and (found := search.origin_of(bad)):
            # An update that was not watched may have written it, long after the true origin.
            if found.value.role == "parameter" and self._gaps.has(NO_STEPS):
                return
            finding = finding_for(found, step)
            finding.consequences = ["The script ended before this step finished."]
            self._report(finding)

    def _report(self, finding: Finding, replacing: Finding | None = None) -> Fault:
        self.latest = self._findings.report(finding, replacing=replacing)
        return Fault(self.latest, finding.stack, is_new=self.latest is finding)

    def _poisoned_buffers(self, trace: StepTrace) -> list[str]:
        """A skipped step spares the weights, but batch norm has updated its statistics by then."""
        names = {
            join(label.module or "", name): None
            for call in trace.calls
            if call.module is not None
            for layer in call.module.modules()
            if (label := self._models.label(layer))
            for name, now in layer.named_buffers(recurse=False)
            if (before := call.buffers.get((id(layer), name))) is not None
            and Reading(before).is_finite
            and not Reading(now).is_finite
        }
        return list(names)


def _outcome(vitals: Vitals) -> str:
    if vitals.loss_finite:
        what = "The loss stayed finite, but the gradients did not"
    else:
        what = f"The loss became {'NaN' if math.isnan(vitals.loss or 0) else 'infinite'}"
    if vitals.skipped and vitals.loss_scale is not None:
        return f"{what}. The scaler skipped the step, but a lower loss scale does not cure this."
    return f"{what}."

"""Decides whether a step went wrong, and makes a finding of it."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from .diagnose import kinds
from .diagnose.explain import finding_for, hits_zero
from .diagnose.findings import Explanation, Finding, Findings, Phase, listed
from .diagnose.provenance import Value
from .diagnose.step_trace import StepTrace
from .diagnose.weights import WeightCheck
from .gaps import Gaps
from .observe.audit import Audit
from .observe.measure import Reading, resolve
from .observe.models import Models, join
from .observe.source import Frame, Stack, within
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
    def __init__(self, findings: Findings, models: Models, gaps: Gaps) -> None:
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
        self._bad_gradients_at: int | None = None
        self._budget = TimeBudget(up_front=2.0, share=0.01)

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
        is_skip = vitals.loss_finite and vitals.skipped
        known = self._ruined_by or (None if insist or self._budget.has_room else self.latest)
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

    def _diagnose(
        self, vitals: Vitals, trace: StepTrace, ranges: Audit | None, step: int, stack: Stack
    ) -> Fault:
        spread = self.spread
        finding = self._timed(self._locate, trace, step)
        if spread and not finding and not trace.losses:
            finding = self._timed(_bad_output, trace, step)
        layer, has_seen_it = None, True
        if finding is None:
            layer = self._first_to_fail(ranges)
            unreduced = trace.reduction.first_bad() if vitals.loss_finite else None
            if unreduced and not layer:
                layer = next((at for at, t in self._models.tensors() if t is unreduced()), None)
            has_seen_it = bool(layer or unreduced or not vitals.loss_finite)
            finding = _unlocated(vitals.loss_finite, trace, layer, step, stack, bool(unreduced))
        if spread and (echo := spread.echo(finding, vitals, stack, has_seen_it=has_seen_it)):
            return self._report(echo)

        vague = self._findings.of_kind(kinds.NON_FINITE)
        if finding.kind is kinds.NON_FINITE:
            self.wants_live_ranges = layer is None and vague is None
            if vague and (vague.place.module or not layer):
                return self._recur(vague, step)
        finding.also_concerns = poisoned = self._poisoned_buffers(trace)
        finding.consequences = [_outcome(vitals)]
        if poisoned:
            stay = "which stay non-finite until they are restored"
            finding.consequences.append(f"It also reached the buffers {listed(poisoned)}, {stay}.")
        if vague and finding.kind is kinds.NON_FINITE:
            finding.step = vague.step
            return self._report(finding, replacing=vague)
        return self._report(finding)

    def _check_skip(
        self, vitals: Vitals, trace: StepTrace, step: int, stack: Stack
    ) -> Fault | None:
        """A skip is routine, unless its gradients would be non-finite at any scale."""
        scale = vitals.loss_scale
        if scale is None:  # DeepSpeed skips in bfloat16 too, where no overflow is routine
            found = self._timed(self._locate, trace, step) if self._budget.has_room else None
            return self._report(found) if found else None
        collapsed = scale < _HOPELESS_SCALE
        if collapsed and self.latest:  # the cause of the skips has been told
            return self._recur(self.latest, step)
        finding = None
        if collapsed or self._budget.has_room:
            finding = self._timed(_incurable, trace, step)
        if finding:
            finding.consequences = [_outcome(vitals)]
        elif collapsed:
            message = f"The loss scale has collapsed to {scale:.3g}, and steps are still skipped."
            explanation = Explanation(kinds.LOSS_SCALE_COLLAPSE, message)
            finding = self._timed(self._locate, trace, step)
            if finding:
                finding.consequences = [finding.explanation.message]
                finding.explanation = explanation
            finding = finding or Finding(explanation, "backward", step, stack)
        return self._report(finding) if finding else None

    def _recur(self, finding: Finding, step: int) -> Fault:
        self._findings.recur(finding, step)
        return Fault(finding, finding.stack, is_new=False)

    def _first_to_fail(self, ranges: Audit | None) -> Frame | None:
        if ranges:
            return ranges.first_to_fail()
        return self.spread.blocks.first_to_fail() if self.spread else None

    def _timed(
        self, search: Callable[[StepTrace, int], Finding | None], trace: StepTrace, step: int
    ) -> Finding | None:
        started = time.monotonic()
        finding = self._gaps.attempt("diagnosis", search, trace, step)
        self._budget.spend(time.monotonic() - started)
        return finding

    def check_unfinished_step(self, trace: StepTrace, step: int) -> None:
        """The script may have stopped at a NaN of its own accord, before any optimizer saw it."""
        values = [*(loss.value for loss in trace.losses), trace.loss_code.last_scalar]
        bad = _first_bad([value for value in values if value])
        if bad and not self._ruined_by and (found := trace.blame_loss(bad)):
            finding = finding_for(found, step)
            finding.consequences = ["The script ended before this step finished."]
            self._report(finding)

    def _locate(self, trace: StepTrace, step: int) -> Finding | None:
        bad_loss = _first_bad([loss.value for loss in trace.losses])
        found = trace.blame_loss(bad_loss) if bad_loss else trace.blame_gradients()
        return finding_for(found, step) if found else None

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


def _bad_output(trace: StepTrace, step: int) -> Finding | None:
    found = trace.blame_outputs()
    return finding_for(found, step) if found else None


def _incurable(trace: StepTrace, step: int) -> Finding | None:
    for found in trace.blames_at_any_scale():
        operation = found.operation
        if operation and (operation.node is None or hits_zero(operation)):
            return finding_for(found, step)
    return None


def _first_bad(values: list[Value]) -> Value | None:
    resolve(value.reading for value in values)
    return next((value for value in values if not value.reading.is_finite), None)


def _outcome(vitals: Vitals) -> str:
    if vitals.loss_finite:
        what = "The loss stayed finite, but the gradients did not"
    else:
        what = f"The loss became {'NaN' if math.isnan(vitals.loss or 0) else 'infinite'}"
    if vitals.skipped and vitals.loss_scale is not None:
        return f"{what}. The scaler skipped the step, but a lower loss scale does not cure this."
    return f"{what}."


def _unlocated(
    loss_finite: bool,
    trace: StepTrace,
    layer: Frame | None,
    step: int,
    stack: Stack,
    before_reduction: bool,
) -> Finding:
    call = trace.suspect
    if call and call.failure:
        why = f"The step could not be replayed, because {call.failure}."
    elif trace.dropped_calls:
        why = "It may lie in a micro-batch whose inputs were too large or too many to keep."
    elif call:
        why = "A replay of the step came out finite."
    else:
        why = "It lies in code that the probe cannot follow."
    phase: Phase = "backward" if loss_finite else "forward"
    what = "The gradients are" if loss_finite else "The loss is"
    if call:
        stack = within((layer or call.label,), call.stack)
    where = f"{layer.name} is the first layer to fail" if layer else "the origin was not found"
    if before_reduction:
        inside = f", in {layer.name}" if layer else ""
        where = f"on this rank they were so before the all-reduce{inside}"
    explanation = Explanation(kinds.NON_FINITE, f"{what} not finite, and {where}. {why}")
    return Finding(explanation, phase, step, stack)

"""Decides whether a step went wrong, and makes a finding of it."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

from .diagnose.explain import finding_for
from .diagnose.findings import Explanation, Finding, Findings, Phase
from .diagnose.provenance import Value
from .diagnose.step_trace import StepTrace
from .diagnose.weights import WeightCheck
from .gaps import Gaps
from .observe.measure import Reading, resolve
from .observe.models import Models, join
from .observe.source import Stack, within
from .observe.vitals import Vitals
from .pacing import TimeBudget

# A scaler finds its level by overflowing. Below 1 it no longer scales up, so the cause is looked
# for; but an overflow may be honestly that large, and counts only below the second bound.
_SUSPECT_SCALE = 1.0
_HOPELESS_SCALE = 2.0**-14


@dataclass
class Fault:
    finding: Finding
    stack: Stack  # on this step, which may not be the finding's first
    is_new: bool


class Faults:
    def __init__(self, findings: Findings, models: Models, gaps: Gaps) -> None:
        self._findings = findings
        self._models = models
        self._gaps = gaps
        self.weights = WeightCheck(models)
        self.latest: Finding | None = None
        # Once the weights are ruined, every later step fails for that reason alone.
        self._ruined_by: Finding | None = None
        self._bad_gradients_at: int | None = None
        self._budget = TimeBudget(up_front=2.0, share=0.01)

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
        self, vitals: Vitals, trace: StepTrace, step: int, stack: Stack, *, insist: bool
    ) -> Fault | None:
        """`insist` asks for the origin even when replays have used up their time."""
        if not vitals.gradients_finite and not vitals.skipped:
            self._bad_gradients_at = step
        if vitals.loss is None and trace.had_bad_loss:
            return None  # a second optimizer, fed by the same backward
        trace.had_bad_loss = not vitals.loss_finite
        if vitals.loss_finite and (vitals.gradients_finite or _is_routine(vitals)):
            return None
        known = self._ruined_by or (None if insist or self._budget.has_room else self.latest)
        if known:
            self._findings.recur(known, step)
            return Fault(known, known.stack, is_new=False)

        started = time.monotonic()
        finding = self._gaps.attempt("diagnosis", self._locate, trace, step)
        self._budget.spend(time.monotonic() - started)
        may_be_routine = vitals.loss_finite and vitals.skipped and not _is_hopeless(vitals)
        if may_be_routine and (finding is None or finding.explanation.kind == "overflow"):
            return None
        finding = finding or _unlocated(vitals.loss_finite, trace, step, stack)
        finding.consequences = [_outcome(vitals), *self._poisoned_buffers(trace)]
        return self._report(finding)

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

    def _report(self, finding: Finding) -> Fault:
        self.latest = self._findings.report(finding)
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
        if not names:
            return []
        more = f" and {len(names) - 4} more" if len(names) > 4 else ""
        listed = ", ".join(list(names)[:4]) + more
        return [f"It also reached the buffers {listed}, which stay non-finite until restored."]


def _is_routine(vitals: Vitals) -> bool:
    return vitals.skipped and (vitals.loss_scale or 0) >= _SUSPECT_SCALE


def _is_hopeless(vitals: Vitals) -> bool:
    return (vitals.loss_scale or 0) < _HOPELESS_SCALE


def _first_bad(values: list[Value]) -> Value | None:
    resolve(value.reading for value in values)
    return next((value for value in values if not value.reading.is_finite), None)


def _outcome(vitals: Vitals) -> str:
    if vitals.loss_finite:
        what = "The loss stayed finite, but the gradients did not"
    else:
        what = f"The loss became {'NaN' if math.isnan(vitals.loss or 0) else 'infinite'}"
    if vitals.skipped:
        return f"{what}. The scaler skipped the step, but a lower loss scale does not cure this."
    return f"{what}."


def _unlocated(loss_finite: bool, trace: StepTrace, step: int, stack: Stack) -> Finding:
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
    explanation = Explanation(
        "non-finite",
        f"{what} not finite, and the origin was not found. {why}",
        "Look at the layers' ranges on this step. If a replay came out finite, suspect another "
        "rank, code that changes the batch or the gradients in place, a compiled kernel, or the "
        "hardware.",
    )
    return Finding(explanation, phase, step, within((call.label,), call.stack) if call else stack)

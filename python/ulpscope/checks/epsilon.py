"""An epsilon that float16 rounds to zero, in forward code or in the optimizer."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..core import kinds
from ..core.findings import Explanation, Finding
from ..core.frames import Stack, place_of
from ..observe.measure import Reading, nearest_zero, values_of
from ..observe.operations import Finisher
from ..replay.guards import is_zero_in_float16
from ..step.step import Update
from .check import Check, FunctionCall


class FlushedEps(Check):
    in_forward = frozenset({"add", "clamp", "clamp_min", "clip"})

    def operation(self, call: FunctionCall) -> Finisher | None:
        eps = call.argument(1, "other" if call.name == "add" else "min")
        return functools.partial(self._finish, call.name, eps) if is_zero_in_float16(eps) else None

    def _finish(self, op: str, eps: float, result: Any) -> None:
        if result.dtype == torch.float16 and (values := values_of(result)) is not None:
            report = functools.partial(self._report, op, eps, self.context.here(), Reading(result))
            self.later([nearest_zero(values)], report)

    def _report(self, op: str, eps: float, stack: Stack, result: Reading, smallest: float) -> None:
        harm = "and the value that it guards is zero" if smallest == 0 else "so it guards nothing"
        message = f"The epsilon {eps:g} in {place_of(stack)} is zero in float16, {harm}."
        explanation = Explanation(kinds.FLUSHED_EPS, message, severity="info" if smallest else None)
        self.report(explanation, "forward", stack, op=op, result=result)

    def after_update(self, update: Update) -> None:
        """Checks the optimizer's eps. The report is deferred, and dropped if a NaN comes first."""
        if not type(update.optimizer).__module__.startswith("torch.optim"):
            return
        for group in update.optimizer.param_groups:
            # The fused kernels compute in float32.
            if is_zero_in_float16(group.get("eps")) and not group.get("fused"):
                trained = (p for p in group["params"] if p.grad is not None)
                weight = next((p for p in trained if p.dtype == torch.float16), None)
                if weight is not None:
                    report = self._optimizer_finding(update, group["eps"], weight)
                    self.later([], functools.partial(self.context.findings.report, report))

    def _optimizer_finding(self, update: Update, eps: float, weight: Tensor) -> Finding:
        label, name = self.context.models.label_of(weight), type(update.optimizer).__name__
        message = (
            f"{name}'s eps of {eps:g} is zero in float16, the dtype of {label.name}. The first "
            "gradient small enough will divide by zero."
        )
        explanation = Explanation(kinds.FLUSHED_EPS, message, fix=kinds.OPTIMIZER_EPS.fix)
        return Finding(
            explanation, "optimizer", update.step.number, update.stack, label, f"{name}.step"
        )

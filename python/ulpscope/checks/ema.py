"""A moving average of the weights, kept in a dtype that rounds its decay away."""

from typing import Any

import torch
from torch import Tensor

from ..core.findings import Explanation, Finding, percent
from ..core.kinds import Kind
from ..observe.measure import Reading, dtype_name
from ..observe.operations import Finisher
from ..observe.optimizers import parameters_of
from ..observe.samples import evidence, is_narrow, sample
from ..observe.source import script_stack
from ..replay.provenance import ByStorage, shares_memory
from .check import Check, FunctionCall

LOST_EMA_UPDATE = Kind(
    "lost-ema-update",
    "warning",
    "A moving average of the weights is kept in 16 bits, where its decay rounds away.",
    "Keep the averaged copy in float32.",
)

_MIN_SHARE = 0.75
_MIN_VALUES = 16
_MAX_TENSORS = 8  # on one step


class LostEmaUpdate(Check):
    between_steps = frozenset({"mul", "lerp", "foreach_mul", "foreach_lerp", "add", "sub"})

    def reset(self) -> None:
        self._seen = 0
        # Tensors that are a multiple of `average - weight`, each with that weight and the factor.
        self._gaps: ByStorage[tuple[Tensor, float]] = ByStorage()

    def operation(self, call: FunctionCall) -> Finisher | None:
        if self._seen >= _MAX_TENSORS or not call.args:
            return None
        if call.name not in ("add", "sub"):
            self._decay(call)
        return self._follow_gap(call) if call.name in ("add", "sub", "mul") else None

    def _follow_gap(self, call: FunctionCall) -> Finisher | None:
        """Tracks `average -= (1 - decay) * (average - weight)` across its three operations."""
        first, second = call.args[0], call.argument(1, "other")
        if call.name == "mul":
            if type(second) is Tensor and second.dim() == 0 and second.is_cpu:
                second = float(second)
            gap = self._gaps.get(first) if isinstance(first, Tensor) else None
            return self._track(gap[0], gap[1] * second) if gap and type(second) is float else None
        if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
            return None
        if gap := self._gaps.get(second):
            factor = gap[1] * call.kwargs.get("alpha", 1)
            if 0 < factor < 0.1 and self._is_average(first):
                self._measure(first, gap[0], factor)
        elif call.name == "sub" and (is_narrow(first) or is_narrow(second)):
            for weight in filter(self._is_trained, (first, second)):
                return self._track(weight, 1.0)
        return None

    def _track(self, weight: Tensor, factor: float) -> Finisher:
        def finish(result: Any) -> None:
            self._gaps[result] = (weight, factor)

        return finish

    def _decay(self, call: FunctionCall) -> None:
        """Measures `average * decay` or `lerp(average, weight, 1 - decay)`, in place or not."""
        is_lerp = call.name.endswith("lerp")
        factor = call.argument(2, "weight") if is_lerp else call.argument(1, "other")
        if not isinstance(factor, float) or not 0.9 < (1 - factor if is_lerp else factor) < 1:
            return
        averages = _listed(call.args[0])
        targets = _listed(call.argument(1, "end")) if is_lerp else averages
        for average, target in zip(averages, targets, strict=False):
            if self._seen < _MAX_TENSORS and self._is_average(average):
                self._measure(average, target if is_lerp else None, factor)

    def _is_average(self, tensor: Tensor) -> bool:
        """Returns whether it is 16-bit and shaped like a weight, but no weight or gradient."""
        if not is_narrow(tensor):
            return False
        tensors = (other for _, other in self.context.models.tensors())
        alike = [t for t in tensors if t.requires_grad and t.is_leaf and t.shape == tensor.shape]
        gradients = [t.grad for t in alike if t.grad is not None]
        return bool(alike) and not (self._is_trained(tensor) or shares_memory(tensor, gradients))

    def _is_trained(self, tensor: Tensor) -> bool:
        weights = (p for o in self.context.optimizers.built() for p in parameters_of(o))
        return shares_memory(tensor, [p for p in weights if p.shape == tensor.shape])

    def _measure(self, average: Tensor, target: Tensor | None, factor: float) -> None:
        self._seen += 1
        old = sample(average)
        towards = torch.zeros_like(old) if old is not None and target is None else None
        if target is not None and target.shape == average.shape:
            towards = sample(target)
        if old is None or towards is None:
            return
        weight = 1 - factor if target is None else factor
        new = old.float().lerp(towards.to(old.device).float(), weight).to(old.dtype)
        due = old != towards.to(old.device)
        found = (f for f, t in self.context.models.tensors() if t.data_ptr() == average.data_ptr())
        label, stack, reading = next(found, None), script_stack(), Reading(average)
        step, decay, dtype = self.context.step.number, 1 - weight, average.dtype

        def report(still: float, due: float) -> None:
            # With a faster decay, a value stands still only while it is close to its target anyway.
            rounds_away = 1 - decay < torch.finfo(dtype).eps / 2
            if rounds_away and due >= _MIN_VALUES and still >= _MIN_SHARE * due:
                message = (
                    f"An EMA update with decay {decay:.6g} is lost to rounding in "
                    f"{dtype_name(dtype)}: {percent(still / due)} of the values stay as they were."
                )
                explanation = Explanation(LOST_EMA_UPDATE, message)
                finding = Finding(explanation, "optimizer", step, stack, label)
                finding.evidence = evidence(average=reading)
                self.context.findings.report(finding)

        self.context.later([(due & (new == old)).count_nonzero(), due.count_nonzero()], report)


def _listed(operand: object) -> list[Tensor]:
    items = operand if isinstance(operand, list | tuple) else [operand]
    return [item for item in items if isinstance(item, Tensor)]

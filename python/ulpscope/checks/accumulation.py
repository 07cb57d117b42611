"""Micro-batch gradients that lose their low bits as they are added into a 16-bit `.grad`."""

import contextlib
import weakref

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..core.findings import Explanation, Finding, percent
from ..core.kinds import Kind
from ..observe.measure import dtype_name, on_gradient, to_host, unseen
from ..observe.samples import evidence, is_narrow, sample
from ..step.context import Context
from ..step.step import Step, Update
from .check import Check

NARROW_ACCUMULATION = Kind(
    "narrow-accumulation",
    "warning",
    "Adding micro-batches into a 16-bit `.grad` rounded off 1% or more of the gradient.",
    "Accumulate in float32: keep the parameters in float32 under autocast, or add each "
    "micro-batch's gradient to a float32 buffer.",
)

_PARAMETERS = 8
_MIN_ERROR = 0.01


class _Tally:
    """Repeats each addition on a sample in float32, and sums what the real one rounds off."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = weakref.ref(parameter)
        self.error: Tensor | None = None
        self.total: Tensor | None = None

    def add(self, gradient: Tensor | None) -> None:
        with contextlib.suppress(Exception), unseen():  # it runs inside the user's backward
            parameter = self.parameter()
            if parameter is None or parameter.grad is None or gradient is None:
                self.error = None
                return
            old, new = sample(parameter.grad), sample(gradient)
            if old is not None and new is not None:
                self.total = old.float() + new.float()
                error = (old + new).float() - self.total
                self.error = error if self.error is None else self.error + error


class NarrowAccumulation(Check):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._tallies: list[_Tally] = []
        self._hooks: list[RemovableHandle] = []
        self._accumulates = True  # until a step shows otherwise

    def step_begins(self, step: Step) -> None:
        if not self._accumulates:
            return
        tensors = (tensor for _, tensor in self.context.models.tensors())
        narrow = [t for t in tensors if is_narrow(t) and t.requires_grad and t.is_leaf]
        for parameter in narrow[:: len(narrow) // _PARAMETERS + 1]:
            self._tallies.append(tally := _Tally(parameter))
            self._hooks.append(on_gradient(parameter, tally.add))

    def before_update(self, update: Update) -> None:
        self._accumulates = len(update.step.trace.losses) > 1
        if update.vitals.gradients_finite and self._accumulates:
            sums = [(t, t.error, t.total) for t in self._tallies]
            measured = [
                (t, e.norm() / s.norm()) for t, e, s in sums if e is not None and s is not None
            ]
            errors = to_host([error.nan_to_num(0, 0) for _, error in measured])
            # The middle one, since a gradient that happens to cancel has a large relative error.
            ranked = sorted(zip(errors, range(len(errors)), strict=True))
            if ranked and (middle := ranked[(len(ranked) - 1) // 2])[0] >= _MIN_ERROR:
                self._report(update, measured[middle[1]][0], middle[0])

    def reset(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._tallies, self._hooks = [], []

    def _report(self, update: Update, tally: _Tally, error: float) -> None:
        parameter = tally.parameter()
        if parameter is None or not isinstance(parameter.grad, torch.Tensor):
            return
        label = self.context.models.label_of(parameter)
        message = (
            f"Accumulating {len(update.step.trace.losses)} micro-batches in "
            f"{dtype_name(parameter.dtype)} put an error of {percent(error)} into the gradient "
            f"of {label.name}."
        )
        explanation = Explanation(NARROW_ACCUMULATION, message)
        finding = Finding(
            explanation, "backward", update.step.number, update.step.trace.losses[-1].stack, label
        )
        finding.evidence = evidence(gradient=parameter.grad)
        self.context.findings.report(finding)

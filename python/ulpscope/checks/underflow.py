"""float16 gradients so small that the format has only a few values left for them."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Module

from ..core import kinds
from ..core.findings import Explanation, Finding
from ..core.frames import Frame
from ..core.kinds import Kind
from ..observe.measure import Reading, backward_hook, count_nonzero, on_gradient, unseen, values_of
from ..observe.samples import evidence
from ..observe.vitals import norms
from ..step.context import Context
from ..step.step import Update
from .check import Check

GRADIENT_UNDERFLOW = Kind(
    "gradient-underflow",
    "warning",
    "On three audits running, the float16 gradients of a quarter or more of the layers were "
    "within a few steps of zero.",
    "Use a torch.amp.GradScaler, or let its scale grow. Or train in bfloat16.",
)

_SMALLEST = 2.0**-24
# The RMS of the non-zero values. Below it, rounding adds 7% error or more, besides flushing.
_MIN_RMS = 4 * _SMALLEST
_AUDITS_RUNNING = 3


@dataclass
class _Gradient:
    layer: Frame
    reading: Reading
    rms: float  # 0 if all of it is zero


class GradientUnderflow(Check):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._bad_steps: list[int] = []
        self._scale_before_faults = math.inf
        self._has_blamed_fault = False

    def reset(self) -> None:
        self._gradients: list[_Gradient] = []

    def layer_output(self, layer: Module, output: Tensor) -> None:
        label = self.context.models.label(layer)
        if label and output.dtype == torch.float16 and output.grad_fn is not None:
            on_gradient(output, backward_hook(self._measure, label))

    def _measure(self, layer: Frame, gradient: Tensor | None) -> None:
        with unseen():
            if gradient is not None and (values := values_of(gradient)) is not None:
                norm = torch.linalg.vector_norm(norms([values])[0])
                record = functools.partial(self._record, layer, Reading(values))
                self.later([norm, count_nonzero(values)], record)

    def _record(self, layer: Frame, reading: Reading, norm: float, nonzero: float) -> None:
        self._gradients.append(_Gradient(layer, reading, norm / math.sqrt(nonzero or 1)))

    def before_update(self, update: Update) -> None:
        fault = self.context.findings.of_kind(*kinds.NON_FINITE_KINDS)
        if fault is None:
            self._scale_before_faults = update.vitals.loss_scale or math.inf
        if not self._gradients or update.vitals.skipped:
            return
        # A zero gradient alone is normal: behind a layer that starts at zero, for one.
        underflowing = [gradient for gradient in self._gradients if 0 < gradient.rms < _MIN_RMS]
        if update.vitals.loss and not any(gradient.rms for gradient in self._gradients):
            underflowing = self._gradients
        zero = sum(gradient.rms == 0 for gradient in self._gradients)
        if not underflowing or len(underflowing) + zero < len(self._gradients) / 4:
            self._bad_steps.clear()
            return
        self._bad_steps = [*self._bad_steps[: _AUDITS_RUNNING - 1], update.step.number]
        if len(self._bad_steps) < _AUDITS_RUNNING:
            return
        scale = update.vitals.loss_scale
        if fault is None or scale is None or scale >= self._scale_before_faults:
            self._report(update, underflowing)
        elif not self._has_blamed_fault:  # a scaler backs off at each NaN, whatever its cause
            self._has_blamed_fault = True
            sentence = (
                f"The skips drove the loss scale down to {scale:.3g}, and gradients underflow."
            )
            self.context.findings.add_consequence(fault, sentence)

    def _report(self, update: Update, underflowing: list[_Gradient]) -> None:
        if known := self.context.findings.of_kind(GRADIENT_UNDERFLOW):
            self.context.findings.recur(known, update.step.number)
            return
        first, scale = underflowing[0], update.vitals.loss_scale
        scaling = "There is no loss scaler" if scale is None else f"The loss scale is {scale:g}"
        size = f"are about {first.rms:.2g}" if first.rms else "are all zero"
        message = (
            f"The float16 gradients of {first.layer.name} underflow: they {size}, and the smallest "
            f"float16 value is {_SMALLEST:.1g}. {scaling}."
        )
        stack = update.step.trace.losses[-1].stack if update.step.trace.losses else update.stack
        explanation = Explanation(GRADIENT_UNDERFLOW, message)
        finding = Finding(explanation, "backward", self._bad_steps[0], stack, first.layer)
        finding.evidence = evidence(gradient=first.reading)
        others = (it.layer.name for it in underflowing if it.layer != first.layer)
        finding.other_modules = dict.fromkeys(others)
        self.context.findings.report(finding)

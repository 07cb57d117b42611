"""Gradients clipped while they still hold the loss scale."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..diagnose.findings import Explanation, Finding
from ..diagnose.kinds import Kind
from ..observe.optimizers import has_unscaled_any
from ..observe.source import Stack, script_stack
from .check import Check, Context, Update

CLIP_BEFORE_UNSCALE = Kind(
    "clip-before-unscale",
    "error",
    "Gradients were clipped while they still held the loss scale, so the real limit is smaller "
    "by that factor. A limit that was multiplied by the scale does not count.",
    "Call scaler.unscale_(optimizer) before clipping.",
)

# A limit that was multiplied by the scale on purpose is either above the first, or leaves a real
# limit above the second.
_LARGEST_USUAL_LIMIT = 100
_SMALLEST_USUAL_LIMIT = 0.02


@dataclass
class _Clip:
    function: str
    limit: float
    stack: Stack


class ClipBeforeUnscale(Check):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._clip: _Clip | None = None

    def clipping(self, function: str, limit: object, scaler: Any) -> None:
        if scaler and not isinstance(limit, Tensor) and not has_unscaled_any(scaler):
            self._clip = _Clip(function, float(limit), script_stack())  # type: ignore[arg-type]

    def before_update(self, update: Update) -> None:
        clip, scale = self._clip, update.vitals.loss_scale
        if not clip or not scale or scale <= 1:
            return
        if clip.limit <= _LARGEST_USUAL_LIMIT and clip.limit / scale < _SMALLEST_USUAL_LIMIT:
            message = (
                f"Gradients are clipped to {clip.limit:g} before unscale, while they still hold "
                f"the loss scale of {scale:g}. The real limit is {clip.limit / scale:.3g}."
            )
            explanation = Explanation(CLIP_BEFORE_UNSCALE, message)
            finding = Finding(explanation, "optimizer", update.step, clip.stack, op=clip.function)
            if update.vitals.grad_norm and update.vitals.gradients_finite:
                norm = update.vitals.grad_norm
                finding.consequences = [f"The optimizer got gradients with a norm of {norm:.3g}."]
            self.context.report(finding)

    def step_ends(self) -> None:
        self._clip = None

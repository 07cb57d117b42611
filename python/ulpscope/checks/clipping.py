"""Gradients clipped while they still hold the loss scale."""

from torch import Tensor

from ..core.findings import Explanation, Finding
from ..core.frames import Stack
from ..core.kinds import Kind
from ..observe.source import script_stack
from ..step.listener import Listener
from ..step.step import Update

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


class ClipBeforeUnscale(Listener):
    part = "the ClipBeforeUnscale check"
    starts_active = False
    _clip: tuple[str, float, Stack] | None = None  # the function, its limit, and where it ran

    def clipped(self, function: str, limit: object, is_scaled: bool) -> None:
        if is_scaled and not isinstance(limit, Tensor):
            self.is_active = True
            self._clip = (function, float(limit), script_stack())  # type: ignore[arg-type]

    def before_update(self, update: Update) -> None:
        clip, self._clip, scale = self._clip, None, update.vitals.loss_scale
        self.is_active = False
        if not (clip and scale and scale > 1 and update.is_sound):
            return
        function, limit, stack = clip
        if limit <= _LARGEST_USUAL_LIMIT and limit / scale < _SMALLEST_USUAL_LIMIT:
            message = (
                f"Gradients are clipped to {limit:g} before unscale, while they still hold "
                f"the loss scale of {scale:g}. The real limit is {limit / scale:.3g}."
            )
            explanation = Explanation(CLIP_BEFORE_UNSCALE, message)
            finding = Finding(explanation, "optimizer", update.step.number, stack, op=function)
            if update.vitals.grad_norm and update.vitals.gradients_finite:
                norm = update.vitals.grad_norm
                finding.consequences = [f"The optimizer got gradients with a norm of {norm:.3g}."]
            self.context.findings.report(finding)

"""Writes the `step` events."""

from ..core.gaps import STEPS
from ..link.debugger import Debugger
from ..link.pacing import StepPace
from ..step.context import Context
from ..step.listener import Listener
from ..step.step import Update


class StepEvents(Listener):
    part = STEPS

    def __init__(self, context: Context, debugger: Debugger) -> None:
        super().__init__(context)
        self._debugger = debugger
        self._pace = StepPace(context.log)

    def before_update(self, update: Update) -> None:
        vitals = update.vitals
        self._pace.record(
            is_healthy=vitals.loss_finite and vitals.gradients_finite,
            force=self._debugger.pause_requested,
            step=update.step.number,
            optimizer=update.position or None,
            loss=vitals.loss,
            gradNorm=vitals.grad_norm,
            unclippedGradNorm=vitals.unclipped_grad_norm,
            lossScale=vitals.loss_scale,
            skipped=vitals.skipped or None,
        )

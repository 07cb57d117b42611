"""Writes the `step` events."""

import math
from collections import deque

from ..core.frames import Frame
from ..core.gaps import STEPS
from ..core.log import Json
from ..link.debugger import Debugger
from ..link.pacing import StepPace
from ..observe.attention import AttentionLogits
from ..observe.gradient_shares import gradient_shares
from ..observe.learning_rates import learning_rates
from ..observe.operations import Finisher
from ..observe.optimizers import parameters_of
from ..observe.source import module_stack
from ..step.context import Context
from ..step.listener import Listener
from ..step.step import Step, Update

_SIGNALS = "gradient shares and attention logits"
_MAX_SHARES = 40
_MIN_SHARE = 1e-4
_MAX_STRIDE = 1024


class StepEvents(Listener):
    part = STEPS

    def __init__(self, context: Context, debugger: Debugger) -> None:
        super().__init__(context)
        self._debugger = debugger
        self._pace = StepPace(context.log)
        self._attention: AttentionLogits | None = None  # on a step whose signals are measured
        self._signalled = 0  # steps
        # The largest attention logit of the latest steps that measured it, and its layer.
        self.logits: deque[tuple[int, float, Frame | None]] = deque(maxlen=256)

    def step_begins(self, step: Step) -> None:
        self._attention = None
        # Every 4th step at first. The stride doubles after each 32, which keeps the record small.
        if step.is_audited and step.number % min(4 << (self._signalled // 32), _MAX_STRIDE) == 0:
            self._signalled += 1
            self._attention = AttentionLogits(self._running_layer)
            step.model_hooks.append(self._attention_operation)

    def before_update(self, update: Update) -> None:
        vitals, signals = update.vitals, None
        is_healthy = vitals.loss_finite and vitals.gradients_finite
        if self._attention and is_healthy:
            signals = self.context.gaps.attempt(_SIGNALS, self._signals, update, self._attention)
        rate = max(learning_rates(update.optimizer), default=math.nan)
        self._pace.record(
            is_healthy=is_healthy,
            force=self._debugger.pause_requested,
            step=update.step.number,
            optimizer=update.position or None,
            loss=vitals.loss,
            gradNorm=None if vitals.is_of_all_shards else vitals.grad_norm,
            unclippedGradNorm=vitals.unclipped_grad_norm,
            leftOutGradNorm=vitals.left_out_norm,
            lossScale=vitals.loss_scale,
            learningRate=None if math.isnan(rate) else float(f"{rate:.5g}"),
            skipped=vitals.skipped or None,
            **(signals or {}),
        )

    def _signals(self, update: Update, attention: AttentionLogits) -> Json:
        largest = None if update.position and update.vitals.loss is None else attention.largest()
        if largest:
            self.logits.append((update.step.number, *largest))
        if not self._pace.takes(update.step.number):
            return {}
        with self.context.audits.charged():
            shares = gradient_shares(self.context.models, parameters_of(update.optimizer))
        least = max([_MIN_SHARE, *sorted(shares.values(), reverse=True)[_MAX_SHARES:][:1]])
        listed = [
            {"layer": it, "share": round(shares[it], 4)} for it in shares if shares[it] > least
        ]
        return {
            "gradientShares": listed or None,
            "attentionLogit": largest and float(f"{largest[0]:.4g}"),
        }

    def _attention_operation(
        self, name: str, args: tuple[object, ...], kwargs: Json
    ) -> Finisher | None:
        attention, attempt = self._attention, self.context.gaps.attempt
        return attempt(_SIGNALS, attention.operation, name, args, kwargs) if attention else None

    def _running_layer(self) -> Frame | None:
        return next((it for it in module_stack(None, self.context.models.label) if it.model), None)

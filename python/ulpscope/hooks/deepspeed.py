"""DeepSpeed scales the loss itself, skips steps unseen, and steps its optimizer in pieces."""

from __future__ import annotations

import dataclasses
import math
import sys
from types import ModuleType
from typing import Any

from torch.optim import Optimizer

from ..imports import when_imported
from ..observe.vitals import Vitals
from ..training import Training
from .gate import CALLS, STEPS, Call, Gate, argument, patch
from .update import UpdateHooks


class DeepSpeedHooks:
    def __init__(self, training: Training, gate: Gate, updates: UpdateHooks) -> None:
        self._training = training
        self._gate = gate
        self._updates = updates

    def install(self) -> None:
        def patch_engine(module: ModuleType) -> None:
            patch(module.DeepSpeedEngine, "backward", self._backward)
            patch(module.DeepSpeedEngine, "_take_model_step", self._update)

        when_imported(
            "deepspeed.runtime.engine",
            lambda module: self._gate.gaps.attempt("following DeepSpeed", patch_engine, module),
        )

    def _backward(self, original: Call, engine: Any, *args: Any, **kwargs: Any) -> Any:
        def declare() -> None:
            is_averaged = args[2] if len(args) > 2 else kwargs.get("scale_wrt_gas", True)
            divisor = engine.gradient_accumulation_steps() if is_averaged else 1
            self._training.forward.declare_loss(argument(args, kwargs, 0, "loss"), divisor)

        self._gate.run(CALLS, declare)
        return original(engine, *args, **kwargs)

    def _update(self, original: Call, engine: Any, *args: Any, **kwargs: Any) -> Any:
        inner = vars(engine.optimizer).get("optimizer")
        if not isinstance(inner, Optimizer) or not self._updates.claim(sys._getframe()):
            return original(engine, *args, **kwargs)  # a plain optimizer, which the hooks see
        update = _EngineUpdate(self._training, engine, inner)
        self._gate.run(STEPS, update.begin)
        self._updates.on_inner_step = lambda: self._gate.run(STEPS, update.before_first_piece)
        try:
            result = original(engine, *args, **kwargs)
            self._gate.run(STEPS, update.end)
            return result
        finally:
            self._updates.release()


class _EngineUpdate:
    def __init__(self, training: Training, engine: Any, inner: Optimizer) -> None:
        self._training = training
        self._engine = engine
        self._inner = inner
        self._scale: float | None = None
        self._is_checked = False

    def begin(self) -> None:
        if self._engine.fp16_enabled():
            wrapper = self._engine.optimizer
            self._scale = float(getattr(wrapper, "loss_scale_config", wrapper).cur_scale)

    def before_first_piece(self) -> None:
        """The gradients here are one group's shard, so only DeepSpeed knows the whole norm."""
        if not self._is_checked:
            wrapper = self._engine.optimizer
            whole = getattr(wrapper, "_global_grad_norm", None)
            # This one alone keeps the norm from before it divides by the loss scale.
            scale = self._scale if type(wrapper).__name__ == "FP16_UnfusedOptimizer" else None
            self._check(None if whole is None else float(whole) / (scale or 1), skipped=False)

    def end(self) -> None:
        if self._is_checked:
            self._training.after_update(self._inner)
        else:
            self._check(None, skipped=True)

    def _check(self, norm: float | None, *, skipped: bool) -> None:
        def amend(vitals: Vitals) -> Vitals:
            finite = vitals.gradients_finite and math.isfinite(norm or 0) and not skipped
            return dataclasses.replace(
                vitals,
                grad_norm=None,
                unclipped_grad_norm=norm,
                loss_scale=self._scale,
                gradients_finite=finite,
                skipped=skipped,
            )

        self._is_checked = True
        self._training.before_update(self._inner, None, amend)

"""DeepSpeed scales the loss itself, skips steps unseen, and steps its optimizer in pieces."""

from __future__ import annotations

import dataclasses
import math
import sys
from types import ModuleType
from typing import Any

from torch.optim import Optimizer

from ..gaps import STEPS, Gaps
from ..imports import when_imported
from ..observe.vitals import Vitals
from ..patching import Call, argument, patch
from ..private_names import Feature
from ..training import Training
from .gate import CALLS, Gate
from .update import UpdateHooks


class DeepSpeedHooks:
    def __init__(self, training: Training, gate: Gate, updates: UpdateHooks) -> None:
        self._training = training
        self._gate = gate
        self._updates = updates
        # Seen in pieces, its steps would be miscounted, and its routine skips taken for faults.
        self._feature = Feature(STEPS, "Training under DeepSpeed is not watched.")

    def install(self) -> None:
        def patch_engine(module: ModuleType) -> None:
            engine = module.DeepSpeedEngine
            patch(engine, "backward", self._backward)
            self._feature.expect(engine, "_take_model_step")
            if not self._feature.missing:
                patch(engine, "_take_model_step", self._update)

        when_imported(
            "deepspeed.runtime.engine",
            lambda module: self._gate.gaps.attempt("following DeepSpeed", patch_engine, module),
        )

    def _backward(self, original: Call, engine: Any, *args: Any, **kwargs: Any) -> Any:
        def declare() -> None:
            is_averaged = args[2] if len(args) > 2 else kwargs.get("scale_wrt_gas", True)
            divisor = engine.gradient_accumulation_steps() if is_averaged else 1
            self._training.forward.declare_loss(argument(args, kwargs, 0, "loss"), divisor)

        self._feature.check(self._gate.gaps)
        self._gate.run(CALLS, declare)
        return original(engine, *args, **kwargs)

    def _update(self, original: Call, engine: Any, *args: Any, **kwargs: Any) -> Any:
        inner = vars(engine.optimizer).get("optimizer")
        if not isinstance(inner, Optimizer) or not self._updates.claim(sys._getframe()):
            return original(engine, *args, **kwargs)  # a plain optimizer, which the hooks see
        update = _EngineUpdate(self._training, self._gate.gaps, engine, inner)
        self._gate.run(STEPS, update.begin)
        self._updates.on_inner_step = lambda: self._gate.run(STEPS, update.before_first_piece)
        try:
            result = original(engine, *args, **kwargs)
            self._gate.run(STEPS, update.end)
            return result
        finally:
            self._updates.release()


class _EngineUpdate:
    def __init__(self, training: Training, gaps: Gaps, engine: Any, inner: Optimizer) -> None:
        self._training = training
        self._gaps = gaps
        self._engine = engine
        self._inner = inner
        self._scale: float | None = None
        self._has_torchs_scaler = False
        self._is_checked = False

    def begin(self) -> None:
        wrapper = self._engine.optimizer
        # With `torch_autocast` in its config, ZeRO steps through a GradScaler of its own.
        if scaler := getattr(wrapper, "torch_autocast_gradscaler", None):
            self._scale, self._has_torchs_scaler = scaler.get_scale(), True
        elif self._engine.fp16_enabled():
            self._scale = float(getattr(wrapper, "loss_scale_config", wrapper).cur_scale)

    def before_first_piece(self) -> None:
        """The gradients here are one group's shard, so only DeepSpeed knows the whole norm."""
        if not self._is_checked:
            norm = self._norm()
            # A fused optimizer is called on a skipped step too.
            self._check(norm, skipped=self._has_torchs_scaler and not math.isfinite(norm or 0))

    def _norm(self) -> float | None:
        wrapper = self._engine.optimizer
        norms = Feature("DeepSpeed's norm", "Gradients are checked only in part, and have no norm.")
        norms.expect(wrapper, "_global_grad_norm")
        if not norms.check(self._gaps) or wrapper._global_grad_norm is None:
            return None
        holds_scale = self._has_torchs_scaler or type(wrapper).__name__ == "FP16_UnfusedOptimizer"
        return float(wrapper._global_grad_norm) / ((holds_scale and self._scale) or 1)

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

"""GradScaler and its subclasses."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from torch.amp import GradScaler

from ..gaps import STEPS
from ..patching import Call, patch
from ..training import Training
from .gate import CALLS, Gate
from .update import UpdateHooks


class ScalerHooks:
    def __init__(self, training: Training, gate: Gate, updates: UpdateHooks) -> None:
        self._training = training
        self._gate = gate
        self._updates = updates
        self._patched: weakref.WeakSet[type] = weakref.WeakSet()

    def install(self) -> None:
        patch(GradScaler, "__init__", self._build)
        self._patch_family(GradScaler)

    def _patch_family(self, cls: type[GradScaler]) -> None:
        """FSDP's ShardedGradScaler, for one, has a `scale` that never calls its parent's."""
        if cls not in self._patched:
            self._patched.add(cls)
            hooks = {"scale": self._scale, "unscale_": self._unscale, "step": self._step}
            for name in hooks.keys() & vars(cls).keys():
                patch(cls, name, hooks[name])
        for subclass in cls.__subclasses__():
            self._patch_family(subclass)

    def _build(self, original: Call, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._gate.run_on_any_thread("following scalers", self._patch_family, GradScaler)

    def _scale(self, original: Call, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        scaled = original(scaler, *args, **kwargs)
        if scaler.is_enabled():
            loss = next(iter((*args, *kwargs.values())), None)
            self._gate.run(CALLS, self._training.forward.scaled, loss, scaled, scaler)
        return scaled

    def _unscale(
        self, original: Call, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        try:
            return original(scaler, optimizer, *args, **kwargs)
        except ValueError:
            self._gate.run(STEPS, self._training.unscale_failed, optimizer, scaler)
            raise

    def _step(self, original: Call, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        # The optimizer's own hooks do not fire on a skipped step, unless it is fused.
        if not scaler.is_enabled() or not self._updates.claim(sys._getframe()):
            return original(scaler, optimizer, *args, **kwargs)
        try:
            self._gate.run(STEPS, self._training.before_update, optimizer, scaler)
            result = original(scaler, optimizer, *args, **kwargs)
            self._gate.run(STEPS, self._training.after_update, optimizer)
            return result
        finally:
            self._updates.release()

"""Follows GradScaler and its subclasses."""

import sys
import weakref
from typing import Any

from torch.amp import GradScaler

from ..checkpoints.log import LOG
from ..core.gaps import STEPS
from ..core.patching import Call, patch
from ..step.guard import CALLS
from ..step.listener import Listener
from .integration import Integration


class TorchScalers(Integration):
    part = "following scalers"

    def install(self) -> None:
        self._patched: weakref.WeakSet[type] = weakref.WeakSet()
        patch(GradScaler, "__init__", self.then(lambda _: self._patch_family(GradScaler)))
        patch(GradScaler, "load_state_dict", self._load_state)
        self._patch_family(GradScaler)

    def _patch_family(self, cls: type[GradScaler]) -> None:
        """Patches subclasses too. ShardedGradScaler's `scale` never calls its parent's."""
        if cls not in self._patched:
            self._patched.add(cls)
            hooks = {"scale": self._scale, "unscale_": self._unscale, "step": self._step}
            for name in hooks.keys() & vars(cls).keys():
                patch(cls, name, hooks[name])
        for subclass in cls.__subclasses__():
            self._patch_family(subclass)

    def _load_state(self, original: Call, scaler: Any, state_dict: Any) -> None:
        original(scaler, state_dict)
        self.guard.run(LOG, self.probe.checkpoints.settled_scalers.add, scaler)

    def _scale(self, original: Call, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        scaled = original(scaler, *args, **kwargs)
        if scaler.is_enabled():
            loss = next(iter((*args, *kwargs.values())), None)
            if capture := self.guard.capture:
                self.guard.run_in_capture(capture.scaled, loss, scaled, scaler)
            self.guard.run(CALLS, self.steps.backward.scaled, loss, scaled, scaler)
        return scaled

    def _unscale(
        self, original: Call, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self.guard.run(STEPS, self.steps.operations.stop)
        try:
            return original(scaler, optimizer, *args, **kwargs)
        except ValueError:
            self.tell(Listener.unscale_failed, optimizer, scaler)
            raise

    def _step(self, original: Call, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        # The optimizer's own hooks do not fire on a skipped step, unless it is fused.
        is_judged = False

        def judge() -> None:
            nonlocal is_judged
            if not is_judged:
                is_judged = True
                self.guard.run(STEPS, self.steps.before_update, optimizer, scaler)

        if not scaler.is_enabled() or not self.guard.claim_update(sys._getframe(), judge):
            return original(scaler, optimizer, *args, **kwargs)
        try:
            if _checks_all_ranks(scaler, optimizer):
                self.guard.run(STEPS, self.steps.operations.stop)
            else:
                judge()
            result = original(scaler, optimizer, *args, **kwargs)
            judge()
            self.guard.run(STEPS, self.steps.after_update)
            return result
        finally:
            self.guard.release_update(sys._getframe())


def _checks_all_ranks(scaler: Any, optimizer: Any) -> bool:
    """Whether another rank's shard may cause a skip, which only the scaler's own check shows."""
    groups = getattr(optimizer, "param_groups", ())
    has_shards = any(hasattr(it, "device_mesh") for group in groups for it in group["params"][:1])
    return has_shards or hasattr(scaler, "process_group")  # as ShardedGradScaler has

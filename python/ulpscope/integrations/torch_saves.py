"""Follows `torch.save` and `torch.load`, state dicts, and casts of whole models."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from ..checkpoints.log import LOG
from ..core.patching import Call, argument, patch
from ..step.listener import Listener
from .saving import Saving, is_called_by_torch


class TorchSaves(Saving):
    part = LOG

    def install(self) -> None:
        self._log = self.probe.checkpoints
        patch(torch, "save", self.save_file)
        patch(torch, "load", self._load)
        patch(Optimizer, "state_dict", self._take_optimizer_state)
        patch(Optimizer, "load_state_dict", self._load_optimizer_state)
        patch(Module, "load_state_dict", self._load_weights)
        for cast in ("to", "half", "bfloat16", "type"):
            patch(Module, cast, self._cast)

    def _load(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        content, source = original(*args, **kwargs), argument(args, kwargs, 0, "f")
        if isinstance(content, Mapping | Module):
            self.announce("load", source)
            if not is_called_by_torch():
                self.guard.run(LOG, self._log.file_loaded, source, content)
        return content

    def _take_optimizer_state(self, original: Call, optimizer: Optimizer) -> Any:
        state = original(optimizer)
        self.tell(Listener.optimizer_state_taken, optimizer)
        self.guard.run(LOG, self.steps.operations.follow_until_next_step)
        return state

    def _load_optimizer_state(self, original: Call, optimizer: Optimizer, state_dict: Any) -> None:
        original(optimizer, state_dict)
        self.guard.run(LOG, self._log.state_loaded, optimizer, state_dict)

    def _load_weights(
        self, original: Call, model: Module, state_dict: Any, *args: Any, **kwargs: Any
    ) -> Any:
        result = original(model, state_dict, *args, **kwargs)
        missing = getattr(result, "missing_keys", [])
        self.guard.run(LOG, self._log.weights_loaded, model, state_dict, missing)
        return result

    def _cast(self, original: Call, model: Module, *args: Any, **kwargs: Any) -> Any:
        before: dict[int, torch.dtype] = {}
        self.guard.run(LOG, lambda: before.update({id(p): p.dtype for p in model.parameters()}))
        result = original(model, *args, **kwargs)
        self.guard.run(LOG, self._log.cast, model, before)
        return result

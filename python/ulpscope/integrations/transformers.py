"""Knows transformers' linear layers, and reads its Trainer's step number."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.nn import Module

from ..core.frameworks import has_class
from ..core.patching import Call
from .counted_steps import CountedSteps


class Transformers(CountedSteps):
    part = "following transformers"
    plain_optimizers = ("transformers.",)
    trainer_name, counter = "Trainer", "state.global_step"

    def install(self) -> None:
        self.patch_later("transformers.trainer", "Trainer.train", self._train)

    def is_transposed_linear(self, layer: Module) -> bool:
        return has_class(layer, ("Conv1D",))  # of GPT-2

    def _train(self, original: Call, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        self.guard.run(self.part, self.follow, trainer)
        result = original(trainer, *args, **kwargs)
        self.guard.run(self.part, self.stop_following)
        return result

    def saved_step(self, parts: list[Mapping[Any, Any]], path: str | None) -> object:
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            if path:
                state = json.loads(Path(path).with_name("trainer_state.json").read_bytes())
                return state["global_step"]
        return None

"""Knows transformers' linear layers, and reads its Trainer's step number."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from torch.nn import Module

from ..core.frameworks import has_class
from ..core.patching import Call
from .counted_steps import CountedSteps


class Transformers(CountedSteps):
    part = "following transformers"
    plain_optimizers = ("transformers.",)
    trainer_name, counter = "Trainer", "state.global_step"
    # Those inside `train`. There a Trainer builds its optimizer, and a notebook begins a new run.
    _training: ClassVar[list[object]] = []

    def install(self) -> None:
        for trainer in self._training:
            self.follow(trainer)
        self.patch_later("transformers.trainer", "Trainer.train", self._train)

    def is_transposed_linear(self, layer: Module) -> bool:
        return has_class(layer, ("Conv1D",))  # of GPT-2

    def _train(self, original: Call, trainer: Any, *args: Any, **kwargs: Any) -> Any:
        self.guard.run(self.part, self.follow, trainer)
        self._training.append(trainer)
        try:
            result = original(trainer, *args, **kwargs)
        finally:
            self._training.remove(trainer)
            self.in_use.stop_after_this_step()  # After an exception, that step is yet to be judged.
        self.in_use.stop_following()
        return result

    def saved_step(self, parts: list[Mapping[Any, Any]], path: str | None) -> object:
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            if path:
                state = json.loads(Path(path).with_name("trainer_state.json").read_bytes())
                return state["global_step"]
        return None

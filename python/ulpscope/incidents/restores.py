"""Makes step numbers go on from the checkpoint that was loaded, or from the peer that healed us.

Most loads are no resume: a teacher, pretrained weights, the best model for a last evaluation. So
they are only noted, and judged once training goes on, by what they did to the trained model.
"""

from __future__ import annotations

import itertools
import os
import weakref
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from ..clock import now
from ..link.events import EventLog, Json
from ..observe.checkpoints import is_in_dataset
from ..observe.optimizers import Optimizers, parameters_of
from ..observe.source import script_stack
from . import counters
from .ledger import Ledger, identify
from .progress import Progress

RESTORES = "numbering steps after a resume"

_MAX_NOTED = 64
_MAX_TAGGED_TENSORS = 20_000


@dataclass
class _File:
    path: str | None
    saved_at: int | None = None  # known if this run saved it
    stated: int | None = None
    is_exact: bool = False
    has_optimizer: bool = False
    has_optimizer_state: bool = False
    is_taken: bool = False
    place: Json = field(default_factory=dict)


class Restores:
    def __init__(
        self, log: EventLog, ledger: Ledger, optimizers: Optimizers, progress: Progress
    ) -> None:
        self._log = log
        self._ledger = ledger
        self._optimizers = optimizers
        self._progress = progress
        self._files: deque[_File] = deque(maxlen=_MAX_NOTED)
        self._file_of = WeakIdKeyDictionary()  # by tensor
        self._weights: deque[tuple[weakref.ref[Module], _File | None]] = deque(maxlen=_MAX_NOTED)
        self._optimizer_file: _File | None = None
        self._updates: int | None = None
        self._has_scaler = False
        self._heal: Json | None = None
        self._loaded_at: float | None = None  # None while there is nothing to judge

    def file_saved(self, target: object, step: int) -> None:
        if identity := identify(target):
            self._ledger.note(identity, step)

    def file_loaded(self, source: object, content: object) -> None:
        if is_in_dataset():
            return
        identity = identify(source)
        path = identity.path if identity else None
        parts = list(counters.parts_of(content))
        optimizers = [part for part in parts if "param_groups" in part]
        where = next(iter(script_stack()), None)
        file = _File(
            path,
            self._ledger.step_of(identity) if identity else None,
            *counters.stated_step(content, path),
            has_optimizer=bool(optimizers),
            has_optimizer_state=any(part.get("state") for part in optimizers),
            place={"file": where.file, "line": where.line} if where else {},
        )
        tensors = (value for part in parts for value in part.values() if isinstance(value, Tensor))
        for tensor in itertools.islice(tensors, _MAX_TAGGED_TENSORS):
            self._file_of[tensor] = file
        self._has_scaler |= any("_growth_tracker" in part for part in parts)
        self._files.append(file)
        self._loaded_at = now()

    def weights_loaded(self, module: Module, state: Mapping[str, Any]) -> None:
        tensors = (value for value in state.values() if isinstance(value, Tensor))
        file = next(filter(None, map(self._file_of.get, tensors)), None)
        if file is None and self._files and not self._files[-1].is_taken:
            file = self._files[-1]  # its tensors were cast or copied on the way
        if file:
            file.is_taken = True
        self._weights.append((weakref.ref(module), file))
        self._loaded_at = now()

    def optimizer_loaded(self, state: Mapping[str, Any]) -> None:
        holders = [file for file in self._files if file.has_optimizer]
        if holders and (state.get("state") or not holders[-1].has_optimizer_state):
            self._optimizer_file = holders[-1]
        if (updates := counters.updates_in(state)) is not None:
            self._updates = max(updates, self._updates or 0)
        self._loaded_at = now()

    def healed(self, step: int, peer: str | None) -> None:
        self._heal = {"source": "peer", "step": step, "basis": "torchft", "peer": peer}
        self._loaded_at = now()

    def training_may_begin(self) -> None:
        """Early, so that a process that fails in its first step still has the right number."""
        if self._loaded_at is not None and not self._optimizers.has_stepped:
            restore = self._judge()
            if restore and restore.get("step") is not None:
                self._carry_out(restore)

    def training_goes_on(self) -> None:
        if self._loaded_at is not None:
            self._carry_out(self._judge())

    def _carry_out(self, restore: Json | None) -> None:
        if restore:
            before = self._optimizers.steps_done if self._optimizers.has_stepped else None
            loaded_at = round(self._loaded_at or now(), 3)
            self._log.emit("restore", **restore, **{"from": before}, loadedAt=loaded_at)
            if (step := restore.get("step")) is not None:
                self._optimizers.go_on_from(step)
                self._progress.enter(self._progress.phase, step)
        self._files.clear()
        self._weights.clear()
        self._optimizer_file = self._updates = self._heal = self._loaded_at = None

    def _judge(self) -> Json | None:
        if self._heal:
            # With local steps between its commits, torchft counts fewer than the optimizer.
            return {**self._heal, "step": max(self._heal["step"], self._updates or 0)}
        is_first = not self._optimizers.has_stepped
        was_loaded, weights_file = self._trained_weights()
        files = [file for file in (weights_file, self._optimizer_file) if file]
        if not files and is_first and not self._weights:
            # Copied into the parameters by hand, or loaded in place.
            saved = [file for file in self._files if file.saved_at is not None]
            files = sorted(saved, key=lambda file: file.saved_at or 0)[-1:]
        if not files and not (is_first and (was_loaded or self._updates)):
            return None
        step, basis = self._step_of(files + self._counters_beside_optimizer())
        if step is None and not is_first:
            return None
        first = files[0] if files else _File(None)
        return {"source": "file", "step": step, "basis": basis, "path": first.path, **first.place}

    def _counters_beside_optimizer(self) -> list[_File]:
        """ZeRO trains copies of the weights, whose own file has the step."""
        if not (self._optimizer_file and self._optimizer_file.path):
            return []
        folder = os.path.dirname(self._optimizer_file.path)
        return [f for f in self._files if f.is_exact and os.path.dirname(f.path or "") == folder]

    def _trained_weights(self) -> tuple[bool, _File | None]:
        """Whether weights that are trained were loaded, and the file that they last came from."""
        trained = {id(p) for o in self._optimizers.built() for p in parameters_of(o)}
        for reference, file in reversed(self._weights):
            module = reference()
            if module is not None and any(id(p) in trained for p in module.parameters()):
                return True, file
        return False, None

    def _step_of(self, files: list[_File]) -> tuple[int | None, str | None]:
        for file in files:
            if file.saved_at is not None:
                return file.saved_at, "saved"
        # Someone else's checkpoint, of which only the weights were taken, starts a new training.
        if not self._optimizer_file and any(file.has_optimizer_state for file in files):
            return None, None
        counted = [file for file in files if file.stated is not None]
        has_optimizer = self._optimizer_file is not None or self._updates is not None
        if counted and counted[0].is_exact:
            return (counted[0].stated, "counter") if has_optimizer else (None, None)
        named = (counters.step_in_name(file.path) for file in files if file.path and has_optimizer)
        stated = counted[0].stated if counted else next((s for s in named if s is not None), None)
        if self._updates is not None:
            step = counters.reconcile(stated or 0, self._updates, may_have_skipped=self._has_scaler)
            return step, "optimizer" if step == self._updates else "counter"
        return stated, None if stated is None else "counter" if counted else "name"

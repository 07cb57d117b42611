"""Attaches the phases of a step, and saves and loads, to torch."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from ..diagnose.findings import Finding
from ..hooks.gate import Call, Gate, argument, patch
from ..imports import when_imported
from ..observe.checkpoints import is_in_dataset
from ..silent.check import Update
from ..training import Training
from .ledger import Ledger, identify
from .progress import Progress
from .restores import Restores

RESTORES = "numbering steps after a resume"
_PHASES = "following the phases of a step"
_DCP = "torch.distributed.checkpoint"


class PhaseHooks:
    def __init__(
        self, training: Training, gate: Gate, progress: Progress, restores: Restores
    ) -> None:
        self._training = training
        self._attempt = gate.gaps.attempt
        self._progress = progress
        self._restores = restores

    def install(self) -> None:
        self._training.forward.on_call = self._model_called
        self._training.forward.on_backward = self._backward_begins
        self._training.optimizers.before_count = self._settle
        self._training.followers[_PHASES] = self

    def before_update(self, update: Update) -> list[Finding]:
        self._progress.update_begins(update.step)
        if update.vitals.skipped:  # DeepSpeed tells of no end to such a step
            self.after_update(update.optimizer)
        return []

    def after_update(self, optimizer: Optimizer) -> None:
        self._progress.enter("between", self._training.optimizers.steps_finished)

    def _model_called(self) -> None:
        self._attempt(RESTORES, self._restores.training_may_begin)
        self._progress.enter("forward" if torch.is_grad_enabled() else "evaluation")

    def _backward_begins(self) -> None:
        self._settle()
        self._progress.enter("backward")

    def _settle(self) -> None:
        self._attempt(RESTORES, self._restores.training_goes_on)


class CheckpointHooks:
    def __init__(self, gate: Gate, progress: Progress, restores: Restores, ledger: Ledger) -> None:
        self._gate = gate
        self._progress = progress
        self._restores = restores
        self._ledger = ledger
        # The steps of distributed saves that other threads have yet to finish, oldest first.
        self._saves_in_flight: deque[int] = deque(maxlen=8)

    def install(self) -> None:
        patch(torch, "save", self._save)
        patch(torch, "load", self._load)
        patch(Module, "load_state_dict", self._load_weights)
        patch(Optimizer, "load_state_dict", self._load_optimizer)
        for library, name, around in (
            ("safetensors.torch", "serialize_file", self._save),
            ("safetensors.torch", "safe_open", self._open_safetensors),
            (f"{_DCP}.state_dict_saver", "_save_state_dict", self._save_distributed),
            (f"{_DCP}.state_dict_saver", "async_save", self._save_in_background),
            (_DCP, "async_save", self._save_in_background),
            (f"{_DCP}.state_dict_loader", "_load_state_dict", self._load_distributed),
        ):
            when_imported(library, functools.partial(self._patch, name, around))

    def _patch(self, name: str, around: Call, library: ModuleType) -> None:
        self._gate.run_on_any_thread(f"following {library.__name__}", patch, library, name, around)

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        """After an exception the phase stays, since that is where the process failed."""
        before = self._progress.phase
        self._gate.run(_PHASES, self._progress.enter, "checkpoint")
        yield
        self._gate.run(_PHASES, self._progress.enter, before)

    def _step_to_save(self) -> int:
        self._gate.run(RESTORES, self._restores.training_may_begin)
        return self._progress.step

    def _note_save(self, target: object, step: int) -> None:
        def note() -> None:
            if identity := identify(target):
                self._ledger.note(identity, step)

        self._gate.run_on_any_thread(RESTORES, note)

    def _save(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        if _is_called_by_torch():
            return original(*args, **kwargs)
        step = self._step_to_save()
        with self._busy():
            result = original(*args, **kwargs)
        self._note_save(argument(args, kwargs, 1, "f", "filename"), step)
        return result

    def _save_in_background(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        if self._progress.phase == "checkpoint":  # the package's name for it calls the module's
            return original(*args, **kwargs)
        self._saves_in_flight.append(self._step_to_save())
        with self._busy():
            return original(*args, **kwargs)

    def _save_distributed(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        is_background = self._saves_in_flight and not self._gate.is_open
        step = self._saves_in_flight.popleft() if is_background else self._step_to_save()
        with self._busy():
            result = original(*args, **kwargs)
        self._note_save(getattr(argument(args, kwargs, 1, "storage_writer"), "path", None), step)
        return result

    def _load(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        content = original(*args, **kwargs)
        if isinstance(content, Mapping | Module) and not _is_called_by_torch():
            self._note_load(argument(args, kwargs, 0, "f"), content)
        return content

    def _open_safetensors(self, original: Call, filename: Any, *args: Any, **kwargs: Any) -> Any:
        opened = original(filename, *args, **kwargs)
        self._gate.run(RESTORES, lambda: self._restores.file_loaded(filename, opened.metadata()))
        return opened

    def _load_distributed(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        with self._busy():
            result = original(*args, **kwargs)
        folder = getattr(argument(args, kwargs, 1, "storage_reader"), "path", None)
        self._note_load(folder, args[0] if args else kwargs.get("state_dict"))
        return result

    def _note_load(self, source: object, content: object) -> None:
        def note() -> None:
            if not is_in_dataset():
                self._restores.file_loaded(source, content)

        self._gate.run(RESTORES, note)

    def _load_weights(
        self, original: Call, model: Module, state_dict: Any, *args: Any, **kwargs: Any
    ) -> Any:
        result = original(model, state_dict, *args, **kwargs)
        self._gate.run(RESTORES, self._restores.weights_loaded, model, state_dict)
        return result

    def _load_optimizer(self, original: Call, optimizer: Optimizer, state_dict: Any) -> None:
        original(optimizer, state_dict)
        self._gate.run(RESTORES, self._restores.optimizer_loaded, state_dict)


def _is_called_by_torch() -> bool:
    """It saves each piece of a distributed checkpoint, and each tensor that is pickled."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("ulpscope."):
        frame = frame.f_back
    return bool(frame.f_globals.get("__name__", "").startswith("torch."))

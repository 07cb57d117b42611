"""Checkpoint files: what torch, safetensors and distributed checkpoints save and load."""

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

from ..imports import when_imported
from ..incidents.progress import PHASES, Progress
from ..incidents.restores import RESTORES, Restores
from ..observe.checkpoints import FOLDER_AND_STREAM_SAVES, saved_path
from ..patching import Call, argument, patch
from ..ranks.restored import RESUMES, Restored
from ..training import Training
from .gate import STATE, Gate

_EVENTS = "checkpoint events"
_DCP = "torch.distributed.checkpoint"


class FileHooks:
    """`restores` numbers the steps after a load, and `restored` compares it with the save."""

    def __init__(
        self,
        training: Training,
        gate: Gate,
        progress: Progress,
        restores: Restores,
        restored: Restored,
    ) -> None:
        self._training = training
        self._events = training.checkpoints
        self._gate = gate
        self._progress = progress
        self._restores = restores
        self._restored = restored
        # The steps of distributed saves that other threads have yet to finish, oldest first.
        self._saves_in_flight: deque[int] = deque(maxlen=8)

    def install(self) -> None:
        patch(torch, "save", self._save)
        patch(torch, "load", self._load)
        for library, owner, name, around in (
            ("safetensors.torch", "", "save_file", self._save),
            ("safetensors.torch", "", "load_file", self._load_safetensors),
            (f"{_DCP}.state_dict_saver", "", "_save_state_dict", self._save_distributed),
            (f"{_DCP}.state_dict_saver", "", "async_save", self._save_in_background),
            (f"{_DCP}.state_dict_loader", "", "_load_state_dict", self._load_distributed),
            *((*method, self._save_by_method) for method in FOLDER_AND_STREAM_SAVES),
        ):
            when_imported(library, functools.partial(self._patch, owner, name, around))

    def _patch(self, owner: str, name: str, around: Call, library: ModuleType) -> None:
        self._gate.run_on_any_thread(
            f"following {library.__name__}",
            lambda: patch(getattr(library, owner) if owner else library, name, around),
        )

    # Saves

    def _save(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        target = argument(args, kwargs, 1, "f", "filename")
        step = None if _is_called_by_torch() else self._step_to_save()
        with contextlib.nullcontext() if step is None else self._busy():
            self._gate.run(STATE, self._training.saving, target)
            self._gate.run(RESUMES, self._restored.saving)
            result = original(*args, **kwargs)
            self._gate.run_on_any_thread(_EVENTS, self._events.saved, target)
            if step is not None:
                self._saved(target, step)
        return result

    def _save_by_method(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._gate.run_on_any_thread(_EVENTS, lambda: self._events.saved(saved_path(args, kwargs)))
        return result

    def _save_in_background(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        self._saves_in_flight.append(self._step_to_save())
        with self._busy():
            # Now, since training goes on while the files are written.
            self._gate.run(RESUMES, self._restored.saved, None)
            return original(*args, **kwargs)

    def _save_distributed(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        is_background = self._saves_in_flight and not self._gate.is_open
        step = self._saves_in_flight.popleft() if is_background else self._step_to_save()
        with self._busy():
            result = original(*args, **kwargs)
            self._saved(getattr(argument(args, kwargs, 1, "storage_writer"), "path", None), step)
        return result

    def _step_to_save(self) -> int:
        self._gate.run(RESTORES, self._restores.training_may_begin)
        return self._progress.step

    def _saved(self, target: object, step: int) -> None:
        self._gate.run_on_any_thread(RESTORES, self._restores.file_saved, target, step)
        self._gate.run(RESUMES, self._restored.saved, target)

    # Loads

    def _load(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        content = original(*args, **kwargs)
        source = argument(args, kwargs, 0, "f")
        if isinstance(content, Mapping | Module):
            self._gate.run_on_any_thread(_EVENTS, self._events.loaded, source)
            if not _is_called_by_torch():
                self._gate.run(RESTORES, self._restores.file_loaded, source, content)
        if isinstance(content, Mapping):
            self._gate.run(
                STATE, self._training.auditing.checks.resume.file_loaded, source, content
            )
            self._gate.run(RESUMES, self._restored.file_loaded, content)
        return content

    def _load_safetensors(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        tensors = original(*args, **kwargs)
        file = argument(args, kwargs, 0, "filename")
        self._gate.run_on_any_thread(_EVENTS, self._events.loaded, file)
        self._gate.run(RESTORES, lambda: self._restores.file_loaded(file, _metadata_of(file)))
        return tensors

    def _load_distributed(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        with self._busy():
            result = original(*args, **kwargs)
        folder = getattr(argument(args, kwargs, 1, "storage_reader"), "path", None)
        content = args[0] if args else kwargs.get("state_dict")
        self._gate.run(RESTORES, self._restores.file_loaded, folder, content)
        return result

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        """After an exception the phase stays, since that is where the process failed."""
        before = self._progress.phase
        self._gate.run(PHASES, self._progress.enter, "checkpoint")
        yield
        self._gate.run(PHASES, self._progress.enter, before)


def _metadata_of(file: object) -> Any:
    with sys.modules["safetensors"].safe_open(file, framework="pt") as opened:
        return opened.metadata()


def _is_called_by_torch() -> bool:
    """It saves each piece of a distributed checkpoint, and each tensor that is pickled."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("ulpscope."):
        frame = frame.f_back
    return bool(frame.f_globals.get("__name__", "").startswith("torch."))

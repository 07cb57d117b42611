"""Checkpoint files, state dicts and casts of whole models."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from ..imports import when_imported
from ..observe.checkpoints import FOLDER_AND_STREAM_SAVES, saved_path
from ..training import Training
from .gate import STATE, Call, Gate, argument, patch

_FILES = "checkpoint events"


class StateHooks:
    def __init__(self, training: Training, gate: Gate) -> None:
        self._training = training
        self._files = training.checkpoints
        self._resume = training.auditing.checks.resume
        self._gate = gate

    def install(self) -> None:
        patch(torch, "save", self._save)
        patch(torch, "load", self._load)
        when_imported("safetensors.torch", self._patch_safetensors)
        for library, owner, name in FOLDER_AND_STREAM_SAVES:
            when_imported(library, functools.partial(self._patch_saver, owner, name))
        patch(Optimizer, "state_dict", self._take_optimizer_state)
        patch(Optimizer, "load_state_dict", self._load_optimizer_state)
        patch(torch.amp.GradScaler, "load_state_dict", self._load_scaler_state)
        patch(Module, "load_state_dict", self._load_weights)
        for cast in ("to", "half", "bfloat16", "type"):
            patch(Module, cast, self._cast)

    def _patch_safetensors(self, library: ModuleType) -> None:
        # What `save_file` and `load_file` call, since the script may have imported those already.
        for name, around in (("serialize_file", self._save), ("safe_open", self._open_safetensors)):
            self._gate.run_on_any_thread(_FILES, patch, library, name, around)

    def _patch_saver(self, owner: str, name: str, library: ModuleType) -> None:
        self._gate.run_on_any_thread(
            _FILES, lambda: patch(getattr(library, owner), name, self._save_by_method)
        )

    def _save_by_method(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        self._gate.run_on_any_thread(_FILES, lambda: self._files.saved(saved_path(args, kwargs)))
        return result

    def _save(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        target = argument(args, kwargs, 1, "f", "filename")
        self._gate.run(STATE, self._training.saving, target)
        result = original(*args, **kwargs)
        self._gate.run_on_any_thread(_FILES, self._files.saved, target)
        return result

    def _load(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        content = original(*args, **kwargs)
        source = argument(args, kwargs, 0, "f")
        if isinstance(content, Mapping | Module):
            self._gate.run_on_any_thread(_FILES, self._files.loaded, source)
        if isinstance(content, Mapping):
            self._gate.run(STATE, self._resume.file_loaded, source, content)
        return content

    def _open_safetensors(self, original: Call, filename: Any, *args: Any, **kwargs: Any) -> Any:
        opened = original(filename, *args, **kwargs)
        self._gate.run_on_any_thread(_FILES, self._files.loaded, filename)
        return opened

    def _take_optimizer_state(self, original: Call, optimizer: Optimizer) -> Any:
        state = original(optimizer)
        self._gate.run(STATE, self._training.optimizer_state_taken, optimizer)
        return state

    def _load_optimizer_state(self, original: Call, optimizer: Optimizer, state_dict: Any) -> None:
        original(optimizer, state_dict)
        self._gate.run(STATE, self._training.optimizer_state_loaded, optimizer, state_dict)

    def _load_scaler_state(self, original: Call, scaler: Any, state_dict: Any) -> None:
        original(scaler, state_dict)
        self._gate.run(STATE, self._resume.scaler_loaded, scaler)

    def _load_weights(
        self, original: Call, model: Module, state_dict: Any, *args: Any, **kwargs: Any
    ) -> Any:
        result = original(model, state_dict, *args, **kwargs)
        self._gate.run(STATE, self._resume.weights_loaded, model, state_dict)
        return result

    def _cast(self, original: Call, model: Module, *args: Any, **kwargs: Any) -> Any:
        before: dict[int, torch.dtype] = {}

        def look() -> None:
            before.update({id(p): p.dtype for p in model.parameters()})

        def compare() -> None:
            self._resume.cast([p for p in model.parameters() if before.get(id(p)) != p.dtype])

        self._gate.run(STATE, look)
        result = original(model, *args, **kwargs)
        self._gate.run(STATE, compare)
        return result

"""State dicts, and casts of whole models."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from ..incidents.restores import RESTORES, Restores
from ..patching import Call, patch
from ..ranks.restored import RESUMES, Restored
from ..training import Training
from .gate import STATE, Gate


class StateHooks:
    """`restores` numbers the steps after a load, and `restored` compares it with the save."""

    def __init__(
        self, training: Training, gate: Gate, restores: Restores, restored: Restored
    ) -> None:
        self._training = training
        self._resume = training.auditing.checks.resume
        self._gate = gate
        self._restores = restores
        self._restored = restored

    def install(self) -> None:
        patch(Optimizer, "state_dict", self._take_optimizer_state)
        patch(Optimizer, "load_state_dict", self._load_optimizer_state)
        patch(torch.amp.GradScaler, "load_state_dict", self._load_scaler_state)
        patch(Module, "load_state_dict", self._load_weights)
        for cast in ("to", "half", "bfloat16", "type"):
            patch(Module, cast, self._cast)

    def _take_optimizer_state(self, original: Call, optimizer: Optimizer) -> Any:
        self._gate.run(RESUMES, self._restored.saving)
        state = original(optimizer)
        self._gate.run(STATE, self._training.optimizer_state_taken, optimizer)
        return state

    def _load_optimizer_state(self, original: Call, optimizer: Optimizer, state_dict: Any) -> None:
        original(optimizer, state_dict)
        self._gate.run(STATE, self._training.optimizer_state_loaded, optimizer, state_dict)
        self._gate.run(RESUMES, self._restored.optimizer_loaded, state_dict)
        self._gate.run(RESTORES, self._restores.optimizer_loaded, state_dict)

    def _load_scaler_state(self, original: Call, scaler: Any, state_dict: Any) -> None:
        original(scaler, state_dict)
        self._gate.run(STATE, self._resume.scaler_loaded, scaler)

    def _load_weights(
        self, original: Call, model: Module, state_dict: Any, *args: Any, **kwargs: Any
    ) -> Any:
        result = original(model, state_dict, *args, **kwargs)
        self._gate.run(STATE, self._resume.weights_loaded, model, state_dict)
        missing = getattr(result, "missing_keys", [])
        self._gate.run(RESUMES, self._restored.weights_loaded, model, state_dict, missing)
        self._gate.run(RESTORES, self._restores.weights_loaded, model, state_dict)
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

"""What a resume changed: dtypes, the optimizer's state, the loss scale.

Loads and casts are only noted as they happen, since the next line may put things right. They are
judged when an optimizer next steps.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ..diagnose import kinds
from ..diagnose.findings import Explanation, Finding, Phase
from ..observe.measure import dtype_name
from ..observe.optimizers import parameters_of
from ..observe.source import Stack, script_stack
from .check import Check, Context, Update, evidence


@dataclass
class _LoadedState:
    stack: Stack
    dtypes: list[dict[str, torch.dtype]]  # for each parameter, in the optimizer's order


@dataclass
class _File:
    is_ours: bool
    has_optimizer: bool
    loss_scale: float | None


class Resume(Check):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._casts = WeakIdKeyDictionary()  # parameter: the stack that last changed its dtype
        self._saved_dtypes = WeakIdKeyDictionary()
        self._states: weakref.WeakKeyDictionary[Optimizer, _LoadedState]
        self._states = weakref.WeakKeyDictionary()
        self._weights_loaded: Stack | None = None
        self._file: _File | None = None
        self._saved_paths: deque[str] = deque(maxlen=64)
        self._settled_scalers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._last_scale: float | None = None

    def cast(self, parameters: list[Tensor]) -> None:
        stack = script_stack() if parameters else ()
        for parameter in parameters:
            self._casts[parameter] = stack

    def file_saved(self, path: object) -> None:
        self._saved_paths.append(str(path))

    def file_loaded(self, path: object, content: Mapping[Any, Any]) -> None:
        parts = [part for part in (content, *content.values()) if isinstance(part, Mapping)]
        scales = [part["scale"] for part in parts if "scale" in part and "_growth_tracker" in part]
        has_optimizer = any("param_groups" in part and part.get("state") for part in parts)
        if has_optimizer or scales:
            scale = float(scales[0]) if scales else None
            self._file = _File(str(path) in self._saved_paths, has_optimizer, scale)

    def weights_loaded(self, model: Module, state: Mapping[str, Any]) -> None:
        self._weights_loaded = script_stack()
        for name, parameter in model.named_parameters():
            if isinstance(state.get(name), Tensor):
                self._saved_dtypes[parameter] = state[name].dtype

    def state_loaded(self, optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
        keys = [key for group in saved["param_groups"] for key in group["params"]]
        dtypes = [_float_dtypes(saved["state"].get(key, {})) for key in keys]
        self._states[optimizer] = _LoadedState(script_stack(), dtypes)

    def scaler_loaded(self, scaler: Any) -> None:
        self._settled_scalers.add(scaler)

    def before_update(self, update: Update) -> None:
        state = self._states.pop(update.optimizer, None)
        if state:
            finding = (
                self.half_parameter_under_scaler(update.optimizer, update.scaler, update.step)
                or self._narrowed_parameter(update)
                or self._narrowed_state(update, state)
            )
            for found in filter(None, [finding, self._reset_scale(update, state)]):
                self.context.report(found)
        elif self._weights_loaded is not None and not update.optimizer.state:
            self._report_fresh_optimizer(update, self._weights_loaded)
        if update.scaler:
            self._settled_scalers.add(update.scaler)
            self._last_scale = update.vitals.loss_scale

    def step_ends(self) -> None:
        if not self._states:  # or another optimizer has yet to be judged
            self._weights_loaded = self._file = None
            self._saved_dtypes.clear()

    def half_parameter_under_scaler(
        self, optimizer: Optimizer, scaler: Any, step: int
    ) -> Finding | None:
        """Also asked when the scaler raises, which may be before any update."""
        trained = (p for p in parameters_of(optimizer) if p.grad is not None)
        half = next((p for p in trained if p.grad.dtype == torch.float16), None)  # type: ignore[union-attr]
        if half is None or scaler is None:
            return None
        label = self.context.label_of(half)
        message = f"{label.name} is float16, and GradScaler refuses to unscale float16 gradients."
        was_wider = self._saved_dtypes.get(half, half.dtype) != half.dtype
        if was_wider:
            message += f" It was saved in {dtype_name(self._saved_dtypes[half])}."
        phase: Phase = "checkpoint" if was_wider else "optimizer"
        stack = self._casts.get(half) or script_stack()
        explanation = Explanation(kinds.SCALER_FP16_PARAMETERS, message)
        return Finding(explanation, phase, step, stack, label, evidence=evidence(weight=half))

    def _narrowed_parameter(self, update: Update) -> Finding | None:
        for parameter in parameters_of(update.optimizer):
            saved = self._saved_dtypes.get(parameter, parameter.dtype)
            if parameter.requires_grad and _loses_bits(saved, parameter.dtype):
                label = self.context.label_of(parameter)
                message = (
                    f"{label.name} was saved in {dtype_name(saved)}, and trains in "
                    f"{dtype_name(parameter.dtype)} since the resume."
                )
                stack = self._casts.get(parameter) or self._weights_loaded or ()
                explanation = Explanation(kinds.RESUME_DTYPE, message)
                finding = Finding(explanation, "checkpoint", update.step, stack, label)
                finding.evidence = evidence(weight=parameter)
                return finding
        return None

    def _narrowed_state(self, update: Update, loaded: _LoadedState) -> Finding | None:
        for parameter, saved in zip(parameters_of(update.optimizer), loaded.dtypes, strict=False):
            state = update.optimizer.state.get(parameter, {})
            now = _float_dtypes(state)
            if keys := [key for key in saved if key in now and _loses_bits(saved[key], now[key])]:
                label = self.context.label_of(parameter)
                message = (
                    f"Loading cast the optimizer state of {label.name} ({', '.join(keys)}) from "
                    f"{dtype_name(saved[keys[0]])} to {dtype_name(now[keys[0]])}."
                )
                explanation = Explanation(kinds.RESUME_STATE_DTYPE, message)
                finding = Finding(explanation, "checkpoint", update.step, loaded.stack, label)
                finding.op = "load_state_dict"
                finding.evidence = evidence(**{key: state[key] for key in keys})
                return finding
        return None

    def _reset_scale(self, update: Update, loaded: _LoadedState) -> Finding | None:
        scale = update.vitals.loss_scale
        earlier = (self._file and self._file.loss_scale) or self._last_scale
        if scale is None or update.scaler in self._settled_scalers or earlier == scale:
            return None
        was = f", and was {earlier:g}" if earlier else ""
        message = f"The resume did not restore the scaler: the loss scale starts at {scale:g}{was}."
        severity: kinds.Severity | None = None if earlier else "info"
        explanation = Explanation(kinds.RESUME_LOSS_SCALE, message, severity=severity)
        return Finding(explanation, "checkpoint", update.step, loaded.stack)

    def _report_fresh_optimizer(self, update: Update, stack: Stack) -> None:
        optimizer = update.optimizer
        is_stateless = isinstance(optimizer, torch.optim.SGD) and not any(
            group["momentum"] for group in optimizer.param_groups
        )
        # The file may have been for another model, such as a teacher.
        was_loaded = any(parameter in self._saved_dtypes for parameter in parameters_of(optimizer))
        if self._file and self._file.has_optimizer and was_loaded and not is_stateless:
            message = (
                "The weights were loaded from a checkpoint that has optimizer state, but "
                f"{type(optimizer).__name__} starts without it."
            )
            severity: kinds.Severity | None = None if self._file.is_ours else "info"
            explanation = Explanation(kinds.RESUME_WITHOUT_STATE, message, severity=severity)
            self.context.report(Finding(explanation, "checkpoint", update.step, stack))


def _float_dtypes(state: object) -> dict[str, torch.dtype]:
    items = state.items() if isinstance(state, Mapping) else ()
    return {
        str(key): value.dtype
        for key, value in items
        if isinstance(value, Tensor) and value.is_floating_point() and value.dim()
    }


def _loses_bits(saved: torch.dtype, now: torch.dtype) -> bool:
    return saved != now and saved.is_floating_point and now.is_floating_point and now.itemsize <= 2

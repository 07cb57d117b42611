"""Finds what a resume changed: dtypes, the optimizer's state, or the loss scale."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..core import kinds
from ..core.findings import Explanation, Finding, Phase
from ..observe.measure import dtype_name
from ..observe.optimizers import parameters_of
from ..observe.samples import evidence
from ..observe.source import script_stack
from ..observe.trained import blame_parameters
from ..step.step import Update
from ..step.verification import some_of
from .log import Loads, LogReader, OptimizerLoad, float_dtypes


class ResumeChecks(LogReader):
    part = "the checks after a resume"

    def unscale_failed(self, optimizer: Optimizer, scaler: Any) -> None:
        context, loads = self.context, self._log.loads or Loads()
        step = context.optimizers.steps_done - context.step.is_over
        finding = self._half_parameter_under_scaler(loads, optimizer, scaler, step)
        if finding and not context.findings.of_kind(finding.kind):
            context.findings.report(finding)

    def before_update(self, update: Update) -> None:
        log, optimizer, step = self._log, update.optimizer, update.step.number
        loads, self.is_active = log.loads_of.get(optimizer) or log.loads, bool(log.loads_of)
        if not (loads and update.is_sound):
            return
        if state := loads.state_of(optimizer):
            narrowed = (
                self._half_parameter_under_scaler(loads, optimizer, update.scaler, step)
                or self._narrowed_parameter(loads, update)
                or self._narrowed_state(state, update)
            )
            found = [narrowed, self._reset_scale(loads, state, update)]
        else:
            found = [_fresh_optimizer(loads, update)]
        for finding in filter(None, found):
            self.context.findings.report(finding)

    def _half_parameter_under_scaler(
        self, loads: Loads, optimizer: Optimizer, scaler: Any, step: int
    ) -> Finding | None:
        trained = ((p, p.grad) for p in parameters_of(optimizer) if p.grad is not None)
        half = next((p for p, gradient in trained if gradient.dtype == torch.float16), None)
        if half is None or scaler is None:
            return None
        label = self.context.models.label_of(half)
        message = f"{label.name} is float16, and GradScaler refuses to unscale float16 gradients."
        was_wider = loads.dtypes.get(half, half.dtype) != half.dtype
        if was_wider:
            message += f" It was saved in {dtype_name(loads.dtypes[half])}."
        phase: Phase = "checkpoint" if was_wider else "optimizer"
        stack = self._log.casts.get(half) or script_stack()
        explanation = Explanation(kinds.SCALER_FP16_PARAMETERS, message)
        return Finding(explanation, phase, step, stack, label, evidence=evidence(weight=half))

    def _narrowed_parameter(self, loads: Loads, update: Update) -> Finding | None:
        for parameter in parameters_of(update.optimizer):
            saved = loads.dtypes.get(parameter, parameter.dtype)
            if parameter.requires_grad and _loses_bits(saved, parameter.dtype):
                label = self.context.models.label_of(parameter)
                message = (
                    f"{label.name} was saved in {dtype_name(saved)}, and trains in "
                    f"{dtype_name(parameter.dtype)} since the resume."
                )
                stack = self._log.casts.get(parameter) or loads.weights[-1].stack
                explanation = Explanation(kinds.RESUME_DTYPE, message)
                step, shown = update.step.number, evidence(weight=parameter)
                return Finding(explanation, "checkpoint", step, stack, label, evidence=shown)
        return None

    def _narrowed_state(self, loaded: OptimizerLoad, update: Update) -> Finding | None:
        for parameter, saved in zip(parameters_of(update.optimizer), loaded.dtypes, strict=False):
            state = update.optimizer.state.get(parameter, {})
            held = float_dtypes(state)
            if keys := [key for key in saved if key in held and _loses_bits(saved[key], held[key])]:
                label = self.context.models.label_of(parameter)
                message = (
                    f"Loading cast the optimizer state of {label.name} ({', '.join(keys)}) from "
                    f"{dtype_name(saved[keys[0]])} to {dtype_name(held[keys[0]])}."
                )
                explanation = Explanation(kinds.RESUME_STATE_DTYPE, message)
                step, op = update.step.number, "load_state_dict"
                shown = evidence(**{key: state[key] for key in keys})
                return Finding(explanation, "checkpoint", step, loaded.stack, label, op, shown)
        return None

    def _reset_scale(self, loads: Loads, loaded: OptimizerLoad, update: Update) -> Finding | None:
        scale = update.vitals.loss_scale
        saved = (file.loss_scale for file in reversed(loads.files) if file.loss_scale)
        earlier = next(saved, self._log.last_scale)
        if scale is None or update.scaler is None or earlier == scale:
            return None
        if update.scaler in self._log.settled_scalers:
            return None
        was = f", and was {earlier:g}" if earlier else ""
        message = f"The resume did not restore the scaler: the loss scale starts at {scale:g}{was}."
        severity: kinds.Severity | None = None if earlier else "info"
        explanation = Explanation(kinds.RESUME_LOSS_SCALE, message, severity=severity)
        return Finding(explanation, "checkpoint", update.step.number, loaded.stack)


def against_policy(
    loads: Loads, policy: str, weights: dict[str, Tensor], step: int
) -> Finding | None:
    """Checks the dtype that `--checkpoint-dtype` asks for.

    Step 0 is exempt, because a run may start from weights that were published in any dtype.
    """
    loaded = {
        name: dtype_name(loads.dtypes[it]) for name, it in weights.items() if it in loads.dtypes
    }
    names = [name for name, dtype in loaded.items() if dtype != policy]
    stated = (file.stated_step for file in reversed(loads.files) if file.stated_step is not None)
    saved_at = step or next(stated, None)
    if not names or (saved_at == 0 and not loads.has_optimizer_state):
        return None
    found = " and ".join(dict.fromkeys(loaded[name] for name in names))
    is_known = bool(saved_at) or loads.has_optimizer_state
    when = "Past step 0" if is_known else "Unless this checkpoint is from step 0"
    message = f"{when}, the weights must be {policy}, but {some_of(names)} came as {found}."
    explanation = Explanation(kinds.DTYPE_POLICY, message, None, None if is_known else "warning")
    return blame_parameters(names, Finding(explanation, "checkpoint", step, loads.stack))


def _fresh_optimizer(loads: Loads, update: Update) -> Finding | None:
    optimizer = update.optimizer
    file = next((file for file in reversed(loads.files) if file.has_optimizer_state), None)
    is_stateless = isinstance(optimizer, torch.optim.SGD) and not any(
        group["momentum"] for group in optimizer.param_groups
    )
    if file is None or optimizer.state or is_stateless:
        return None
    if not any(parameter in loads.dtypes for parameter in parameters_of(optimizer)):
        return None  # The file was for another model, such as a teacher.
    message = (
        "The weights were loaded from a checkpoint that has optimizer state, but "
        f"{type(optimizer).__name__} starts without it."
    )
    severity: kinds.Severity | None = None if file.is_own else "info"
    explanation = Explanation(kinds.RESUME_WITHOUT_STATE, message, severity=severity)
    return Finding(explanation, "checkpoint", update.step.number, loads.weights[-1].stack)


def _loses_bits(saved: torch.dtype, now: torch.dtype) -> bool:
    return saved != now and saved.is_floating_point and now.is_floating_point and now.itemsize <= 2

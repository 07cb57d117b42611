"""The only ways in which the probe changes a run. Each is the user's command, and is recorded."""

import contextlib
import inspect
import itertools
import os
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..core.gaps import STEPS
from ..core.log import Json
from ..core.torch_internals import SCALER
from ..link.refusal import Refusal
from ..observe.measure import dtype_name
from ..observe.models import is_sharded
from ..observe.optimizers import is_unscaled, parameters_of
from ..step.context import Context
from ..step.listener import Listener
from ..step.step import Step, Update
from .inspection import Inspection
from .names import reference, title, titles
from .promotion import Precision, Promotions, described
from .sites import is_compiled

_SCALES = (2.0**-24, 2.0**64)


class Actions(Listener):
    part = STEPS
    starts_active = False  # until the user asks for a skip or a scale

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.promotions = Promotions()
        self._skipped_step: int | None = None
        self._hidden_gradients: list[tuple[Tensor, Tensor]] = []
        self._next_scale: tuple[Any, float] | None = None

    def record(self, action: str, update: Update, message: str, **fields: Any) -> Json:
        step = update.step.number
        self.context.log.emit("action", action=action, step=step, message=message, **fields)
        return {"message": message}

    # Skipping an update

    def skip(self, update: Update) -> Json:
        if isinstance(update.optimizer, torch.optim.LBFGS):
            raise Refusal("unsupported", "L-BFGS computes its gradients again, so it cannot skip.")
        _need_scaler_state(update)
        self._skipped_step, self.is_active = update.step.number, True
        return self.record("skip", update, f"Skipping the update of step {update.step.number}.")

    def skips(self, step: int) -> bool:
        return step == self._skipped_step

    def update_judged(self, update: Update) -> None:
        """Skips the update by hiding the gradients, which also skips momentum and weight decay."""
        if self._skipped_step is None:
            return
        if not self.skips(update.step.number):
            self._skipped_step = None  # a rollback may bring that step again
            return
        if update.scaler and not is_unscaled(update.scaler, update.optimizer):
            update.scaler.unscale_(update.optimizer)  # `step` asserts that gradients were checked
        for parameter in parameters_of(update.optimizer):
            if parameter.grad is not None:
                self._hidden_gradients.append((parameter, parameter.grad))
                parameter.grad = None

    def after_update(self, update: Update) -> None:
        """Puts the hidden gradients back, since the script may go on to log them."""
        while self._hidden_gradients:
            parameter, gradient = self._hidden_gradients.pop()
            parameter.grad = gradient

    # The loss scale

    def set_scale(self, update: Update, scale: object) -> Json:
        if update.scaler is None:
            raise Refusal("no-scaler", "This update has no GradScaler, so it has no loss scale.")
        _need_scaler_state(update)
        if not (isinstance(scale, int | float) and _SCALES[0] <= scale <= _SCALES[1]):
            raise Refusal("invalid-params", "The loss scale must be from 2^-24 to 2^64.")
        self._next_scale, self.is_active = (update.scaler, float(scale)), True
        message = f"The loss scale is {scale:.12g} from the next step."
        return self.record("scale", update, message, lossScale=scale)

    def step_begins(self, step: Step) -> None:
        """Applies a new loss scale. Any sooner, it would be used to unscale the old gradients."""
        if self._next_scale and not self._next_scale[0]._per_optimizer_states:
            (scaler, scale), self._next_scale = self._next_scale, None
            scaler._scale.fill_(scale)
            scaler._growth_tracker.zero_()

    # Higher precision

    def promote(self, step: Inspection, layers: list[Module], dtype: torch.dtype) -> Json:
        models = self.context.models
        for layer in layers:
            if is_compiled(layer, models):
                message = f"{title(layer, models)} runs compiled, which fixes its dtypes."
                raise Refusal("compiled", f"{message} Change the source, and resume.")
        chosen = dict.fromkeys(layers, Precision(dtype))
        self._check_in_replay(step, chosen)
        self.promotions.set({**self.promotions.chosen, **chosen})
        name = dtype_name(dtype)
        message = f"Keeping {titles(layers, models)} in {name} from now on."
        changed = [reference(layer, models) for layer in layers]
        return self.record("promote", step.update, message, layers=changed, dtype=name)

    def demote(self, update: Update, layers: list[Module]) -> Json:
        chosen = self.promotions.chosen
        found = [part for layer in layers for part in layer.modules() if part in chosen]
        if not found:
            raise Refusal("not-promoted", "None of these layers is kept in higher precision.")
        self.promotions.set({layer: it for layer, it in chosen.items() if layer not in found})
        message = f"Running {titles(found, self.context.models)} as the script says again."
        changed = [reference(layer, self.context.models) for layer in found]
        return self.record("demote", update, message, layers=changed)

    def _check_in_replay(self, step: Inspection, chosen: dict[Module, Precision]) -> None:
        """Replays with the new dtypes first, so that an error from them cannot end the job."""
        for call in {id(call.module): call for call in step.roots}.values():
            with step.context.replayer.promoting(described(chosen, step.models)):
                attempt = step.context.replayer.attempt(call, "small")
            failure = call.error or call.failure
            if attempt is None and step.context.replayer.attempt(call, "small") is not None:
                message = f"The model cannot run like that: {failure}."
                raise Refusal("cannot-promote", f"{message} Try the layer around it.")

    # A checkpoint

    def save(self, update: Update, path: object) -> Json:
        models = dict(self.context.models.items())
        has_dtensors = any(hasattr(it, "device_mesh") for _, it in self.context.models.tensors())
        if has_dtensors or any(map(is_sharded, models.values())):
            message = "The model is sharded, and gathering it takes every rank."
            raise Refusal("unsupported", f"{message} Use the script's own checkpoints.")
        optimizers = self.context.optimizers.built()
        # One rank's share of the state would load without an error, and corrupt the resumed run.
        is_zero = any(hasattr(optimizer, "consolidate_state_dict") for optimizer in optimizers)
        is_whole = not (update.made_by or is_zero)
        state = {
            "step": update.step.number,
            **_one_or_many("model", {name: it.state_dict() for name, it in models.items()}),
            **(_one_or_many("optimizer", _states_by_class(optimizers)) if is_whole else {}),
            **({"scaler": update.scaler.state_dict()} if update.scaler else {}),
        }
        given = (
            os.path.expanduser(path) if isinstance(path, str) else _free_path(update.step.number)
        )
        target = os.path.abspath(given)
        _write(state, target)
        self.context.log.emit("checkpoint", action="save", path=target, step=update.step.number)
        caveat = "" if is_whole else ", without the optimizer's state, which ranks hold in shares"
        return self.record("save", update, f"Saved {target}{caveat}.", path=target)


def _need_scaler_state(update: Update) -> None:
    if update.scaler and SCALER.missing:
        raise Refusal("unsupported", f"The scaler cannot be changed. {SCALER.absence}")


def _one_or_many(key: str, states: dict[str, Any]) -> dict[str, Any]:
    return {key: next(iter(states.values()))} if len(states) == 1 else {f"{key}s": states}


def _states_by_class(optimizers: list[torch.optim.Optimizer]) -> dict[str, Any]:
    """Returns each optimizer's state, bypassing overrides that may wait for other ranks."""
    states: dict[str, Any] = {}
    for optimizer in optimizers:
        name = type(optimizer).__name__
        key = f"{name} {len(states) + 1}" if name in states else name
        states[key] = torch.optim.Optimizer.state_dict(optimizer)
    return states


def _free_path(step: int) -> str:
    suffixes = itertools.chain([""], (f"-{n}" for n in itertools.count(2)))
    paths = (os.path.join("checkpoints", f"ulpscope-step-{step}{it}.pt") for it in suffixes)
    return next(path for path in paths if not os.path.exists(path))


def _write(state: Json, path: str) -> None:
    is_ours = False
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "xb") as file:
            is_ours = True
            inspect.unwrap(torch.save)(state, file)  # the probe's own save is no checkpoint event
    except Exception as error:
        if is_ours:
            with contextlib.suppress(OSError):
                os.remove(path)
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise Refusal(
            "cannot-save", f"Could not write {path} ({cause}). Give another path."
        ) from None

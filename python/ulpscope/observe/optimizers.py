"""The optimizers and the scaler: which step this is, and what a gradient is multiplied by."""

import math
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..core.frameworks import IN_USE
from ..core.torch_internals import SCALER
from .shards import local_shard


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    weights: list[Tensor] = []
    for group in optimizer.param_groups:
        weights += group["params"]
    return weights


def each_once(weights: list[Tensor]) -> list[Tensor]:
    """Drops repeats, as of a tied weight where two modules' parameters were joined."""
    return list(dict(zip(map(id, weights), weights, strict=True)).values())


def first_parameter(optimizer: Optimizer) -> Tensor | None:
    for group in optimizer.param_groups:
        weights: list[Tensor] = group["params"]
        for weight in weights:
            return weight
    return None


def gradient_of(weight: Tensor) -> Tensor | None:
    """Returns its `grad`, or else the `main_grad` in which some trainers add up gradients."""
    gradient = weight.grad
    return getattr(weight, "main_grad", None) if gradient is None else gradient


def gradients_of(weights: list[Tensor]) -> list[Tensor]:
    found = [it for weight in weights if (it := weight.grad) is not None]
    return found or [it for it in map(gradient_of, weights) if it is not None]


def train_any(optimizers: list[Optimizer], module: torch.nn.Module) -> bool:
    trained = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
    return not trained.isdisjoint(map(id, module.parameters()))


def is_plain(optimizer: Callable[..., Any]) -> bool:
    """Returns whether an optimizer's class or `step` rounds to nearest, and keeps no remainder."""
    return any(optimizer.__module__.startswith(it.plain_optimizers) for it in IN_USE)


def innermost(optimizer: Any) -> Optimizer:
    """Returns the optimizer that holds the state, which frameworks often wrap."""
    while isinstance(inner := vars(optimizer).get("optimizer"), Optimizer):
        optimizer = inner
    return optimizer  # type: ignore[no-any-return]


def is_dry_run(optimizer: Optimizer) -> bool:
    """Returns whether it steps over meta or fake tensors, as memory estimators do."""
    shards = map(local_shard, parameters_of(optimizer))
    empty = (shard.is_meta or type(shard).__name__ == "FakeTensor" for shard in shards)
    return next(empty, False) and all(empty)


class Optimizers:
    def __init__(self) -> None:
        self.steps_done = 0  # includes a step whose update has begun
        self.steps_finished = 0  # the same, less one that still waits for another optimizer
        self.has_stepped = False
        self._lately_in_a_step: deque[int] = deque([1], maxlen=2)
        self.known: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.are_several = False  # as of the last one added
        self._built_since_step: list[weakref.ref[Optimizer]] = []
        self._in_this_step: list[weakref.ref[Optimizer]] = []
        self._owners: dict[int, Optimizer] | None = None
        self._scaler: Any = None
        self.loss_scale = 1.0

    def add(self, optimizer: Optimizer, *, just_built: bool = False) -> None:
        self.known.add(optimizer)
        self.are_several = len(self.known) > 1
        if just_built:
            alive = [it for it in self._built_since_step if it() is not None]
            self._built_since_step = [*alive, weakref.ref(optimizer)]

    def built(self) -> list[Optimizer]:
        """Returns the fully constructed optimizers. Those with the most state come last."""
        built = [optimizer for optimizer in self.known if hasattr(optimizer, "param_groups")]
        return sorted(built, key=lambda optimizer: len(optimizer.state))

    def go_on_from(self, step: int) -> None:
        self.steps_done = self.steps_finished = step
        self._in_this_step = []

    def still_to_step(self, optimizers: list[Optimizer]) -> list[Optimizer]:
        """Leaves out those that have made their update of an unfinished step."""
        is_unfinished = self.steps_finished < self.steps_done
        stepped = set().union(*map(_weight_ids, self._in_this_step if is_unfinished else ()))
        waiting = [it for it in optimizers if stepped.isdisjoint(map(id, parameters_of(it)))]
        return waiting or optimizers

    def count_step(self, optimizer: Optimizer) -> tuple[int, int]:
        """The step's number, and which of that step's optimizers this is.

        Optimizers over different parameters share a step, as a GAN's two do. One that was just
        built, as after a resume, starts the next.
        """
        self.has_stepped = True
        own = weakref.ref(optimizer)
        is_known = own in self._in_this_step
        repeats = is_known or any(_overlap(own, it) for it in self._in_this_step)
        if repeats or not self._in_this_step or own in self._built_since_step:
            if self._in_this_step:
                self._lately_in_a_step.append(len(self._in_this_step))
            self._in_this_step = []
            self._built_since_step.clear()
            self.steps_done += 1
        self._in_this_step.append(own)
        if not is_known:
            self.add(optimizer)
        count = len(self._in_this_step)
        self.steps_finished = self.steps_done - (count < min(self._lately_in_a_step))
        return self.steps_done - 1, count - 1

    def begin(self, scaler: Any, scale: float | None) -> None:
        """Begins an update. `gradient_scale` and `state_of` are valid until `end`."""
        self._scaler, self.loss_scale = scaler, 1.0 if scale is None else scale

    def end(self) -> None:
        self._owners = self._scaler = None

    def gradient_scale(self, parameter: Tensor) -> float:
        """The loss scale that is still in this parameter's gradient; NaN if that is unknown."""
        if self._scaler is None:
            return 1.0
        owner = self._owner_of(parameter)
        if owner is None or SCALER.missing:
            return math.nan
        return 1.0 if is_unscaled(self._scaler, owner) else self.loss_scale

    def state_of(self, parameter: Tensor) -> dict[str, Tensor]:
        owner = self._owner_of(parameter)
        # `state` is a defaultdict, so only `get` leaves it as it was. ZeroRedundancyOptimizer
        # puts None there for what another rank holds.
        state = (owner and owner.state.get(parameter)) or {}
        # bitsandbytes' paged state is in unified memory, which a read would pull to the host.
        return {
            str(key): value
            for key, value in state.items()
            if isinstance(value, Tensor) and not getattr(value, "is_paged", False)
        }

    def _owner_of(self, parameter: Tensor) -> Optimizer | None:
        if self._owners is None:
            self._owners = {id(p): o for o in self.built() for p in parameters_of(o)}
        return self._owners.get(id(parameter))


def _weight_ids(reference: weakref.ref[Optimizer]) -> set[int]:
    optimizer = reference()
    return set() if optimizer is None else set(map(id, parameters_of(optimizer)))


def _overlap(first: weakref.ref[Optimizer], second: weakref.ref[Optimizer]) -> bool:
    """Returns whether they share a weight. One that is empty or gone counts as sharing."""
    own, other = _weight_ids(first), _weight_ids(second)
    return not (own and other and own.isdisjoint(other))


def scale_of(scaler: Any) -> Tensor:
    """Returns the loss scale as a tensor on its device, since `get_scale` would sync."""
    scale: Tensor | None = None if SCALER.missing else scaler._scale
    return torch.tensor(scaler.get_scale(), device="cpu") if scale is None else scale


def is_unscaled(scaler: Any, optimizer: Optimizer) -> bool:
    """Returns whether `unscale_` has run for the optimizer on this step."""
    state = None if SCALER.missing else scaler._per_optimizer_states.get(id(optimizer))
    return state is not None and state["stage"].name != "READY"


def checked_flags(scaler: Any, optimizer: Optimizer) -> list[Tensor]:
    """What the scaler has found so far. For a fused optimizer it checks without unscaling."""
    state = None if SCALER.missing else scaler._per_optimizer_states.get(id(optimizer))
    return list(state["found_inf_per_device"].values()) if state else []


def has_unscaled_any(scaler: Any) -> bool:
    """Returns whether `unscale_` has run. True if unknown, so that clipping is not blamed."""
    if SCALER.missing:
        return True
    return any(state["stage"].name != "READY" for state in scaler._per_optimizer_states.values())

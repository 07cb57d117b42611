"""Names the tensors that models and optimizers keep."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from ..core.frames import Frame
from ..observe.models import Models
from ..observe.optimizers import is_plain as is_plain_optimizer
from .calls import is_plain
from .state import Namer


class Owner(NamedTuple):
    label: Frame | None
    is_judged: bool = True


def named_weights(models: Models, optimizers: list[Optimizer]) -> list[tuple[str, Tensor]]:
    """A master copy belongs to no model, and is named by its position."""
    labels = {id(tensor): label.name for label, tensor in models.tensors()}
    weights = {id(weight): weight for _, _, weight in _weights(optimizers)}
    return [
        (labels.get(key, f"the optimizer's weight {position}"), weight)
        for position, (key, weight) in enumerate(weights.items())
    ]


class Namers:
    def __init__(self) -> None:
        self._rates: dict[int, tuple[float, float]] = {}  # by group: the latest and the highest

    def now(self, models: Models, optimizers: list[Optimizer]) -> Namer:
        known: dict[tuple[int, int], tuple[str, str, Any]] = {}
        storages = []  # They are kept alive, so that their ids stay theirs.

        def add(tensor: object, name: str, role: str, owner: Owner) -> None:
            if isinstance(tensor, Tensor) and is_plain(tensor):
                storages.append(tensor.untyped_storage())
                known[id(storages[-1]), int(tensor.storage_offset())] = name, role, owner

        labels = {}
        for label, tensor in models.tensors():
            labels[id(tensor)] = label
            add(tensor, label.name, "buffer", Owner(label))
            add(tensor.grad if tensor.is_leaf else None, label.name, "gradient", Owner(label))
        steady = {id(it): self._is_steady(it) for o in optimizers for it in o.param_groups}
        for optimizer, group, weight in _weights(optimizers):
            owner = labels.get(id(weight))
            name = owner.name if owner else "a weight"
            has_rule = is_plain_optimizer(
                type(optimizer).step
            )  # The check for lost updates has it.
            add(weight, name, "weight", Owner(owner, steady[id(group)] and not has_rule))
            add(weight.grad, name, "gradient", Owner(owner))
            state = optimizer.state.get(weight)
            for key, tensor in state.items() if isinstance(state, dict) else ():
                add(tensor, f"the optimizer's {key} for {name}", "optimizer state", Owner(owner))
        return lambda storage, offset: known.get((id(storage), offset)) if storages else None

    def _is_steady(self, group: dict[str, Any]) -> bool:
        """Updates are small on purpose during a warm-up, and late in a decay."""
        rate = group.get("lr")
        rate = float(rate) if isinstance(rate, float | int | Tensor) else 1.0
        last, peak = self._rates.get(id(group), (0.0, 0.0))
        self._rates[id(group)] = rate, max(rate, peak)
        return peak / 2 <= rate <= last


def _weights(optimizers: list[Optimizer]) -> Iterator[tuple[Optimizer, dict[str, Any], Tensor]]:
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            yield from zip(itertools.repeat(optimizer), itertools.repeat(group), group["params"])

"""The tensors that are fingerprinted, under names that mean the same in another process."""

from __future__ import annotations

from collections.abc import Iterable

from torch import Tensor

from ..observe.optimizers import Optimizers
from ..observe.source import Frame

_SEPARATOR = "\t"


def weights_named(trained: Iterable[tuple[Frame, Tensor]]) -> dict[str, Tensor]:
    return {f"{label.model}{_SEPARATOR}{label.name}": tensor for label, tensor in trained}


def state_named(weights: dict[str, Tensor], optimizers: Optimizers) -> dict[str, Tensor]:
    states = {id(p): state for o in optimizers.built() for p, state in o.state.items() if state}
    return {
        f"{name}{_SEPARATOR}{key}": value
        for name, weight in weights.items()
        if isinstance(state := states.get(id(weight)), dict)
        for key, value in state.items()
        if isinstance(value, Tensor)
    }


def parameter_of(name: str) -> Frame:
    model, path, *_ = name.split(_SEPARATOR)
    return Frame(path, model=model, module=path)


def spoken(name: str) -> str:
    """As in `head.weight`, or `head.weight's exp_avg`."""
    return "'s ".join(name.split(_SEPARATOR)[1:])


def other_parameters(names: list[str]) -> list[str]:
    return list({parameter_of(name).name: None for name in names})[1:]

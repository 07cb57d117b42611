"""Keeps the attributes that a model's forward changes, so that a replay starts as the call did.

Copying every attribute on every step would be slow. So some calls are compared before and after,
to learn which attributes change, and only those are kept on the calls that follow.
"""

import contextlib
from collections import defaultdict

import torch
from torch import Tensor
from torch.nn import Module

from ..observe.measure import unseen
from ..observe.models import LayerStates
from .kept_inputs import may_keep
from .provenance import storage_of

_SCALARS = (int, float, bool, str, type(None))
_MAX_ITEMS = 64  # of a list or a tuple

# By a layer's id: the earlier value of each of its changing attributes.
Attributes = dict[int, dict[str, object]]


class ChangingAttributes:
    """The attributes of one model's layers that its calls have been seen to change."""

    def __init__(self) -> None:
        self._names: dict[int, tuple[Module, set[str]]] = {}  # by id, with a weak proxy
        self._before: list[tuple[int, Module, dict[str, int]]] = []

    def start_learning(self, states: LayerStates) -> None:
        layers = zip(states.ids, states.layers, strict=True)
        self._before = [(key, layer, _value_ids(layer)) for key, layer in layers]

    def finish_learning(self) -> None:
        before, self._before = self._before, []
        for key, layer, earlier in before:
            with contextlib.suppress(ReferenceError):
                if changed := _value_ids(layer).items() - earlier.items():
                    self._names.setdefault(key, (layer, set()))[1].update(dict(changed))

    def read(self, device: torch.device) -> Attributes:
        """Returns the present values, without those that are too large to keep for a step."""
        found: Attributes = defaultdict(dict)
        total = 0
        for key, (layer, names) in self._names.items():
            with contextlib.suppress(ReferenceError), unseen():
                for name in names & vars(layer).keys():
                    value = vars(layer)[name]
                    is_list = type(value) in (list, tuple) and len(value) <= _MAX_ITEMS
                    items = value if is_list else [value]
                    storages = (storage_of(it) for it in items if type(it) is Tensor)
                    size = sum(it.nbytes() for it in storages if it is not None)
                    is_plain = set(map(type, items)) <= {Tensor, *_SCALARS}
                    if is_plain and may_keep(total + size, device):
                        total += size
                        kept = [it.detach() if type(it) is Tensor else it for it in items]
                        found[key][name] = type(value)(kept) if is_list else kept[0]
        return found


def _value_ids(layer: Module) -> dict[str, int]:
    return {name: id(value) for name, value in vars(layer).items()}

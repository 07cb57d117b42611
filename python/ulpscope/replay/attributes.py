"""Keeps the attributes that a model's forward changes, so that a replay starts as the call did.

Copying every attribute on every step would be slow. So some calls are compared before and after,
to learn which attributes change, and only those are kept on the calls that follow.
"""

import contextlib
from collections import defaultdict, deque
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import Module

from ..observe.measure import unseen
from ..observe.models import LayerList
from .kept_inputs import may_keep
from .model_call import ModelCall
from .provenance import storage_of

_SCALARS = (int, float, bool, str, type(None))
_MAX_ITEMS = 64  # of a list or a tuple


class ChangingAttributes:
    """The attributes of one model's layers that its calls have been seen to change."""

    def __init__(self) -> None:
        self._names: dict[int, tuple[Module, set[str]]] = {}  # by id, with a weak proxy
        self._switches_modes = False
        self._modes: deque[tuple[LayerList, Mapping[int, bool]]] = deque(maxlen=4)
        self._before: list[tuple[int, Module, dict[str, int]]] = []

    def call_begins(self, call: ModelCall, layers: LayerList, *, learns: bool) -> None:
        if self._names:
            call.attributes = self._read(call.device)
        if learns or self._switches_modes:
            call.modes = layers.modes()
        if learns:
            self._before = [(key, it, _value_ids(it)) for key, it in layers.by_id.items()]
            self._modes.append((layers, call.modes))

    def compare_modes(self) -> None:
        """Learns, at the update, whether the script has called `train` or `eval` since a call."""
        while self._modes:
            layers, modes = self._modes.pop()
            self._switches_modes |= layers.modes() != modes

    def finish_learning(self) -> None:
        before, self._before = self._before, []
        for key, layer, earlier in before:
            with contextlib.suppress(ReferenceError):
                if changed := _value_ids(layer).items() - earlier.items():
                    self._names.setdefault(key, (layer, set()))[1].update(dict(changed))

    def _read(self, device: torch.device) -> dict[int, dict[str, object]]:
        """Returns the present values, without those that are too large to keep for a step."""
        found: dict[int, dict[str, object]] = defaultdict(dict)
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

"""Copies of the Python objects that a replay may change: counters, caches, lists of outputs."""

from __future__ import annotations

import collections
import copy
from typing import Any

from torch.nn import Module

_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict)
_SEQUENCES = (list, collections.deque)
_MAX_DEPTH = 4
_MAX_ITEMS = 256  # the items of a longer container are data


class Scratch:
    """Tensors and modules are not copied, and an object met twice is copied once."""

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}

    def copy(self, value: Any, depth: int = _MAX_DEPTH) -> Any:
        if id(value) in self._copies or depth == 0:
            return self._copies.get(id(value), value)
        if type(value) in (*_MAPPINGS, *_SEQUENCES, set):
            twin = self._copies[id(value)] = copy.copy(value)
            if type(value) is not set and len(value) <= _MAX_ITEMS:
                for key in list(twin) if type(value) in _MAPPINGS else range(len(twin)):
                    twin[key] = self.copy(twin[key], depth - 1)
            return twin
        if not _is_plain_object(value):
            return value
        twin = self._copies[id(value)] = object.__new__(type(value))
        vars(twin).update(self.attributes(value, depth - 1))
        return twin

    def attributes(self, owner: object, depth: int = _MAX_DEPTH) -> dict[str, Any]:
        return {name: self.copy(value, depth) for name, value in list(vars(owner).items())}


def _is_plain_object(value: object) -> bool:
    """All of its state is in its `__dict__`, and dropping a copy closes nothing."""
    cls = type(value)
    return (
        cls.__new__ is object.__new__
        and cls.__dictoffset__ != 0
        and not issubclass(cls, Module)
        and not hasattr(cls, "__del__")
        and not any(vars(base).get("__slots__") for base in cls.__mro__)
        and bool(vars(value))
    )

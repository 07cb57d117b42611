"""Tensors inside the lists, dicts and records that modules take and return."""

import dataclasses
import gc
from collections.abc import Iterator, Mapping
from types import ModuleType

import torch
from torch import Tensor

_SCALARS = {int, float, bool, str, type(None)}
_MAX_DEPTH = 4
_MAX_ITEMS = 256  # a longer list is data, such as token ids, and not worth a walk on every step


def tensors_in(value: object, depth: int = _MAX_DEPTH) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    found = []
    for item in _children(value) if depth else ():
        if isinstance(item, Tensor):
            found.append(item)
        elif type(item) not in _SCALARS:
            found += tensors_in(item, depth - 1)
    return found


def held_tensors(value: object, depth: int = _MAX_DEPTH) -> Iterator[Tensor]:
    """As `tensors_in`, but inside objects of any class too, such as a batch or a KV cache."""
    if isinstance(value, Tensor):
        yield value
    elif depth and not (callable(value) or isinstance(value, str | ModuleType)):
        # The garbage collector knows an object's attributes and slots, and runs none of its code.
        parts = gc.get_referents(value)
        for part in parts[:_MAX_ITEMS]:
            yield from held_tensors(part, depth - (type(part) is not dict or type(value) is dict))


def floats_in(value: object) -> list[Tensor]:
    found = []
    for tensor in tensors_in(value):
        if tensor.is_floating_point() or tensor.is_complex():
            found.append(tensor)
    return found


def _children(value: object) -> list[object] | tuple[object, ...]:
    if isinstance(value, (list, tuple)):
        return value[:_MAX_ITEMS]
    if isinstance(value, (dict, Mapping)):
        return list(value.values())[:_MAX_ITEMS]
    if dataclasses.is_dataclass(value) or isinstance(value, torch.distributions.Distribution):
        return list(getattr(value, "__dict__", {}).values())
    return ()


def numbered(stem: str, index: int) -> str:
    """`input`, `input.1`, `input.2`."""
    return f"{stem}.{index}" if index else stem

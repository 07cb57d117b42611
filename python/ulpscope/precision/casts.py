"""Remembers the float32 buffers that a cast of a whole model rounded, and the line of the cast."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.utils.weak import WeakIdKeyDictionary

from ..observe.measure import unseen
from .calls import is_plain
from .places import Places
from .tape import Line, is_narrow

_MAX_BYTES = 1 << 20  # of all the originals, which are kept on the host


class Original(NamedTuple):
    values: Tensor
    line: Line
    name: str


class Casts:
    def __init__(self) -> None:
        self._originals = WeakIdKeyDictionary()  # for each layer, by the name of the buffer

    def before(self, model: Module) -> Callable[[], None]:
        """Call this before `model.to(...)` or `model.half()`, and what it returns afterwards."""
        with unseen():
            room = _MAX_BYTES - sum(
                it.values.nbytes for kept in self._originals.values() for it in kept.values()
            )
            buffers = [
                (layer, name, table.detach())
                for layer in model.modules()
                for name, table in _tables(layer).items()
                if table.dtype == torch.float32 and is_plain(table)
            ]
            small = []
            for entry in sorted(buffers, key=lambda entry: entry[2].nbytes):
                if (room := room - entry[2].nbytes) >= 0:
                    small.append(entry)

        def after() -> None:
            line = Places(lambda _: None).here().line
            with unseen():
                for layer, name, old in small:
                    if (new := _tables(layer).get(name)) is not None and is_narrow(new.dtype):
                        original = Original(old.detach().to("cpu", copy=True), line, name)
                        self._originals.setdefault(layer, {})[name] = original

        return after

    def rounded(self) -> list[tuple[Module, Tensor, Original]]:
        """The buffers that lost something to the cast and have not changed since."""
        found = []
        for layer, originals in list(self._originals.items()):
            for name, original in list(originals.items()):
                now = _tables(layer).get(name)
                if now is not None and is_plain(now) and _is_rounding_of(now, original.values):
                    found.append((layer, now, original))
                else:
                    del originals[name]
        return found


def _tables(layer: Module) -> dict[str, Tensor]:
    """Its buffers, and its frozen vectors if it has no matrix that they would be the bias of."""
    tables = {name: it for name, it in layer._buffers.items() if it is not None}
    own = {name: it for name, it in layer._parameters.items() if it is not None}
    if all(type(it) is Parameter and it.dim() <= 1 for it in own.values()):
        tables.update({name: it for name, it in own.items() if not it.requires_grad})
    return tables


def _is_rounding_of(buffer: Tensor, original: Tensor) -> bool:
    """It may have been cast back to float32, which does not restore what it lost."""
    if buffer.shape != original.shape or not buffer.is_contiguous():
        return False
    now = buffer.detach().cpu().float()
    formats = (torch.bfloat16, torch.float16)
    is_rounded = any(torch.equal(now, original.to(dtype).float()) for dtype in formats)
    return is_rounded and not torch.equal(now, original)

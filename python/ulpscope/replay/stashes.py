"""Moves the tensors that custom autograd functions keep as `ctx.name` to a file, until backward.

Unlike those of `save_for_backward`, they pass through no hook of autograd's.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..core.torch_internals import has_ended_forward, storage_users
from ..observe.measure import unseen
from .memory_limit import Layout, MemoryLimit, Saved, is_plain


class Stashes:
    def __init__(self, limit: MemoryLimit, is_fresh: Callable[[Tensor], bool]) -> None:
        self._limit = limit
        self._is_fresh = is_fresh
        self.contexts: weakref.WeakSet[Any] = weakref.WeakSet()  # that may still hold such tensors

    def file_all(self) -> None:
        for context in list(filter(has_ended_forward, self.contexts)):
            attributes = vars(context)
            with unseen():
                names = [name for name in attributes if self._is_intermediate(attributes[name])]
                # One that other code still holds may be written, and would not be freed anyway.
                shared = [name for name in names if _is_shared(attributes, name)]
            for name in names:
                if name not in shared:
                    self._file(context, name)
            if not shared:
                self.contexts.discard(context)

    def _is_intermediate(self, value: object) -> bool:
        """A copy would lack the graph of a tensor that has one, and the writes to a view's base."""
        if type(value) is not Tensor or value.requires_grad or value._base is not None:
            return False
        return is_plain(value) and not vars(value) and self._is_fresh(value)

    def _file(self, context: Any, name: str) -> None:
        attributes = vars(context)
        saved, layout = Saved(attributes[name]), Layout.of(attributes[name])
        saved.extent = self._limit.write(saved.bytes)
        if saved.extent:
            self._limit.drop(saved)
            del attributes[name]
            load = functools.partial(_load, attributes, name, self._limit, saved, layout)
            context.register_prehook(load)
            context.register_hook(functools.partial(_forget, attributes, name))


def _is_shared(attributes: dict[str, Any], name: str) -> bool:
    if _references(attributes, name) > _ONE_HOLDER:
        return True
    storage = attributes[name].untyped_storage()
    return storage_users(storage._cdata) > 2  # the tensor, and `storage`


def _references(attributes: dict[str, Any], name: str) -> int:
    return sys.getrefcount(attributes[name])


_ONE_HOLDER = _references({"": object()}, "")


def _load(
    attributes: dict[str, Any],
    name: str,
    limit: MemoryLimit,
    saved: Saved,
    layout: Layout,
    _gradients: object,
) -> None:
    attributes[name] = layout.on(limit.load(saved))


def _forget(attributes: dict[str, Any], name: str, *_gradients: object) -> None:
    attributes.pop(name, None)

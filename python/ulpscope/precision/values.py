"""Maps live tensors to the tape's values, by their storage. It keeps no activation alive."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ..core.torch_internals import version_of
from .store import Abandoned, Held, Store
from .tape import Ref, Value


def real_view(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor


def _span(tensor: Tensor) -> tuple[int, int]:
    """The offset of its first element, and the number of elements from there to its last."""
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int(tensor.storage_offset()), reach + 1 if tensor.numel() else 0


def _ref(value: Value, tensor: Tensor, flows: bool = False) -> Ref:
    real = real_view(tensor)
    offset = int(real.storage_offset()) - value.start if real.numel() else 0
    return Ref(value, tuple(real.shape), real.stride(), offset, flows, tensor.is_complex())


class Values:
    def __init__(self, store: Store) -> None:
        self._store = store
        # A storage has several values if it is a flat buffer, of which each weight is a part.
        # It is no WeakKeyDictionary, whose callbacks a replay takes for the script's and undoes.
        self._by_storage: dict[int, tuple[weakref.ref[Any], list[Value]]] = {}
        # Weights are too large to copy, so the tape refers to them. Each has its version here.
        self._borrowed: dict[Value, int | None] = {}
        self._adopted: set[Value] = set()
        self.weights: dict[Value, tuple[weakref.ref[Tensor], Ref]] = {}  # those that are trained

    def find(self, tensor: Tensor) -> Value | None:
        known = self._of(tensor.untyped_storage())
        if not known:
            return None
        real = real_view(tensor)
        start, size = _span(real)
        for value in reversed(known):
            is_inside = value.start <= start and start + size <= value.start + value.size
            if is_inside and value.dtype == real.dtype:
                return value
        return None

    def computed(self) -> list[tuple[Any, list[Value]]]:
        """Each storage that holds results of the tape, with those."""
        storages = [(reference(), each) for reference, each in self._by_storage.values()]
        found = [(storage, [it for it in each if it.data is None]) for storage, each in storages]
        return [(storage, values) for storage, values in found if values and storage is not None]

    def clear(self) -> None:
        self._by_storage.clear()

    def adopt(self, earlier: dict[Any, list[Value]]) -> None:
        """Takes over the results of another tape, whose operations go in front of this one."""
        for storage, values in earlier.items():
            self._of(storage)[:] = values
            self._adopted.update(values)

    def is_computed(self, tensor: Tensor) -> bool:
        """Whether the tape has the operation that made it."""
        value = self.find(tensor)
        return value is not None and value.data is None

    def read(self, tensor: Tensor, flows: bool) -> Ref:
        """The window that a tensor is. An unknown one becomes a leaf."""
        value = self.find(tensor)
        root = tensor if tensor._base is None else tensor._base
        is_trained = root.requires_grad and root.is_leaf and root.dtype == tensor.dtype
        if value in self._adopted and (is_trained or isinstance(root, Parameter)):
            value = None
        if is_trained and value and not value.is_active:
            # `weight.data = ...` starts a new weight, and `input.requires_grad_()` does not.
            value = None if isinstance(root, Parameter) or value.data else value
        if value is None:
            is_weight = is_trained or isinstance(root, Parameter)
            is_whole = is_weight and root.untyped_storage() is tensor.untyped_storage()
            value = self._leaf(root if is_whole and root.dtype == tensor.dtype else tensor)
        return _ref(value, tensor, flows and value.is_active)

    def add_weight(self, part: Tensor, is_trained: bool) -> None:
        """Makes a leaf of a DTensor weight's local part, which itself asks for no gradient."""
        if self.find(part) is None:
            self._leaf(Parameter(part.detach(), is_trained))

    def made(self, tensor: Tensor, *, is_active: bool) -> Ref:
        """A new value for the memory that a tensor spans."""
        real = real_view(tensor)
        start, size = _span(real)
        value = Value(size, real.dtype, real.device, start, is_active=is_active)
        self._add(tensor, value)
        return _ref(value, tensor)

    def overwritten(self, tensor: Tensor, old: Value, *, is_active: bool) -> Ref:
        """The value that follows `old`, once a window of it has been written."""
        value = Value(old.size, old.dtype, old.device, old.start, is_active=is_active)
        self._add(tensor, value)
        return _ref(value, tensor)

    def will_write(self, tensor: Tensor) -> None:
        """Copies the weights in this storage, while they are still as the tape saw them."""
        for value in self._of(tensor.untyped_storage()):
            if value.data and value in self._borrowed:
                del self._borrowed[value]
                self._store.detach(value.data)

    def forget(self, tensor: Tensor) -> None:
        """For a write that is not on the tape. The next read makes a leaf."""
        self._drop(tensor, *_span(real_view(tensor)))

    def check_weights(self) -> None:
        """Raises unless the weights that the tape refers to are still as it saw them."""
        for value, version in self._borrowed.items():
            flat = value.data.tensor if value.data else None
            assert flat is not None
            if flat.untyped_storage().nbytes() < (value.start + value.size) * flat.element_size():
                raise Abandoned("its weights are freed between uses, as when they are sharded")
            if version_of(flat) != version:
                raise Abandoned("code that could not be recorded changed its weights")

    def _of(self, storage: Any) -> list[Value]:
        known = self._by_storage.get(id(storage))
        if known is None or known[0]() is not storage:
            known = self._by_storage[id(storage)] = weakref.ref(storage), []
        return known[1]

    def _leaf(self, tensor: Tensor) -> Value:
        real = real_view(tensor)
        start, size = _span(real)
        flat = real.detach().as_strided((size,), (1,), start)
        value = Value(size, real.dtype, real.device, start)
        value.is_active = tensor.requires_grad and tensor.is_leaf
        value.is_weight = value.is_active or isinstance(tensor, Parameter)
        if isinstance(tensor, Parameter):
            value.data = Held(flat)
            self._borrowed[value] = version_of(flat)
        else:
            value.data = self._store.snapshot(flat)
        if value.is_active:
            self.weights[value] = weakref.ref(tensor), _ref(value, tensor)
        self._of(tensor.untyped_storage()).append(value)
        return value

    def _add(self, tensor: Tensor, value: Value) -> None:
        self._drop(tensor, value.start, value.size)
        self._of(tensor.untyped_storage()).append(value)

    def _drop(self, tensor: Tensor, start: int, size: int) -> None:
        if known := self._of(tensor.untyped_storage()):
            dtype = real_view(tensor).dtype
            known[:] = [
                it
                for it in known
                if it.dtype == dtype and (it.start + it.size <= start or start + size <= it.start)
            ]

"""The arguments of a model call, kept for a replay as far as memory allows."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.torch_internals import tree_flatten, tree_unflatten, version_of, without_function_modes
from ..isolation.barrier import Refused
from ..observe.measure import unseen
from ..observe.memory import usage
from ..observe.nested import held_tensors
from .provenance import Value

_PLAIN = (int, float, str, type(None), torch.dtype, torch.device)
_LEAVES = {Tensor, bool, *_PLAIN}
ALWAYS_KEPT = 1 << 20  # bytes
_SHARE_OF_PEAK = 0.015
_MAX_BYTES = 256 << 20


def may_keep(size: int, device: torch.device) -> bool:
    """Whether the probe may hold that many bytes, of inputs or of gradients, through a step."""
    if size <= ALWAYS_KEPT or size > _MAX_BYTES:
        return size <= ALWAYS_KEPT
    used = usage(device)
    return used is None or size <= _SHARE_OF_PEAK * used.peak


class Held:
    """An argument that takes memory. After `release`, only a weak reference to it is kept."""

    def __init__(self, value: Any, kept: Any, size: int) -> None:
        self._kept = kept
        self.bytes = size
        try:
            self._weak: Callable[[], Any] = weakref.ref(value)
        except TypeError:  # Not every object allows it.
            self._weak = lambda: None

    @property
    def value(self) -> Any:
        value = self._weak() if self._kept is None else self._kept
        if value is None:
            raise Refused("its inputs were too large to keep")
        return value

    def release(self) -> None:
        if self.bytes > ALWAYS_KEPT // 16:
            self._kept, self.bytes = None, 0

    def as_of_now(self) -> Held:
        twin = copy.copy(self)
        twin.bytes = 0  # This one goes on holding the memory.
        return twin

    def copied(self) -> Held:
        """Returns a copy that the script cannot change, as it would by reusing a buffer."""
        value, twin = self.value, copy.copy(self)
        if type(value) is Tensor:
            with unseen():
                twin._kept = value.detach().clone()
        elif isinstance(value, Tensor) or self.bytes:
            raise Refused(f"its batch holds a {type(value).__name__}, which cannot be copied")
        return twin


class Argument(Held):
    """A tensor argument. It is kept detached, so that its autograd graph can be freed."""

    def __init__(self, tensor: Tensor, earlier: Value | None) -> None:
        with without_function_modes():
            self.requires_grad = tensor.requires_grad
            super().__init__(tensor, detached(tensor), tensor.numel() * tensor.element_size())
            self._version = version_of(tensor)
        self.earlier = earlier  # its origin, if a trace saw it being computed

    @property
    def has_changed(self) -> bool:
        return version_of(self.value) != self._version

    def as_of_now(self) -> Held:
        twin = copy.copy(self)
        with contextlib.suppress(Refused):
            twin.bytes, twin._version = 0, version_of(self.value)
        return twin

    def copied(self) -> Held:
        if self.has_changed:
            raise Refused("its inputs were changed in place")
        twin = Argument(super().copied().value, None)
        twin.requires_grad = self.requires_grad
        return twin


class KeptInputs:
    def __init__(
        self, arguments: tuple[Any, ...] | dict[str, Any], find: Callable[[Tensor], Value | None]
    ) -> None:
        items = list(arguments.values() if isinstance(arguments, dict) else arguments)
        self._names = list(arguments) if isinstance(arguments, dict) else None
        # Flat, since a container may check its contents, as a PackedSequence does.
        is_flat = _LEAVES.issuperset(map(type, items))
        self._shape: Any
        leaves, self._shape = (items, None) if is_flat else tree_flatten(items)
        self._leaves: list[object] = []
        self.held: list[Held] = []
        self.devices: list[torch.device] = []
        for leaf in leaves:
            if isinstance(leaf, Tensor):
                self.held.append(Argument(leaf, find(leaf)))
                self.devices.append(leaf.device)
            elif isinstance(leaf, _PLAIN):
                self._leaves.append(leaf)
                continue
            else:
                self.held.append(_held(leaf))
            self._leaves.append(self.held[-1])

    def rebuilt(self, rebuild: Callable[[Held], object]) -> Any:
        leaves = [rebuild(leaf) if isinstance(leaf, Held) else leaf for leaf in self._leaves]
        items = leaves if self._shape is None else tree_unflatten(leaves, self._shape)
        return tuple(items) if self._names is None else dict(zip(self._names, items, strict=True))

    def as_of_now(self) -> KeptInputs:
        """Returns the same arguments, for a call that is made with the values they now hold."""
        twin = copy.copy(self)
        twin._leaves = [it.as_of_now() if isinstance(it, Held) else it for it in self._leaves]
        twin.held = [leaf for leaf in twin._leaves if isinstance(leaf, Held)]
        return twin

    def copied(self) -> KeptInputs:
        twin = copy.copy(self)
        twin._leaves = [it.copied() if isinstance(it, Held) else it for it in self._leaves]
        twin.held = [leaf for leaf in twin._leaves if isinstance(leaf, Held)]
        return twin


def detached(tensor: Tensor) -> Tensor:
    if not tensor.requires_grad:
        return tensor
    with unseen(tensor):
        return tensor.detach()


def _held(leaf: object) -> Held:
    with unseen():
        size = sum(t.numel() * t.element_size() for t in held_tensors(leaf))
    return Held(leaf, leaf, size + (leaf.nbytes if type(leaf).__name__ == "ndarray" else 0))  # type: ignore[attr-defined]

"""What a live trace knows of each tensor: its values when last read, and where they came from.

Code that the trace cannot see, such as C++ or a collective, may write to a tensor at any time. So
a reading says what a tensor holds only at the moment when it is taken.
"""

import functools
import math
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from ..core.frames import Frame, Stack
from ..observe.measure import Reading, contents_of
from .provenance import ByStorage, Value, fills_storage
from .traced_nodes import TracedNodes
from .unseen_writes import UnseenWrites

_MAX_KEPT_BYTES = 64 << 10
_MAX_PARTS = 256


class LiveValues:
    def __init__(
        self, nodes: TracedNodes, stack: Callable[[], Stack], *, is_inside_model: bool
    ) -> None:
        self._nodes = nodes
        self._stack = stack
        self._is_inside_model = is_inside_model
        # Of a whole storage. A function reads the tensor on first use, which may save a pass.
        self._whole: ByStorage[Value | Callable[[Tensor], Value]] = ByStorage()
        # Few traces have any of these two.
        self._parts: ByStorage[list[Value]] | None = None  # written to since, oldest first
        self._writes: UnseenWrites | None = None
        self.keeps_sources = False  # since an editor may stop on this step
        # Whether a gradient may overflow in code that neither this trace nor a replay follows.
        self.has_other_gradients = False
        self.follows_collective = False  # The trace has missed one since the last backward.
        self.weights: dict[Value, int] = {}  # the trainable leaves that were used, with their ids

    @property
    def unseen(self) -> UnseenWrites:
        if self._writes is None:
            # By a weak proxy, so that a finished trace is freed without the garbage collector.
            value_of = functools.partial(LiveValues.value_of, weakref.proxy(self))
            self._writes = UnseenWrites(value_of, self._stack)
        return self._writes

    def came_from(self, tensor: Tensor, origin: Value | Callable[[Tensor], Value]) -> None:
        """Sets the origin of all that is in a tensor's storage."""
        self._whole[tensor] = origin
        if self._parts and (parts := self._parts.get(tensor)):
            parts.clear()
        if self._writes:
            self._writes.overwritten(tensor)

    def written(self, tensor: Tensor, value: Value) -> None:
        """Records a write to a tensor that may be only a part of its storage."""
        if fills_storage(tensor):
            self.came_from(tensor, value)
        else:
            self._add_part(tensor, value)

    def copied_into(self, target: Tensor, sources: list[Tensor]) -> None:
        """Records a write to an untraced tensor, such as a queue, without reading that."""
        for source in filter(self.knows, sources):
            self._add_part(target, self.value_of(source, rereads=False))

    def _add_part(self, tensor: Tensor, value: Value) -> None:
        self._parts = self._parts or ByStorage()
        self._parts[tensor] = [*(self._parts.get(tensor) or [])[-_MAX_PARTS:], value]

    def is_input(self, tensor: Tensor, model: Frame, earlier: Value | None) -> None:
        """Marks a model input, possibly after its use: keyword arguments are seen only later."""
        known = self._whole.get(tensor)
        if known is None:
            self._whole[tensor] = lambda it: Value(
                Reading(contents_of(it)), same_as=lambda: earlier, role="input", label=model
            )
        elif isinstance(known, Value) and known.role == "unfollowed":
            known.role, known.label, known.same_as = "input", model, lambda: earlier

    def knows(self, tensor: Tensor) -> bool:
        return bool(self._whole.get(tensor) or (self._writes and self._writes.has(tensor)))

    def forget_freed(self) -> None:
        self._whole.forget_freed()

    def value_of(self, tensor: Tensor, *, rereads: bool = True) -> Value:
        """Returns what a tensor holds now or, unless it `rereads`, when it was last read."""
        return self.find(tensor, rereads=rereads) or self._from_outside(tensor)

    def find(self, tensor: Tensor, *, rereads: bool = True) -> Value | None:
        """As `value_of`, but None if nothing in the step is known to have written to it."""
        parts = self._parts and self._parts.get(tensor)
        value = self._of_storage(tensor, rereads=rereads or bool(parts))
        if value is None and (parts or (self.follows_collective and tensor.is_floating_point())):
            value = self._from_outside(tensor)
        return Value(value.reading, earlier=[*reversed(parts), value]) if value and parts else value

    def keep_source(self, tensor: Tensor, value: Value) -> None:
        """Keeps a small tensor that was made of no traced one, if an editor may ask about it."""
        is_plain = type(tensor) is Tensor and tensor.layout is torch.strided
        if self.keeps_sources and is_plain and not tensor.is_nested:
            value.kept = tensor if tensor.untyped_storage().nbytes() <= _MAX_KEPT_BYTES else None

    def _of_storage(self, tensor: Tensor, *, rereads: bool) -> Value | None:
        if self._writes and (value := self._writes.value_of(tensor)):
            value.follows_collective = self.follows_collective
            if value.made_by and not value.made_by.operands:
                self._nodes.link(tensor, value)
            return value
        known = self._whole.get(tensor)
        if isinstance(known, Value):
            # If the sizes differ, this is a slice of the traced tensor, and may not hold its NaN.
            if not rereads and math.prod(known.reading.shape) == tensor.numel():
                return known
            value = Value(Reading(contents_of(tensor)), earlier=[known])
            value.follows_collective = self.follows_collective
            # If a custom function wrote to it unseen, autograd still knows what that was given.
            self._nodes.link(tensor, value)
            return value
        if known:
            value = known(tensor)
        elif tensor.is_leaf and not self._is_inside_model:
            return None
        else:
            value = Value(Reading(contents_of(tensor)), role="unfollowed")
            self.has_other_gradients |= self._nodes.link(tensor, value)
        if fills_storage(tensor):
            self._whole[tensor] = value
        return value

    def _from_outside(self, tensor: Tensor) -> Value:
        value = Value(Reading(contents_of(tensor)), follows_collective=self.follows_collective)
        if tensor.requires_grad:
            self.weights[value] = id(tensor)
        if self.keeps_sources:
            self.keep_source(tensor, value)
        return value

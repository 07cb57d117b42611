"""A step's operations, in a form that can be run again without the script's Python.

A `Value` is the contents of one storage between two writes, and a `Ref` is a strided window on a
value. So views need no record, and a write in place makes a new value. The tape holds the data of
leaves only: inputs, weights, random draws and decisions.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .store import Held


class Line(NamedTuple):
    file: str
    line: int


class Place(NamedTuple):
    """Where an operation was called. `model` and `module` are None outside any model."""

    line: Line
    model: str | None = None
    module: str | None = None


def is_narrow(dtype: torch.dtype) -> bool:
    return dtype in (torch.bfloat16, torch.float16)


@dataclass(eq=False, slots=True)
class Value:
    size: int  # in elements
    dtype: torch.dtype
    device: torch.device
    start: int = 0  # its offset in the live storage, of which a leaf may be only a part
    data: Held | None = None  # of a leaf
    is_active: bool = False  # whether it is on a gradient's path to a weight
    is_weight: bool = False
    name: str | None = None  # of a weight that is trained


class Ref(NamedTuple):
    value: Value
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    flows: bool = False  # whether backward sends a gradient through this use
    is_complex: bool = False  # if so, the last dimension holds the real and imaginary parts

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def covers(self) -> bool:
        """Whether the window shows each of the value's elements exactly once."""
        return self.offset == 0 and self.numel == self.value.size and not self.overlaps

    @property
    def overlaps(self) -> bool:
        """Whether the window may show an element twice, as after `expand` or `unfold`."""
        reach = 1
        for stride, size in sorted(zip(self.stride, self.shape, strict=True)):
            if size > 1 and stride < reach:
                return True
            reach += (size - 1) * stride
        return False

    def window(self, flat: Tensor) -> Tensor:
        return flat.as_strided(self.shape, self.stride, int(flat.storage_offset()) + self.offset)

    def flatten(self, tensor: Tensor) -> Tensor:
        """A value that has `tensor` in this window, and zeros elsewhere. It may share memory."""
        layout = zip(self.shape, self.stride, tensor.stride(), strict=True)
        if self.covers and all(size == 1 or ours == its for size, ours, its in layout):
            return tensor.as_strided((self.value.size,), (1,))
        flat = (tensor.new_empty if self.covers else tensor.new_zeros)(self.value.size)
        self.window(flat).copy_(tensor)
        return flat


class Slot(NamedTuple):
    """Stands for an operand among an operation's arguments."""

    position: int


@dataclass(eq=False, slots=True)
class Op:
    function: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    operands: list[Ref]
    results: list[Ref]
    place: Place
    autocast: torch.dtype | None = None
    written: int | None = None  # the position of the operand that it overwrites
    random_state: Tensor | None = None  # the generator's state before it, if it draws numbers
    # Integer and boolean results of float operands, by position, as the live step had them.
    decisions: dict[int, Held] | None = None
    is_product: bool = False
    uses_tf32: bool = False
    rounds: bool = False  # whether it involves a format narrower than float32
    is_fixed: bool = False  # it cannot be run in float32, so every run has it as recorded
    is_exact: bool = False  # it only moves values, and so keeps the width that it is given
    # For a part of an operation that was too large to run at once.
    whole: Op | None = None
    is_in_floor: bool = False
    is_elementwise: bool = False  # It rounds an operand that the other parts share.

    def part(self, operands: list[Ref], result: Ref, **changes: Any) -> Op:
        whole = self.whole or self
        return dataclasses.replace(
            self, operands=operands, results=[result], whole=whole, **changes
        )

    @property
    def flows(self) -> bool:
        return any(ref.flows for ref in self.operands)

    @property
    def device(self) -> torch.device:
        return self.results[0].value.device


class Accumulation(NamedTuple):
    """Backward adds a weight's gradient to `before`, which gives `after`."""

    weight: Ref
    before: Ref | None
    after: Ref
    # Of the gradient that the live backward added, if one ran. Of several rows, any may be the one.
    live_sample: Tensor | None
    sample_stride: int
    sample_start: int = 0


@dataclass(eq=False)
class Seed:
    """A gradient that a backward starts from: the loss's, or one that a custom function returns."""

    receiver: Ref
    live: Held | None  # None for ones
    # The same gradient as the function's recorded operations compute it. It is dropped if that is
    # not the live one, as when a kernel has written to their tensors.
    computed: Ref | None = None
    is_loss: bool = False


@dataclass(eq=False)
class Backward:
    seeds: list[Seed] = field(default_factory=list)
    accumulations: list[Accumulation] = field(default_factory=list)


class Gradient(NamedTuple):
    """What the optimizer is given for one weight."""

    name: str
    ref: Ref


@dataclass
class Tape:
    entries: list[Op | Backward] = field(default_factory=list)
    gradients: list[Gradient] = field(default_factory=list)
    without_gradient: list[str] = field(default_factory=list)  # names of trainable weights
    unseen: dict[str, Place | None] = field(default_factory=dict)  # what could not be recorded
    # Names the custom functions and collectives whose backward is derived from their forward.
    derived: set[str] = field(default_factory=set)


def substitute(template: Any, operands: list[Tensor], wide: bool) -> Any:
    """Puts tensors in place of slots and, if `wide`, float32 in place of 16-bit dtypes."""
    kind = type(template)
    if kind is Slot:
        return operands[template.position]
    if kind is tuple or kind is list:
        return kind(substitute(item, operands, wide) for item in template)
    if kind is dict:
        return {key: substitute(item, operands, wide) for key, item in template.items()}
    return torch.float32 if wide and kind is torch.dtype and is_narrow(template) else template


def sample_stride(size: int, count: int) -> int:
    return size // count | 1  # odd, so that it does not stay in one column


def sample(tensor: Tensor, count: int = 1024) -> Tensor:
    """A copy of evenly spread values, the same ones for any tensor of this shape."""
    return every(tensor, sample_stride(tensor.numel(), count))


def every(tensor: Tensor, stride: int, start: int = 0) -> Tensor:
    if tensor.is_contiguous():
        return tensor.detach().view(-1)[start::stride].clone()
    positions = torch.arange(start, max(tensor.numel(), start), stride, device=tensor.device)
    return tensor.detach().take(positions)

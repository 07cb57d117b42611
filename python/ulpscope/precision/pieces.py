"""Keeps a large value of the tape as several small ones, each a range of its storage."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import math
from collections.abc import Sequence

import torch

from .tape import Backward, Op, Place, Ref, Slot, Value, is_narrow

Range = tuple[int, int]


def outer_axis(ref: Ref) -> int | None:
    """The axis along which a window can be cut into ranges of its storage."""
    axes = [axis for axis, size in enumerate(ref.shape) if size > 1]
    return max(axes, key=lambda axis: ref.stride[axis], default=None)


def narrowed(ref: Ref, axis: int, part: Range) -> Ref:
    start, stop = part
    shape = list(ref.shape)
    shape[axis] = stop - start
    return ref._replace(shape=tuple(shape), offset=ref.offset + start * ref.stride[axis])


def fresh(like: Ref, shape: Sequence[int], dtype: torch.dtype | None = None) -> Ref:
    """A contiguous window on a new value."""
    value = Value(math.prod(shape), dtype or like.value.dtype, like.value.device)
    value.is_active = like.value.is_active
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Ref(value, tuple(shape), strides, 0)


def as_operand(result: Ref) -> Ref:
    return result._replace(flows=result.value.is_active)


class Pieces:
    """Takes windows on the values as they were recorded, and gives windows on their pieces."""

    def __init__(self, limit: int) -> None:
        self.limit = limit  # elements
        self.entries: list[Op | Backward] = []
        self._pieces: dict[Value, list[tuple[int, Value]]] = {}  # each with its offset
        self._joined: dict[tuple[Value, int, int, bool], Value] = {}

    def of(self, value: Value) -> list[Value]:
        return [piece for _, piece in self._pieces.get(value, ())]

    def cut_leaf(self, ref: Ref) -> None:
        """Cuts a leaf between the rows that this window shows. It copies nothing."""
        value, axis = ref.value, outer_axis(ref)
        assert value.data and axis is not None
        pieces = []
        for start, stop in self.ranges(ref, axis, ref.numel):
            start, stop = start * ref.stride[axis], stop * ref.stride[axis]
            data = value.data.part(start, stop)
            pieces.append((start, dataclasses.replace(value, size=stop - start, data=data)))
        self._pieces[value] = pieces

    def ranges(self, ref: Ref, axis: int, size: int) -> list[Range]:
        """Cuts an axis where the window's pieces meet, or else so that parts of `size` fit."""
        length = ref.shape[axis]
        cuts: set[int] = set()
        if axis == outer_axis(ref) and ref.stride[axis]:
            starts = (start for start, _ in self._pieces.get(ref.value, ()))
            rows = (math.ceil((start - ref.offset) / ref.stride[axis]) for start in starts)
            cuts = {row for row in rows if 0 < row < length}
        step = max(length * self.limit // size, 1)
        return list(itertools.pairwise([0, *sorted(cuts or range(step, length, step)), length]))

    def is_spread(self, ref: Ref) -> bool:
        first, last = self._span(ref)
        return last > first

    def made(self, result: Ref) -> Ref:
        """A piece for a range of a value. Its pieces must be made in order."""
        if result.numel == result.value.size:
            return result
        piece = dataclasses.replace(result.value, size=result.numel)
        self._pieces.setdefault(result.value, []).append((result.offset, piece))
        return result._replace(value=piece, offset=0)

    def read(self, ref: Ref, place: Place, *, whole: bool = False) -> Ref:
        """Adds an operation that joins pieces, if the window is on several."""
        pieces = self._pieces.get(ref.value)
        if not pieces:
            return ref
        first, last = (0, len(pieces) - 1) if whole else self._span(ref)
        start, value = pieces[first]
        if last > first:
            key = ref.value, first, last, ref.flows
            if key not in self._joined:
                parts = [piece for _, piece in pieces[first : last + 1]]
                self._joined[key] = self._join(parts, ref.flows, place)
            value = self._joined[key]
        return ref._replace(value=value, offset=ref.offset - start)

    def _span(self, ref: Ref) -> Range:
        starts = [start for start, _ in self._pieces.get(ref.value, ())]
        reach = sum((size - 1) * step for size, step in zip(ref.shape, ref.stride, strict=True))
        ends = ref.offset, ref.offset + (reach if ref.numel else 0)
        first, last = (max(bisect.bisect_right(starts, end) - 1, 0) for end in ends)
        return first, last

    def _join(self, parts: list[Value], flows: bool, place: Place) -> Value:
        operands = [Ref(part, (part.size,), (1,), 0, flows) for part in parts]
        result = fresh(operands[0], [sum(part.size for part in parts)])
        result.value.is_active = flows
        self.concatenate(operands, 0, result, place)
        return result.value

    def concatenate(self, operands: list[Ref], axis: int, result: Ref, place: Place) -> None:
        args = ([Slot(index) for index in range(len(operands))], axis)
        op = Op(torch.cat, "cat", args, {}, operands, [result], place)
        op.rounds = op.is_exact = is_narrow(result.value.dtype)
        self.entries.append(op)

"""Drops each block's activations once it has run, and makes them again for its backward.

A block ends where other sharded weights are gathered, at a collective, and at a custom kernel. So
it needs no knowledge of the model's layers, and holds nothing but operators that can be repeated.
Its Python is not, since that may append to a cache or count its calls. What an operator cannot give
twice, such as random numbers, goes to a file with the block's inputs.
"""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from ..core.torch_internals import current_autograd_node
from ..observe.measure import unseen
from ..observe.nested import tensors_in
from .ambient import autocast_as, autocast_state
from .blocks import GatheredBlocks
from .memory_limit import Layout, MemoryLimit, Saved, is_plain
from .provenance import ByStorage
from .spill import Extent, bytes_of, whole_bytes_of
from .stashes import Stashes

_UNREPEATABLE = {
    torch.Tag.nondeterministic_seeded,
    torch.Tag.dynamic_output_shape,
    torch.Tag.inplace_view,
}


@dataclass(eq=False)
class _Operand:
    """A view of memory that the block's own operators made, or that it was given."""

    layout: Layout
    made: int | None = None  # the number of that memory in the block
    given: Tensor | None = None
    is_copy: bool = False  # of what it was given
    filed: Saved | None = None  # in place of `given`


@dataclass
class _Call:
    func: Any
    arguments: Any
    operands: list[_Operand]
    written: set[int]
    results: dict[int, int] = field(default_factory=dict)  # numbers, by position in the result


@dataclass
class _Recipe:
    calls: list[_Call] = field(default_factory=list)
    numbers: ByStorage[int | None] = field(default_factory=ByStorage)
    count: int = 0


class Recomputation:
    def __init__(
        self, limit: MemoryLimit, blocks: GatheredBlocks, is_fresh: Callable[[Tensor], bool]
    ) -> None:
        self._limit = limit
        self._blocks = blocks
        self._is_fresh = is_fresh
        self._recipe = _Recipe()
        self._readers: ByStorage[weakref.WeakSet[_Operand]] = ByStorage()
        self._filed: ByStorage[Extent | None] = ByStorage()  # A mask is given to every block.
        # Memory whose values may change at any time, with no operator that says so.
        self._volatile: ByStorage[bool] = ByStorage()
        self._launch: tuple[int, int] | None = None  # a kernel's caller: its frame's id, and place
        self.stashes = Stashes(limit, is_fresh)

    def begin(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[Tensor]
    ) -> Callable[[list[tuple[int, Tensor]]], None] | None:
        """Hears of an operator. Returns a callback for its new tensors, if it can be repeated."""
        is_backward = current_autograd_node() is not None
        if is_backward and self._recipe.calls:  # It would keep the last block's inputs.
            self._recipe = _Recipe()
        recipe = self._recipe
        numbers = [recipe.numbers.get(it) for it in written]
        if is_backward or None in numbers or not self._is_repeatable(func, args, kwargs):
            for tensor in written:
                self._before_write(tensor)
            return None
        operands: list[_Operand] = []

        def describe(tensor: Tensor) -> _Operand:
            operands.append(self._operand(tensor, recipe))
            return operands[-1]

        arguments = _mapped(Tensor, describe, (args, kwargs))
        call = _Call(func, arguments, operands, {it for it in numbers if it is not None})

        def finish(results: list[tuple[int, Tensor]]) -> None:
            for position, tensor in results:
                if is_plain(tensor):
                    call.results[position] = recipe.numbers[tensor] = recipe.count
                    recipe.count += 1
            recipe.calls.append(call)

        return finish

    def kernel_gets(self, tensors: list[Tensor], caller: FrameType) -> None:
        """Ends the block before a kernel, which may write to any memory that the block has made."""
        tensors = [it for it in tensors if not self._blocks.holds(it)]
        for tensor in tensors:
            if not self._is_fresh(tensor):  # The block's end files only the replay's own memory.
                self._before_write(tensor)
        self.block_ends()
        self._filed = ByStorage()
        for tensor in tensors:
            self._before_write(tensor)
            self._volatile[tensor] = True  # It may keep their addresses.
        self._launch = id(caller), caller.f_lasti

    def block_ends(self) -> None:
        if current_autograd_node() is not None:
            return
        recipe, self._recipe, saved = self._recipe, _Recipe(), self._limit.take_recent()
        self._limit.let_go()
        self.stashes.file_all()
        dropped: list[tuple[int, weakref.ref[Saved]]] = []
        for it in saved:
            if it.data is not None and (number := recipe.numbers.get(it.data)) is not None:
                dropped.append((number, weakref.ref(it)))
            else:
                self._file(it)
        calls = _needed_for({number for number, _ in dropped}, recipe.calls)
        for operand in (it for call in calls for it in call.operands):
            if operand.given is not None and (operand.is_copy or self._is_fresh(operand.given)):
                operand.filed, operand.given = Saved(operand.given), None
                if not self._file(operand.filed):
                    operand.given, operand.filed = operand.layout.on(operand.filed.bytes), None
        remake = functools.partial(_remake, calls, dropped, self._limit, self._blocks)
        for _, reference in dropped:
            if kept := reference():
                self._limit.drop(kept)
                kept.remake = remake

    def _is_repeatable(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        return (
            not self._is_in_kernel()  # It fills the tensors that it allocates.
            and func.namespace == "aten"
            and not func.is_view
            and _UNREPEATABLE.isdisjoint(func.tags)
            and all(
                is_plain(it) and not self._volatile.get(it) for it in tensors_in((args, kwargs))
            )
        )

    def _is_in_kernel(self) -> bool:
        frame = inspect.currentframe() if self._launch else None
        while frame and (id(frame), frame.f_lasti) != self._launch:
            frame = frame.f_back
        if frame is None:
            self._launch = None
        return frame is not None

    def _operand(self, tensor: Tensor, recipe: _Recipe) -> _Operand:
        operand = _Operand(Layout.of(tensor), recipe.numbers.get(tensor))
        if operand.made is None:
            with unseen():
                operand.given = tensor.data
            if (readers := self._readers.get(tensor)) is None:
                readers = self._readers[tensor] = weakref.WeakSet()
            readers.add(operand)
        return operand

    def _before_write(self, tensor: Tensor) -> None:
        """Keeps the values that earlier operators have read, since this write is not repeated."""
        if self._blocks.holds(tensor):  # The next gather undoes it.
            self._volatile[tensor] = True
        self._recipe.numbers[tensor] = None
        self._filed[tensor] = None
        while readers := self._readers.get(tensor):
            if (operand := readers.pop()).given is not None:
                with unseen():
                    copy = bytes_of(operand.given).clone()
                operand.layout, operand.is_copy = operand.layout._replace(offset=0), True
                operand.given = operand.layout.on(copy)

    def _file(self, saved: Saved) -> bool:
        """Moves memory to the file. Returns False, and leaves it, if that cannot be written."""
        if saved.data is not None:
            earlier = None if self._volatile.get(saved.data) else self._filed.get(saved.data)
            saved.extent = earlier or self._limit.write(saved.data)
            self._filed[saved.data] = saved.extent
            if saved.extent:
                self._limit.drop(saved)
        return saved.data is None


def _mapped(cls: type, change: Callable[[Any], object], value: Any) -> Any:
    """Changes each `cls` in an operator's arguments. It is much faster than torch's `tree_map`."""
    if isinstance(value, cls):
        return change(value)
    if isinstance(value, dict):
        return {key: _mapped(cls, change, it) for key, it in value.items()}
    return [_mapped(cls, change, it) for it in value] if type(value) in (list, tuple) else value


def _needed_for(numbers: set[int], calls: list[_Call]) -> list[_Call]:
    needed = []
    for call in reversed(calls):
        if not numbers.isdisjoint([*call.written, *call.results.values()]):
            needed.append(call)
            numbers.update(it.made for it in call.operands if it.made is not None)
    return needed[::-1]


def _remake(
    calls: list[_Call],
    dropped: list[tuple[int, weakref.ref[Saved]]],
    limit: MemoryLimit,
    blocks: GatheredBlocks,
) -> None:
    """Runs a block's operators again, and gives autograd back what it still has a use for."""
    wanted = [(number, it) for number, reference in dropped if (it := reference()) and it.remake]
    kept = {number for number, _ in wanted}
    calls = _needed_for(set(kept), calls)
    last_use = {it.made: call for call in calls for it in call.operands}
    memory: dict[int, Tensor] = {}

    def value(operand: _Operand) -> Tensor:
        if operand.filed:
            return operand.layout.on(limit.load(operand.filed))
        if operand.given is not None:
            return operand.given
        return operand.layout.on(memory[operand.made or 0])

    off = dict.fromkeys(autocast_state([it.device for _, it in wanted]))
    with blocks.interrupted(), unseen(), torch.no_grad(), autocast_as(off):
        for call in calls:
            args, kwargs = _mapped(_Operand, value, call.arguments)
            blocks.gather_for(tensors_in((args, kwargs)))
            limit.before(call.func, args, kwargs)
            results = tensors_in(call.func(*args, **kwargs))
            memory.update({it: whole_bytes_of(results[at]) for at, it in call.results.items()})
            for number in memory.keys() - kept:
                if last_use.get(number, call) is call:
                    del memory[number]
            del args, kwargs, results
    for number, saved in wanted:
        limit.refill(saved, memory[number])

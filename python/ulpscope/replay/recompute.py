"""Drops each sharded block's activations once it has run, and makes them again for its backward.

It repeats the block's operators, and not its Python, which may append to a cache or count its
calls. What an operator cannot give twice, such as random numbers or a collective's result, goes to
a file with the block's inputs. A block that launches a custom kernel keeps its activations.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..core.torch_internals import current_autograd_node, tree_map_only
from ..observe.measure import unseen
from ..observe.nested import tensors_in
from .ambient import autocast_as, autocast_state
from .blocks import GatheredBlocks
from .memory_limit import Layout, MemoryLimit, Saved, is_plain
from .provenance import ByStorage
from .spill import Extent, bytes_of, whole_bytes_of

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
        self._recipe: _Recipe | None = _Recipe()  # None if this block cannot be repeated
        self._readers: ByStorage[weakref.WeakSet[_Operand]] = ByStorage()
        self._filed: ByStorage[Extent | None] = ByStorage()  # A mask is given to every block.

    def begin(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[Tensor]
    ) -> Callable[[list[tuple[int, Tensor]]], None] | None:
        """Hears of an operator. Returns a callback for its new tensors, if it can be repeated."""
        if current_autograd_node() is not None:
            self._recipe = None
        recipe = self._recipe
        numbers = [recipe.numbers.get(it) if recipe else None for it in written]
        if recipe is None or None in numbers or not _is_repeatable(func, args, kwargs):
            for tensor in written:
                self._before_write(tensor)
            return None
        operands: list[_Operand] = []

        def describe(tensor: Tensor) -> _Operand:
            operands.append(self._operand(tensor, recipe))
            return operands[-1]

        arguments = tree_map_only(Tensor, describe, (args, kwargs))
        call = _Call(func, arguments, operands, {it for it in numbers if it is not None})

        def finish(results: list[tuple[int, Tensor]]) -> None:
            for position, tensor in results:
                if is_plain(tensor):
                    call.results[position] = recipe.numbers[tensor] = recipe.count
                    recipe.count += 1
            recipe.calls.append(call)

        return finish

    def kernel_gets(self, tensors: list[Tensor]) -> None:
        """Hears of a kernel, whose writes no list of operators would repeat."""
        self._recipe = None
        for tensor in tensors:
            if not self._blocks.holds(tensor):
                self._before_write(tensor)

    def block_ends(self) -> None:
        if current_autograd_node() is not None:
            return
        recipe, self._recipe, saved = self._recipe, _Recipe(), self._limit.take_recent()
        if recipe is None:
            return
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
            self._recipe = None
            return
        if self._recipe:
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
            saved.extent = self._filed.get(saved.data) or self._limit.write(saved.data)
            self._filed[saved.data] = saved.extent
            if saved.extent:
                self._limit.drop(saved)
        return saved.data is None


def _is_repeatable(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return (
        func.namespace == "aten"
        and not func.is_view
        and _UNREPEATABLE.isdisjoint(func.tags)
        and all(map(is_plain, tensors_in((args, kwargs))))
    )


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
            args, kwargs = tree_map_only(_Operand, value, call.arguments)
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

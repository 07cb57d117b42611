"""Rewrites a tape so that its large operations run a part at a time, in the memory that is left.

A profile runs while the gradients are alive, and in float32. An embedding table or the logits would
then not fit under training's peak. The parts round where the whole operation does: sums across
parts are kept in float32.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..observe.operations import CASTS
from .calls import tensors_of
from .pieces import Pieces, as_operand, fresh, narrowed, outer_axis
from .plan import Graph
from .split_products import Products
from .tape import Accumulation, Backward, Gradient, Op, Ref, Seed, Slot, Tape, is_narrow, substitute

_ELEMENTWISE = frozenset(
    {
        *("add", "sub", "rsub", "mul", "div", "neg", "pow", "square", "sqrt", "rsqrt", "abs"),
        *("exp", "log", "tanh", "sigmoid", "gelu", "silu", "relu", "clamp", "clamp_min"),
        *("clamp_max", "nan_to_num", "where", "masked_fill", "clone", "contiguous", *CASTS),
    }
)
_ALONG_AN_AXIS = frozenset({"softmax", "log_softmax", "logsumexp", "sum", "mean", "gather"})
# Applied to the results of the parts, these give the result of the whole.
_TOTALS = frozenset({"norm", "linalg_vector_norm", "sum", "max", "amax"})
_LOSSES = frozenset({"cross_entropy", "nll_loss"})


def split(tape: Tape, limit: int) -> Tape:
    """A tape in which few operations have a tensor of more than `limit` elements."""
    graph = Graph(tape)
    if all(_size(op) <= limit for op in graph.ops):
        return tape
    return _Splitter(graph, limit).tape()


def _size(op: Op) -> int:
    return max(min(ref.numel, ref.value.size) for ref in (*op.operands, *op.results))


class _Splitter:
    def __init__(self, graph: Graph, limit: int) -> None:
        self._graph = graph
        self._pieces = Pieces(limit)
        self._products = Products(self._pieces, self._add)

    def tape(self) -> Tape:
        graph, pieces = self._graph, self._pieces
        self._cut_weights()
        for entry in graph.entries:
            if isinstance(entry, Op):
                self._add(dataclasses.replace(entry, is_in_floor=entry in graph.floor))
            else:
                self._backward(entry)
        gradients = []
        for name, ref in graph.tape.gradients:
            if ref.covers and (parts := pieces.of(ref.value)):
                gradients += [Gradient(name, Ref(it, (it.size,), (1,), 0)) for it in parts]
            else:
                gradients.append(Gradient(name, pieces.read(ref, graph.ops[-1].place)))
        return dataclasses.replace(graph.tape, entries=pieces.entries, gradients=gradients)

    def _cut_weights(self) -> None:
        """A trained weight is cut only if its gradients can be cut in the same places."""
        graph, limit = self._graph, self._pieces.limit
        layouts = {
            ref.value: ref
            for op in graph.ops
            for ref in op.operands
            if ref.value.is_weight and ref.value.size > limit and ref.covers
        }
        for it in (it for entry in graph.backwards for it in entry.accumulations):
            refs = filter(None, (it.weight, it.before, it.after))
            is_plain = all(
                ref.covers and ref.stride == fresh(ref, ref.shape).stride for ref in refs
            )
            if layouts.pop(it.weight.value, None) and is_plain:
                layouts[it.weight.value] = it.weight
        for ref in layouts.values():
            self._pieces.cut_leaf(ref)

    def _backward(self, entry: Backward) -> None:
        pieces, place = self._pieces, self._graph.ops[-1].place
        read = functools.partial(pieces.read, place=place)
        new = Backward()
        for seed in entry.seeds:
            computed = seed.computed and read(seed.computed)
            new.seeds.append(Seed(read(seed.receiver), seed.live, computed, seed.is_loss))
        for it in entry.accumulations:
            axis = outer_axis(it.weight)
            if axis is None or not pieces.of(it.weight.value):
                new.accumulations.append(it._replace(before=it.before and read(it.before)))
                continue
            for part in pieces.ranges(it.weight, axis, it.weight.numel):
                weight = narrowed(it.weight, axis, part)
                skipped, first = divmod(-weight.offset, it.sample_stride)
                count = len(range(first, weight.numel, it.sample_stride))
                before = it.before and read(narrowed(it.before, axis, part))
                after = pieces.made(narrowed(it.after, axis, part))
                live = it.live_sample
                live = None if live is None else live[..., -skipped : count - skipped]
                new.accumulations.append(
                    Accumulation(read(weight), before, after, live, it.sample_stride, first)
                )
        pieces.entries.append(new)

    def _add(self, op: Op) -> None:
        """Adds an operation, in parts if it is large. Its result may be a range of a value."""
        pieces = self._pieces
        is_part = op.results[0].numel < op.results[0].value.size and op.whole is not None
        if (is_part or _can_be_split(op)) and _size(op) > pieces.limit:
            rules = (self._by_rows, self._total, self._loss, self._embedding, self._products.add)
            if any(rule(op) for rule in (*rules, self._weight_norm)):
                return
        operands = [
            pieces.read(ref, op.place, whole=position == op.written and not is_part)
            for position, ref in enumerate(op.operands)
        ]
        results = [pieces.made(op.results[0])] if is_part else op.results
        pieces.entries.append(dataclasses.replace(op, operands=operands, results=results))

    def _by_rows(self, op: Op) -> bool:
        """For an operation that makes each row of its result from that row of its operands."""
        (result,) = op.results
        axis = outer_axis(result)
        axes = None if axis is None else _operand_axes(op, axis)
        if axis is None or axes is None:
            return False
        operands = list(op.operands)
        if op.name in CASTS:  # The others give only their dtype.
            operands[1:] = [it._replace(shape=(), stride=(), flows=False) for it in operands[1:]]
        pairs = list(zip(operands, axes, strict=True))
        if any(at is None and ref.flows and is_narrow(ref.value.dtype) for ref, at in pairs):
            return False  # Its gradient would be summed in 16 bits.
        lead, at = next(((ref, at) for ref, at in pairs if at is not None), (result, axis))
        for part in self._pieces.ranges(lead, at, _size(op)):
            rows = [ref if at is None else narrowed(ref, at, part) for ref, at in pairs]
            self._add(op.part(rows, narrowed(result, axis, part)))
        return True

    def _total(self, op: Op) -> bool:
        """For a norm or a sum over a whole tensor, as in clipping."""
        (result,) = op.results
        if op.name not in _TOTALS or len(op.operands) > 1 or result.numel > 1 or op.flows:
            return False
        order = op.args[1] if len(op.args) > 1 else op.kwargs.get("p", op.kwargs.get("ord"))
        if "norm" in op.name and order in (0, "nuc"):
            return False
        (source,) = op.operands
        axis, dtype = outer_axis(source), torch.promote_types(source.value.dtype, torch.float32)
        assert axis is not None

        def total(result_dtype: torch.dtype, *parts: Tensor) -> Tensor:
            values = parts[0].to(dtype)
            if len(parts) > 1:
                values = torch.stack(parts).view(-1, *[1] * (len(source.shape) - 1))
            args, kwargs = substitute((op.args, op.kwargs), [values], wide=True)
            return tensors_of(op.function(*args, **kwargs))[0].to(result_dtype)

        partials = []
        for part in self._pieces.ranges(source, axis, source.numel):
            partials.append(fresh(result, result.shape, dtype))
            self._emit(op, total, [narrowed(source, axis, part)], partials[-1])
        self._emit(op, total, partials, result)
        return True

    def _loss(self, op: Op) -> bool:
        """Makes a mean over rows from each row's loss."""
        reduction = op.kwargs.get("reduction")
        if not _is_loss_of_rows(op) or reduction not in ("mean", "sum"):
            return False
        targets, ignored = op.operands[1], op.kwargs.get("ignore_index", -100)
        each = fresh(op.results[0], targets.shape)
        kwargs = {**op.kwargs, "reduction": "none"}
        self._add(op.part(op.operands, each, kwargs=kwargs))

        def reduce(dtype: torch.dtype, losses: Tensor, labels: Tensor) -> Tensor:
            count = (labels != ignored).sum() if reduction == "mean" else 1
            return (losses.sum(dtype=torch.promote_types(dtype, torch.float32)) / count).to(dtype)

        self._emit(op, reduce, [as_operand(each), targets], op.results[0])
        return True

    def _embedding(self, op: Op) -> bool:
        """Each piece of the table fills in the rows that it has."""
        if op.function is not torch.nn.functional.embedding or len(op.args) != 2:
            return False
        ids, table = op.operands
        is_plain = op.kwargs.get("max_norm") is None and not op.kwargs.get("scale_grad_by_freq")
        if not (is_plain and self._pieces.is_spread(table) and outer_axis(table) == 0):
            return False
        padding = op.kwargs.get("padding_idx")
        padding = -1 if padding is None else padding % table.shape[0]
        filled: list[Ref] = []
        for start, stop in self._pieces.ranges(table, 0, table.numel):
            result = op.results[0]
            result = result if stop == table.shape[0] else fresh(result, result.shape)
            function = functools.partial(_look_up, start, padding - start)
            self._emit(op, function, [ids, narrowed(table, 0, (start, stop)), *filled], result)
            filled = [as_operand(result)]
        return True

    def _weight_norm(self, op: Op) -> bool:
        """Makes it a sum of squares over the pieces, and then a product by rows."""
        if op.name != "weight_norm" or len(op.args) != 3:
            return False
        (direction, gain), (result,) = op.operands, op.results
        # Only along the last axis does torch use one kernel, which rounds nothing on the way.
        is_fused = op.args[2] == len(direction.shape) - 1 > 0
        if not is_fused or outer_axis(direction) != 0 or direction.value.dtype == torch.float64:
            return False

        def by_rows(function: Callable[..., Any], operands: list[Ref], result: Ref) -> None:
            args = (result.value.dtype, *map(Slot, range(len(operands))))
            changes = {"function": function, "args": args, "autocast": None}
            self._add(op.part(operands, result, **changes, is_elementwise=True))

        wide = fresh(direction, direction.shape, torch.float32)
        by_rows(lambda dtype, it: it.to(dtype, copy=True), [direction], wide)
        sums: list[Ref] = []
        for part in self._pieces.ranges(wide, 0, wide.numel):
            total = fresh(wide, gain.shape)
            rows = narrowed(as_operand(wide), 0, part)
            self._emit(op, functools.partial(_add_squares, gain.shape), [rows, *sums], total)
            sums = [as_operand(total)]
        scale = fresh(result, gain.shape, torch.float32)
        self._emit(op, lambda dtype, it, total: it.to(dtype) * total.rsqrt(), [gain, *sums], scale)
        by_rows(
            lambda dtype, a, b: (a * b).to(dtype), [as_operand(wide), as_operand(scale)], result
        )
        return True

    def _emit(self, op: Op, function: Callable[..., Any], operands: list[Ref], result: Ref) -> None:
        """Adds a part of `op`. The function gets the result's dtype, and then the operands."""
        args = (result.value.dtype, *map(Slot, range(len(operands))))
        operands = [self._pieces.read(ref, op.place) for ref in operands]
        self._pieces.entries.append(
            op.part(operands, result, function=function, args=args, kwargs={}, autocast=None)
        )


def _can_be_split(op: Op) -> bool:
    if len(op.results) > 1 or op.decisions or op.random_state is not None or op.is_fixed:
        return False
    if not op.results[0].covers or any(ref.is_complex for ref in (*op.operands, *op.results)):
        return False
    return op.written is None or op.flows or not op.operands[op.written].value.is_active


def _is_loss_of_rows(op: Op) -> bool:
    if op.name not in _LOSSES or len(op.args) != 2 or len(op.operands) != 2:
        return False
    is_current = op.kwargs.get("size_average") is None and op.kwargs.get("reduce") is None
    return is_current and [len(ref.shape) for ref in op.operands] == [2, 1]


def _operand_axes(op: Op, axis: int) -> list[int | None] | None:
    """The axis of each operand that matches this one of the result. None for one that has none."""
    shape = op.results[0].shape
    if op.name in CASTS:
        return [axis, *[None] * (len(op.operands) - 1)] if op.operands else None
    if op.name in _ELEMENTWISE or op.is_elementwise:
        back = axis - len(shape)
        return [
            back + len(ref.shape) if len(ref.shape) >= -back and ref.shape[back] > 1 else None
            for ref in op.operands
        ]
    if op.name in _ALONG_AN_AXIS:
        along = op.args[1] if len(op.args) > 1 else op.kwargs.get("dim")
        is_before = type(along) is int and axis < along % len(op.operands[0].shape)
        is_aligned = is_before and all(ref.shape[axis] == shape[axis] for ref in op.operands)
        return [axis] * len(op.operands) if is_aligned else None
    return [0, 0] if _is_loss_of_rows(op) else None


def _add_squares(shape: tuple[int, ...], _: torch.dtype, rows: Tensor, total: Any = 0) -> Any:
    return rows.square().sum_to_size(shape) + total


def _look_up(
    start: int, padding: int, _: torch.dtype, ids: Tensor, rows: Tensor, filled: Any = 0
) -> Tensor:
    ids = ids - start
    is_here = (ids >= 0) & (ids < len(rows))
    frozen_row = padding if 0 <= padding < len(rows) else None
    found = torch.nn.functional.embedding(ids * is_here, rows, frozen_row)
    return torch.where(is_here.unsqueeze(-1), found, filled)

"""Splits a matrix product or a convolution by the rows of its input and the pieces of its weight.

Each part rounds its operands and multiplies in float32, as the hardware does. An operand that all
parts share is rounded by an operation of its own, so that its gradient is rounded once.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .pieces import Pieces, Range, as_operand, fresh, narrowed, outer_axis
from .tape import Op, Ref, Slot, Value, is_narrow, substitute


class _Product(NamedTuple):
    op: Op
    compute: Callable[..., Tensor]  # from the input, the weight and the bias, if there is one
    x: Ref
    weight: Ref
    bias: Ref | None
    result: Ref
    channels: int  # the result's axis that the weight's outputs make
    outputs: int  # the weight's axis for those
    groups: int = 1

    @property
    def dtype(self) -> torch.dtype | None:
        """What its operands are rounded to."""
        dtype = self.op.results[0].value.dtype
        return dtype if is_narrow(dtype) else None


class Products:
    def __init__(self, pieces: Pieces, add: Callable[[Op], None]) -> None:
        self._pieces = pieces
        self._add = add
        self._exact: set[Value] = set()  # rounded already, or a partial sum

    def add(self, op: Op) -> bool:
        """Returns False if it is no product that can be split."""
        product = _product_of(op)
        if product:
            self._split(product)
        return product is not None

    def _split(self, it: _Product) -> None:
        pieces = self._pieces
        size, rows = max(it.x.numel, it.result.numel), outer_axis(it.result)
        axis = outer_axis(it.weight) if pieces.is_spread(it.weight) else None
        if size > pieces.limit and rows is not None and rows < it.channels:
            it = it._replace(weight=self._shared(it, it.weight))
            it = it._replace(bias=it.bias and self._shared(it, it.bias))
            for part in pieces.ranges(it.x, rows, size):
                x, result = narrowed(it.x, rows, part), narrowed(it.result, rows, part)
                self._split(it._replace(x=x, result=result))
        elif axis == it.outputs:
            self._by_outputs(it._replace(x=self._shared(it, it.x)))
        elif axis is not None and it.compute is _affine:
            self._by_inputs(it)
        else:
            self._emit(it)

    def _by_outputs(self, it: _Product) -> None:
        results = []
        parts = self._pieces.ranges(it.weight, it.outputs, it.weight.numel)
        for part, x in _with_inputs(it, parts):
            result = fresh(it.result, narrowed(it.result, it.channels, part).shape)
            weight = narrowed(it.weight, it.outputs, part)
            bias = it.bias and narrowed(it.bias, 0, part)
            self._emit(it._replace(x=x, weight=weight, bias=bias, result=result))
            results.append(as_operand(result))
        self._pieces.concatenate(results, it.channels, self._pieces.made(it.result), it.op.place)

    def _by_inputs(self, it: _Product) -> None:
        """Each part takes the sum so far as its bias."""
        total, wide = it.bias, torch.promote_types(it.result.value.dtype, torch.float32)
        for part in self._pieces.ranges(it.weight, 0, it.weight.numel):
            is_last = part[1] == it.weight.shape[0]
            result = it.result if is_last else fresh(it.result, it.result.shape, wide)
            x, weight = narrowed(it.x, -1, part), narrowed(it.weight, 0, part)
            self._emit(it._replace(x=x, weight=weight, bias=total, result=result))
            if not is_last:
                self._exact.add(result.value)
                total = as_operand(result)

    def _shared(self, it: _Product, ref: Ref) -> Ref:
        if it.dtype is None or not ref.flows or ref.value in self._exact:
            return ref
        result = fresh(ref, ref.shape, torch.float32)
        result = result._replace(stride=ref.stride) if ref.covers else result
        self._exact.add(result.value)
        changes = {"function": _rounded, "args": (it.dtype, Slot(0)), "kwargs": {}}
        self._add(it.op.part([ref], result, **changes, autocast=None, is_elementwise=True))
        return as_operand(result)

    def _emit(self, it: _Product) -> None:
        refs = [it.x, it.weight, *filter(None, [it.bias])]
        dtypes = [None if ref.value in self._exact else it.dtype for ref in refs]
        args = (dtypes, it.result.value.dtype, *map(Slot, range(len(refs))))
        operands = [self._pieces.read(ref, it.op.place) for ref in refs]
        function = functools.partial(_multiply, it.compute)
        result = self._pieces.made(it.result)
        self._pieces.entries.append(
            it.op.part(operands, result, function=function, args=args, kwargs={}, autocast=None)
        )


def _with_inputs(it: _Product, parts: list[Range]) -> Iterator[tuple[Range, Ref]]:
    """Pairs ranges of the outputs with the input that they read.

    In a grouped convolution, a range is cut further, until it has whole groups or lies in one.
    """
    if it.groups == 1:
        yield from ((part, it.x) for part in parts)
        return
    outputs, inputs = it.weight.shape[0] // it.groups, it.weight.shape[1]  # of one group
    for start, stop in parts:
        edges = (start + -start % outputs, stop - stop % outputs)
        cuts = sorted({start, stop, *(edge for edge in edges if start < edge < stop)})
        for first, last in itertools.pairwise(cuts):
            channels = first // outputs * inputs, math.ceil(last / outputs) * inputs
            yield (first, last), narrowed(it.x, 1, channels)


def _product_of(op: Op) -> _Product | None:
    (result,) = op.results
    slots = [it for it in op.args if type(it) is Slot]
    if op.written is not None or len(slots) != len(op.operands) or len(slots) < 2:
        return None
    x, weight, *rest = op.operands
    if op.name == "addmm" and not op.kwargs:
        x, weight, rest = weight, rest[0], [x]
    bias = rest[0] if rest else None
    if len(x.shape) != len(result.shape) or (bias and len(bias.shape) != 1):
        return None
    if op.name in ("conv1d", "conv2d", "conv3d"):
        if len(x.shape) != len(weight.shape):
            return None
        compute, groups = functools.partial(_convolve, op), x.shape[1] // weight.shape[1]
        return _Product(op, compute, x, weight, bias, result, 1, 0, groups)
    if op.name == "linear":
        weight = weight._replace(shape=weight.shape[::-1], stride=weight.stride[::-1])
    elif op.name not in ("matmul", "mm", "addmm") or op.kwargs:
        return None
    if len(weight.shape) != 2 or (bias and bias.shape != result.shape[-1:]):
        return None
    is_swapped = getattr(op.function, "__name__", "") == "__rmatmul__"
    last = len(result.shape) - 1
    return None if is_swapped else _Product(op, _affine, x, weight, bias, result, last, 1)


def _rounded(dtype: torch.dtype | None, tensor: Tensor) -> Tensor:
    return tensor if dtype is None else tensor.to(dtype).float()


def _multiply(
    compute: Callable[..., Tensor],
    dtypes: list[torch.dtype | None],
    result_dtype: torch.dtype,
    *operands: Tensor,
) -> Tensor:
    return compute(*map(_rounded, dtypes, operands)).to(result_dtype)


def _affine(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return x @ weight if bias is None else x @ weight + bias


def _convolve(op: Op, x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
    """The recorded convolution, with as many groups as this part has."""
    args, kwargs = substitute((op.args, op.kwargs), [x, weight, *bias], wide=False)
    result: Tensor = op.function(*args[:6], **{**kwargs, "groups": x.shape[1] // weight.shape[1]})
    return result

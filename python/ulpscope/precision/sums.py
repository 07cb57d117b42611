"""Norms, dot products and differences of large tensors, with small temporaries."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..observe.temporaries import widened

_PIECE = 1 << 17  # values, on the host
_DEVICE_PIECE = 1 << 23  # each piece costs a sync there


def _pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching parts of tensors that have one shape."""
    first = tensors[0]
    count = math.ceil(first.numel() / (_PIECE if first.is_cpu else _DEVICE_PIECE))
    if count <= 1:
        yield tensors
        return
    dim = next(dim for dim, size in enumerate(first.shape) if size > 1)
    for parts in zip(*(tensor.chunk(count, dim) for tensor in tensors), strict=True):
        yield from _pieces(*parts)


def _scratch(piece: Tensor, other: Tensor) -> Tensor:
    """A copy to combine with `other` in place. On the host, the next may take the same memory."""
    if other.dtype is torch.float64:
        return piece.to(other.dtype, copy=True)
    return piece.clone() if piece.dtype is torch.float32 else widened(piece)


def dot(first: Tensor, second: Tensor) -> float:
    """The sum of the products, leaving out those that are not finite."""
    total = 0.0
    for left, right in _pieces(first, second):
        products = _scratch(left, right).mul_(right)
        part = float(products.sum())
        total += (
            part if math.isfinite(part) else float(products.nan_to_num_(0, 0, 0).double().sum())
        )
    return total


def _norm(piece: Tensor) -> float:
    length = float(torch.linalg.vector_norm(piece))
    if not 1e-15 < length < math.inf and piece.any():  # the squares may have left float32's range
        length = float(torch.linalg.vector_norm(piece.cpu().double()))
    return math.inf if math.isnan(length) else length


def norm(tensor: Tensor) -> float:
    """Infinity if any value is not finite."""
    return math.hypot(*(_norm(widened(piece)) for (piece,) in _pieces(tensor)))


def distance(first: Tensor, second: Tensor) -> float:
    return math.hypot(*(_norm(left.float() - right) for left, right in _pieces(first, second)))


def difference(low: Tensor, wide: Tensor) -> tuple[Tensor, float, bool]:
    """`low - wide` in bfloat16 where it is finite, its norm, and whether only `low` overflowed."""
    result = torch.empty(low.shape, dtype=torch.bfloat16, device=low.device)
    lengths, overflows = [], False
    for left, right, out in _pieces(low, wide, result):
        piece = _scratch(left, right).sub_(right)
        if not math.isfinite(length := _norm(piece)):
            overflows |= bool((right.isfinite() & ~left.isfinite()).any())
            length = _norm(piece.nan_to_num_(0, 0, 0))
        lengths.append(length)
        out.copy_(piece)
    return result, math.hypot(*lengths), overflows

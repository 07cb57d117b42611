"""Keeps the temporaries of a measurement on the host from adding up.

A small tensor that outlives a temporary lands right beside it, and glibc then cannot reuse the gap
for an aligned block of the same size. So a loop that keeps a result for each piece of the weights
can take as much memory as a float32 copy of them all, though only one piece is ever alive.
"""

import threading
from collections.abc import Iterable

import torch
from torch import Tensor

from ..core.torch_internals import is_in_transform

HOST_PIECE = 1 << 18  # values
_LEAST_SHARED = 1 << 11  # values; later small blocks fill the gaps that smaller copies leave

_thread = threading.local()


def widened(piece: Tensor) -> Tensor:
    """Returns the values in float32. On the host, the thread's next call may overwrite them."""
    is_shared = piece.is_cpu and _LEAST_SHARED <= piece.numel() <= HOST_PIECE
    if piece.dtype is torch.float32 or not is_shared or is_in_transform():
        return piece.float()
    buffer: Tensor | None = getattr(_thread, "buffer", None)
    if buffer is None:
        with torch.inference_mode(False):
            buffer = _thread.buffer = torch.empty(HOST_PIECE, dtype=torch.float32, device="cpu")
    return buffer[: piece.numel()].view(piece.shape).copy_(piece.detach())


def norm_of_piece(piece: Tensor) -> Tensor:
    """Returns the L2 norm in float32 or wider."""
    if piece.is_cpu and piece.element_size() <= 2:  # Torch would make a float32 copy of its own.
        if not piece.is_contiguous():  # A copy in memory order is faster.
            piece = piece.permute(sorted(range(piece.dim()), key=piece.stride, reverse=True))
        piece = widened(piece)
    wide = torch.promote_types(piece.dtype, torch.float32)
    norm: Tensor = torch.linalg.vector_norm(piece, dtype=wide)
    return norm


def stacked(results: Iterable[Tensor]) -> Tensor:
    """Stacks what a generator yields. On the host, each is freed before the next is computed."""
    rest = iter(results)
    first = next(rest)
    if not first.is_cpu:
        return torch.stack([first, *rest])
    return first.new_tensor([first.tolist(), *map(Tensor.tolist, rest)])

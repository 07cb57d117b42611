"""Combines a step's calls of gradient clipping into the norm before clipping."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from .shards import local_shard


@dataclass(frozen=True)
class Clip:
    """The norm by which the script clipped some gradients."""

    norm: Tensor
    is_scaled: bool  # The gradients still held the loss scale.
    weights: Sequence[Tensor] | None  # those that were clipped, if that is known
    limit: float | None = None  # Set if `norm` is known to be the L2 norm of exactly those.

    def covers(self, weights: list[Tensor]) -> bool:
        """Returns whether the clipped gradients are those of these weights, and no others."""
        clipped = self.weights or []
        if len(clipped) == len(weights) and all(map(operator.is_, clipped, weights)):
            return True
        with_gradient = {id(it) for it in clipped if it.grad is not None}
        return with_gradient == {id(it) for it in weights if it.grad is not None} != set()

    def clipped(self, norm: float) -> float:
        """Returns the norm after clipping, by torch's formula."""
        return norm * min((self.limit or 0) / (norm + 1e-6), 1)


def whole_norm(norm: object) -> Tensor | None:
    """Returns a norm as a plain tensor, or None if this rank has only its own part of it."""
    if not isinstance(norm, Tensor) or norm.numel() != 1:
        return None
    if not all(it.is_replicate() for it in getattr(norm, "placements", ())):
        return None
    return local_shard(norm)


def separate(clips: Sequence[Clip], weights: list[Tensor]) -> list[Clip]:
    """Returns the clips whose squared norms add up to that of these weights' gradients.

    A script may clip each of several parts by its own norm, or all of them by one shared norm. If
    it clips the same weights twice, only the first call saw them unclipped.
    """
    if len(clips) <= 1:
        return list(clips)
    chosen: list[Clip] = []
    unclipped = set(map(id, weights))
    for clip in clips:
        own = unclipped if clip.weights is None else set(map(id, clip.weights))
        is_shared = any(clip.norm.data_ptr() == it.norm.data_ptr() for it in chosen)
        if not (is_shared or unclipped.isdisjoint(own)):
            chosen.append(clip)
        unclipped = unclipped - own
    return chosen

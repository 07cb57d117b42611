"""Combines a step's calls of gradient clipping into the norm before clipping."""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from .optimizers import parameters_of
from .shards import local_shard


@dataclass(eq=False, slots=True)
class Clip:
    """The norm by which the script clipped some gradients."""

    norm: Tensor
    is_scaled: bool  # The gradients still held the loss scale.
    weights: Sequence[Tensor] | None  # those that were clipped, if that is known
    passes: int = 0  # the step's backward passes before it
    is_own: bool = False  # The norm is that of `weights` alone, and not one that they share.
    is_local: bool = False  # No other rank's gradients went into the norm.
    is_l2: bool = True  # Otherwise `norm` shows only whether the gradients were finite.
    limit: float | None = None  # Set if `norm` is known to be the L2 norm of exactly those.
    is_sharded: bool = False  # Set with `limit`, if `norm` covers other ranks' shards too.

    def covers(self, weights: list[Tensor], rest: list[Tensor]) -> bool:
        """Returns whether it and `rest`, from `left_out`, have just these weights' gradients."""
        clipped = self.weights or []
        # The counts add up only if each weight that it clipped is one of these, and is there once.
        if len(clipped) + len(rest) == len(weights) if rest else _are_same(clipped, weights):
            return True
        with_gradient = {id(it) for it in (*clipped, *rest) if it.grad is not None}
        return with_gradient == {id(it) for it in weights if it.grad is not None} != set()

    def clipped(self, norm: float) -> float:
        """Returns the norm after clipping, by torch's formula."""
        return norm * min((self.limit or 0) / (norm + 1e-6), 1)


def whole_norm(norm: object) -> Tensor | None:
    """Returns a norm as a plain tensor, or None if this rank has only its own part of it."""
    if not isinstance(norm, Tensor) or norm.numel() != 1:
        return None
    if type(norm) is Tensor:
        return norm
    if not all(it.is_replicate() for it in getattr(norm, "placements", ())):
        return None
    return local_shard(norm)


def separate(clips: Sequence[Clip], weights: list[Tensor]) -> list[Clip]:
    """Returns the clips whose squared norms add up to that of these weights' gradients.

    A script may clip each of several parts by its own norm, or all of them by one shared norm. If
    it clips the same weights twice, the first call after the last backward pass counts.
    """
    if len(clips) <= 1:
        return list(clips)
    chosen: dict[int, Clip] = {}  # by the address of the norm
    unclipped = set(map(id, weights))
    for clip in sorted(clips, key=lambda it: -it.passes):
        own = unclipped.copy() if clip.weights is None else set(map(id, clip.weights))
        if not unclipped.isdisjoint(own):
            chosen.setdefault(clip.norm.data_ptr(), clip)
        unclipped -= own
    return list(chosen.values())


def left_out(clips: list[Clip], weights: list[Tensor]) -> list[Tensor]:
    """Returns the weights that no clip's norm covers, if the script has clipped only some."""
    clipped = [it.weights or () for it in clips if it.is_own]
    if len(clipped) < len(clips) or not any(clipped) or _are_same(clipped[0], weights):
        return []
    ids = set(map(id, itertools.chain(*clipped)))
    others = [it for it in weights if id(it) not in ids]
    # An optimizer may update copies of the clipped weights, whose gradients have the same norm.
    are_copies = len(others) == len(weights) and _values_in(weights) <= _values_in(*clipped)
    return [] if are_copies else others


def _are_same(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _values_in(*lists: Sequence[Tensor]) -> int:
    return sum(it.numel() for it in itertools.chain(*lists) if it.requires_grad)


def of_others(clips: Sequence[Clip], optimizer: Optimizer, every: list[Optimizer]) -> list[Clip]:
    """Returns the clips that concern only the weights of other optimizers."""
    own = set(map(id, parameters_of(optimizer)))
    apart = [it for it in clips if it.weights and own.isdisjoint(map(id, it.weights))]
    held = {id(it) for other in every for it in parameters_of(other)} if apart else set()
    return [it for it in apart if not held.isdisjoint(map(id, it.weights or ()))]

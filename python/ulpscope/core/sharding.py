"""Describes how a framework has sharded a model's weights, so that a replay can gather them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch
    from torch import Tensor
    from torch.nn import Module


@dataclass(eq=False)
class ShardedWeight:
    owners: list[tuple[Module, str]]  # each layer that has it, with its name there
    shard: Tensor  # this rank's part, without padding
    # Of the gathered weight. Under tensor parallelism that is still only a part of the layer's.
    shape: tuple[int, ...]
    dtype: torch.dtype  # in which the layer computes
    requires_grad: bool
    axis: int | None  # along which it is split, or None if it was flattened first
    lengths: list[int]  # of each holder's shard along that axis
    wrap: Callable[[Tensor], Tensor] | None = None  # gives the subclass that the layer expects


@dataclass(eq=False)
class Block:
    """Weights that the framework gathers together, when one of `layers` is called."""

    layers: list[Module]
    holders: tuple[int, ...]  # the ranks that hold the shards, in the shards' order
    weights: list[ShardedWeight]
    device: torch.device  # on which the layers compute


@dataclass
class Sharding:
    blocks: list[Block] = field(default_factory=list)
    # By layer: the attributes, `__class__` among them, that take the framework out of its calls.
    attributes: dict[Module, dict[str, Any]] = field(default_factory=dict)
    obstacle: str | None = None  # completes "The step could not be replayed, because ..."

    def add(self, other: Sharding) -> None:
        """Leaves out blocks that it has already, which a replay would fetch and hold twice."""
        known = {it.weights[0].owners[0] for it in self.blocks if it.weights}
        self.blocks += [
            it for it in other.blocks if it.weights and it.weights[0].owners[0] not in known
        ]
        self.attributes.update(other.attributes)
        self.obstacle = self.obstacle or other.obstacle


def chunk_lengths(total: int, count: int, start: int = 0, stop: int | None = None) -> list[int]:
    """Splits `total` as `torch.chunk` does, and gives each chunk's overlap with a range of it."""
    size, stop = -(-total // count), total if stop is None else stop
    return [max(min(stop, (at + 1) * size) - max(start, at * size), 0) for at in range(count)]

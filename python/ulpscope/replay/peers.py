"""What a replay needs of the other ranks: their shards, and their part in its collectives."""

from __future__ import annotations

import contextlib
import json
from dataclasses import astuple, dataclass
from typing import Protocol

from torch import Tensor

from ..core.sharding import Block, ShardedWeight
from .blocks import Receiver
from .model_call import ModelCall
from .passes import Seeds

TALKS = "the model talks to other ranks"
# A replay's reason for failing when it has given way to another rank's.
GAVE_WAY = "another rank was replaying something else"


@dataclass(frozen=True)
class Job:
    """Describes a replay, so that the ranks which share its collectives can make the same one."""

    seeds: Seeds | None = None
    is_traced: bool = False
    dtype: str | None = None
    promoted: str = "[]"  # the layers that a what-if runs in another dtype, as JSON
    is_forced: bool = False
    limits_memory: bool = True
    call: str | None = None  # from `name_of`
    profiler: int | None = None  # the rank that profiles it, to which each sends its tape

    def to_text(self) -> str:
        return json.dumps(astuple(self))

    @staticmethod
    def from_text(text: str) -> Job:
        return Job(*json.loads(text))


def name_of(call: ModelCall, calls: list[ModelCall]) -> str | None:
    """Names one of a step's calls as other ranks do, whatever else they have called."""
    alike = [it for it in calls if (it.label, it.grad_enabled) == (call.label, call.grad_enabled)]
    if call not in alike:
        return None
    return f"{call.label.model}/{call.label.module}/{call.grad_enabled}/{alike.index(call)}"


class ReplayPeers(Protocol):
    """`fetch` and `exchange` raise `Refused` if a rank cannot or does not take part."""

    def replaying(self, job: Job, blocks: list[Block]) -> contextlib.AbstractContextManager[None]:
        """Wraps a replay. Meanwhile this rank's shards are served from `blocks`."""

    def fetch(self, block: Block, weights: list[ShardedWeight], receive: Receiver) -> None:
        """Passes on the shards that other ranks hold of these weights of the block."""

    def exchange(self, name: str, ranks: list[int], outgoing: list[Tensor]) -> list[Tensor]:
        """Sends a tensor to each of the ranks, and returns a flat one from each."""

    def finish(self, job: Job) -> bool:
        """Serves the others until all are done. Returns whether a follower met NaN or Inf."""

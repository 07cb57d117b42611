"""Chooses the steps on which all ranks meet, to audit compiled code that is spread over them.

Each rank paces its other audits by its own clock. A replay needs them all on the same step, so at
each meeting rank 0 plans the next, and no step in between waits for another rank. A plan follows
the time for which the last audit held the job, and the first follows a timed transfer of shards.
"""

import contextlib
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..core import clock
from ..core.budget import AUDITS_SHARE, stride_for
from ..core.sharding import Block, ShardedWeight
from ..isolation.barrier import Refused
from ..replay.blocks import Incoming
from ..replay.peers import Job, ReplayPeers

MAX_RANKS = 64  # A joint replay connects each rank to every other.
MAX_SECONDS = 60.0  # The job stands still meanwhile, and may be told to save and exit.

_SECONDS_AT_START = 5.0
_SECONDS_FOR_TIMING = 0.25


class Plan(NamedTuple):
    step: float  # of the next meeting, or infinity for none
    auditors: int = 0  # The ranks below this one replay their own steps there.


NEVER = Plan(math.inf)


class JointSchedule:
    """Makes the plans, on rank 0."""

    def __init__(self, ranks: int, fetch_seconds: float) -> None:
        """`fetch_seconds` is the time that one rank takes to fetch every block."""
        self._cost = 2 * fetch_seconds  # Backward gathers each block again.
        # Each rank that replays fetches the whole model, so in a large job only the first does.
        self._auditors = ranks if self._cost * ranks <= _SECONDS_AT_START else 1
        self._debt = 0.0  # seconds that audits have taken beyond their share
        self._last: tuple[int, float] | None = None  # the last meeting's step, and when it ended

    def first(self, step: int) -> Plan:
        if self._cost > MAX_SECONDS:
            return NEVER
        return Plan(step, self._auditors if self._cost <= _SECONDS_AT_START else 0)

    def after(self, step: int, started: float, *, has_replayed: bool, is_starting: bool) -> Plan:
        """Ends a meeting. `is_starting` says that seconds for the run's first audits are left."""
        now = clock.timer()
        last, self._last = self._last, (step, now)
        if has_replayed:
            self._cost = now - started
            if self._cost > MAX_SECONDS and self._auditors == 1:
                return NEVER
            if self._cost > _SECONDS_AT_START:
                self._auditors = 1
        if is_starting and self._cost <= _SECONDS_AT_START:
            return Plan(step + 1, self._auditors)
        if last is None or step <= last[0]:  # The first step's time was mostly the compiler's.
            return Plan(step + 1)  # That meeting only times a step.
        trained = started - last[1]
        step_seconds = max(trained / (step - last[0]), 1e-9)
        # A plan comes too soon if steps have become faster, or the link slower. The next makes up.
        self._debt = max(self._debt + now - started - AUDITS_SHARE * trained, 0.0)
        return Plan(self._next_step(step, step_seconds), self._auditors)

    def _next_step(self, step: int, step_seconds: float) -> int:
        """Returns the first multiple of the stride by which the next audit has been earned."""
        stride = stride_for(self._cost, AUDITS_SHARE, step_seconds)
        earliest = step + (self._debt + self._cost) / (AUDITS_SHARE * step_seconds)
        return math.ceil(max(earliest, step + 1) / stride) * stride


def seconds_to_fetch(blocks: list[Block], peers: ReplayPeers) -> float:
    """Fetches some of the blocks from ranks that are waiting, and returns the time for all."""
    sizes = {it: _size_of(it) for it in blocks if len(it.holders) > 1 and it.weights}
    if not sizes:
        return 0.0
    shared, total, size = list(sizes), sum(sizes.values()), 0
    job, started = Job(), clock.timer()
    try:
        with contextlib.suppress(Refused), peers.replaying(job, blocks):  # The audit will say why.
            smallest = min(shared, key=sizes.__getitem__)
            peers.fetch(smallest, smallest.weights, _discard)  # This one also connects.
            started = clock.timer()
            middle = len(shared) // 2  # The first block, with the embedding, may be very large.
            for block in shared[middle:] + shared[:middle]:
                peers.fetch(block, block.weights, _discard)
                size += sizes[block]
                # A small block alone would give the latency, and not the rate.
                if size >= total / len(shared) and clock.timer() - started > _SECONDS_FOR_TIMING:
                    break
        return (clock.timer() - started) * (total / size if size else 1)
    finally:
        peers.finish(job)


def _size_of(block: Block) -> int:
    return sum(math.prod(it.shape) * it.dtype.itemsize for it in block.weights)


def _discard(weight: ShardedWeight, _position: int, shard: Tensor | Incoming) -> None:
    if not isinstance(shard, Tensor):
        shard(torch.empty(0, dtype=weight.dtype, device="cpu"))

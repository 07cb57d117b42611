"""Counts this rank's collectives, also those that no function mode sees.

It does not import torch, since the watchdog loads it before the script runs.
"""

import sys


def collectives_launched() -> int | None:
    """Returns their number so far, or None if there is no other rank or a backend keeps no count.

    NCCL leaves out sends and receives.
    """
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    try:
        shared = [it for it in list(c10d._world.pg_map) if it.size() > 1] if c10d else ()
        return sum(it._get_sequence_number_for_group() for it in shared) if shared else None
    except (AttributeError, RuntimeError):
        return None


class CollectiveCount:
    """Tells whether a collective was launched between two points of the code."""

    def __init__(self) -> None:
        self._count = collectives_launched()
        self._is_counted = self._count is not None  # An exception is too slow to repeat.

    def has_risen(self) -> bool:
        """Compares with the previous call, unless `forget` has been called since."""
        if not self._is_counted:
            return False
        before, self._count = self._count, collectives_launched()
        return before is not None and before != self._count

    def forget(self) -> None:
        self._count = None


def world_size() -> int:
    """Returns the number of ranks, or 0 if there is no process group."""
    distributed = sys.modules["torch.distributed"]
    is_ready = distributed.is_available() and distributed.is_initialized()
    return int(distributed.get_world_size()) if is_ready else 0

"""Reads a process's rank and replica from its launcher. This file does not import torch."""

import os
import sys

from ..core.identity import Identity
from .monarch import actor_rank


def read_identity(default_rank: int) -> Identity:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Identity(distributed.get_rank(), distributed.get_world_size())
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and size.isdecimal():
        return Identity(int(rank), int(size))
    return Identity(*(actor_rank() or (default_rank, 1)))


def read_replica() -> str | None:
    """Returns the name that torchft's launchers give. Its manager, once built, may give another."""
    return os.environ.get("REPLICA_GROUP_ID") if "TORCHFT_LIGHTHOUSE" in os.environ else None

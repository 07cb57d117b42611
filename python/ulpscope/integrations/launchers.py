"""Reads a process's rank and replica from its launcher. This file does not import torch."""

import os
import sys

from ..core.identity import Identity, from_variables, scheduled_task
from .monarch import actor_rank


def read_identity(worker_index: int | None = None) -> Identity:
    """`worker_index` counts among the workers of one script, which all inherit its task."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Identity(distributed.get_rank(), distributed.get_world_size())
    if given := from_variables("RANK", "WORLD_SIZE"):
        return given
    if actor := actor_rank():
        return Identity(*actor)
    return (worker_index is None and scheduled_task()) or Identity(worker_index or 0, 1)


def read_replica() -> str | None:
    """Returns the name that torchft's launchers give. Its manager, once built, may give another."""
    return os.environ.get("REPLICA_GROUP_ID") if "TORCHFT_LIGHTHOUSE" in os.environ else None

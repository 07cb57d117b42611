"""The process's rank and the size of its job."""

from dataclasses import dataclass


@dataclass
class Identity:
    """Read from the launcher's environment, and corrected when the process joins a group."""

    rank: int
    world_size: int

"""The process's place in its job."""

from dataclasses import dataclass


@dataclass
class Identity:
    """A process has one. It is read from the launcher, and corrected when a group is joined."""

    rank: int
    world_size: int

"""How much of a job's metrics each process keeps."""

from __future__ import annotations

from dataclasses import dataclass

_RANK_0_BYTES = 16 << 20
_OTHER_RANKS_BYTES = 16 << 20  # shared by all the other ranks
_MIN_BYTES = 16 << 10
_RANKS_IN_FULL = 8


@dataclass
class Quota:
    bytes: int = _RANK_0_BYTES  # of metrics in the record, once it has been thinned
    stride: int = 1  # every n-th step is recorded; a power of two

    @classmethod
    def of(cls, rank: int, world_size: int) -> Quota:
        """Returns a rank's quota. Rank 0 records every step, since ranks advance together.

        Other ranks record every 2nd step in a job of 16 ranks, and every 128th in a job of 1,024.
        """
        if rank == 0:
            return cls()
        others = max(1, world_size - 1)
        stride = 1 << (others // _RANKS_IN_FULL).bit_length()
        return cls(max(_OTHER_RANKS_BYTES // others, _MIN_BYTES), stride)

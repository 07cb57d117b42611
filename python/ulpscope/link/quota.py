"""How much of a job's metrics each process keeps."""

from __future__ import annotations

from dataclasses import dataclass

_RANK_0_BYTES = 16 << 20
_OTHER_RANKS_BYTES = 16 << 20  # between them
_LEAST_BYTES = 16 << 10
_RANKS_IN_FULL = 8


@dataclass
class Quota:
    bytes: int = _RANK_0_BYTES  # of metrics in the record, once it has been thinned
    stride: int = 1  # steps from one that is written to the next; a power of two

    @classmethod
    def of(cls, rank: int, world_size: int) -> Quota:
        """Ranks step together, so rank 0 can tell the run's course for all.

        However many the others are, they write no more between them than eight ranks would.
        """
        if rank == 0:
            return cls()
        others = max(1, world_size - 1)
        stride = 1 << (others // _RANKS_IN_FULL).bit_length()
        return cls(max(_OTHER_RANKS_BYTES // others, _LEAST_BYTES), stride)

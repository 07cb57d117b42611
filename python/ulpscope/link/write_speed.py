"""Detects when the run's folder is too slow to be written on the training thread."""

from time import monotonic

# A write to the page cache takes microseconds, and one that goes to a server a round trip.
_SLOW_SECONDS = 0.0002
# On a busy machine any write may be preempted, but not so many in a row.
_SLOW_WRITES = 64
_SHARE_OF_RUN = 0.01


class WriteSpeed:
    def __init__(self) -> None:
        self.is_slow = False  # never reset
        self._writes = 0
        self._since = self._spent = 0.0

    def wrote(self, began: float) -> None:
        """Counts a write that has just ended. `began` is on the monotonic clock."""
        ended = monotonic()
        if ended - began < _SLOW_SECONDS:
            self._writes = 0
            return
        if self._writes == 0:
            self._since, self._spent = began, 0.0
        self._writes += 1
        self._spent += ended - began
        if self._writes >= _SLOW_WRITES:
            self.is_slow |= self._spent > _SHARE_OF_RUN * (ended - self._since)
            self._writes = 0

"""Coordinates a stop across ranks. This base class serves a job with a single process."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Literal

# "pause" can wait for the next step, where every rank can make it. "now" cannot.
StopRequest = Literal["pause", "now", "exit"]
# "own" is a stop that this rank requested, and "peer" one that another rank requested.
Verdict = Literal["own", "peer", "exit"]


class StopCoordinator:
    poll_seconds = 1.0  # how often a stopped rank asks `is_needed_by_peer`

    def before_update(self, request: StopRequest | None) -> Verdict | None:
        """Decides whether to stop at this update. After None, a requested pause stays pending."""
        if request is None:
            return None
        return "exit" if request == "exit" else "own"

    def collective_timeout(self) -> float:
        """Returns the seconds for which other ranks wait for this one before they fail."""
        return math.inf

    def seconds_left(self) -> float:
        """Returns how long a stop may last before another rank's collective would time out."""
        return math.inf

    @contextlib.contextmanager
    def stopped(self, resume: Callable[[], None]) -> Iterator[float]:
        """Wraps every stop except the one at entry, and yields its time limit in seconds.

        When another rank continues, `resume` is called from another thread, maybe more than once.
        """
        yield math.inf

    def is_needed_by_peer(self) -> bool:
        """Returns whether another rank is making a replay in which this one may have a part."""
        return False

    def serve_peers(self) -> None:
        """Takes part in that replay, if there is one."""

    # The socket's thread calls these. They matter to a lagging rank: one that missed a stop, and
    # now waits in a collective for the rank that is paused.

    def release(self) -> None:
        """Resumes the paused rank that this rank is waiting for."""

    def check_can_answer(self) -> None:
        """Raises a Refusal while this rank is waiting for a paused rank."""

"""What a stop asks of the job's other ranks. With none, the answers are these."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Literal

# "pause" can wait for the next step, where every rank can make it. "now" cannot.
StopRequest = Literal["pause", "now", "exit"]
# "own" is the stop that this rank wished for, and "peer" one that it joins.
Verdict = Literal["own", "peer", "exit"]


class StopCoordinator:
    def before_update(self, request: StopRequest | None) -> Verdict | None:
        """Asked before every update. With None the rank goes on, and a pause stays requested."""
        if request is None:
            return None
        return "exit" if request == "exit" else "own"

    def seconds_left(self) -> float:
        """How long a stop may last before another rank's collective would time out."""
        return math.inf

    @contextlib.contextmanager
    def holding(self, resume: Callable[[], None]) -> Iterator[float]:
        """Around every stop but the one at entry. Gives its limit in seconds.

        `resume` is called, from another thread and maybe more than once, when another rank goes on.
        """
        yield math.inf

    # The socket's thread calls these. They matter to a rank that had passed the update of another's
    # stop, and waits for it in a collective.

    def release(self) -> None:
        """Ends the stop that this rank waits behind."""

    def check_can_answer(self) -> None:
        """Raises a Refusal while it waits."""

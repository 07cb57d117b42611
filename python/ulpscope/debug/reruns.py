"""What the debugger asks of the precision profiler at a stop."""

from collections.abc import Callable
from typing import Literal, Protocol

from ..core.frames import Frame
from ..core.log import Json
from ..step.step import Update


class Reruns(Protocol):
    def profile(self, update: Update, is_stopped: Callable[[], bool]) -> Json:
        """Profiles the stopped step if it can, and otherwise the next."""

    def judge_loss(
        self, update: Update, origin: Frame
    ) -> tuple[Literal["precision", "data-or-maths", "undecided"], str] | None:
        """Whether float32 cures a NaN or Inf from the loss code. None if it cannot be run."""

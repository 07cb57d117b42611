"""What a listener needs of the other ranks, to replay a step on which they would not wait."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass
class Meeting:
    deadline: float = math.inf  # a monotonic time, until which the job may be held up
    has_all: bool = False
    # Rank 0 may set it to JSON. Afterwards every rank has that, unless one of them was missing.
    note: Any = None


class Meetings(Protocol):
    def held(
        self, purpose: str, unless: Callable[[], object] = bool
    ) -> contextlib.AbstractContextManager[Meeting]:
        """Waits for all ranks, or until `unless`. If all come, none leaves before the others."""

    def invite(self, step: int) -> bool:
        """Tells every rank that this one will profile a step. Returns whether all have heard."""


class Alone:
    """The meetings of a process that has no other ranks to wait for."""

    def held(
        self, purpose: str, unless: Callable[[], object] = bool
    ) -> contextlib.AbstractContextManager[Meeting]:
        return contextlib.nullcontext(Meeting(has_all=True))

    def invite(self, step: int) -> bool:
        return True

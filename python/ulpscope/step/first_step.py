"""Tells when a process first shows that it trains."""

from collections.abc import Callable

from .context import Context
from .listener import Listener


class FirstStep(Listener):
    part = "opening the record"

    def __init__(self, context: Context, then: Callable[[], object]) -> None:
        super().__init__(context)
        self._then = then

    def backward_begins(self) -> None:
        self.is_active = False
        self._then()

    before_numbering = backward_begins

"""A function mode that knows when it missed compiled code, and that its own hook can remove."""

import itertools
import sys
from collections.abc import Callable

from .compiled import can_step_aside as can_step_aside
from .operations import OperationHook, OperationWatch

_MAX_EVENTS = 10_000


class UncompiledWatch(OperationWatch):
    def __init__(self, hook: OperationHook, on_skip: Callable[[], None] = lambda: None) -> None:
        """`on_skip` hears of each call of compiled code."""
        super().__init__(hook)
        self.on_skip = on_skip

    def stop_from_hook(self) -> None:
        """Mutes the mode now, and removes it at the script's next call or return.

        Torch takes a mode off its stack while the hook runs, and puts it back afterwards.
        """
        self.stop()
        events = itertools.count()

        def remove(*_: object) -> None:
            if not self.is_on:
                self.stop()
            if self.is_on or not self.is_installed or next(events) > _MAX_EVENTS:
                sys.setprofile(None)

        if sys.getprofile() is None:
            sys.setprofile(remove)

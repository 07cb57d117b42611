"""Finds out how a script ended when Python started it, and not the probe.

Python shows exit handlers no exit code. The outermost frame shows whether the script returned, and
a patch of `sys.exit` gives the code if it did not. That of a bare `raise SystemExit` stays unknown.
"""

import atexit
import dis
import os
import sys
import threading
import traceback
from collections.abc import Callable

from ..core.log import Json
from ..core.patching import Call, patch
from .places import script_line


class ExitStatus:
    def __init__(
        self, exits: Callable[[object], None], ended: Callable[[SystemExit, Json], None]
    ) -> None:
        """`exits` is given the status at each `sys.exit`, which the script may yet catch."""
        self._exits = exits
        self._ended = ended
        self._pid = os.getpid()
        self._outermost = [frame for frame, _ in traceback.walk_stack(sys._getframe())][-1]
        # No exception is kept, since its frames would keep the script's variables alive.
        self._exit: tuple[tuple[object, ...], Json, int] | None = None

    def install(self) -> None:
        if threading.current_thread() is threading.main_thread():
            patch(sys, "exit", self._note_exit)
            atexit.register(self._report)

    def _note_exit(self, original: Call, *args: object) -> None:
        if threading.current_thread() is threading.main_thread():
            place = script_line(traceback.walk_stack(sys._getframe()))
            self._exit = args, place, self._outermost.f_lasti
            self._exits(args[0] if args else None)
        original(*args)

    def _report(self) -> None:
        if os.getpid() != self._pid:
            return
        frame = self._outermost
        instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
        if instruction.startswith("RETURN"):
            self._ended(SystemExit(0), {})
        elif self._exit:
            args, place, offset = self._exit
            if offset == frame.f_lasti or instruction == "RERAISE":  # or else it was caught
                self._ended(SystemExit(*args), place)

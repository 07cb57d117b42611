"""Notes the signals that end or warn a job, and leaves their effects as they were.

A Python handler of ours for SIGTERM would not run while the trainer waits in a collective, and so
would keep alive a process that should die. `faulthandler` needs no interpreter: it writes the
stack to the pulse file and raises the signal again. The script's own handlers are only wrapped.
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import os
import signal
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..gaps import Gaps
from ..link.events import EventLog
from .places import script_line
from .progress import Progress

_PART = "watching signals"
# Those with which schedulers end a job or warn it. Ctrl+C shows as KeyboardInterrupt.
_NAMES = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_WATCHED = {getattr(signal, name) for name in _NAMES if hasattr(signal, name)}
_MAX_EVENTS = 100


class _Noting:
    """The script's handler, with a note before it."""

    def __init__(self, handler: Callable[..., Any], run: Callable[..., Any]) -> None:
        self.handler = handler
        self._run = run

    def __call__(self, number: int, frame: FrameType | None) -> Any:
        return self._run(self.handler, number, frame)


class Signals:
    def __init__(self, log: EventLog, gaps: Gaps, progress: Progress, dumps: int | None) -> None:
        """`dumps` is the descriptor to which a dying process writes its stack."""
        self._log = log
        self._gaps = gaps
        self._progress = progress
        self._dumps = dumps
        self._pid = os.getpid()
        self._events = 0
        self._dumps_sigterm = self._dumps_crashes = False

    def install(self) -> None:
        set_handler, get_handler = signal.signal, signal.getsignal

        @functools.wraps(set_handler)
        def set_noting(signalnum: int, handler: Any) -> Any:
            if signalnum not in _WATCHED or os.getpid() != self._pid:
                return _unwrapped(set_handler(signalnum, handler))
            noting = _Noting(_unwrapped(handler), self._handle) if callable(handler) else handler
            if signalnum == signal.SIGTERM:
                self._stop_dumping_sigterm()
            try:
                return _unwrapped(set_handler(signalnum, noting))
            finally:
                self._dump_sigterm()

        @functools.wraps(get_handler)
        def get_own(signalnum: int) -> Any:
            return _unwrapped(get_handler(signalnum))

        signal.signal, signal.getsignal = set_noting, get_own
        for number in _WATCHED:
            if callable(handler := signal.getsignal(number)):
                with contextlib.suppress(ValueError):  # not on the main thread
                    set_noting(number, handler)
        self._dump_sigterm()
        if self._dumps is not None and not faulthandler.is_enabled():
            faulthandler.enable(self._dumps, all_threads=False)
            self._dumps_crashes = True
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.stop_dumping)

    def stop_dumping(self) -> None:
        """A forked worker's death is not its parent's."""
        self._stop_dumping_sigterm()
        if self._dumps_crashes:
            faulthandler.disable()
        self._dumps, self._dumps_crashes = None, False

    def _dump_sigterm(self) -> None:
        is_fatal = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        if is_fatal and self._dumps is not None and hasattr(faulthandler, "register"):
            faulthandler.register(signal.SIGTERM, self._dumps, all_threads=False, chain=True)
            self._dumps_sigterm = True

    def _stop_dumping_sigterm(self) -> None:
        if self._dumps_sigterm:
            self._dumps_sigterm = False
            faulthandler.unregister(signal.SIGTERM)

    def _handle(self, handler: Callable[..., Any], number: int, frame: FrameType | None) -> Any:
        if os.getpid() == self._pid and self._events < _MAX_EVENTS:
            self._events += 1
            self._gaps.attempt(_PART, self._emit, number, frame)
        try:
            return handler(number, frame)
        except Exception as error:
            self._gaps.scripts_own_error = error
            raise

    def _emit(self, number: int, top: FrameType | None) -> None:
        place = script_line(traceback.walk_stack(top) if top else ())
        name = signal.Signals(number).name
        self._log.emit("signal", signal=name, **self._progress.position, **place)


def _unwrapped(handler: Any) -> Any:
    while isinstance(handler, _Noting):
        handler = handler.handler
    return handler

"""Notes the signals that the script handles itself, and leaves their effects as they were."""

import contextlib
import os
import signal
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..core.gaps import Gaps
from ..core.patching import Call, patch
from ..link.events import EventLog
from .dumps import Dumps
from .places import script_line
from .progress import Progress

_PART = "watching signals"
# Those with which schedulers end a job or warn it. Ctrl+C shows as KeyboardInterrupt.
_NAMES = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_NOTED = {getattr(signal, name) for name in _NAMES if hasattr(signal, name)}
# An alarm is no news, but what its handler raises must reach the script all the same.
_WRAPPED = _NOTED | ({signal.SIGALRM} if hasattr(signal, "SIGALRM") else set())
_MAX_EVENTS = 100


class _Noting:
    """The script's handler, with a note before it."""

    def __init__(self, handler: Callable[..., Any], run: Callable[..., Any]) -> None:
        self.handler = handler
        self._run = run

    def __call__(self, number: int, frame: FrameType | None) -> Any:
        return self._run(self.handler, number, frame)


class Signals:
    def __init__(self, log: EventLog, gaps: Gaps, progress: Progress, dumps: Dumps) -> None:
        self._log = log
        self._gaps = gaps
        self._progress = progress
        self._dumps = dumps
        self._pid = os.getpid()
        self._events = 0

    def install(self) -> None:
        patch(signal, "signal", self._set_handler)
        patch(signal, "getsignal", lambda original, signalnum: _unwrapped(original(signalnum)))
        for number in _WRAPPED:
            if callable(handler := signal.getsignal(number)):
                with contextlib.suppress(ValueError):  # not on the main thread
                    signal.signal(number, handler)

    def _set_handler(self, original: Call, signalnum: int, handler: Any) -> Any:
        # Elsewhere than on the main thread, the call raises and changes nothing.
        is_main = threading.current_thread() is threading.main_thread()
        if signalnum not in _WRAPPED or os.getpid() != self._pid or not is_main:
            return _unwrapped(original(signalnum, handler))
        noting = _Noting(_unwrapped(handler), self._handle) if callable(handler) else handler
        is_sigterm = signalnum == signal.SIGTERM
        with self._dumps.making_way() if is_sigterm else contextlib.nullcontext():
            return _unwrapped(original(signalnum, noting))

    def _handle(self, handler: Callable[..., Any], number: int, frame: FrameType | None) -> Any:
        if number in _NOTED and os.getpid() == self._pid and self._events < _MAX_EVENTS:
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

"""Records the signals that the script handles itself, without changing their effects."""

import contextlib
import functools
import os
import signal
import threading
import traceback
from types import FrameType
from typing import Any

from ..core.gaps import Gaps
from ..core.patching import Call, patch
from .dumps import Dumps
from .places import script_line
from .progress import Progress

_PART = "watching signals"
# Those with which schedulers end a job or warn it. Ctrl+C shows as KeyboardInterrupt.
_NAMES = ("SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
_RECORDED = {getattr(signal, name) for name in _NAMES if hasattr(signal, name)}
# SIGALRM is not recorded, but an exception from its handler must still reach the script.
_WRAPPED = _RECORDED | ({signal.SIGALRM} if hasattr(signal, "SIGALRM") else set())
_MAX_EVENTS = 100


class _Wrapper(functools.partial[Any]):
    """`Signals._handle` bound to the script's handler. The subclass makes it recognisable."""


class Signals:
    def __init__(self, gaps: Gaps, progress: Progress, dumps: Dumps) -> None:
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
        # Off the main thread, the call raises and changes nothing.
        is_main = threading.current_thread() is threading.main_thread()
        if signalnum not in _WRAPPED or os.getpid() != self._pid or not is_main:
            return _unwrapped(original(signalnum, handler))
        wrapped = _Wrapper(self._handle, _unwrapped(handler)) if callable(handler) else handler
        is_sigterm = signalnum == signal.SIGTERM
        with self._dumps.sigterm_released() if is_sigterm else contextlib.nullcontext():
            return _unwrapped(original(signalnum, wrapped))

    def _handle(self, handler: Call, number: int, frame: FrameType | None) -> Any:
        if number in _RECORDED and os.getpid() == self._pid and self._events < _MAX_EVENTS:
            self._events += 1
            self._gaps.attempt(_PART, self._emit, number, frame)
        try:
            return handler(number, frame)
        except Exception as error:
            self._gaps.scripts_own_error = error
            raise

    def _emit(self, number: int, top: FrameType | None) -> None:
        place = script_line(traceback.walk_stack(top) if top else ())
        self._progress.emit("signal", signal=signal.Signals(number).name, **place)


def _unwrapped(handler: Any) -> Any:
    while isinstance(handler, _Wrapper):
        handler = handler.args[0]
    return handler

"""Dumps a dying process's stack to the heartbeat file, unless the signal has another handler.

A Python handler of ours for SIGTERM would not run while the trainer waits in a collective, and so
would keep alive a process that should die. `faulthandler` needs no interpreter: it writes the
stack and raises the signal again.
"""

import contextlib
import faulthandler
import os
import signal
from collections.abc import Iterator
from typing import Any

from ..core.patching import Call, patch

_CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE")


class Dumps:
    def __init__(self) -> None:
        self._descriptor: int | None = None
        self._sigterm_handler: int | None = None  # its address, once we have installed it
        self._dumps_crashes = False

    def install(self, descriptor: int | None) -> None:
        # On Windows, `faulthandler` takes no SIGTERM, and also dumps exceptions that are handled.
        if descriptor is None or not hasattr(faulthandler, "register"):
            return
        # A JVM in the process, for one, handles SIGSEGV in its ordinary work.
        if not any(_native_handler(getattr(signal, name)) for name in _CRASHES):
            self._dump_on_crashes(descriptor)
        self._descriptor = descriptor
        self._dump_on_sigterm()
        os.register_at_fork(after_in_child=self._stop)  # a worker's death is not its parent's

    @contextlib.contextmanager
    def sigterm_released(self) -> Iterator[None]:
        """Removes the SIGTERM dump while the script sets a handler, and restores it if it can."""
        if self._sigterm_handler is not None:
            self._sigterm_handler = None
            faulthandler.unregister(signal.SIGTERM)
        try:
            yield
        finally:
            self._dump_on_sigterm()

    def _dump_on_sigterm(self) -> None:
        if self._descriptor is not None and not _native_handler(signal.SIGTERM):
            faulthandler.register(signal.SIGTERM, self._descriptor, all_threads=False, chain=True)
            self._sigterm_handler = _native_handler(signal.SIGTERM)

    def _dump_on_crashes(self, descriptor: int) -> None:
        faulthandler.enable(descriptor, all_threads=False)
        self._dumps_crashes = True

        def enable(original: Call, *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            self._dumps_crashes = False

        patch(faulthandler, "enable", enable)
        patch(faulthandler, "is_enabled", lambda original: original() and not self._dumps_crashes)

    def _stop(self) -> None:
        # Unregistering puts back the default, even over a handler that has since replaced ours.
        if self._sigterm_handler and self._sigterm_handler == _native_handler(signal.SIGTERM):
            faulthandler.unregister(signal.SIGTERM)
        if self._dumps_crashes:
            faulthandler.disable()
        self._descriptor, self._sigterm_handler, self._dumps_crashes = None, None, False


def _native_handler(number: int) -> int | None:
    """Returns the handler's address, or None by default. `getsignal` misses handlers set in C."""
    import ctypes  # here, as a Python built without it should lose only the dumps

    get = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
    address: int | None = get(number)
    return address

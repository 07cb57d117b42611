"""Records how a process fails: by an exception, by an exit code, or because another rank did."""

import _thread
import contextlib
import os
import re
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, Literal

from ..core.frameworks import IN_USE, has_class
from ..core.gaps import Gaps, describe
from ..core.log import Json
from ..core.patching import Call, patch
from ..core.redact import redact
from . import tracebacks
from .places import script_line
from .progress import Progress

Kind = Literal["exception", "memory", "exit", "peer", "timeout"]

_PART = "recording how the script ends"
_EXIT_TIMEOUT_SECONDS = 5.0
_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|not enough memory|_ALLOC_FAILED", re.IGNORECASE
)
_TIMED_OUT = re.compile(r"time[d ]+out|timeout|monitoredBarrier", re.IGNORECASE)
# A data loader's download can be reset or time out too, so the text must name the transport.
_FROM_TRANSPORT = re.compile(r"gloo|nccl|c10d|TCPStore|monitoredBarrier|lighthouse", re.IGNORECASE)
_PEER_GONE = re.compile(
    r"(closed|reset) by|broken pipe|connection (refused|closed|was likely closed)|read error"
    r"|socket (closed|unexpectedly)|remote process exited|ncclRemoteError|was aborted"
    r"|failed to recv|connectFullMesh",
    re.IGNORECASE,
)
_TRANSPORT_ERRORS = {"DistBackendError", "DistNetworkError", "DistStoreError"}
# What a launcher or a supervisor raises for a worker's failure.
_RELAYED = {"ChildFailedError", "ProcessExitedException", "ProcessRaisedException"}


class Endings:
    def __init__(self, gaps: Gaps, progress: Progress) -> None:
        self._gaps = gaps
        self._progress = progress
        self._pid = os.getpid()
        self.fields: Json = {}  # of the `end` event
        self.is_over = False  # once that is written

    @property
    def has_failed(self) -> bool:
        return bool(self.fields.get("exitCode"))

    def install(self, before_sudden_exit: Callable[[], None]) -> None:
        tracebacks.cover_excepthook()
        print_exception = sys.excepthook

        def on_exception(kind: type[BaseException], error: BaseException, trace: Any) -> None:
            if not hasattr(sys, "ps1"):  # an interactive session survives an exception
                self.script_ended(error)
            print_exception(kind, error, trace)

        def exit_later(exit_at_once: Call, status: int) -> None:
            time.sleep(_EXIT_TIMEOUT_SECONDS)
            exit_at_once(status)

        def on_exit(exit_at_once: Call, status: int) -> None:
            """Ends the record first, as `os._exit` skips exit handlers and looks like a kill."""
            try:
                if os.getpid() == self._pid and isinstance(status, int):
                    system_exit = SystemExit(status)
                    system_exit.__context__ = sys.exc_info()[1]
                    # The script may be exiting because the disk hangs, so our writes get a timeout.
                    with contextlib.suppress(RuntimeError):
                        _thread.start_new_thread(exit_later, (exit_at_once, status))
                    self.script_ended(system_exit)
                    self._gaps.attempt(_PART, before_sudden_exit)
            finally:
                exit_at_once(status)

        sys.excepthook = on_exception
        patch(os, "_exit", on_exit)
        tracebacks.install()

    def script_ended(self, error: BaseException | None, place: Json | None = None) -> None:
        """Records a failure now, as the launcher may kill the process before exit handlers run."""
        if os.getpid() == self._pid and not (self.is_over or self.has_failed):
            self._gaps.attempt(_PART, self._record, error, place)

    def _record(self, error: BaseException | None, place: Json | None) -> None:
        self.fields = _end_fields(error)
        if error is None or not self.has_failed:
            return
        kind, blamed = classify(error)
        if isinstance(blamed, SystemExit):
            words = f": {redact(blamed.code)[:300]}" if isinstance(blamed.code, str) else ""
            text = f"exit code {self.fields['exitCode']}{words}"
        else:
            text = describe(blamed)
        raised = reversed(list(traceback.walk_tb(blamed.__traceback__)))
        if place is None:
            place = script_line(raised if blamed.__traceback__ else traceback.walk_stack(None))
        self._progress.emit("failure", kind=kind, error=text, **place)


def classify(error: BaseException) -> tuple[Kind, BaseException]:
    """Returns the kind of failure and the exception to blame, which `error` may have wrapped."""
    first = _root_cause(error)
    if kind := _kind_of(first):
        return kind, first
    kind = _kind_of(error)
    is_transport = kind in ("peer", "timeout") and not _is_relayed(error)
    # Cleaning up after a failure often loses a peer too, or ends in an exit code.
    if (is_transport or isinstance(error, SystemExit)) and isinstance(first, Exception):
        return "exception", first
    return kind or ("exit" if isinstance(error, SystemExit) else "exception"), error


def _kind_of(error: BaseException) -> Kind | None:
    text = _text_of(error)
    if _is_relayed(error):
        return "peer"
    if has_class(error, ("MemoryError", "OutOfMemoryError")) or _OUT_OF_MEMORY.search(text):
        return "memory"
    if has_class(error, _TRANSPORT_ERRORS) or _FROM_TRANSPORT.search(text):
        if _PEER_GONE.search(text):
            return "peer"
        if _TIMED_OUT.search(text):
            return "timeout"
    return None


def _is_relayed(error: BaseException) -> bool:
    return has_class(error, _RELAYED.union(*(framework.relayed_errors for framework in IN_USE)))


def _root_cause(error: BaseException) -> BaseException:
    """Returns the first exception that was raised in a chain, which may have a cycle."""
    seen = {id(error)}
    while (cause := error.__cause__ or error.__context__) is not None and id(cause) not in seen:
        seen.add(id(cause))
        error = cause
    return error


def _text_of(error: BaseException) -> str:
    try:
        return str(error)[:2000]
    except Exception:
        return ""


def _end_fields(error: BaseException | None) -> Json:
    if error is None:
        return {"exitCode": 0}
    if isinstance(error, SystemExit):
        code = error.code or 0
        return {"exitCode": int(code) if isinstance(code, int) else 1}
    is_interrupt = isinstance(error, KeyboardInterrupt)
    return {"exitCode": 130 if is_interrupt else 1, "error": describe(error)}

"""How a process fails: by an exception, by an exit code, or because another rank did."""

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
from ..link.events import EventLog
from .places import script_line
from .progress import Progress

Kind = Literal["exception", "memory", "exit", "peer", "timeout"]

_PART = "recording how the script ends"
_EXIT_PATIENCE_SECONDS = 5.0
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
    def __init__(self, log: EventLog, gaps: Gaps, progress: Progress) -> None:
        self._log = log
        self._gaps = gaps
        self._progress = progress
        self._pid = os.getpid()
        self.fields: Json = {}  # of the `end` event
        self.is_over = False  # once that is written
        self.listeners: list[Callable[[BaseException, Kind], None]] = []

    @property
    def has_failed(self) -> bool:
        return bool(self.fields.get("exitCode"))

    def install(self, before_sudden_exit: Callable[[], None]) -> None:
        print_exception = sys.excepthook

        def on_exception(kind: type[BaseException], error: BaseException, trace: Any) -> None:
            if not hasattr(sys, "ps1"):  # a prompt outlives its exceptions
                self.script_ended(error)
            print_exception(kind, error, trace)

        def exit_later(exit_at_once: Call, status: int) -> None:
            time.sleep(_EXIT_PATIENCE_SECONDS)
            exit_at_once(status)

        def on_exit(exit_at_once: Call, status: int) -> None:
            """`os._exit` runs no exit handlers, and would look like a kill."""
            try:
                if os.getpid() == self._pid and isinstance(status, int):
                    leaving = SystemExit(status)
                    leaving.__context__ = sys.exc_info()[1]
                    # A script's own watchdog ends it this way, perhaps because the disk hangs.
                    with contextlib.suppress(RuntimeError):
                        _thread.start_new_thread(exit_later, (exit_at_once, status))
                    self.script_ended(leaving)
                    self._gaps.attempt(_PART, before_sudden_exit)
            finally:
                exit_at_once(status)

        sys.excepthook = on_exception
        patch(os, "_exit", on_exit)

    def script_ended(self, error: BaseException | None) -> None:
        """Written at once, as the launcher may kill the process before its exit handlers run."""
        if os.getpid() == self._pid and not (self.is_over or self.has_failed):
            self._gaps.attempt(_PART, self._record, error)

    def _record(self, error: BaseException | None) -> None:
        self.fields = _end_fields(error)
        if error is None or not self.has_failed:
            return
        kind, telling = classify(error)
        if isinstance(telling, SystemExit):
            words = f": {redact(telling.code)[:300]}" if isinstance(telling.code, str) else ""
            text = f"exit code {self.fields['exitCode']}{words}"
        else:
            text = describe(telling)
        raised = reversed(list(traceback.walk_tb(telling.__traceback__)))
        place = script_line(raised if telling.__traceback__ else traceback.walk_stack(None))
        self._log.emit("failure", kind=kind, error=text, **self._progress.position, **place)
        for listener in self.listeners:
            listener(error, kind)


def classify(error: BaseException) -> tuple[Kind, BaseException]:
    """The kind of failure, and the exception that tells of it, which a handler may have wrapped."""
    first = _chain(error)[0]
    if kind := _kind_of(first):
        return kind, first
    kind = _kind_of(error)
    is_relayed = kind == "peer" and _is_relayed(error)
    # Cleaning up after a failure often loses a peer too, or ends in an exit code.
    hides_first = isinstance(error, SystemExit) or (kind in ("peer", "timeout") and not is_relayed)
    if hides_first and isinstance(first, Exception):
        return "exception", first
    return kind or ("exit" if isinstance(error, SystemExit) else "exception"), error


def _kind_of(error: BaseException) -> Kind | None:
    names = {base.__name__ for base in type(error).__mro__}
    text = _text_of(error)
    if _is_relayed(error):
        return "peer"
    if names & {"MemoryError", "OutOfMemoryError"} or _OUT_OF_MEMORY.search(text):
        return "memory"
    if names & _TRANSPORT_ERRORS or _FROM_TRANSPORT.search(text):
        if _PEER_GONE.search(text):
            return "peer"
        if _TIMED_OUT.search(text):
            return "timeout"
    return None


def _is_relayed(error: BaseException) -> bool:
    return has_class(error, _RELAYED.union(*(framework.relayed_errors for framework in IN_USE)))


def _chain(error: BaseException) -> list[BaseException]:
    """The first to be raised comes first."""
    links: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and all(link is not seen for seen in links):
        links.insert(0, link)
        link = link.__cause__ or link.__context__
    return links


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

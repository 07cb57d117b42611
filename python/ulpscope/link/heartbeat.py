"""The heartbeat file, which is overwritten in place and shows where a killed process was.

Its first line has the time, the step and the phase. Next come slots for the latest steps that are
not in the record, and then whatever `faulthandler` writes as the process dies. The slots are
allocated at the start, so they can still be written when the disk is full.
"""

import contextlib
import os
import threading
from pathlib import Path
from time import monotonic

from ..core.clock import now
from .write_speed import WriteSpeed

RECENT_STEPS = 64

_SLOT_BYTES = 256
# Times are whole milliseconds with an exponent, since formatting a float takes far longer.
_TIME = b'{"time":%14de-3'
_BEAT = _TIME + b',"step":%d,"phase":"%s","since":%de-3%s}'


class Heartbeat:
    def __init__(self, speed: WriteSpeed) -> None:
        self._speed = speed
        self._unwritten: dict[int, bytes] = {}  # by slot, in a slow folder
        self._buffered = 0
        self.descriptor: int | None = None  # for appending
        self._slots: int | None = None
        self._opened: list[int] = []

    def open(self, path: Path) -> None:
        self._path = path
        with contextlib.suppress(OSError):  # the record reports an unwritable folder
            binary = getattr(os, "O_BINARY", 0)
            slots = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL | binary, 0o666)
            os.write(slots, _padded("") * (1 + RECENT_STEPS))
            self._slots = slots
            self.descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | binary)
            self._opened = [slots, self.descriptor]

    def beat(
        self, time: float, step: int, phase: str, since: float, exit_code: int | None = None
    ) -> None:
        exited = b"" if exit_code is None else b',"exitCode":%d' % exit_code
        line = _BEAT % (time * 1000 + 0.5, step, phase.encode(), since * 1000 + 0.5, exited)
        self._write(0, line.ljust(_SLOT_BYTES - 1))  # The newline is there already.

    def tick(self) -> None:
        """Updates only the time, so the watchdog thread never overwrites a newer step or phase."""
        self.flush()
        self._write(0, _TIME % (now() * 1000 + 0.5), may_wait=False)

    def flush(self) -> None:
        for slot in sorted(self._unwritten.copy()):
            if data := self._unwritten.pop(slot, None):
                self._write(slot, data, may_wait=False)

    def buffer(self, line: str) -> None:
        if len(line) < _SLOT_BYTES:
            self._write(1 + self._buffered % RECENT_STEPS, _padded(line))
            self._buffered += 1

    def remove(self) -> None:
        # The descriptors stay open, or a late beat could land in a file that took their number.
        descriptors, self._slots = (self._slots, self.descriptor), None
        with contextlib.suppress(OSError):
            try:
                self._path.unlink()
            except PermissionError:  # Windows removes no open file, so redirect them first
                with open(os.devnull, "wb") as devnull:
                    for descriptor in filter(None, descriptors):
                        os.dup2(devnull.fileno(), descriptor, inheritable=False)
                self._path.unlink()

    def close(self) -> None:
        """Frees the descriptors. No other thread may still beat, nor `faulthandler` have one."""
        self._slots = self.descriptor = None
        while self._opened:
            os.close(self._opened.pop())

    def _write(self, slot: int, data: bytes, *, may_wait: bool = True) -> None:
        """In a slow folder, a write that may wait is left to the watchdog."""
        if may_wait and self._speed.is_slow:
            self._unwritten[slot] = data
        elif (slots := self._slots) is not None:
            began = monotonic()
            try:
                _write_at(slots, data, slot * _SLOT_BYTES)
            except OSError as error:
                if error.errno is None:  # a TimeoutError from the script's signal handler
                    raise
            if may_wait:
                self._speed.wrote(began)


def _padded(line: str) -> bytes:
    return line.encode().ljust(_SLOT_BYTES - 1) + b"\n"


def _seek_and_write(descriptor: int, data: bytes, offset: int) -> int:
    with _seek_lock:
        os.lseek(descriptor, offset, os.SEEK_SET)
        return os.write(descriptor, data)


_seek_lock = threading.RLock()
_write_at = getattr(os, "pwrite", _seek_and_write)  # Windows has none

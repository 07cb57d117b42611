import contextlib
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from time import monotonic
from typing import BinaryIO

from ..core.clock import now
from ..core.console import say
from .folder import RunFolder
from .heartbeat import Heartbeat
from .quota import Quota
from .thinner import Thinner
from .write_speed import WriteSpeed

_RETRY_SECONDS = 5.0
_MAX_BACKLOG_BYTES = 4 << 20

_SEQ = re.compile(r'"seq":(\d+)')


class Record:
    """The run record on disk. When it cannot be written, it says so once and training goes on.

    A disk that filled up may get room again. Until then, lines wait in memory, metrics aside.
    In a slow folder, metrics wait for `tick`.
    """

    def __init__(self, folder: RunFolder, quota: Quota | None = None) -> None:
        self._path = folder.record
        self.quota = quota or Quota()
        self.thinner = Thinner(self._path, self.quota, self._closed)
        self._exists = False
        self._is_gone = False
        self._file: BinaryIO | None = None
        self._is_being_replaced = False
        self._backlog = bytearray()
        self._retry_at = 0.0
        self._lock = threading.RLock()
        self._is_writing = False
        self.speed = WriteSpeed()
        self._has_complained = False
        self.clock_offset = 0.0  # seconds by which the file system's clock is ahead of ours
        try:
            folder.create()
            # Unbuffered, so that a process killed without warning loses nothing.
            self._file = open(self._path, "xb", buffering=0)  # noqa: SIM115
            self._exists = True
            self.clock_offset = os.fstat(self._file.fileno()).st_mtime - now()
        except OSError as error:
            self._complain(error)
        self.heartbeat = Heartbeat(self._path.with_name(f"{folder.process}.pulse"), self.speed)

    @property
    def is_behind(self) -> bool:
        return bool(self._backlog)

    @property
    def folder(self) -> Path:
        return self._path.parent

    @property
    def thinning_error(self) -> str:
        """Why the record cannot be thinned. It is empty if it can, or if the record is gone."""
        return "" if self._is_gone else self.thinner.error

    def has_just_gone(self) -> bool:
        """Looks for the record on disk. Returns True once, when it is first found missing.

        It is not made again, because that could make the script's own `rmtree` fail.
        """
        if not self._exists or self._is_gone:
            return False
        try:
            os.stat(self._path)
        except (FileNotFoundError, NotADirectoryError):
            self._is_gone = self._has_complained = True
            self.thinner.stop()
            # A record that was only moved is still written. A deleted one would fill the disk.
            with self._lock, contextlib.suppress(OSError):
                self._exists = bool(self._file and os.fstat(self._file.fileno()).st_nlink)
        except OSError:
            pass  # A network file system that stumbles has not lost the file.
        return self._is_gone

    def append(self, line: str, *, is_metric: bool = False) -> None:
        if not self._exists:
            return
        if self._retry_at and now() >= self._retry_at:
            self.flush()
        is_put_off = self._retry_at or (is_metric and self.speed.is_slow)
        if is_put_off and len(self._backlog) >= _MAX_BACKLOG_BYTES:
            return
        if is_metric:
            if self._retry_at:
                return
            self.thinner.wrote(len(line) + 1)
        self._backlog.extend(f"{line}\n".encode())
        if is_put_off:
            return
        if is_metric and self._is_being_replaced:
            # So that the trainer need not wait, and a kill still loses no step.
            self.heartbeat.buffer(line)
            return
        began = monotonic()
        self.flush()
        self.speed.wrote(began)

    def tick(self) -> None:
        """For another thread: shows that the process lives, and writes what has been put off."""
        if self.speed.is_slow and not self._retry_at:
            self.flush()
        self.heartbeat.tick()
        self.thinner.start_if_due()

    def flush(self) -> None:
        with self._lock:
            self._write_backlog()

    @contextlib.contextmanager
    def _closed(self) -> Iterator[None]:
        self._is_being_replaced = True
        try:
            with self._lock:
                file, self._file = self._file, None
                if file:
                    file.close()
                yield
        finally:
            self._is_being_replaced = False
            self.flush()

    def _write_backlog(self) -> None:
        # A signal handler may emit in the middle of a write. The loop below takes its line too.
        if self._is_writing:
            return
        self._is_writing = True
        try:
            while self._backlog:
                self._file = self._file or open(self._path, "ab", buffering=0)  # noqa: SIM115
                del self._backlog[: self._file.write(bytes(self._backlog))]
            self._retry_at = 0.0
        except OSError as error:
            if error.errno is None:  # a TimeoutError from the script's signal handler
                raise
            self._retry_at = now() + _RETRY_SECONDS
            if not isinstance(error, FileNotFoundError):  # The watchdog reports a deleted folder.
                self._complain(error)
        finally:
            self._is_writing = False

    def read(self, start: int, stop: int) -> Iterator[str]:
        """The events from number `start` up to `stop`, as far as they are on disk."""
        try:
            with open(self._path, encoding="utf-8", errors="replace") as file:
                for line in file:
                    seq = _SEQ.search(line)
                    if not seq or not line.endswith("\n") or int(seq[1]) >= stop:
                        return
                    if int(seq[1]) >= start:
                        yield line.rstrip("\n")
        except OSError:
            return

    def _complain(self, error: OSError) -> None:
        if not self._has_complained:
            self._has_complained = True
            say(
                f"Cannot write {self._path}: {error.strerror}. Training goes on, and findings "
                "still appear in this log. Use --dir to record somewhere else."
            )

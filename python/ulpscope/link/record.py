"""The run record: one process's events on disk, as lines of JSON."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator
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
    """Appends lines to the record. If a write fails, it warns once and training goes on.

    A full disk may get room again, so it retries. Meanwhile metrics are dropped and other lines
    wait in memory. In a slow folder, metrics are written by `tick`, off the training thread.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._run_folder = folder
        self.folder = folder.path
        self.quota = Quota()
        self.is_open = False
        self._exists = False
        self._is_gone = False
        self._file: BinaryIO | None = None
        self._is_being_replaced = False
        self._backlog = bytearray()
        self._retry_at = 0.0
        self._lock = threading.RLock()
        self._is_writing = False
        self.speed = WriteSpeed()
        self._has_warned = False
        self._has_news = False  # more than metrics, since it was last written back
        self.clock_offset = 0.0  # seconds by which the file system's clock is ahead of ours
        self.heartbeat = Heartbeat(self.speed)

    def open(self, quota: Quota | None = None) -> None:
        """Creates the folder, the record and the heartbeat file."""
        folder = self._run_folder
        self._path = folder.record
        self.quota = quota or self.quota
        self.thinner = Thinner(self._path, self.quota, self._closed)
        self.is_open = True
        try:
            folder.create()
            # Unbuffered, so that a process killed without warning loses nothing.
            self._file = open(self._path, "xb", buffering=0)  # noqa: SIM115
            self._exists = True
            self.clock_offset = os.fstat(self._file.fileno()).st_mtime - now()
        except OSError as error:
            self._warn_once(error)
        self.heartbeat.open(self._path.with_name(f"{folder.process}.pulse"))

    @property
    def is_behind(self) -> bool:
        return bool(self._backlog)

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
            self._is_gone = self._has_warned = True
            self.thinner.stop()
            # A record that was only moved is still written. A deleted one would fill the disk.
            with self._lock, contextlib.suppress(OSError):
                self._exists = bool(self._file and os.fstat(self._file.fileno()).st_nlink)
        except OSError:
            pass  # A network file system may fail briefly without having lost the file.
        return self._is_gone

    def append(self, line: str, *, is_metric: bool = False) -> None:
        if not self._exists:
            return
        if self._retry_at and now() >= self._retry_at:
            self.flush()
        is_deferred = self._retry_at or (is_metric and self.speed.is_slow)
        if is_deferred and len(self._backlog) >= _MAX_BACKLOG_BYTES:
            return
        if is_metric:
            if self._retry_at:
                return
            self.thinner.wrote(len(line) + 1)
        self._has_news |= not is_metric
        self._backlog.extend(f"{line}\n".encode())
        if is_deferred:
            return
        if is_metric and self._is_being_replaced:
            # Do not wait for the thinner. The heartbeat keeps the step in case of a kill.
            self.heartbeat.buffer(line)
            return
        began = monotonic()
        self.flush()
        self.speed.wrote(began)

    def tick(self) -> None:
        """Writes deferred lines, updates the heartbeat and starts thinning. For the watchdog."""
        if self.speed.is_slow and not self._retry_at:
            self.flush()
        self.heartbeat.tick()
        self.thinner.start_if_due()
        if self._has_news:
            self.write_back()

    def write_back(self) -> None:
        """Lets other hosts read what was written. NFS holds that back while the file is open.

        Closing any descriptor of a file sends it to the server, and costs nothing on a local disk.
        """
        self._has_news = False
        copies = []
        with self._lock, contextlib.suppress(OSError, ValueError):
            for descriptor in (self.heartbeat.descriptor, self._file and self._file.fileno()):
                copies += [os.dup(descriptor)] if descriptor else []
        for copy in copies:  # outside the lock, so that training does not wait for the server
            with contextlib.suppress(OSError):
                os.close(copy)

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

    def flush(self) -> None:
        with self._lock:
            # A signal handler may emit during a write. The loop below writes its line too.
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
                if not isinstance(error, FileNotFoundError):  # which the watchdog reports
                    self._warn_once(error)
            finally:
                self._is_writing = False

    def close(self) -> None:
        """Frees the files, for a process that goes on after its record has ended."""
        with self._lock, contextlib.suppress(OSError):
            self._exists = False
            self.heartbeat.close()
            if self._file:
                self._file.close()

    def read(self, start: int, stop: int) -> Iterator[str]:
        """Yields the events on disk that are numbered from `start` up to but excluding `stop`."""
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

    def _warn_once(self, error: OSError) -> None:
        if not self._has_warned:
            self._has_warned = True
            say(
                f"Cannot write {self._path}: {error.strerror}. Training goes on, and findings "
                "still appear in this log. Use --dir to record somewhere else."
            )

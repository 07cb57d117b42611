"""Replaces a growing record by a thinned copy, on a thread of its own.

The copy replaces the record in one rename, so the record is always complete. The copy's first line
has a higher `thinned` count, which tells readers to start again from the top.
"""

import contextlib
import os
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO, ClassVar, TypeVar

from .quota import Quota
from .thinning import Thinning

T = TypeVar("T")

_RETRY_SECONDS = 30.0
# Windows replaces no file that is open. Readers keep a record open only while they read it.
_RENAME_TRIES, _RENAME_SECONDS = 20, 0.1
# Work in short bursts. The trainer releases the GIL in every operation, and would otherwise wait
# 5 ms each time to get it back.
_WORK_SECONDS, _SLEEP_SECONDS = 0.0002, 0.001
_SLACK_BYTES = 1 << 20  # one audit may be larger than a small quota
_OPENING = re.compile(rb'^\{"type":"start",(?:"thinned":(\d+),)?')


class _Stopped(Exception):
    pass


class Thinner:
    _active: ClassVar[threading.Thread | None] = None  # one at a time: rank 0 may have thousands

    def __init__(
        self, path: Path, quota: Quota, closed: Callable[[], AbstractContextManager[object]]
    ) -> None:
        """Inside `closed()`, the record's writer must neither write nor have the file open."""
        self._quota = quota
        self.error = ""  # why the latest try failed
        self._path = path
        self._draft = path.with_suffix(".tmp")
        self._closed = closed
        self._written = self._thinned_at = 0  # in bytes of metrics
        self._not_before = 0.0
        self._thread: threading.Thread | None = None
        self._is_stopped = False

    @property
    def is_overdue(self) -> bool:
        """Whether thinning is so far behind that the writer should drop its metrics."""
        return self._written - self._thinned_at > 2 * self._quota.bytes + _SLACK_BYTES

    def wrote(self, size: int) -> None:
        self._written += size

    def start_if_due(self) -> None:
        is_due = self._written - self._thinned_at > self._quota.bytes
        if not is_due or self._is_stopped or time.monotonic() < self._not_before:
            return
        if any(it and it.is_alive() for it in (self._thread, Thinner._active)):
            return
        thread = threading.Thread(target=self._run, name="ulpscope thinning", daemon=True)
        with contextlib.suppress(RuntimeError):  # no more threads, or Python is exiting
            thread.start()
            self._thread = Thinner._active = thread

    def stop(self) -> None:
        self._is_stopped = True
        if self._thread:
            self._thread.join(1)

    def _run(self) -> None:
        written = self._written
        try:
            self.thin()
            self._thinned_at, self.error = written, ""
        except Exception as error:  # usually a full disk; the record is unchanged
            self.error = getattr(error, "strerror", None) or repr(error)
            self._not_before = time.monotonic() + _RETRY_SECONDS
        finally:
            with contextlib.suppress(OSError):
                self._draft.unlink()

    def thin(self) -> None:
        copied = self._write_draft()
        for tries_left in reversed(range(_RENAME_TRIES if copied else 0)):
            copied = self._catch_up(copied)  # so that little is left to do while the writer waits
            with self._closed():
                copied = self._catch_up(copied)
                try:
                    self._draft.replace(self._path)
                    return
                except PermissionError:
                    if not tries_left:
                        raise
            self._sleep(_RENAME_SECONDS)

    def _write_draft(self) -> int:
        """Writes the thinned copy. Returns the record's bytes read, or 0 if every line stays."""
        thinning, end = Thinning(), self._path.stat().st_size
        with open(self._path, "rb") as record:
            for line in self._throttled(_whole_lines(record, end)):
                thinning.add(line)
            stays = thinning.choose(self._quota.bytes, self._throttled)
            if all(stays):
                return 0
            record.seek(0)
            with open(self._draft, "wb") as draft:
                draft.write(_OPENING.sub(_increment_thinned, record.readline()))
                for stay in self._throttled(stays[1:]):
                    line = record.readline()
                    if stay:
                        draft.write(line)
                draft.flush()
                os.fsync(draft.fileno())  # or a power cut could leave the name with no content
            return record.tell()

    def _catch_up(self, copied: int) -> int:
        with open(self._path, "rb") as record, open(self._draft, "r+b") as draft:
            draft.seek(0, os.SEEK_END)  # append mode would recreate a deleted copy
            record.seek(copied)
            shutil.copyfileobj(record, draft)
            return record.tell()

    def _throttled(self, items: Iterable[T]) -> Iterator[T]:
        until = time.perf_counter() + _WORK_SECONDS
        for item in items:
            yield item
            if time.perf_counter() > until:
                self._sleep(_SLEEP_SECONDS)
                until = time.perf_counter() + _WORK_SECONDS

    def _sleep(self, seconds: float) -> None:
        time.sleep(seconds)
        if self._is_stopped:
            raise _Stopped


def _whole_lines(file: BinaryIO, end: int) -> Iterator[bytes]:
    for line in file:
        end -= len(line)
        if end < 0 or not line.endswith(b"\n"):
            return
        yield line


def _increment_thinned(opening: re.Match[bytes]) -> bytes:
    return b'{"type":"start","thinned":%d,' % (int(opening[1] or 0) + 1)

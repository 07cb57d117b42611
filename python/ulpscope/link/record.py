from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import BinaryIO

from ..console import say
from .folder import RunFolder


class Record:
    """The run record on disk. When it cannot be written, it says so once and training goes on."""

    def __init__(self, folder: RunFolder) -> None:
        self._path = folder.record
        self._file: BinaryIO | None = None
        self.lines = 0
        try:
            folder.create()
            # Unbuffered, so that a process killed without warning loses nothing.
            self._file = open(self._path, "xb", buffering=0)  # noqa: SIM115
        except OSError as error:
            self._give_up(error)

    def append(self, line: str) -> None:
        if self._file is None:
            return
        data = f"{line}\n".encode()
        try:
            while data:
                data = data[self._file.write(data) :]
            self.lines += 1
        except OSError as error:
            self._give_up(error)

    def read(self, start: int, stop: int) -> Iterator[str]:
        """The lines from `start` up to `stop`, as far as they are still on disk."""
        try:
            with open(self._path, encoding="utf-8") as file:
                for line in itertools.islice(file, start, min(stop, self.lines)):
                    yield line.rstrip("\n")
        except OSError:
            return

    def _give_up(self, error: OSError) -> None:
        self._file = None
        say(
            f"Cannot write {self._path}: {error.strerror}. Training goes on, and findings still "
            "appear in this log. Use --dir to record somewhere else."
        )

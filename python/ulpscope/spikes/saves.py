"""Remembers the script's saves, to name the last one before a spike."""

import io
import os
from collections.abc import Iterable
from dataclasses import dataclass

_CLOSING_NANOSECONDS = 10**9
_MAX_FILES = 1024


@dataclass(frozen=True)
class Save:
    step: int  # the steps that had finished
    path: str
    size: int = 0
    modified: int = 0  # nanoseconds

    @staticmethod
    def of(target: object, step: int) -> "Save | None":
        """Returns None for what has no path, such as a buffer."""
        path = getattr(target, "name", None) if isinstance(target, io.IOBase) else target
        if not isinstance(path, str | bytes | os.PathLike):
            return None
        path = os.path.abspath(os.fsdecode(path))
        return Save(step, path, *_status(path))

    def describe(self) -> str:
        return f"{self.path}, saved after {self.step} steps"

    def located(self) -> "Save | None":
        """Finds the file, even if renamed in its folder. None if it is overwritten or gone."""
        size, modified = _status(self.path)
        # A file that the script had opened itself is closed a moment later.
        if modified and 0 <= modified - self.modified <= _CLOSING_NANOSECONDS:
            return Save(self.step, self.path, size, modified)
        folder = os.path.dirname(self.path)
        try:
            paths = [os.path.join(folder, name) for name in os.listdir(folder)[:_MAX_FILES]]
        except OSError:
            return None
        same = (it for it in paths if self.size and _status(it) == (self.size, self.modified))
        return next((Save(self.step, it, self.size, self.modified) for it in same), None)


def last_intact(saves: Iterable[Save], step: int) -> Save | None:
    """Returns the latest save up to `step`: its own folder if it has one, or its largest file."""
    everything = list(saves)
    newest = {it.path: it for it in everything}
    for at in sorted({it.step for it in everything if it.step <= step}, reverse=True):
        located = (it.located() for it in everything if it.step == at)
        files = [it for it in located if it and newest.get(it.path, it).step <= at]
        if not files:
            continue
        largest = max(files, key=lambda it: it.size)
        folder = os.path.dirname(largest.path)
        inside = [it for it in everything if os.path.dirname(it.path) == folder]
        is_numbered = any(map(str.isdigit, os.path.basename(folder)))
        has_own_folder = is_numbered and len(inside) > 1 and all(it.step == at for it in inside)
        return Save(at, folder) if has_own_folder else largest
    return None


def _status(path: str) -> tuple[int, int]:
    try:
        status = os.stat(os.path.join(path, ".metadata") if os.path.isdir(path) else path)
    except (OSError, ValueError):
        return 0, 0
    return status.st_size, status.st_mtime_ns

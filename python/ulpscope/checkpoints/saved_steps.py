"""Which step each checkpoint was saved at, for a later process of the run to look up.

A file is identified by its content, since scripts save under one name and then rename or copy.
"""

import contextlib
import hashlib
import io
import json
import os
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

from ..core.identity import Identity

# Hashed at the start, middle and end. A torch archive ends in a checksum of every tensor.
_SAMPLE_BYTES = 32 << 10
_MAX_READ_BYTES = 16 << 20
_MAX_OTHER_RANKS = 64  # whose lists are searched for a file that is not in this rank's or rank 0's


@dataclass(frozen=True)
class FileIdentity:
    content: str
    path: str | None = None
    modified: int | None = None  # nanoseconds


def identify(target: object) -> FileIdentity | None:
    """Identifies a path, an open file, a buffer, or the folder of a distributed checkpoint."""
    with contextlib.suppress(OSError, ValueError):
        if isinstance(target, io.BytesIO):
            position = target.tell()
            try:
                return FileIdentity(_digest(target))
            finally:
                target.seek(position)
        if isinstance(target, io.IOBase):
            target.flush()
            target = getattr(target, "name", None)
        if isinstance(target, str | bytes | os.PathLike):
            path = os.path.abspath(os.fsdecode(target))
            hashed = os.path.join(path, ".metadata") if os.path.isdir(path) else path
            if os.path.isfile(hashed):  # reading a pipe would block
                with open(hashed, "rb") as file:
                    return FileIdentity(_digest(file), path, os.fstat(file.fileno()).st_mtime_ns)
    return None


def _digest(file: IO[bytes]) -> str:
    size = file.seek(0, os.SEEK_END)
    digest = hashlib.blake2b(str(size).encode(), digest_size=12)
    for offset in (0, size // 2, max(0, size - _SAMPLE_BYTES)):
        file.seek(offset)
        digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


class SavedSteps:
    """Each rank has a list of its own, since on NFS two hosts' appends overwrite each other."""

    def __init__(self, folder: Path, identity: Identity) -> None:
        self._folder = folder
        self._identity = identity
        self._own: list[tuple[FileIdentity, int]] = []  # in case the folder cannot be written

    def is_own(self, loaded: FileIdentity) -> bool:
        """Returns whether this very process saved the file."""
        return any(saved.content == loaded.content for saved, _ in self._own)

    def add(self, target: object, step: int) -> None:
        if (saved := identify(target)) is None:
            return
        self._own = [*self._own[-255:], (saved, step)]
        line = json.dumps({**vars(saved), "step": step})
        # The first newline ends what a killed writer may have left.
        with contextlib.suppress(OSError):
            if rank := self._identity.rank:
                self._list_of(rank).parent.mkdir(exist_ok=True)
            with open(self._list_of(rank), "ab", buffering=0) as file:
                file.write(f"\n{line}\n".encode())

    def step_of(self, loaded: FileIdentity) -> int | None:
        saves = [save for save in self._own if save[0].content == loaded.content]
        for rank in sorted({0, self._identity.rank}):
            saves += self._read(self._list_of(rank), loaded.content)
        if not saves:
            with contextlib.suppress(OSError):
                for path in islice(self._list_of(1).parent.iterdir(), _MAX_OTHER_RANKS):
                    saves += self._read(path, loaded.content)
        # Some files are the same at every save, such as the state of plain SGD.
        for field in ("modified", "path"):
            if (value := getattr(loaded, field)) is not None:
                same = [step for saved, step in saves if getattr(saved, field) == value]
                if same:
                    return same[-1]
        steps = {step for _, step in saves}
        return steps.pop() if len(steps) == 1 else None

    def _list_of(self, rank: int) -> Path:
        return self._folder / (f"saves/{rank}.jsonl" if rank else "saves.jsonl")

    def _read(self, path: Path, content: str) -> list[tuple[FileIdentity, int]]:
        try:
            with open(path, "rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - _MAX_READ_BYTES))
                lines = [line for line in file if content.encode() in line]
        except OSError:
            return []
        saves = []
        for line in lines:
            with contextlib.suppress(ValueError, TypeError, KeyError, OverflowError):
                entry = json.loads(line)
                saved = FileIdentity(entry["content"], entry["path"], entry["modified"])
                saves.append((saved, max(0, int(entry["step"]))))
        return saves

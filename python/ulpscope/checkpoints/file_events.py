"""Reports the checkpoints that the trainer saves and loads."""

import io
import os
from typing import Literal

from ..core.log import Json
from ..observe.source import script_stack
from ..step.context import Context

_MAX_PER_STEP = 256
_MAX_LOADS = 1024


class FileEvents:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._step = self._in_step = self._loads = 0

    def emit(self, action: Literal["save", "load"], target: object) -> None:
        gaps, step = self._context.gaps, self._context.optimizers.steps_done
        if action == "load":
            if is_in_dataset():  # Data sets use torch.load too, for every sample.
                return
            self._loads += 1
            if self._loads > _MAX_LOADS:
                gaps.report("loads", f"Files loaded after the first {_MAX_LOADS} are not listed.")
                return
        path = getattr(target, "name", None) if isinstance(target, io.IOBase) else target
        if not isinstance(path, str | bytes | os.PathLike):
            return  # a buffer in memory
        self._in_step = self._in_step + 1 if step == self._step else 1
        self._step = step
        if self._in_step > _MAX_PER_STEP:
            gaps.report("files", f"Only the first {_MAX_PER_STEP} files of a step are listed.")
            return
        where = next(iter(script_stack()), None)
        absolute = os.path.abspath(os.fsdecode(path))
        self._context.log.emit(
            "checkpoint",
            action=action,
            path=absolute,
            step=step,
            identity=_identity_of(absolute) if action == "save" else None,
            file=where and where.file,
            line=where and where.line,
        )


def _identity_of(path: str) -> Json | None:
    """Describes a saved file by what a rename keeps, so that a reader can find it again."""
    try:
        status = os.stat(os.path.join(path, ".metadata") if os.path.isdir(path) else path)
    except (OSError, ValueError):
        return None
    # An inode number may have more digits than a JSON reader keeps.
    return {"size": status.st_size, "modified": status.st_mtime, "inode": str(status.st_ino)}


def is_in_dataset() -> bool:
    return any(frame.name in ("__getitem__", "__iter__") for frame in script_stack())

"""Reads a stack that is not the caller's: an exception's, a signal's or a stalled thread's."""

import sys
from collections.abc import Iterable
from types import FrameType

from ..core.log import Json


def script_line(frames: Iterable[tuple[FrameType, int]]) -> Json:
    """The first `file` and `line` that is the user's, or else a library's."""
    # Importing it would import torch, which the script may not have got to.
    source = sys.modules.get(f"{__name__.rsplit('.', 2)[0]}.observe.source")
    stack = [(frame.f_code.co_filename, line) for frame, line in frames]
    if not stack:
        return {}
    file, line = min(stack, key=lambda it: source.owner_of(it[0])) if source else stack[0]
    return {"file": file, "line": line}

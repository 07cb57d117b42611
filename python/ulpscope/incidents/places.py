"""Finds the user's line in the stack of an exception, a signal or a stalled thread."""

import sys
from collections.abc import Iterable
from types import FrameType

from ..core.log import Json


def script_line(frames: Iterable[tuple[FrameType, int]]) -> Json:
    """Returns the `file` and `line` of the first frame in the user's code, or else in a library."""
    # Importing it would import torch, which the script may not have done yet.
    source = sys.modules.get(f"{__name__.rsplit('.', 2)[0]}.observe.source")
    stack = [(frame.f_code.co_filename, line) for frame, line in frames]
    if not stack:
        return {}
    file, line = min(stack, key=lambda it: source.owner_of(it[0])) if source else stack[0]
    return {"file": file, "line": line}

"""Where in the user's program something happens."""

import enum
import functools
import os
import sys
import sysconfig
from collections.abc import Callable
from operator import attrgetter
from types import FrameType

import torch

from ..core.frames import Frame, Stack
from ..core.log import Json

_MODULE_CALL = torch.nn.Module.__call__.__code__
_PLACE = attrgetter("f_code.co_name", "f_code.co_filename", "f_lineno")
_TORCH = os.path.dirname(torch.__file__) + os.sep
_PROBE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = os.path.normcase(sysconfig.get_path("stdlib")) + os.sep


class Owner(enum.IntEnum):
    """Whose code a line is. The lowest is the most useful to show."""

    USER = 0
    LIBRARY = 1
    PLUMBING = 2


@functools.cache
def owner_of(file: str) -> Owner:
    file = os.path.normcase(file)  # Windows spells its library both Lib and lib
    if file.startswith("<ipython-input-"):
        return Owner.USER
    if file.startswith(("<", *map(os.path.normcase, (_TORCH, _PROBE)))):
        return Owner.PLUMBING
    if "site-packages" in file or "dist-packages" in file:
        return Owner.LIBRARY
    return Owner.PLUMBING if file.startswith(_STANDARD_LIBRARY) else Owner.USER


def script_stack() -> Stack:
    """The user's own functions on the stack or, where there are none, those of libraries."""
    frames: tuple[list[FrameType], ...] = [], [], []  # by owner
    frame: FrameType | None = sys._getframe(1)
    while frame:
        frames[owner_of(frame.f_code.co_filename)].append(frame)
        frame = frame.f_back
    user, library, _ = frames
    return tuple(map(_frame_at, map(_PLACE, user or library)))


def calling_line() -> Json:
    """Returns the `file` and `line` that called into torch, or nothing if the probe did."""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_PROBE):
        frame = frame.f_back
    while frame and not frame.f_code.co_filename.startswith(_PROBE):
        if _owner(frame) != Owner.PLUMBING:
            return {"file": frame.f_code.co_filename, "line": frame.f_lineno}
        frame = frame.f_back
    return {}


def module_stack(
    boundary: FrameType | None, label: Callable[[torch.nn.Module], Frame | None]
) -> Stack:
    """The module calls between the caller and `boundary`.

    One of torch's own modules has no line worth showing, so it gets the line that called it.
    """
    stack: list[Frame] = []
    lineless: list[Frame] = []
    best: FrameType | None = None
    frame: FrameType | None = sys._getframe(1)
    while frame and frame is not boundary:
        if frame.f_code is _MODULE_CALL:
            if labelled := label(frame.f_locals["self"]):
                lineless.append(labelled)
                if best:
                    stack += [waiting.at(_function(best)) for waiting in lineless]
                    lineless, best = [], None
        elif _owner(frame) < _owner(best):
            best = frame
        frame = frame.f_back
    if best:  # called from backward: a custom function, or a block computed again
        lineless = [waiting.at(_function(best)) for waiting in lineless] or [_function(best)]
    return (*stack, *lineless)


def within(inner: Stack, outer: Stack) -> Stack:
    """Joins two stacks. Frames of `inner` that have no line get that of the caller in `outer`."""
    return (*(f if f.file or not outer else f.at(outer[0]) for f in inner), *outer)


def _owner(frame: FrameType | None) -> Owner:
    return owner_of(frame.f_code.co_filename) if frame else Owner.PLUMBING


def _function(frame: FrameType) -> Frame:
    return _frame_at(_PLACE(frame))


@functools.lru_cache(1024)  # Each step meets the same few.
def _frame_at(place: tuple[str, str, int]) -> Frame:
    return Frame(*place)

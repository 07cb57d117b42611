"""Finds the source line and the module that an operation was called from."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType

from torch.nn import Module

from ..core.frames import Frame
from ..observe.source import Owner, owner_of
from .tape import Line, Place

_MODULE_CALL = Module.__call__.__code__

Labeller = Callable[[Module], Frame | None]


class Places:
    def __init__(self, label: Labeller) -> None:
        self._label = label
        self._known: dict[Place, Place] = {}
        # In a replay: the frame at which it began, and the script's line that this stands for.
        self.outside: tuple[FrameType, Line] | None = None

    def here(self) -> Place:
        """The innermost module, and the line in it that is most nearly the user's own.

        One of torch's own modules has no line worth showing, so it gets the line that called it.
        """
        label: Frame | None = None
        best: FrameType | None = None
        best_owner = Owner.PLUMBING
        frame: FrameType | None = sys._getframe(1)
        boundary, outer = self.outside or (None, Line("", 0))
        while frame and frame is not boundary:
            if frame.f_code is _MODULE_CALL:
                label = label or self._label(frame.f_locals["self"])
                if label and best:
                    break
            elif (owner := owner_of(frame.f_code.co_filename)) < best_owner:
                best, best_owner = frame, owner
            frame = frame.f_back
        line = Line(best.f_code.co_filename, best.f_lineno) if best else outer
        place = Place(line, label.model, label.module) if label else Place(line)
        return self._known.setdefault(place, place)

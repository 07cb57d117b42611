"""Shows a rank as paused while it waits in a collective for a stop that it could not join."""

import sys
import threading
import time
import traceback
from types import FrameType

from ..core.frames import Frame
from ..link.events import EventLog
from ..observe.source import Owner, owner_of

# How long the training thread must stay on one instruction. A rank that has yet to reach the
# update gets longer, since it is probably on its way.
_PASSED_SECONDS, _COMING_SECONDS = 0.5, 5.0


class LaggingRank:
    def __init__(self, log: EventLog) -> None:
        self._log = log
        self.stop: int | None = None  # the number of the stop for which it is shown as paused
        self._thread = threading.get_ident()
        self._step = 0
        self._place: object = None
        self._still_since = 0.0

    def update_begins(self, step: int) -> None:
        self._thread, self._step = threading.get_ident(), step

    def look(self, stop: int, *, has_passed: bool) -> None:
        """Reports this rank as stopped once its training thread stalls. Any thread may call it."""
        frame = sys._current_frames().get(self._thread)
        if frame is None or self.stop is not None:
            return
        now, place = time.monotonic(), (stop, self._step, frame.f_code, frame.f_lasti)
        if place != self._place:
            self._place, self._still_since = place, now
        elif now - self._still_since > (_PASSED_SECONDS if has_passed else _COMING_SECONDS):
            self.stop = stop
            frames = [it.to_json() for it in _outside_torch(frame)]
            self._log.emit("stopped", reason="peer", step=self._step, frames=frames)

    def end(self) -> None:
        self._place = None
        if self.stop is not None:
            self.stop = None
            self._log.emit("resumed", reason="continue")


def _outside_torch(top: FrameType) -> list[Frame]:
    calls = ((frame.f_code, line) for frame, line in traceback.walk_stack(top))
    frames = (Frame(code.co_name, code.co_filename, line) for code, line in calls)
    return [frame for frame in frames if owner_of(frame.file) != Owner.PLUMBING]

"""A thread that keeps the pulse beating, and looks at the trainer when it stops moving.

It only reports stalls. Whether one is a hang, a straggler or neither takes the other ranks'
records, so the reader decides.
"""

import contextlib
import os
import sys
import threading
import traceback
from types import FrameType

from ..core.clock import now
from ..core.frameworks import IN_USE
from ..core.gaps import Gaps
from ..core.log import Json
from ..link.events import EventLog
from ..link.record import Record
from .places import script_line
from .progress import SHORTEST_STALL_SECONDS, Progress

_PART = "watching for hangs"
_SLOW_FOLDER = (
    "The run's folder is slow to write, so steps are now recorded in the background. If this "
    "process is killed, its last second may be missing from the record."
)
_NOT_THINNED = (
    "The record could not be thinned ({}). Until it can, routine steps and layer ranges are left "
    "out of it. Findings and failures are still recorded, with the steps around them."
)
_FOLDER_GONE = (
    "The run's folder {} was deleted or moved, so the rest of this run is not recorded there. "
    "Training goes on, and findings still appear in this log."
)
_BEAT_SECONDS = 0.5
_BEATS_PER_FOLDER_CHECK = 10  # Every rank asks the file system, which may be shared.
_USUAL_STEPS_IN_A_STALL = 5
_STALLS_PER_DOUBLING = 200  # of the shortest that is recorded

_PROBE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_MEASURING = os.path.join(_PROBE, "observe", "")
_THREADING = (
    os.path.dirname(threading.__file__),
    os.path.join(os.path.dirname(threading.__file__), "concurrent", "futures"),
)


class Watchdog:
    def __init__(
        self, log: EventLog, gaps: Gaps, progress: Progress, record: Record, is_first: bool
    ) -> None:
        """`is_first` is true in the one process that reports what concerns the whole job."""
        self._is_first = is_first
        self._log = log
        self._gaps = gaps
        self._progress = progress
        self._record = record
        self._stopping = threading.Event()
        # A second lock could deadlock: a signal's handler may end a wait in the middle of an emit.
        self._lock = log.lock
        self._open_since: float | None = None  # which wait the fields below are about
        self._look: Json = {}
        self._report_at = 0.0
        self._stalls = 0
        progress.on_long_wait = self._wait_ended

    def start(self) -> None:
        threading.Thread(target=self._run, name="ulpscope watchdog", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()
        self._check_folder()

    def _check_folder(self) -> None:
        if self._record.has_just_gone() and self._is_first:
            self._gaps.report("run folder", _FOLDER_GONE.format(self._record.folder))

    def _run(self) -> None:
        beats = 0
        while not self._stopping.wait(_BEAT_SECONDS):
            self._record.tick()
            beats += 1
            if beats % _BEATS_PER_FOLDER_CHECK == 0 or self._record.thinner.error:
                self._check_folder()
            if self._record.speed.is_slow:
                self._gaps.report("slow folder", _SLOW_FOLDER)
            if self._log.is_full and (error := self._record.thinning_error):
                self._gaps.report("thinning", _NOT_THINNED.format(error))
            self._gaps.attempt(_PART, self._check)

    def _is_stall(self, seconds: float) -> bool:
        if seconds < SHORTEST_STALL_SECONDS * 2 ** (self._stalls // _STALLS_PER_DOUBLING):
            return False
        usual = self._progress.usual_step_seconds
        return usual is not None and seconds > _USUAL_STEPS_IN_A_STALL * usual

    def _check(self) -> None:
        since = self._progress.since
        seconds = now() - since
        frame = self._is_stall(seconds) and sys._current_frames().get(self._progress.thread)
        if not frame:
            return
        look = _look_at(frame)
        with self._lock:
            if since != self._progress.since:
                return  # it moved as we looked
            if since != self._open_since:
                self._open_since, self._look, self._report_at = since, {}, 0.0
            self._look = {**look, "excused": look["excused"] or self._look.get("excused")}
            if seconds >= self._report_at:
                self._report_at = 2 * seconds
                self._report(seconds, self._look)

    def _wait_ended(self, seconds: float) -> None:
        """A process that was frozen, or that held the GIL, ends a stall that nobody saw begin."""
        with self._lock:
            was_seen = self._open_since == self._progress.since
            if was_seen or self._is_stall(seconds):
                self._stalls += 1
                self._report(seconds, {**(self._look if was_seen else {}), "ended": True})

    def _report(self, seconds: float, look: Json) -> None:
        excused = look.get("excused") or self._progress.is_aside or None
        fields = {**self._progress.position, **look, "excused": excused}
        self._log.emit("stall", seconds=round(seconds, 3), **fields)


def _look_at(top: FrameType) -> Json:
    stack = list(traceback.walk_stack(top))
    files = [frame.f_code.co_filename for frame, _ in stack]
    is_in_probe = any(frame.f_code is Gaps.attempt.__code__ for frame, _ in stack)
    # On a GPU, measuring is where a rank waits for the others' gradients.
    innermost = next((file for file in files if file.startswith(_PROBE)), "")
    callers = (file for file in files if os.path.dirname(file) not in _THREADING)
    caller, waits_in = next(callers, ""), [it for each in IN_USE for it in each.waits_in]
    return {
        "excused": is_in_probe and not innermost.startswith(_MEASURING),
        "waiting": any(f"{os.sep}{folder}{os.sep}" in caller for folder in waits_in) or None,
        "collectives": _collectives_launched(),
        **script_line(stack),
    }


def _collectives_launched() -> int | None:
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    with contextlib.suppress(AttributeError, RuntimeError):  # a backend that keeps no count
        groups = list(c10d._world.pg_map) if c10d else []
        shared = [group for group in groups if group.size() > 1]
        return sum(group._get_sequence_number_for_group() for group in shared) if shared else None
    return None

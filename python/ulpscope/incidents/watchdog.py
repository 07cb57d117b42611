"""A thread that updates the heartbeat, and samples the trainer's stack when it stalls.

It only reports stalls. Telling a hang from a straggler takes the other ranks' records, so that is
left to the reader.
"""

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
from ..observe.collective_count import collectives_launched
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
_FIRST_STEPS_STALL_SECONDS = 4.0  # before any step has been timed
_STALLS_PER_DOUBLING = 200  # After this many stalls, the threshold for recording one doubles.

_PROBE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# Where the probe's own work begins. They go by name, since importing the guard would import torch.
_ENTRIES = {
    (os.path.join(_PROBE, "step", "guard.py"), "run"),
    (os.path.join(_PROBE, "core", "gaps.py"), "attempt"),
}
# Where it waits for the device or a collective, and so for the other ranks.
_WAITS = {
    (os.path.join(_PROBE, "observe", "vitals.py"), "fetch"),
    (os.path.join(_PROBE, "observe", "measure.py"), "to_host"),
    (os.path.join(_PROBE, "observe", "shards.py"), "awaited"),
}
# Code that runs the model again, and so waits for kernels of its own.
_RERUNS = tuple(
    os.path.join(_PROBE, it, "") for it in ("debug", "precision", "replay", "sensitivity", "spikes")
)
_THREADING = (
    os.path.dirname(threading.__file__),
    os.path.join(os.path.dirname(threading.__file__), "concurrent", "futures"),
)


class _Wait:
    """The samples of the trainer's stack during one long phase. Seconds count from its start."""

    def __init__(self, since: float | None = None) -> None:
        self.since = since
        self.report_at = 0.0  # It stays zero until the wait has been reported.
        self.in_probe_at = 0.0  # of the latest sample in the probe's own work
        self._longest_in_script = 0.0
        # By place: how many samples found the trainer there, and the latest.
        self._places: dict[object, tuple[int, Json]] = {}

    def add(self, sample: Json, seconds: float, *, is_in_probe: bool) -> None:
        place = sample["waiting"], sample.get("file"), sample.get("line")
        self._places[place] = self._places.get(place, (0, {}))[0] + 1, sample
        if is_in_probe:
            self._longest_in_script, self.in_probe_at = self.longest_in_script(seconds), seconds

    def longest_in_script(self, seconds: float) -> float:
        """Returns the longest stretch so far in which no sample found the probe at work."""
        return max(self._longest_in_script, seconds - self.in_probe_at)

    def main_sample(self) -> Json:
        """Returns where most of it was spent. The last sample may be from just after that."""
        return max(self._places.values(), key=lambda it: it[0], default=(0, {}))[1]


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
        self._thread = threading.Thread(target=self._run, name="ulpscope watchdog", daemon=True)
        # A second lock could deadlock: a signal's handler may end a wait in the middle of an emit.
        self._lock = log.lock
        self._wait = _Wait()  # the latest that was sampled
        self._stalls = 0
        progress.on_long_wait = self._wait_ended

    def start(self) -> None:
        self._thread.start()

    def has_stopped(self) -> bool:
        """Waits a moment for the thread to end, after `stop`."""
        if self._thread.is_alive():
            self._thread.join(_BEAT_SECONDS)
        return not self._thread.is_alive()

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
                self._record.write_back()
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
        if usual is None:  # It tells who waited for whom, if another rank then gives up.
            return seconds >= _FIRST_STEPS_STALL_SECONDS and collectives_launched() is not None
        return seconds > _USUAL_STEPS_IN_A_STALL * usual

    def _check(self) -> None:
        since = self._progress.since
        seconds = now() - since
        # Sampling begins half way, or a stall that ends before the next beat would have no sample.
        frame = self._is_stall(2 * seconds) and sys._current_frames().get(self._progress.thread)
        if not frame:
            return
        sample, is_in_probe = _sample_stack(frame), _is_in_probe(frame)
        with self._lock:
            if since != self._progress.since:
                return  # The trainer moved on while its stack was sampled.
            if since != self._wait.since:
                self._wait = _Wait(since)
            self._wait.add(sample, seconds, is_in_probe=is_in_probe)
            if seconds >= self._wait.report_at and self._is_stall(seconds):
                self._wait.report_at = 2 * seconds
                self._report(self._wait, seconds, sample)

    def _wait_ended(self, seconds: float) -> None:
        """Reports a stall's end. Its start was missed if the process froze or held the GIL."""
        with self._lock:
            wait = self._wait if self._wait.since == self._progress.since else _Wait()
            if wait.report_at or self._is_stall(seconds):
                self._report(wait, seconds, {**wait.main_sample(), "ended": True})
                self._stalls += 1

    def _report(self, wait: _Wait, seconds: float, sample: Json) -> None:
        is_probes = wait.in_probe_at and not self._is_stall(wait.longest_in_script(seconds))
        # The first steps may take any time, since they compile.
        may_be_slow = self._progress.is_outside_training or not self._progress.usual_step_seconds
        excused = True if is_probes or may_be_slow else None
        self._progress.emit("stall", seconds=round(seconds, 3), excused=excused, **sample)


def _is_in_probe(top: FrameType) -> bool:
    calls = [(it.f_code.co_filename, it.f_code.co_name) for it, _ in traceback.walk_stack(top)]
    if _ENTRIES.isdisjoint(calls):
        return False
    return _WAITS.isdisjoint(calls) or any(file.startswith(_RERUNS) for file, _ in calls)


def _sample_stack(top: FrameType) -> Json:
    stack = list(traceback.walk_stack(top))
    files = [frame.f_code.co_filename for frame, _ in stack]
    callers = (file for file in files if os.path.dirname(file) not in _THREADING)
    caller, waits_in = next(callers, ""), [it for each in IN_USE for it in each.waits_in]
    return {
        "waiting": any(f"{os.sep}{folder}{os.sep}" in caller for folder in waits_in) or None,
        "collectives": collectives_launched(),
        **script_line(stack),
    }

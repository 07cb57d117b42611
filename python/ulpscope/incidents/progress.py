"""Which step and phase the trainer is in, and since when."""

import statistics
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Literal

from ..core.clock import now
from ..link.events import EventLog
from ..link.heartbeat import Heartbeat
from ..link.pacing import Stride

Phase = Literal["start", "between", "forward", "backward", "optimizer", "evaluation", "checkpoint"]

# In order, starting just after the gradient exchange, when all ranks are in sync.
_TIMED_PHASES: tuple[Phase, ...] = ("optimizer", "between", "forward", "backward")
_PACE_STEPS = 8
_MIN_PACE_STEPS = 3
_MIN_PACE_SECONDS = 0.1  # among faster steps, noise hides a straggler

PHASES = "following the phases of a step"
SHORTEST_STALL_SECONDS = 2.0


class Progress:
    def __init__(self, log: EventLog, heartbeat: Heartbeat) -> None:
        self._log = log
        self.heartbeat = heartbeat
        self.step = 0  # the first that is not finished
        self.phase: Phase = "start"
        self.since = now()
        self.exit_code: int | None = None
        self.thread = threading.get_ident()
        # True from the start of an evaluation or a save until training resumes.
        self.is_outside_training = False
        # Called with a long wait's seconds when it ends, before the step and phase change.
        self.on_long_wait: Callable[[float], None] = lambda _: None
        self._spent: defaultdict[str, float] = defaultdict(float)
        self._recent: deque[defaultdict[str, float]] = deque(maxlen=_PACE_STEPS)
        self._has_updated = False
        self._stride = Stride(log)
        self._paced_at = 0
        self._exchanged_at = 0.0

    @property
    def usual_step_seconds(self) -> float | None:
        recent = [spent.copy() for spent in self._recent.copy()]  # The watchdog runs this too.
        # The exchange is already counted in backward.
        totals = [sum(spent.values()) - spent.get("exchange", 0) for spent in recent]
        return statistics.median_low(totals) if totals else None

    def emit(self, type: str, **fields: object) -> None:
        """Records an event with the current step and phase."""
        self._log.emit(type, step=self.step, phase=self.phase, **fields)

    def enter(self, phase: Phase, step: int | None = None) -> None:
        time = now()
        waited = time - self.since
        if waited > SHORTEST_STALL_SECONDS:
            self.on_long_wait(waited)
        if not self.is_outside_training:
            self._spent[self.phase] += waited
        if phase not in ("start", "between"):
            self.is_outside_training = phase in ("evaluation", "checkpoint")
        self.since = time
        if step is not None or phase != self.phase:
            self.phase, self.step = phase, self.step if step is None else step
            self.heartbeat.beat(time, self.step, phase, time, self.exit_code)

    def exchange_began(self, time: float) -> None:
        """Counts the part of backward after `time`, when local gradients were ready, as waiting."""
        if self.phase == "backward" and time >= self.since and not self.is_outside_training:
            # Work after the exchange delays the other ranks' next step, as a slow loader does.
            after = now() - self._exchanged_at if self._exchanged_at >= time else 0.0
            self._spent["exchange"] += now() - time - after
            self._spent["backward"] -= after
            self._spent["between"] += after

    def exchange_ended(self) -> None:
        self._exchanged_at = now()

    def beat(self) -> None:
        self.heartbeat.beat(now(), self.step, self.phase, self.since, self.exit_code)

    def update_begins(self, step: int) -> None:
        self.thread = threading.get_ident()
        is_next_step = step != self._paced_at or not self._has_updated
        self.enter("optimizer", step)
        if not is_next_step:
            return
        if self._has_updated:  # the time before the first update is start-up
            self._recent.append(self._spent)
        self._has_updated, self._paced_at, self._spent = True, step, defaultdict(float)
        # At the same steps on every rank, so that they can be compared. Strides are powers of two.
        if step % _PACE_STEPS == 0 and self._stride.takes(step):
            self._record_pace(_PACE_STEPS)

    def finish(self) -> None:
        self._record_pace(self._paced_at % _PACE_STEPS)

    def _record_pace(self, steps: int) -> None:
        recent = list(self._recent)[-steps:] if steps else []
        if len(recent) < _MIN_PACE_STEPS or (self.usual_step_seconds or 0) < _MIN_PACE_SECONDS:
            return
        parts = [*_TIMED_PHASES, *(["exchange"] if all("exchange" in s for s in recent) else [])]
        medians = {p: round(statistics.median(s.get(p, 0) for s in recent), 4) for p in parts}
        size = self._log.emit("pace", step=self._paced_at, steps=len(recent), **medians)
        self._stride.wrote(size)

"""Stops all ranks together, and lets them go on together, before any collective times out.

The board has one `call`, which holds while its `stop` is the number in `stops-ended`. A thread of
each rank reads it. A rank that has passed the point of the stop cannot be held there, so the ranks
first meet wherever they can know that a stop may come: on a non-finite step, on the step after a
stop, and at the tick that the note `gather` names. A rank that may stop for a cause that it alone
can see renews that note at each meeting.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from ..core.console import say
from ..link.coordinator import StopCoordinator, StopRequest, Verdict
from ..link.refusal import Refusal
from .groups import PeerGroup
from .lagging import LaggingRank

_SHARE_OF_TIMEOUT = 0.8
_BEAT_SECONDS = 1.0
_SILENT_SECONDS = 15.0  # after which the rank that called the stop counts as dead
_MOST_TO_MEET_ON_EVERY_STEP = 64  # ranks
# Of several meetings that are due, the ranks wait at the kind that is surest to be known to all.
_OCCASIONS = ("after", "gathered", "failed")

_Meeting = tuple[str, object]  # an occasion, and which one of its kind


class GroupStops(StopCoordinator):
    def __init__(
        self, peer_group: PeerGroup, lagging: LaggingRank, may_stop_alone: Callable[[], bool]
    ) -> None:
        self._group = peer_group
        self._ticks = peer_group.ticks
        self._store = peer_group.store
        self._lagging = lagging
        self._may_stop_alone = may_stop_alone
        self._lock = threading.RLock()
        self._stop: int = self._store.get("stops-ended") or 0
        # Notes that are there already may be a dead job's.
        self._last_call, self._last_gather = self._store.get("call"), self._store.get("gather")
        self._call_changed_at = -math.inf
        self._called: str | None = None  # "hold" or "exit", by any rank
        self._meetings: dict[_Meeting, int] = {}  # each with the tick from which it is due
        self._planned_after = self._gathered_at = -1  # a stop, and a tick
        self._is_caller = False
        self._own_stop = 0  # the one that this rank called, which another may end before it begins
        self._beat_at = 0.0
        self._held: tuple[int, Callable[[], None]] | None = None
        self._is_judging = False  # so it will come to any stop that is called
        self._have_all_come = False
        # The earliest that a rank which is not held can have begun to wait for this one.
        self._awaited_since = time.monotonic()

    # The training thread calls these.

    def step_begins(self) -> None:
        if not self._meetings and self._wants_agreement():
            self._gather()

    def update_begins(self, step: int) -> None:
        self._is_judging = True
        self._lagging.update_begins(step)
        if self._ticks.has_advanced:
            self._awaited_since = time.monotonic()

    def expect_stop(self, update: str) -> None:
        """Every rank knows that this update may be stopped for."""
        with self._lock:
            self._meetings["failed", update] = self._ticks.now

    def before_update(self, request: StopRequest | None) -> Verdict | None:
        verdict = self._agree(request) if request or self._called or self._meetings else None
        self._is_judging = verdict is not None
        return verdict

    def seconds_left(self) -> float:
        spent = time.monotonic() - self._awaited_since
        return max(_SHARE_OF_TIMEOUT * self._group.timeout() - spent, 0)

    @contextlib.contextmanager
    def stopped(self, resume: Callable[[], None]) -> Iterator[float]:
        with self._lock:
            stop = self._own_stop if self._is_caller else self._stop
            self._held = (stop, resume)
            self._meet_after(stop, self._ticks.now)
        try:
            yield self.seconds_left()
        finally:
            with self._lock:
                self._held, self._is_caller, self._is_judging = None, False, False
                self._end(stop)
            if self._have_all_come:
                self._awaited_since = time.monotonic()

    def _wants_agreement(self) -> bool:
        is_few = self._group.size <= _MOST_TO_MEET_ON_EVERY_STEP
        return self._may_stop_alone() and is_few and self._ticks.is_in_lockstep

    def _agree(self, request: StopRequest | None) -> Verdict | None:
        self.poll()
        with self._lock:
            self._lagging.end()
            due = self._take_due_meetings()
        can_wait = request == "pause" and not (due or self._called or self._ticks.is_private)
        if can_wait and self._gather():
            return None
        self._is_caller = request is not None
        if request:
            self._call("exit" if request == "exit" else "hold")
            self._own_stop = self._stop
        elif due and self._wants_agreement():
            self._store.put("gather", {"tick": self._ticks.now + 1, "asks": False})
        for barrier in due:
            self._group.arrive(barrier)
        # A caller waits too, so that the others have got this far before it can end the stop.
        self._have_all_come = bool(due) and self._group.wait_at(
            due[0], unless=lambda: not request and self._has_been_called()
        )
        self.poll()
        if "exit" in (request, self._called):
            return "exit"
        return "own" if request else "peer" if self._called else None

    def _take_due_meetings(self) -> list[str]:
        """Their sheets, with the one to wait at first."""
        ticks = self._meetings
        due = [meeting for meeting, tick in ticks.items() if tick <= self._ticks.now]
        due.sort(key=lambda meeting: (_OCCASIONS.index(meeting[0]), -ticks[meeting]))
        for meeting in due:
            del ticks[meeting]
        return [f"meeting-{occasion}-{which}" for occasion, which in due]

    def _gather(self) -> bool:
        """Asks every rank to meet at the next update, which none can reach before this one does."""
        tick = self._ticks.now + 1
        self._store.put("gather", {"tick": tick, "asks": True})
        self._meet_at(tick)
        if self._group.wait_at(f"heard-{tick}", unless=self._has_been_called):
            return True
        if not self._called:
            say("Some ranks do not answer. They will wait in their next collective for a stop.")
        return False

    def _has_been_called(self) -> bool:
        self.poll()
        return self._called is not None

    # The socket's thread calls these.

    def release(self) -> None:
        with self._lock:
            if self._lagging.stop is not None:
                self._end(self._lagging.stop)

    def check_can_answer(self) -> None:
        if self._lagging.stop is not None:
            raise Refusal(
                "not-stopped",
                "This rank was not at the update when the job stopped. It waits for the rank that "
                "was, and cannot be looked into. Step once to stop every rank at the next update.",
            )

    # Any thread calls these.

    def poll(self) -> None:
        with self._lock:
            self._hear_gather(self._store.get("gather"))
            now, call = time.monotonic(), self._store.get("call")
            if call != self._last_call:
                self._last_call, self._call_changed_at = call, now
            is_fresh = now - self._call_changed_at < _SILENT_SECONDS + self._group.poll_seconds
            if is_fresh or self._held:
                self._stop = max(self._stop, self._store.get("stops-ended") or 0)
            self._hear_call(call if call and is_fresh and call["stop"] == self._stop else None)
            if self._held:
                stop, resume = self._held
                if stop < self._stop or not (self._is_caller or self._called):
                    resume()
                elif self._is_caller and now - self._beat_at > _BEAT_SECONDS:
                    self._call("hold")

    def leave(self) -> None:
        with self._lock:
            self._lagging.end()

    def _hear_gather(self, note: Any) -> None:
        if note and note != self._last_gather:
            self._last_gather = note
            self._meet_at(note["tick"])
            if note["asks"]:
                self._group.arrive(f"heard-{note['tick']}")

    def _hear_call(self, call: Any) -> None:
        self._called = call and call["kind"]
        if self._called != "hold" or self._lagging.stop not in (None, self._stop):
            self._lagging.end()
        if self._called == "hold":
            self._meet_after(self._stop, call["tick"])
            if not self._is_judging:
                self._lagging.look(self._stop, has_passed=self._ticks.now >= call["tick"])

    def _meet_at(self, tick: int) -> None:
        with self._lock:
            if tick != self._gathered_at:
                self._gathered_at = self._meetings["gathered", tick] = tick

    def _meet_after(self, stop: int, tick: int) -> None:
        if stop > self._planned_after:
            self._planned_after, self._meetings["after", stop] = stop, tick + 1

    def _call(self, kind: str) -> None:
        with self._lock:
            self._beat_at = time.monotonic()
            self._stop = max(self._stop, self._store.get("stops-ended") or 0)
            call = {"kind": kind, "stop": self._stop, "tick": self._ticks.now}
            self._store.put("call", {**call, "beat": self._beat_at})

    def _end(self, stop: int) -> None:
        if (self._store.get("stops-ended") or 0) <= stop:
            self._store.put("stops-ended", stop + 1)
        self.poll()

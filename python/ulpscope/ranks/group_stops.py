"""Stops and resumes all ranks together, before any collective times out.

A rank requests a stop by writing the store's `call` key, which a thread on each rank polls. The
request is active while its `stop` number equals the value of `stops-ended`.

A rank that has passed the update can no longer pause there. So the ranks first wait at a barrier
wherever a stop is foreseeable: on a non-finite step, on the step after a stop, and at the tick in
the `gather` key. A rank with a stop condition of its own renews that key at each barrier.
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
from .groups import STOP_SHARE, PeerGroup
from .joint_replays import JointReplays
from .lagging import LaggingRank

_BEAT_SECONDS = 1.0
_SILENT_SECONDS = 15.0  # without a heartbeat, after which the requesting rank counts as dead
_MAX_RANKS_FOR_STEP_BARRIER = 64
# If several barriers are due, ranks wait at the first in this order: the likeliest known to all.
_BARRIER_KINDS = ("after", "gathered", "failed")

_Barrier = tuple[str, object]  # a kind, and an id within that kind


class GroupStops(StopCoordinator):
    poll_seconds = 0.02

    def __init__(
        self,
        group: PeerGroup,
        lagging: LaggingRank,
        may_stop_alone: Callable[[], bool],
        joint: JointReplays | None,
    ) -> None:
        self._group = group
        self._joint = joint
        self._ticks = group.ticks
        self._store = group.store
        self._lagging = lagging
        self._may_stop_alone = may_stop_alone
        self._lock = threading.RLock()
        self._stop: int = self._store.get("stops-ended") or 0
        # Values that are already in the store may be left over from a dead job.
        self._last_request = self._store.get("call")
        self._last_barrier_request = self._store.get("gather")
        self._request_changed_at = -math.inf
        self._requested: str | None = None  # the active request from any rank: "hold" or "exit"
        self._barriers: dict[_Barrier, int] = {}  # each with the tick from which it is due
        self._planned_after = self._planned_at = -1  # the last stop and tick given a barrier
        self._is_requester = False
        self._own_stop = 0  # the stop that this rank requested; a peer may end it before it begins
        self._beat_at = 0.0
        self._paused: tuple[int, Callable[[], None]] | None = None
        self._is_at_update = False  # If so, it will join any requested stop.
        self._have_all_arrived = False
        # The earliest time at which a running rank can have begun to wait for this one.
        self._awaited_since = time.monotonic()

    # The training thread calls these.

    def step_begins(self) -> None:
        if not self._barriers and self._wants_step_barrier():
            self._request_barrier()

    def update_begins(self, step: int) -> None:
        self._is_at_update = True
        self._lagging.update_begins(step)
        if self._ticks.has_advanced:
            self._awaited_since = time.monotonic()

    def expect_stop(self, update: str) -> None:
        """Plans a barrier at this update, which every rank knows has failed."""
        with self._lock:
            self._barriers["failed", update] = self._ticks.now

    def before_update(self, request: StopRequest | None) -> Verdict | None:
        verdict = self._agree(request) if request or self._requested or self._barriers else None
        self._is_at_update = verdict is not None
        return verdict

    def collective_timeout(self) -> float:
        return self._group.timeout()

    def seconds_left(self) -> float:
        spent = time.monotonic() - self._awaited_since
        return max(STOP_SHARE * self._group.timeout() - spent, 0)

    @contextlib.contextmanager
    def stopped(self, resume: Callable[[], None]) -> Iterator[float]:
        with self._lock:
            stop = self._own_stop if self._is_requester else self._stop
            self._paused = (stop, resume)
            self._plan_barrier_after(stop, self._ticks.now)
        if self._joint:
            self._joint.is_stopped = True
        try:
            yield self.seconds_left()
        finally:
            if self._joint:
                self._joint.is_stopped = False
            with self._lock:
                self._paused, self._is_requester, self._is_at_update = None, False, False
                self._end(stop)
            if self._have_all_arrived:
                self._awaited_since = time.monotonic()

    def is_needed_by_peer(self) -> bool:
        return self._joint is not None and self._joint.is_open

    def serve_peers(self) -> None:
        self._group.meanwhile()

    def _wants_step_barrier(self) -> bool:
        is_few = self._group.size <= _MAX_RANKS_FOR_STEP_BARRIER
        return self._may_stop_alone() and is_few and self._ticks.is_in_lockstep

    def _agree(self, request: StopRequest | None) -> Verdict | None:
        self.poll()
        with self._lock:
            self._lagging.end()
            due = self._take_due_barriers()
        can_wait = request == "pause" and not (due or self._requested or self._ticks.is_private)
        if can_wait and self._request_barrier():
            return None
        self._is_requester = request is not None
        if request:
            self._request_stop("exit" if request == "exit" else "hold")
            self._own_stop = self._stop
        elif due and self._wants_step_barrier():
            self._store.put("gather", {"tick": self._ticks.now + 1, "asks": False})
        for barrier in due:
            self._group.arrive(barrier)
        # The requester waits too, so that the others arrive before it can end the stop.
        self._have_all_arrived = bool(due) and self._group.wait_at(
            due[0], unless=lambda: not request and self._is_stop_requested()
        )
        self.poll()
        if "exit" in (request, self._requested):
            return "exit"
        return "own" if request else "peer" if self._requested else None

    def _take_due_barriers(self) -> list[str]:
        """Removes the barriers that are due and returns their keys, the one to wait at first."""
        ticks = self._barriers
        due = [barrier for barrier, tick in ticks.items() if tick <= self._ticks.now]
        due.sort(key=lambda barrier: (_BARRIER_KINDS.index(barrier[0]), -ticks[barrier]))
        for barrier in due:
            del ticks[barrier]
        return [f"meeting-{kind}-{which}" for kind, which in due]

    def _request_barrier(self) -> bool:
        """Requests a barrier at the next update, and returns whether all ranks acknowledged it.

        No rank can reach that update before this one has finished the current one.
        """
        tick = self._ticks.now + 1
        self._store.put("gather", {"tick": tick, "asks": True})
        self._plan_barrier_at(tick)
        if self._group.wait_at(f"heard-{tick}", unless=self._is_stop_requested):
            return True
        if not self._requested:
            say("Some ranks do not answer. They will wait in their next collective for a stop.")
        return False

    def _is_stop_requested(self) -> bool:
        self.poll()
        return self._requested is not None

    # The socket's thread calls these.

    def release(self) -> None:
        with self._lock:
            if self._lagging.stop is not None:
                self._end(self._lagging.stop)

    def check_can_answer(self) -> None:
        if self._lagging.stop is not None:
            raise Refusal(
                "not-stopped",
                f"Rank {self._group.rank} is waiting in a collective for a paused rank. Its "
                "tensors are unavailable. Step once to stop every rank at the next update.",
            )

    # Any thread calls these.

    def poll(self) -> None:
        with self._lock:
            self._on_barrier_request(self._store.get("gather"))
            now, call = time.monotonic(), self._store.get("call")
            if call != self._last_request:
                self._last_request, self._request_changed_at = call, now
            is_fresh = now - self._request_changed_at < _SILENT_SECONDS + self._group.poll_seconds
            if is_fresh or self._paused:
                self._stop = max(self._stop, self._store.get("stops-ended") or 0)
            is_active = call and is_fresh and call["stop"] == self._stop
            self._on_stop_request(call if is_active else None)
            if self._paused:
                stop, resume = self._paused
                if stop < self._stop or not (self._is_requester or self._requested):
                    resume()
                elif self._is_requester and now - self._beat_at > _BEAT_SECONDS:
                    self._request_stop("hold")

    def leave(self) -> None:
        with self._lock:
            self._lagging.end()

    def _on_barrier_request(self, value: Any) -> None:
        if value and value != self._last_barrier_request:
            self._last_barrier_request = value
            self._plan_barrier_at(value["tick"])
            if value["asks"]:
                self._group.arrive(f"heard-{value['tick']}")

    def _on_stop_request(self, call: Any) -> None:
        self._requested = call and call["kind"]
        if self._requested != "hold" or self._lagging.stop not in (None, self._stop):
            self._lagging.end()
        if self._requested == "hold":
            self._plan_barrier_after(self._stop, call["tick"])
            if not self._is_at_update:
                self._lagging.look(self._stop, has_passed=self._ticks.now >= call["tick"])

    def _plan_barrier_at(self, tick: int) -> None:
        with self._lock:
            if tick != self._planned_at:
                self._planned_at = self._barriers["gathered", tick] = tick

    def _plan_barrier_after(self, stop: int, tick: int) -> None:
        if stop > self._planned_after:
            self._planned_after, self._barriers["after", stop] = stop, tick + 1

    def _request_stop(self, kind: str) -> None:
        with self._lock:
            self._beat_at = time.monotonic()
            self._stop = max(self._stop, self._store.get("stops-ended") or 0)
            call = {"kind": kind, "stop": self._stop, "tick": self._ticks.now}
            self._store.put("call", {**call, "beat": self._beat_at})

    def _end(self, stop: int) -> None:
        if (self._store.get("stops-ended") or 0) <= stop:
            self._store.put("stops-ended", stop + 1)
        self.poll()

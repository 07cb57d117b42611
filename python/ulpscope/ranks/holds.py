"""Stops all ranks together, and lets them go on together, before any collective times out.

The board has one `call`, which holds while its `stop` is the number in `stops-ended`. A thread of
each rank reads it. A rank that has passed the point of the stop cannot be held there, so the ranks
first meet wherever they can know that a stop may come: on a non-finite step, on the step after a
stop, and on the step that a pause has asked for.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from ..console import say
from ..link.company import Company, Verdict, Wish
from .team import Team

_SHARE_OF_TIMEOUT = 0.8
_BEAT_SECONDS = 1.0
_SILENT_SECONDS = 15.0  # after which the rank that called the stop counts as dead


class Holds(Company):
    def __init__(self, team: Team) -> None:
        self._team = team
        self._board = team.board
        self._lock = threading.RLock()
        self._stop: int = self._board.get("stops-ended") or 0
        self._last_call = self._board.get("call")  # one that is there already may be a dead job's
        self._call_changed_at = -math.inf
        self._called: str | None = None  # "hold" or "exit", by any rank
        self._meetings: dict[str, int] = {}  # a sheet: the tick from which it is due
        self._planned: set[str] = set()
        self._is_caller = False
        self._own_stop = 0  # the one that this rank called, which another may end before it begins
        self._beat_at = 0.0
        self._held: tuple[int, Callable[[], None]] | None = None
        self._arrived_at = time.monotonic()

    def expect_stop(self, occasion: str) -> None:
        """Every rank knows that this update may be stopped for."""
        with self._lock:
            self._meetings[f"stop-{occasion}"] = self._team.tick

    def before_update(self, wish: Wish | None) -> Verdict | None:
        if not (wish or self._called or self._meetings):
            return None
        self._arrived_at = time.monotonic()
        self.poll()
        with self._lock:
            due = [sheet for sheet, tick in self._meetings.items() if tick <= self._team.tick]
            for sheet in due:
                del self._meetings[sheet]
        if wish == "pause" and not (due or self._called) and self._gather():
            return None
        self._is_caller = wish is not None
        if wish:
            self._call("exit" if wish == "exit" else "hold", self._team.tick)
            self._own_stop = self._stop
        for sheet in due:
            self._team.sign(sheet)
        # A caller waits too, so that the others have got this far before it can end the stop.
        if due:
            self._team.meet(due[0], unless=lambda: not wish and self._has_been_called())
        self.poll()
        if "exit" in (wish, self._called):
            return "exit"
        return "own" if wish else "peer" if self._called else None

    def seconds_left(self) -> float:
        """A rank that could not join the stop has been waiting in a collective since it began."""
        spent = time.monotonic() - self._arrived_at
        return max(_SHARE_OF_TIMEOUT * self._team.timeout() - spent, 0)

    @contextlib.contextmanager
    def holding(self, resume: Callable[[], None]) -> Iterator[float]:
        with self._lock:
            stop = self._own_stop if self._is_caller else self._stop
            self._held = (stop, resume)
            self._plan(f"after-{stop}", self._team.tick + 1)
        try:
            yield self.seconds_left()
        finally:
            with self._lock:
                self._held, self._is_caller = None, False
                if (self._board.get("stops-ended") or 0) <= stop:
                    self._board.put("stops-ended", stop + 1)
                self.poll()

    def poll(self) -> None:
        with self._lock:
            now, call = time.monotonic(), self._board.get("call")
            if call != self._last_call:
                self._last_call, self._call_changed_at = call, now
            is_fresh = now - self._call_changed_at < _SILENT_SECONDS + self._team.poll_seconds
            if is_fresh or self._held:
                self._stop = max(self._stop, self._board.get("stops-ended") or 0)
            self._hear(call if call and is_fresh and call["stop"] == self._stop else None)
            if self._held:
                stop, resume = self._held
                if stop < self._stop or not (self._is_caller or self._called):
                    resume()
                elif self._is_caller and now - self._beat_at > _BEAT_SECONDS:
                    self._call("hold", self._team.tick)

    def _hear(self, call: Any) -> None:
        kind = call and call["kind"]
        self._called = kind if kind in ("hold", "exit") else None
        self.is_held = kind == "hold"
        if kind == "hold":
            self._plan(f"after-{self._stop}", call["tick"] + 1)
        elif kind == "gather":
            self._plan(f"gathered-{call['tick']}", call["tick"])
            self._team.sign(f"heard-{call['tick']}")

    def _plan(self, sheet: str, tick: int) -> None:
        if sheet not in self._planned:
            self._planned.add(sheet)
            self._meetings[sheet] = tick

    def _has_been_called(self) -> bool:
        self.poll()
        return self._called is not None

    def _gather(self) -> bool:
        """Asks every rank to meet at the next update, which none can reach before this one does."""
        tick = self._team.tick + 1
        self._call("gather", tick)
        self.poll()
        if self._team.meet(f"heard-{tick}", unless=self._has_been_called):
            return True
        if not self._called:
            say("Some ranks do not answer. They will wait in their next collective for this stop.")
        return False

    def _call(self, kind: str, tick: int) -> None:
        with self._lock:
            self._beat_at = time.monotonic()
            self._stop = max(self._stop, self._board.get("stops-ended") or 0)
            call = {"kind": kind, "stop": self._stop, "tick": tick, "beat": self._beat_at}
            self._board.put("call", call)

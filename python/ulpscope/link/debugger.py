"""What the attached editors want, and the hold that the training thread sits in at a stop."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

from .events import EventLog, Json

# An editor reads state range by range. A running trainer waits this long for its next request,
# and this long in all before an update, so that a small model is read at a single step.
_STATE_QUIET_SECONDS = 0.25
_STATE_SECONDS_PER_STEP = 2.0


class Refusal(Exception):
    """A request that cannot be met. The message is for the user, and the code for programs."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


@dataclass
class TensorRequest:
    model: str
    module: str
    answer: Future[bytes] = field(default_factory=Future)


class State(Protocol):
    @property
    def step(self) -> Callable[[], int]: ...
    def listing(self) -> bytes: ...
    def read(self, name: str, offset: int, length: int) -> bytes: ...
    def release(self) -> None: ...


@dataclass
class _StateRequest:
    read: Callable[[State], bytes]
    answer: Future[tuple[bytes, int]] = field(default_factory=Future)


@dataclass
class _Breakpoints:
    non_finite: bool = False
    # A cause stops each editor once, or Continue would stop again on every later step.
    stopped_for: set[int] = field(default_factory=set)


class Debugger:
    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._changed = threading.Condition()
        self._editors: dict[object, _Breakpoints] = {}
        self._requests: list[TensorRequest] = []
        self._state: State | None = None
        self._state_requests: list[_StateRequest] = []
        self._held_for: str | None = None
        self._release: str | None = None
        self._ready = False
        self._closed = False
        self.pause_requested = False

    # The socket's thread calls these.

    def set_breakpoints(self, editor: object, non_finite: bool) -> None:
        with self._changed:
            self._editors.setdefault(editor, _Breakpoints()).non_finite = non_finite
            self._changed.notify()

    def pause(self, editor: object) -> None:
        with self._changed:
            self._editors.setdefault(editor, _Breakpoints())
            if self._held_for in (None, "entry") or self._release:
                self.pause_requested = True

    def ready(self) -> None:
        with self._changed:
            self._ready = True
            if self._held_for == "entry":
                self._end_hold("continue")

    def resume(self) -> None:
        with self._changed:
            self._end_hold("continue")

    def disconnect(self, editor: object) -> None:
        with self._changed:
            if self._editors.pop(editor, None) and not self._editors:
                self.pause_requested = False
                self._end_hold("detached")

    def request_tensors(self, model: str, module: str) -> Future[bytes]:
        request = TensorRequest(model, module)
        with self._changed:
            if self._closed or self._held_for == "entry":
                raise _not_training()
            self._requests.append(request)
            self._changed.notify()
        return request.answer

    def request_state(self, read: Callable[[State], bytes]) -> Future[tuple[bytes, int]]:
        """The answer is what `read` gives, and the step at which it ran."""
        request = _StateRequest(read)
        with self._changed:
            if self._closed or self._held_for == "entry":
                raise _not_training()
            self._state_requests.append(request)
            self._changed.notify()
        return request.answer

    def _end_hold(self, reason: str) -> None:
        self._release = self._release or reason
        self._changed.notify()

    # The training thread calls these.

    def would_stop_for(self, finding: int | None) -> bool:
        with self._changed:
            editors = self._editors.values()
            return any(e.non_finite and finding not in e.stopped_for for e in editors)

    def take_requests(self) -> list[TensorRequest]:
        with self._changed:
            taken, self._requests = self._requests, []
        return [request for request in taken if request.answer.set_running_or_notify_cancel()]

    def offer_state(self, state: State) -> None:
        self._state = state

    def serve_state(self) -> None:
        """Answers requests for state until they stop coming, or this step's time is spent."""
        if not self._state_requests:
            return
        until = time.monotonic() + _STATE_SECONDS_PER_STEP
        try:
            while self._state_requests and time.monotonic() < until:
                self._answer_state()
                with self._changed:
                    self._changed.wait_for(lambda: self._state_requests, _STATE_QUIET_SECONDS)
        finally:
            self._release_state()

    def _answer_state(self) -> None:
        with self._changed:
            taken, self._state_requests = self._state_requests, []
        for request in taken:
            if not request.answer.set_running_or_notify_cancel():
                continue
            try:
                if self._state is None or self._closed or self._held_for == "entry":
                    raise _not_training()
                request.answer.set_result((request.read(self._state), self._state.step()))
            except Refusal as refusal:
                request.answer.set_exception(refusal)
            except Exception as error:
                message = f"The state could not be read ({error!r:.200}). Open a checkpoint."
                request.answer.set_exception(Refusal("capture-failed", message))

    def _release_state(self) -> None:
        if self._state:
            self._state.release()

    def hold(
        self,
        reason: str,
        *,
        step: int,
        frames: list[Json],
        finding: int | None = None,
        serve: Callable[[TensorRequest], None] | None = None,
        patience: float = math.inf,
        limit: float = math.inf,
    ) -> None:
        """Blocks until an editor continues or the last one leaves.

        It waits `patience` seconds for a first editor, and `limit` seconds in all.
        """
        started = time.monotonic()
        with self._changed:
            self._held_for, self._release = reason, None
            self.pause_requested &= reason == "entry"
            # Either may have happened since the caller decided to stop.
            if reason == "entry" and self._ready:
                self._release = "continue"
            elif not self._editors and patience == 0:
                self._release = "detached"
        self._log.emit("stopped", reason=reason, step=step, finding=finding, frames=frames)
        try:
            while self._wait(started + patience, started + limit):
                self._answer_state()
                for request in self.take_requests():
                    if serve:
                        serve(request)
                    else:
                        request.answer.set_exception(_not_training())
        finally:  # also after Ctrl+C
            self._release_state()
            with self._changed:
                self._held_for = None
                if finding is not None:
                    for editor in self._editors.values():
                        editor.stopped_for.add(finding)
            self._log.emit("resumed", reason=self._release or "continue")

    def _wait(self, alone_until: float, until: float) -> bool:
        """True when there are requests to serve, False when the hold is over."""
        with self._changed:
            while not self._release:
                left = (until if self._editors else min(alone_until, until)) - time.monotonic()
                if left <= 0:
                    self._release = "timeout"
                elif self._requests or self._state_requests:
                    return True
                else:
                    # In slices, since on Windows a long wait does not hear Ctrl+C.
                    self._changed.wait(min(left, 1.0))
            return False

    def close(self) -> None:
        self._closed = True
        self._answer_state()
        for request in self.take_requests():
            request.answer.set_exception(_not_training())


def _not_training() -> Refusal:
    return Refusal(
        "not-training", "The run is not training, so it has no live tensors. Check a checkpoint."
    )

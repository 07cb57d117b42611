"""What the attached editors want, and the hold that the training thread sits in at a stop."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

from ..core.log import Json
from ..core.redact import redact
from .breakpoints import Breakpoint, Editor
from .coordinator import StopCoordinator
from .events import EventLog
from .refusal import Refusal

__all__ = ["Debugger", "Query", "Refusal", "TensorRequest"]

# An editor reads state range by range. A running trainer waits this long for its next request,
# and this long in all before an update, so that a small model is read at a single step.
_STATE_QUIET_SECONDS = 0.25
_STATE_SECONDS_PER_STEP = 2.0
_MAX_DEPARTED = 8  # editors whose hit counts are kept, in case they reconnect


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
class Query:
    """A question about the step that is held, or an action on it."""

    method: str
    params: Json
    editor: Editor | None
    answer: Future[Json | bytes] = field(default_factory=Future)


class Held(Protocol):
    """What the training thread does for the editors during a stop."""

    def send_tensors(self, requests: list[TensorRequest]) -> None: ...
    def answer(self, query: Query) -> None: ...


class Debugger:
    def __init__(self, log: EventLog) -> None:
        self._log = log
        self.coordinator = StopCoordinator()
        self._changed = threading.Condition()
        self._editors: dict[object, Editor] = {}  # by connection
        self._departed: deque[Editor] = deque(maxlen=_MAX_DEPARTED)
        self._requests: list[TensorRequest] = []
        self._queries: list[Query] = []
        self._state: State | None = None
        self._state_requests: list[_StateRequest] = []
        self._held_for: str | None = None
        self._release: str | None = None
        # On the monotonic clock: the end of the stop, of its wait for a first editor, and of its
        # wait for one that has gone.
        self._until = self._alone_until = self._abandoned_until = math.inf
        self._told: list[Editor] = []
        self._ready = False
        self._closed = False
        self.pause_requested = False
        # Of every editor. Replaced and never changed, so the training thread needs no lock.
        self.breakpoints: tuple[Breakpoint, ...] = ()

    # The socket's thread calls these.

    def set_breakpoints(self, connection: object, specs: list[Json], session: str | None) -> None:
        with self._changed:
            self._editor(connection, session).set(specs)
            self._gather_breakpoints()
            if self._is_inspectable:
                self._queries.append(Query("bind", {}, None))
            self._changed.notify()

    def statuses(self, connection: object) -> list[Json]:
        editor = self._editors.get(connection)
        return [b.status for b in editor.breakpoints if b.status] if editor else []

    def pause(self, connection: object) -> None:
        with self._changed:
            self._editor(connection)
            if self._held_for in (None, "entry") or self._release:
                self.pause_requested = True

    def step(self, connection: object) -> None:
        """Goes on to the next step and no further, however quick the trainer."""
        with self._changed:
            self._editor(connection)
            self.pause_requested = True
            self._end_hold("continue")  # in one go, or it might end the very stop that it asks for
        self.coordinator.release()

    def ready(self) -> None:
        with self._changed:
            self._ready = True
            if self._held_for == "entry":
                self._end_hold("continue")

    def resume(self) -> None:
        with self._changed:
            self._end_hold("continue")
        self.coordinator.release()  # outside the lock, since the company calls this under its own

    def disconnect(self, connection: object, grace: float = 0) -> None:
        """A stop that has lost its last editor waits `grace` seconds for it to come back."""
        with self._changed:
            if (editor := self._editors.pop(connection, None)) is None:
                return
            self._departed.append(editor)
            self._gather_breakpoints()
            if not self._editors:
                self.pause_requested = False
                self._abandoned_until = time.monotonic() + grace
                self._changed.notify()

    def ask(self, connection: object, method: str, params: Json) -> Future[Json | bytes]:
        self.coordinator.check_can_answer()
        with self._changed:
            if not self._is_inspectable:
                raise _not_stopped()
            query = Query(method, params, self._editors.get(connection))
            self._queries.append(query)
            self._changed.notify()
        return query.answer

    def request_tensors(self, model: str, module: str) -> Future[bytes]:
        self.coordinator.check_can_answer()
        request = TensorRequest(model, module)
        with self._changed:
            if self._closed or self._held_for == "entry":
                raise _not_training()
            self._requests.append(request)
            self._changed.notify()
        return request.answer

    def request_state(self, read: Callable[[State], bytes]) -> Future[tuple[bytes, int]]:
        """The answer is what `read` gives, and the step at which it ran."""
        self.coordinator.check_can_answer()
        request = _StateRequest(read)
        with self._changed:
            if self._closed or self._held_for == "entry":
                raise _not_training()
            self._state_requests.append(request)
            self._changed.notify()
        return request.answer

    @property
    def _is_inspectable(self) -> bool:
        return self._held_for not in (None, "entry") and not self._release

    def _editor(self, connection: object, session: str | None = None) -> Editor:
        if connection not in self._editors:
            known = (*self._editors.values(), *self._departed)
            editor = next((e for e in known if session and e.session == session), Editor(session))
            # Its old connection may be dead, and not have missed a ping yet.
            self._editors = {key: e for key, e in self._editors.items() if e is not editor}
            self._editors[connection] = editor
            self._abandoned_until = math.inf
        return self._editors[connection]

    def _gather_breakpoints(self) -> None:
        self.breakpoints = tuple(b for editor in self._editors.values() for b in editor.breakpoints)

    def _end_hold(self, reason: str) -> None:
        self._release = self._release or reason
        self._changed.notify()

    # The training thread calls these.

    @property
    def is_holding(self) -> bool:
        """False once the stop is over, or its time is, so that long work can give up."""
        with self._changed:
            return self._seconds_to_wait() > 0

    def forget_stops(self) -> None:
        """After the user has changed the run, an old cause is news again."""
        with self._changed:
            for editor in self._editors.values():
                editor.stopped_for.clear()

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
                message = (
                    f"The state could not be read ({redact(repr(error)):.200}). Open a checkpoint."
                )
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
        held: Held | None = None,
        patience: float = math.inf,
    ) -> None:
        """Blocks until an editor continues or the last one leaves.

        It waits `patience` seconds for a first editor.
        """
        with self._changed:
            self._held_for, self._release, self._abandoned_until = reason, None, math.inf
            self.pause_requested &= reason == "entry"
            self._note_stop_for(finding)
            # Either may have happened since the caller decided to stop.
            if reason == "entry" and self._ready:
                self._release = "continue"
            elif not self._editors and patience == 0:
                self._release = "detached"
        self._log.emit("stopped", reason=reason, step=step, finding=finding, frames=frames)
        alone = contextlib.nullcontext(math.inf)
        try:
            with alone if reason == "entry" else self.coordinator.holding(self.resume) as limit:
                self._alone_until = time.monotonic() + (patience or math.inf)
                self._until = time.monotonic() + limit
                while self._wait():
                    self._serve(held)
        finally:  # also after Ctrl+C
            self._release_state()
            with self._changed:
                self._held_for = None
                self._note_stop_for(finding)
            self._serve_queries(None)
            self._log.emit("resumed", reason=self._release or "continue")

    def _note_stop_for(self, finding: int | None) -> None:
        """Once for each editor, be it there when the stop begins or a latecomer."""
        for editor in self._editors.values():
            if finding is not None and editor not in self._told:
                editor.stopped_for.add(finding)
        self._told = list(self._editors.values()) if self._held_for else []

    def _serve(self, held: Held | None) -> None:
        self._answer_state()
        requests = self.take_requests()
        if held:
            held.send_tensors(requests)
        else:
            for request in requests:
                request.answer.set_exception(_not_training())
        self._serve_queries(held)

    def _serve_queries(self, held: Held | None) -> None:
        with self._changed:
            taken, self._queries = self._queries, []
        for query in taken:
            if not query.answer.set_running_or_notify_cancel():
                continue
            if held and self.is_holding:
                held.answer(query)
            else:
                query.answer.set_exception(_not_stopped())

    def _wait(self) -> bool:
        """True when there are requests to serve, False when the hold is over."""
        with self._changed:
            while (left := self._seconds_to_wait()) > 0:
                if self._requests or self._state_requests or self._queries:
                    return True
                # In slices, since on Windows a long wait does not hear Ctrl+C.
                self._changed.wait(min(left, 1.0))
            is_abandoned = self._abandoned_until <= time.monotonic()
            self._release = self._release or ("detached" if is_abandoned else "timeout")
            return False

    def _seconds_to_wait(self) -> float:
        alone_until = math.inf if self._editors else min(self._alone_until, self._abandoned_until)
        return 0 if self._release else min(self._until, alone_until) - time.monotonic()

    def close(self) -> None:
        self._closed = True
        self._answer_state()
        for request in self.take_requests():
            request.answer.set_exception(_not_training())


def _not_training() -> Refusal:
    return Refusal(
        "not-training", "The run is not training, so it has no live tensors. Check a checkpoint."
    )


def _not_stopped() -> Refusal:
    return Refusal("not-stopped", "The run is not stopped. Pause it first.")

"""Passes the editors' requests to the training thread, and blocks that thread at a stop."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..core.log import Json
from ..core.redact import redact
from .breakpoints import Breakpoint, Editor
from .coordinator import StopCoordinator
from .events import EventLog
from .profiles import ProfileRequests
from .refusal import Refusal

# An editor reads state one byte range at a time. A running trainer waits for the next request, up
# to a total for each step, so that all of a small model is read at the same step.
_STATE_QUIET_SECONDS = 0.25
_STATE_SECONDS_PER_STEP = 2.0
_MAX_DISCONNECTED = 8  # editors whose hit counts are kept, in case they reconnect


@dataclass
class Query:
    """An editor's request, which the socket's thread passes to the training thread."""

    method: str
    params: Json
    editor: Editor | None = None
    answer: Future[Any] = field(default_factory=Future)
    progress: float = 0.0  # of long work, from 0 to 1
    is_cancelled: bool = False  # Its editor has gone, so work on it may end.


class State(Protocol):
    def answer(self, query: Query) -> tuple[bytes, Json]: ...
    def release(self) -> None: ...


class TrialRunner(Protocol):
    """Answers the requests to try float8 on a step."""

    def wake(self) -> None:
        """A request has come. It is called on the socket's thread."""

    def answer(self, requests: list[Query]) -> None: ...


class StopHandler(Protocol):
    """Answers the editors' requests on the training thread during a stop."""

    def send_tensors(self, requests: list[Query]) -> None: ...
    def answer(self, query: Query) -> None: ...


class Debugger:
    def __init__(self, log: EventLog) -> None:
        self._log = log
        self.coordinator = StopCoordinator()
        self._changed = threading.Condition()
        self._editors: dict[object, Editor] = {}  # by connection
        self._disconnected: deque[Editor] = deque(maxlen=_MAX_DISCONNECTED)
        self._requests: list[Query] = []
        self._queries: list[Query] = []
        self._trials: list[Query] = []
        self.trial_runner: TrialRunner | None = None
        self.state: State | None = None
        self._state_requests: list[Query] = []
        self._stop_reason: str | None = None
        self._resume_reason: str | None = None
        # Monotonic deadlines: for the stop, for a first editor to attach, and for one to reconnect.
        self._stop_deadline = self._attach_deadline = self._reconnect_deadline = math.inf
        self._marked: list[Editor] = []
        self._ready = False
        self._closed = False
        self.pause_requested = False
        self.profiles = ProfileRequests()
        # From all editors. Replaced and never mutated, so the training thread needs no lock.
        self.breakpoints: tuple[Breakpoint, ...] = ()

    # The socket's thread calls these.

    def set_breakpoints(self, connection: object, specs: list[Json], session: str | None) -> None:
        with self._changed:
            self._editor(connection, session).set(specs)
            self._gather_breakpoints()
            if self._is_inspectable:
                self._queries.append(Query("bind", {}))
            self._changed.notify()

    def statuses(self, connection: object) -> list[Json]:
        editor = self._editors.get(connection)
        return [b.status for b in editor.breakpoints if b.status] if editor else []

    def pause(self, connection: object) -> None:
        with self._changed:
            self._editor(connection)
            if self._stop_reason in (None, "entry") or self._resume_reason:
                self.pause_requested = True

    def step(self, connection: object) -> None:
        """Resumes training, and stops again at the next step."""
        with self._changed:
            self._editor(connection)
            self.pause_requested = True
            self._end_stop()  # under the same lock, or it might end the stop that it just requested
        self.coordinator.release()

    def ready(self) -> None:
        with self._changed:
            self._ready = True
            if self._stop_reason == "entry":
                self._end_stop()

    def resume(self) -> None:
        with self._changed:
            self._end_stop()
        self.coordinator.release()  # outside our lock: the coordinator calls `resume` under its own

    def disconnect(self, connection: object, grace: float = 0) -> None:
        """Removes an editor. If it was the last, a stop waits `grace` seconds for it to return."""
        with self._changed:
            if (editor := self._editors.pop(connection, None)) is None:
                return
            self._disconnected.append(editor)
            self._gather_breakpoints()
            if not self._editors:
                self.pause_requested = False
                self._reconnect_deadline = time.monotonic() + grace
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

    def request(self, query: Query) -> Future[Any]:
        """Asks for a layer's tensors or for the trainer's state, which need no stop."""
        self._enqueue(self._requests if query.method == "tensors" else self._state_requests, query)
        return query.answer

    def request_trials(self, request: Query) -> None:
        if self.trial_runner is None:
            raise _not_training()
        self._enqueue(self._trials, request)
        self.trial_runner.wake()

    def _enqueue(self, queue: list[Query], request: Query) -> None:
        self.coordinator.check_can_answer()
        with self._changed:
            if self._closed or self._stop_reason == "entry":
                raise _not_training()
            queue.append(request)
            self._changed.notify()

    @property
    def _is_inspectable(self) -> bool:
        return self._stop_reason not in (None, "entry") and not self._resume_reason

    def _editor(self, connection: object, session: str | None = None) -> Editor:
        if connection not in self._editors:
            known = (*self._editors.values(), *self._disconnected)
            editor = next((e for e in known if session and e.session == session), Editor(session))
            # Drop its old connection, which may be dead without having missed a ping yet.
            self._editors = {key: e for key, e in self._editors.items() if e is not editor}
            self._editors[connection] = editor
            self._reconnect_deadline = math.inf
        return self._editors[connection]

    def _gather_breakpoints(self) -> None:
        self.breakpoints = tuple(b for editor in self._editors.values() for b in editor.breakpoints)

    def _end_stop(self) -> None:
        self._resume_reason = self._resume_reason or "continue"
        self._changed.notify()

    # The training thread calls these.

    @property
    def is_stopped(self) -> bool:
        """Whether the stop is still in progress. Long work polls this so that it can give up."""
        with self._changed:
            return self._seconds_to_wait() > 0

    @property
    def is_held(self) -> bool:
        """Whether the trainer is inside a stop, even one that is about to end."""
        return self._stop_reason is not None

    def forget_stops(self) -> None:
        """Lets old findings stop the run again. Called after the user has changed the run."""
        with self._changed:
            for editor in self._editors.values():
                editor.stopped_for.clear()

    def take_requests(self) -> list[Query]:
        return list(self._dequeue(self._requests)) if self._requests else []

    @property
    def has_trials(self) -> bool:
        return bool(self._trials)

    def take_trials(self) -> list[Query]:
        return list(self._dequeue(self._trials))

    def _dequeue(self, queue: list[Query]) -> Iterator[Query]:
        """Empties the queue, and yields each request that has not been cancelled meanwhile."""
        with self._changed:
            taken = queue.copy()
            queue.clear()
        return (request for request in taken if request.answer.set_running_or_notify_cancel())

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
        for request in self._dequeue(self._state_requests):
            try:
                if self.state is None or self._closed or self._stop_reason == "entry":
                    raise _not_training()
                request.answer.set_result(self.state.answer(request))
            except Refusal as refusal:
                request.answer.set_exception(refusal)
            except Exception as error:
                cause = redact(repr(error))[:200]
                message = f"The state could not be read ({cause}). Open a checkpoint."
                request.answer.set_exception(Refusal("capture-failed", message))

    def _release_state(self) -> None:
        if self.state:
            self.state.release()

    def wait_at_stop(
        self,
        reason: str,
        *,
        step: int,
        frames: list[Json],
        finding: int | None = None,
        handler: StopHandler | None = None,
        attach_timeout: float = math.inf,
    ) -> None:
        """Blocks until an editor continues, the last one leaves, or the stop times out.

        With no editor attached, it waits `attach_timeout` seconds for one.
        """
        with self._changed:
            self._stop_reason, self._resume_reason = reason, None
            self._reconnect_deadline = math.inf
            self.pause_requested &= reason == "entry"
            self._mark_stopped_for(finding)
            # Either may have happened since the caller decided to stop.
            if reason == "entry" and self._ready:
                self._resume_reason = "continue"
            elif not self._editors and attach_timeout == 0:
                self._resume_reason = "detached"
        self._log.emit("stopped", reason=reason, step=step, finding=finding, frames=frames)
        unlimited = contextlib.nullcontext(math.inf)
        try:
            with unlimited if reason == "entry" else self.coordinator.stopped(self.resume) as limit:
                self._attach_deadline = time.monotonic() + (attach_timeout or math.inf)
                self._stop_deadline = time.monotonic() + limit
                while self._wait():
                    self._serve(handler)
        finally:  # also after Ctrl+C
            self._release_state()
            with self._changed:
                self._stop_reason = None
                self._mark_stopped_for(finding)
            self._serve_queries(None)
            self._log.emit("resumed", reason=self._resume_reason or "continue")

    def _mark_stopped_for(self, finding: int | None) -> None:
        """Marks the finding as seen, once per editor, also for one that attached mid-stop."""
        for editor in self._editors.values():
            if finding is not None and editor not in self._marked:
                editor.stopped_for.add(finding)
        self._marked = list(self._editors.values()) if self._stop_reason else []

    def _serve(self, handler: StopHandler | None) -> None:
        self._answer_state()
        self.coordinator.serve_peers()
        if handler:
            handler.send_tensors(self.take_requests())
            if self.trial_runner:
                self.trial_runner.answer(self.take_trials())
        else:
            self._refuse_waiting()
        self._serve_queries(handler)

    def _refuse_waiting(self) -> None:
        """Refuses the requests that need a step, since there is none."""
        for answer in [it.answer for it in (*self.take_trials(), *self.take_requests())]:
            answer.set_exception(_not_training())

    def _serve_queries(self, handler: StopHandler | None) -> None:
        for query in self._dequeue(self._queries):
            if handler and self.is_stopped:
                handler.answer(query)
            else:
                query.answer.set_exception(_not_stopped())

    def _wait(self) -> bool:
        """Blocks until there are requests to serve (True) or the stop is over (False)."""
        with self._changed:
            while (left := self._seconds_to_wait()) > 0:
                if self._requests or self._state_requests or self._queries or self._trials:
                    return True
                if self.coordinator.is_needed_by_peer():
                    return True
                # Wait in short intervals, since Ctrl+C does not interrupt a wait on Windows.
                self._changed.wait(min(left, self.coordinator.poll_seconds))
            is_abandoned = self._reconnect_deadline <= time.monotonic()
            self._resume_reason = self._resume_reason or ("detached" if is_abandoned else "timeout")
            return False

    def _seconds_to_wait(self) -> float:
        if self._resume_reason:
            return 0
        unattended = () if self._editors else (self._attach_deadline, self._reconnect_deadline)
        return min([self._stop_deadline, *unattended]) - time.monotonic()

    def close(self) -> None:
        self._closed = True
        self._refuse_waiting()
        self._answer_state()


def _not_training() -> Refusal:
    return Refusal(
        "not-training", "The run is not training, so it has no live tensors. Check a checkpoint."
    )


def _not_stopped() -> Refusal:
    return Refusal("not-stopped", "The run is not stopped. Pause it first.")

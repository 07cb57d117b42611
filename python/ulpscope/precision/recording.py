"""One step's recording, from the end of the last update to the end of this one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..core.gaps import describe, is_out_of_memory
from ..core.ignored_warnings import ignoring_warnings
from ..core.torch_internals import is_in_transform
from ..observe import heap_growth
from ..observe.measure import unseen
from ..observe.memory import usage
from ..observe.operations import OperationWatch
from . import calls
from .analysis import Analysis
from .calls import Call, Finisher
from .casts import Casts
from .places import Labeller, Places
from .profile import Profile
from .recorder import Recorder
from .state import Change, Namer, Shadows
from .store import Abandoned, Store
from .tape import Op, Place, Tape, Value
from .trials import Progress

_BYTES_PER_OPERATION = 2000  # of Python objects, on the tape and in a plan
_TAPE_SHARE = 0.015  # of the host's peak memory
_MIN_OPERATIONS = 2000


class Recording:
    """Nothing that goes wrong in it reaches the script. It ends, and `profile` raises instead."""

    def __init__(
        self,
        label: Labeller,
        on_error: Callable[[Exception], None],
        *,
        is_asked_for: bool,
        inner: OperationWatch | None = None,
    ) -> None:
        """`on_error` hears of each exception that is caught, and may raise it again.

        `inner` is the mode to switch on inside the backward of a custom function.
        """
        self._on_error = on_error
        self._label = label
        self.is_asked_for = is_asked_for
        self._store = Store()
        self.places = places = Places(label)
        self.replayed_losses: list[float] = []
        self.gathered: list[tuple[str, Tensor]] = []  # what stood in for a sharded model's weights
        host = usage(torch.device("cpu"))
        fitting = int(host.peak * _TAPE_SHARE / _BYTES_PER_OPERATION) if host else 0
        limit = max(fitting, _MIN_OPERATIONS) * (100 if is_asked_for else 1)
        self._recorder: Recorder | None = Recorder(self._store, places, limit, inner)
        self._shadows: Shadows | None = Shadows(places)
        self._failure = "it has been profiled already"
        self.joined: Tape | None = None

    @property
    def recorder(self) -> Recorder:
        if self._recorder is None:
            raise Abandoned(self._failure)
        return self._recorder

    def begin_with(self, setup: tuple[list[Op], dict[Any, list[Value]]], casts: Casts) -> None:
        """Puts the roundings from before the step in front of the tape."""
        assert self._recorder
        operations, results = setup
        self._recorder.tape.entries += operations
        self._recorder.values.adopt(results)
        for layer, buffer, original in casts.rounded():
            frame = self._label(layer)
            place = Place(original.line, *((frame.model, frame.module) if frame else ()))
            self._recorder.rounded_earlier(buffer, original, place)

    def operation(self, call: Call) -> Finisher | None:
        """Hears of a torch function that is about to run, and returns what to give its result."""
        if call.raw_name in calls.QUERIES or is_in_transform():
            return None
        with unseen():
            on_tape = self._recorder and self._on_tape(self._recorder.before, call)
            on_shadows = self._shadows and self._on_shadows(self._shadows.before, call)

        def finish(result: Any) -> None:
            with unseen():
                if on_tape and self._recorder:
                    self._on_tape(on_tape, result)
                if on_shadows and self._shadows:
                    self._on_shadows(on_shadows, result)

        return finish if on_tape or on_shadows else None

    def note_unseen(self, what: str, *, here: bool = True) -> None:
        if self._recorder and here:
            self._recorder.note_unseen(what)
        elif self._recorder:
            self._recorder.tape.unseen[what] = None

    def weight_will_be_freed(self, weight: Tensor) -> None:
        if self._recorder:
            self._on_tape(self._recorder.values.will_write, weight)

    def differentiate(self, loss: Tensor) -> None:
        """Puts a backward pass on the tape that is not run live."""
        if self._recorder:
            self._on_tape(self._recorder.differentiate, loss)
        if not self._recorder:
            raise Abandoned(self._failure)

    def join(self, work: Callable[[Tape, Store], Tape]) -> None:
        """Ends the tape, and puts the one that `work` makes of it in its place."""
        with unseen(), torch.no_grad():
            self.joined = work(self.recorder.finish(self.gathered), self._store)

    def profile(
        self,
        weights: Iterable[tuple[str, Tensor]],
        progress: Progress,
        examine: Callable[[Recorder], None] = lambda _: None,
    ) -> Profile:
        """Ends the tape and runs it. Call this before the optimizer changes the weights."""
        with self.finished(weights, examine) as (tape, store):
            return Analysis(tape, store, progress, 3 if self.is_asked_for else 0).profile()

    @contextlib.contextmanager
    def finished(
        self,
        weights: Iterable[tuple[str, Tensor]],
        examine: Callable[[Recorder], None] = lambda _: None,
    ) -> Iterator[tuple[Tape, Store]]:
        """Ends the tape, which may be run inside this block."""
        recorder, self._recorder = self._recorder, None
        try:
            if recorder is None:
                raise Abandoned(self._failure)
            with unseen():
                tape = self.joined or recorder.finish(self.gathered or weights)
                examine(recorder)
                ops = [entry for entry in tape.entries if isinstance(entry, Op)]
                if any(op.rounds for op in ops) and _is_on_host(tape):
                    heap_growth.hold(self)
                with _undisturbed(ops):
                    yield tape, self._store
        finally:
            recorder = tape = ops = self.joined = None  # type: ignore[assignment]
            self._store.close()
            heap_growth.let_go(self)

    def changes(self, name_of: Namer) -> list[Change] | None:
        """Ends the recording, once the optimizer has stepped. None if state was not followed."""
        shadows, self._shadows = self._shadows, None
        with unseen():
            return shadows.changes(name_of) if shadows else None

    def close(self, reason: str = "its recording was ended") -> None:
        self.fail(Abandoned(reason))
        self._shadows = None

    def _on_tape(self, work: Callable[[Any], Any], argument: object) -> Any:
        try:
            return work(argument)
        except Exception as error:
            self.fail(error)
            self._on_error(error)
            return None

    def _on_shadows(self, work: Callable[[Any], Any], argument: object) -> Any:
        try:
            return work(argument)
        except Exception as error:
            self._shadows = None
            self._on_error(error)
            return None

    def fail(self, error: Exception) -> None:
        """Ends the tape. Lasting tensors are still followed."""
        if self._recorder:
            self._recorder.close()
            self._recorder, self._failure = None, reason_for(error)
            self._store.close()


def reason_for(error: Exception) -> str:
    """Completes "The step was not profiled, as ..."."""
    if isinstance(error, Abandoned):
        return str(error)
    return "memory ran out" if is_out_of_memory(error) else f"the profiler met {describe(error)}"


def _is_on_host(tape: Tape) -> bool:
    return all(ref.value.device.type == "cpu" for _, ref in tape.gradients)


@contextlib.contextmanager
def _undisturbed(ops: list[Op]) -> Iterator[None]:
    """Shields the runs from the script's settings, and the script's generators from the runs."""
    drawing = {op.device for op in ops if op.random_state is not None}
    states = {device: calls.random_state(device) for device in drawing}
    with contextlib.ExitStack() as stack:
        stack.enter_context(ignoring_warnings())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for kind in {op.device.type for op in ops}:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        try:
            yield
        finally:
            for device, state in states.items():
                calls.set_random_state(device, state)

"""The search through a failed step for the operation where a NaN or an infinity began."""

from collections.abc import Iterator

from ..core import clock
from ..observe.measure import all_finite, resolve
from .live_trace import LiveTrace
from .model_call import ModelCall
from .passes import Seeds
from .provenance import Blame, Operation, Value, blame
from .step_trace import StepTrace

# The time limit for trying calls in turn. The first call, and any that a NaN leads to, always run.
SEARCH_SECONDS = 2.0
_MAX_CALLS_ON_A_SKIP = 4


class Search:
    def __init__(self, trace: StepTrace) -> None:
        self.trace = trace
        self._deadline = clock.timer() + SEARCH_SECONDS
        # Why nothing was found, if so.
        self.is_out_of_time = False
        self.dead_end: Blame | None = None  # the walk back ended in code that was not traced
        self.frozen: ModelCall | None = None  # the walk ended in this model, which gets no gradient

    def bad_loss(self, *also: Value | None) -> Value | None:
        values = [*(loss.value for loss in self.trace.losses), *filter(None, also)]
        resolve(value.reading for value in values)
        return next((value for value in values if not value.reading.is_finite), None)

    def origin(self) -> Blame | None:
        if bad := self.bad_loss():
            return self.origin_of(bad) or self._origin_of_last_loss()
        return next(self._gradient_blames(), None)

    def origin_of(self, value: Value) -> Blame | None:
        found = blame(value)
        is_from_outside = found.came_from_outside and found.value.role in ("input", None)
        if is_from_outside and (frozen := self._frozen_source()):
            outputs = self.trace.outputs_of(frozen)
            bad = next((output for output in outputs if output.reading.is_harmful), None)
            self.frozen = self.trace.suspect = frozen
            return self._if_conclusive(blame(bad)) if bad else None
        own = self._if_conclusive(found)
        if own and own.follows_collective:
            return self._origin_of_gathered() or own
        return own

    def _origin_of_gathered(self) -> Blame | None:
        """Tries the models' outputs, which an unseen collective may have brought back detached."""
        trace, suspect = self.trace, self.trace.suspect
        for call in self.in_time(list(trace.calls)):
            trace.suspect = call
            for output in trace.outputs_of(call):
                found = self._if_conclusive(blame(output)) if output.reading.is_harmful else None
                if found and not found.may_be_received:
                    return found
        trace.suspect = suspect
        return None

    def origin_of_outputs(self) -> Blame | None:
        """Finds the origin from the model's outputs, for a pipeline stage that has no loss."""
        for call in self.in_time([call for call in self.trace.calls if call.had_backward]):
            for value in self.trace.outputs_of(call)[:1]:
                if value.reading.is_harmful:
                    return self.origin_of(value)
        return None

    def origin_at_any_scale(self) -> Blame | None:
        """Finds a fault that no lower loss scale would fix, on a step that the scaler skipped."""
        trace = self.trace
        calls = _likeliest_first([*trace.calls, *trace.loss_calls])[:_MAX_CALLS_ON_A_SKIP]
        traces = [trace.loss_code, *(call.live for call in calls if call.live)]
        seen = [found for live in traces for found in self._live_blames(live)]
        if incurable := next(filter(is_incurable, seen), None):
            return incurable
        # An overflow that was seen as it happened explains the skip, and no replay is needed.
        if seen and not any(live.has_steep_operation for live in traces[1:]):
            return None
        return next(filter(is_incurable, self._replayed_blames(calls, "small")), None)

    def in_time(self, calls: list[ModelCall]) -> Iterator[ModelCall]:
        """Yields calls until the next would pass the deadline, if it took as long as the last."""
        took = None
        for call in calls:
            started = clock.timer()
            if took is not None and started + took > self._deadline:
                self.is_out_of_time = True
                return
            yield call
            # The other ranks wait for a joint replay anyway, and it has its own time limit.
            took = None if call.was_joint else clock.timer() - started

    def _origin_of_last_loss(self) -> Blame | None:
        """Tries the last micro-batch or chunk, if the first ones were too many to keep."""
        last = self.trace.losses[-1].value
        found = (
            None if last.reading.is_finite or not self.trace.dropped_calls else self.origin_of(last)
        )
        return found if found and not found.came_from_outside else None

    def _if_conclusive(self, found: Blame) -> Blame | None:
        """Returns `found`, or None if the walk stopped there only for lack of a trace."""
        role, operation, call = found.value.role, found.operation, self.trace.suspect
        is_overwritten = role == "input" and call and call.changes_inputs and not call.live
        # The replay may have read what the failing call itself stored, which cannot be rewound.
        is_outside = found.came_from_outside and role is None and not found.is_unseen_write
        is_stored = is_outside and call and call.changes_state
        if role == "parameter" and not all_finite(it.tensor for it in self.trace.dropped_losses):
            self.dead_end = self.dead_end or found  # That earlier pass may have spoiled the weight.
            return None
        if role in ("output", "gradient") or not operation:
            return None
        if role == "unfollowed" or operation.unseen == "compiled" or is_overwritten or is_stored:
            self.dead_end = self.dead_end or found
            return None
        return found

    def _frozen_source(self) -> ModelCall | None:
        """Finds an earlier frozen model with a bad output. The code after one is not traced."""
        calls, suspect = list(self.trace.calls), self.trace.suspect
        earlier = calls[: calls.index(suspect)] if suspect in calls else calls
        resolve(reading for call in earlier for reading in call.frozen_outputs)
        # An evaluation that came just before the step is no part of it.
        trained = {id(call.module) for call in calls if call.had_backward}
        frozen = (call for call in earlier if id(call.module) not in trained)
        return next((it for it in frozen if any(r.is_harmful for r in it.frozen_outputs)), None)

    def _gradient_blames(self) -> Iterator[Blame]:
        calls = list(filter(has_finite_gradient, [*self.trace.calls, *self.trace.loss_calls]))
        yield from self._live_blames(self.trace.loss_code)
        calls = _likeliest_first(calls)
        yield from self._replayed_blames(calls, "own")
        for call in calls:
            # A live trace takes what a collective brings in backward for this rank's own doing.
            yield from (
                self._live_blames(call.live) if call.live and not call.has_collectives else ()
            )

    def _live_blames(self, live: LiveTrace) -> Iterator[Blame]:
        resolve(gradient.reading for gradient in live.outgoing_gradients)
        bad = (gradient for gradient in live.outgoing_gradients if not gradient.reading.is_finite)
        return filter(None, (self._if_conclusive(blame(gradient)) for gradient in bad))

    def _replayed_blames(self, calls: list[ModelCall], seeds: Seeds) -> Iterator[Blame]:
        trace, unreplayed = self.trace, None
        for call in self.in_time(calls):
            trace.suspect = call
            outcome = trace.replayer.trace(call, seeds)
            unreplayed = unreplayed or (None if outcome else call)
            for gradient in outcome.bad_gradients if outcome else []:
                if found := self.origin_of(gradient):
                    yield found
        trace.suspect = unreplayed or next(iter(calls), trace.suspect)


def is_scaled_overflow(operation: Operation) -> bool:
    """Whether a lower loss scale could have cured it, given that a scaled value led to it."""
    is_gradient = operation.name == "grad" or operation.node or operation.is_in_backward
    return bool(is_gradient) and not operation.hits_zero


def is_incurable(found: Blame) -> bool:
    operation = found.operation
    return bool(operation and not operation.unseen and not is_scaled_overflow(operation))


def has_finite_gradient(call: ModelCall) -> bool:
    """Whether any output gradient may be finite. If none is, the fault is in a later model."""
    return bool(call.unkept_gradients) or any(all_finite([it]) for it in call.gradients.values())


def _likeliest_first(calls: list[ModelCall]) -> list[ModelCall]:
    """Sorts calls latest first, but starts with the micro-batch that first left a bad gradient."""
    calls = [call for call in calls if call.had_backward]
    readings = [call.gradient_after for call in calls if call.gradient_after]
    resolve(readings)
    first_bad = next((reading for reading in readings if not reading.is_finite), None)
    calls.reverse()
    return sorted(calls, key=lambda call: call.gradient_after is not first_bad)

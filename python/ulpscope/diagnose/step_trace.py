"""What is kept of the step in progress, in case it fails, and the search through it if it does."""

from __future__ import annotations

import functools
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from ..observe.measure import Reading, all_finite, contents_of, resolve, unseen, values_of
from ..observe.nested import floats_in
from ..observe.source import Stack, script_stack
from ..observe.vitals import Clip
from .loss_code import LossCode
from .model_call import ModelCall
from .provenance import Blame, Value, blame
from .reduction import Reduction
from .replay import Outcome, Replayer

_MAX_CALLS = 64
_MAX_CALLS_WITHOUT_GRAD = 4  # a teacher's matter; an evaluation loop's do not
_MAX_BYTES = 256 << 20  # of inputs and output gradients, beside the newest call's
_MAX_CALLS_ON_A_SKIP = 4
_MAX_LOSSES = 4096
_MAX_FOLLOWED_CALLS = 4096


@dataclass
class Loss:
    tensor: Tensor
    value: Value
    stack: Stack


class StepTrace:
    def __init__(self, replayer: Replayer) -> None:
        self._replayer = replayer
        self.loss_code = LossCode()
        self.calls: deque[ModelCall] = deque()
        self.losses: deque[Loss] = deque(maxlen=_MAX_LOSSES)
        self.clips: deque[Clip] = deque(maxlen=2)
        self.reduction = Reduction()
        self.dropped_calls = False
        self.had_bad_loss = False
        self._calls_seen = 0
        # The call that the search looked into last, which holds the origin if any does.
        self.suspect: ModelCall | None = None
        self._outcomes: dict[ModelCall, Outcome | None] = {}

    def add_call(self, call: ModelCall, first_node: int, output: object) -> None:
        self._calls_seen += 1
        self.reduction.model_ran(call, output)
        if self._calls_seen % _MAX_FOLLOWED_CALLS == 0:  # a long evaluation, with no step to end it
            self.loss_code = LossCode()
        # An object among the arguments of generation may be a whole KV cache.
        if call.grad_enabled or call.has_only_plain_arguments:
            self.calls.append(call)
            self._trim()
        reads = {
            tensor: functools.partial(_read_output, weakref.ref(self), weakref.ref(call), index)
            for index, tensor in enumerate(floats_in(output))
        }
        self.loss_code.model_ran(first_node, reads)  # type: ignore[arg-type]

    def add_loss(self, loss: Tensor, divisor: int = 1) -> None:
        value = self.loss_code.value_of(loss)
        with unseen():
            if (number := values_of(loss)) is not None:
                self.losses.append(Loss(number / divisor, value, script_stack()))

    def add_clip(self, norm: Tensor, *, scaled: bool) -> None:
        self.clips.append(Clip(norm, scaled))

    def _trim(self) -> None:
        idle = [call for call in self.calls if not call.grad_enabled]
        if len(idle) > _MAX_CALLS_WITHOUT_GRAD:
            self.calls.remove(idle[0])
        while (
            len(self.calls) > _MAX_CALLS
            or sum(call.bytes for call in self.calls) - self.calls[-1].bytes > _MAX_BYTES
        ):
            self.dropped_calls |= self.calls.popleft().grad_enabled

    def blame_loss(self, value: Value) -> Blame | None:
        """None if the trail ends at a model whose replay came out finite, or could not be made."""
        found = blame(value)
        return None if found.value.role == "output" or not found.operation else found

    def blame_gradients(self) -> Blame | None:
        # Given a bad gradient, a model is a victim of one that comes after it.
        calls = [c for c in self.calls if all_finite(c.gradients.values())]
        return next(self._gradient_blames(calls, lambda call: call.gradients), None)

    def blame_outputs(self) -> Blame | None:
        """For a pipeline stage, whose loss is on another rank."""
        for call in self.calls:
            value = self.replayed_output(call, 0) if call.had_backward else None
            if value and not (value.reading.is_finite or value.reading.looks_like_mask):
                return self.blame_loss(value)
        return None

    def blames_at_any_scale(self) -> Iterator[Blame]:
        """For a skipped step, whose own gradients overflow by design: replays with small ones."""
        return self._gradient_blames(list(self.calls)[-_MAX_CALLS_ON_A_SKIP:], lambda _: {})

    def _gradient_blames(
        self, calls: list[ModelCall], seeds: Callable[[ModelCall], dict[int, Tensor]]
    ) -> Iterator[Blame]:
        resolve(gradient.reading for gradient in self.loss_code.handed_on)
        for gradient in self.loss_code.handed_on:
            if not gradient.reading.is_finite:
                found = blame(gradient)
                if found.value.role not in ("gradient", "output"):
                    yield found
        for call in reversed(calls):
            if call.had_backward:
                self.suspect = call
                outcome = self._replayer.trace(call, seeds(call))
                for gradient in outcome.bad_gradients[:1] if outcome else []:
                    if (found := blame(gradient)).operation:
                        yield found

    def replayed_output(self, call: ModelCall, index: int) -> Value | None:
        if call not in self._outcomes:
            self.suspect = call
            self._outcomes[call] = self._replayer.trace(call)
        outcome = self._outcomes[call]
        return outcome.outputs[index] if outcome and index < len(outcome.outputs) else None


def _read_output(
    trace: weakref.ref[StepTrace], call: weakref.ref[ModelCall], index: int, tensor: Tensor
) -> Value:
    # Weak references, so that a finished step is freed at once and not by the garbage collector.
    def replayed() -> Value | None:
        owner, source = trace(), call()
        return owner.replayed_output(source, index) if owner and source else None

    return Value(Reading(contents_of(tensor)), same_as=replayed, role="output")

"""What is kept of the step in progress, in case it fails."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from torch import Tensor
from torch.nn import Module

from ..core.frames import Frame, Stack
from ..observe.clips import Clip
from ..observe.measure import Reading, all_finite, contents_of, unseen_on, values_of
from ..observe.optimizers import gradients_of
from ..observe.source import script_stack
from .kept_inputs import ALWAYS_KEPT, may_keep
from .live_trace import LiveTrace
from .loss_tape import LossTape
from .model_call import ModelCall
from .provenance import Value, storage_of
from .replay import Outcome, Replayer

_MAX_CALLS = 64
_MAX_CALLS_WITHOUT_GRAD = 12  # a teacher's and an encoder's matter; an evaluation loop's do not
_MAX_LOSSES = 4096
_MAX_FOLLOWED_CALLS = 4096
_READS = frozenset({"item", "tolist", "__bool__", "__float__"})  # These wait for the device.
_BYTES = attrgetter("bytes")
_TESTS = frozenset({"isnan", "isinf", "isfinite"})


@dataclass(slots=True)
class Loss:
    tensor: Tensor
    value: Value
    stack: Stack


class StepTrace:
    def __init__(self, replayer: Replayer) -> None:
        self.replayer = replayer
        self.loss_code = LiveTrace()
        self.calls: deque[ModelCall] = deque()
        self.loss_calls: deque[ModelCall] = deque(maxlen=_MAX_CALLS)  # of compiled functions
        self.losses: deque[Loss] = deque(maxlen=_MAX_LOSSES)
        # Of passes whose gradients the script threw away, as SAM does with its first.
        self.dropped_losses: deque[Loss] = deque(maxlen=_MAX_CALLS)
        self.clips: deque[Clip] = deque(maxlen=_MAX_LOSSES)  # A script may clip each weight alone.
        # Older releases of torch leave a sharded norm unreduced, so it is missing from `clips`.
        self.has_partial_norm = False
        # The latest loss, if the script has read a value since, as it does to drop a bad batch.
        self.read_loss: Value | None = None
        self._tested: Value | None = None  # the latest that the script gave to one of `_TESTS`
        # Calls that the next step had made before it was clear that this one was over.
        self.early_calls: list[ModelCall] = []
        self.dropped_calls = False
        self.had_bad_loss = False
        # A scaled value went to `autograd.grad`, so the loss itself depends on scaled gradients.
        self.has_scaled_penalty = False
        self._calls_seen = 0
        self._tapes: deque[LossTape] = deque(maxlen=4)  # of calls that await their backward
        # The calls of the first micro-batch that was seen to fail. They are never released.
        self._failed: list[ModelCall] = []
        # The call that the search examined last. If the origin is in any call, it is in this one.
        self.suspect: ModelCall | None = None
        self._outcomes: dict[ModelCall, Outcome | None] = {}

    def next(self) -> StepTrace:
        """Returns the next step's trace."""
        if self.early_calls:  # Their loss code is in this trace, which therefore goes on.
            self.calls, self.early_calls, self._failed = deque(self.early_calls), [], []
            self.suspect, self.had_bad_loss = None, False
            self.loss_calls.clear()
            self.loss_code.outgoing_gradients.clear()
            self.forget_replays()
            return self
        trace = StepTrace(self.replayer)
        # A GAN's generator runs before one optimizer steps, and gets its gradient after.
        for call in reversed(self.calls):
            if call.grad_enabled and not call.had_backward:
                call.expects_gradient = False  # It may never get one, and must not keep a mode on.
                trace.calls.append(call)
                break
        return trace

    def forget_losses(self) -> None:
        """Keeps a second optimizer from counting the first one's losses and clipping as its own."""
        self.losses.clear()
        self.forget_clips()
        if not self.early_calls:
            self.loss_code.last_scalar = self.read_loss = self._tested = None

    @property
    def has_norm(self) -> bool:
        """Whether the script has taken the gradients' norm."""
        return self.has_partial_norm or bool(self.clips)

    def forget_clips(self) -> None:
        self.clips.clear()
        self.has_partial_norm = False

    def trained_models(self) -> list[Module]:
        models = {}
        for call in self.calls:
            if call.had_backward and (model := call.module) is not None:
                models[id(model)] = model
        return list(models.values())

    def calls_since_backward(self) -> list[ModelCall]:
        calls = list(itertools.takewhile(lambda it: not it.had_backward, reversed(self.calls)))
        return calls[::-1] if any(call.grad_enabled for call in calls) else []

    @property
    def awaits_backward(self) -> bool:
        """Whether a call still awaits its gradient, as when a loss is computed in chunks."""
        for call in self.calls:  # noqa: SIM110, since this runs on every step
            if call.expects_gradient and not call.had_backward:
                return True
        return False

    def add_call(self, call: ModelCall, results: list[Tensor]) -> None:
        self._calls_seen += 1
        if self._calls_seen % _MAX_FOLLOWED_CALLS == 0:  # a long evaluation, with no step to end it
            self.loss_code = LiveTrace()
        self.calls.append(call)
        if call.loss_tape:
            self._tapes.append(call.loss_tape)
        if not call.grad_enabled:  # an object among the arguments of generation may be a KV cache
            call.release(only_objects=True)
            idle = [other for other in self.calls if not other.grad_enabled]
            if len(idle) > _MAX_CALLS_WITHOUT_GRAD:
                self.calls.remove(idle[0])
        if len(self.calls) > _MAX_CALLS:
            others = [it for it in self.calls if it not in self._failed] or [self.calls[0]]
            oldest = next((it for it in others if it.had_backward), others[0])
            self.dropped_calls |= oldest.grad_enabled
            self.calls.remove(oldest)
        self._follow_outputs(call, results)

    def add_loss_call(self, call: ModelCall, args: Any, kwargs: Any, results: list[Tensor]) -> None:
        """Adds a compiled function that calls no model, which only the search for a NaN replays."""
        self.loss_code.follow_inputs((args, kwargs))
        call.finish(kwargs, results)
        self.loss_calls.append(call)
        if not may_keep(sum(it.bytes for it in self.loss_calls), results[0].device):
            call.release()  # Logits are large, and may be freed as soon as it returns.
        self._follow_outputs(call, results)

    def _follow_outputs(self, call: ModelCall, results: list[Tensor]) -> None:
        # Weak references, so that a finished step is freed at once and not by the collector.
        outputs = functools.partial(_outputs_of, weakref.ref(self), weakref.ref(call))
        self.loss_code.model_ran(call.first_node, outputs)
        values = self.loss_code.values
        for tensor, indices in zip(results, _sharing_memory(results), strict=True):
            read = functools.partial(_read_output, outputs, indices, call.label)
            values.came_from(tensor, read)
        for tensor in results:
            if not tensor.dim():
                self.loss_code.last_scalar = values.value_of(tensor, rereads=False)

    def loss_operation(
        self, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[Any], None] | None:
        """Starts to record an operation of the loss code. Returns a callback for its result."""
        if name in _READS:
            self.read_loss = self.loss_code.last_scalar or self._tested
        elif name in _TESTS and args and isinstance(args[0], Tensor) and args[0].requires_grad:
            self._tested = self.loss_code.values.find(args[0])
        follow = self.loss_code.operation(name, args, kwargs)
        if not self._tapes:
            return follow

        def finish(result: object) -> None:
            if follow:
                follow(result)
            for tape in self._tapes:
                tape.record(function, args, kwargs, result, self.loss_code.latest_stack)

        return finish

    def take_bad_reading(self) -> Value | None:
        """Returns the loss that the script has read, or the output that it tested, if it is bad."""
        loss, tested, self.read_loss, self._tested = self.read_loss, self._tested, None, None
        if loss and not (loss.reading.shape or loss.reading.is_finite):
            return loss
        return tested if tested and tested.reading.is_harmful else None

    def loss_scaled(self, loss: Tensor) -> None:
        for tape in self._tapes:
            tape.loss_scaled(loss)

    def backward_begins(self, ends: list[Tensor]) -> None:
        self.read_loss = self._tested = None
        self.loss_code.follow_gradients(ends)
        while self._tapes:
            self._tapes.pop().backward_begins(ends)

    def add_loss(self, loss: Tensor, divisor: int = 1, traced: Tensor | None = None) -> None:
        """`traced` is the scaled loss, where only that one's origin is known."""
        value = self.loss_code.values.value_of(loss if traced is None else traced)
        with unseen_on(loss):
            if (number := values_of(loss)) is not None:
                own = number.clone() if divisor == 1 else number / divisor
                self.losses.append(Loss(own, value, script_stack()))

    def micro_batch_ended(self, gradient: Tensor) -> None:
        """Records an early layer's weight gradient, which nearly every NaN reaches."""
        reading = Reading(contents_of(gradient))
        for call in self.calls:
            if call.had_backward and call.gradient_after is None:
                call.gradient_after = reading

    def trim(self, *, keeps_newest: bool) -> None:
        """Releases the oldest calls' large inputs and gradients, until the rest fit the limit.

        On the CPU, where checking costs no sync, a large micro-batch is kept only if it failed. On
        a device, `keeps_newest` keeps the last one until the step has been checked.
        """
        if sum(map(_BYTES, self.calls)) <= ALWAYS_KEPT:
            return
        calls = [call for call in self.calls if call not in self._failed]
        sizes = [call.bytes for call in calls]
        total, is_checked = sum(sizes), False
        for call, size in zip(calls, sizes, strict=True):
            is_on_host = call.device.type == "cpu"
            is_needed = keeps_newest and call is self.calls[-1] and not is_on_host
            if is_needed or may_keep(total, call.device):
                return
            if is_on_host and not (self._failed or is_checked):
                is_checked = True
                if self.has_failed():
                    self._failed = [it for it in calls if it.gradient_after is None] or calls[-1:]
            if call not in self._failed and (call.had_backward or not call.grad_enabled):
                call.release()
            total -= size

    def release(self) -> None:
        """Releases large inputs after the update, so that they are gone before the next batch."""
        for call in self.calls:
            if call.had_backward and not may_keep(call.bytes, call.device):
                call.release()

    def has_failed(self) -> bool:
        """Returns whether a loss or a gradient is not finite. On a device it costs a sync."""
        if any(reading.is_harmful for call in self.calls for reading in call.frozen_outputs):
            return True
        gradients = gradients_of(
            [it for model in self.trained_models() for it in model.parameters()]
        )
        return not all_finite([*(loss.tensor for loss in self.losses), *gradients])

    def outputs_of(self, call: ModelCall) -> list[Value]:
        """Returns a call's traced outputs: from a replay, or live if the replay shows no fault."""
        if call not in self._outcomes:
            self.suspect = call
            self._outcomes[call] = self.replayer.trace(call)
        replayed = outcome.outputs if (outcome := self._outcomes[call]) else []
        if not outcome and call in self.loss_calls:  # A NaN that went in is the likely cause.
            return [it for it in call.earlier_values() if it.reading.is_harmful][:1]
        if not call.live or len(replayed) != len(call.live.outputs) or call.changes_inputs:
            return call.live.outputs if call.live else replayed
        pairs = zip(replayed, call.live.outputs, strict=True)
        return [live if again.reading.is_finite else again for again, live in pairs]

    @property
    def needed_live_trace(self) -> bool:
        """Whether the search went into a live trace, because the replay did not show the fault."""
        outcome = self._outcomes.get(self.suspect) if self.suspect else None
        is_shown = outcome and any(not value.reading.is_finite for value in outcome.outputs)
        return bool(self.suspect and self.suspect.live and not is_shown)

    def forget_replays(self) -> None:
        self._outcomes.clear()


def _outputs_of(trace: weakref.ref[StepTrace], call: weakref.ref[ModelCall]) -> list[Value]:
    owner, source = trace(), call()
    return owner.outputs_of(source) if owner and source else []


def _sharing_memory(tensors: list[Tensor]) -> list[list[int]]:
    """For each tensor, lists the indices of all that are views of the same storage."""
    if len(tensors) == 1:
        return [[0]]
    groups: dict[int, list[int]] = {}
    storages = map(storage_of, tensors)
    keys = [-index - 1 if it is None else it._cdata for index, it in enumerate(storages)]
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return [groups[key] for key in keys]


def _read_output(
    outputs: functools.partial[list[Value]], indices: list[int], model: Frame, tensor: Tensor
) -> Value:
    def replayed() -> Value | None:
        shared = (it for index, it in enumerate(outputs()) if index in indices)
        return next((it for it in shared if not it.reading.is_finite), None)

    return Value(Reading(contents_of(tensor)), same_as=replayed, role="output", label=model)

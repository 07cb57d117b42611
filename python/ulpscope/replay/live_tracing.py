"""Decides on which steps the inside of a model is traced as it runs.

A live trace needs no replay, so it also works for a model that cannot be replayed without side
effects. It costs a pass over every tensor, so it is used only on the first steps, when many runs
fail, and on the steps after a fault whose origin no replay could find.
"""

import contextlib
import functools
from typing import Any

from torch import Tensor
from torch.nn import Module

from ..core.budget import TimeBudget
from ..core.frames import Frame, Stack
from ..observe.measure import Reading, contents_of, dispatches_itself
from ..observe.models import Models, is_sharded
from ..observe.nested import floats_in, held_tensors
from ..observe.source import module_stack, within
from .kept_inputs import Argument
from .live_trace import LiveTrace
from .model_call import ModelCall
from .provenance import Value

_START_UP_SECONDS = 1.0
_FOLLOW_UP_SECONDS, _FOLLOW_UP_SHARE = 10.0, 0.005
_MAX_OPERATIONS = 6144  # in one step; each takes about 3 kB until the step ends
_BACKWARD_FACTOR = 2  # the readings in backward are not timed, and cost as much again


class LiveTracing:
    def __init__(self, models: Models, *, at_start: bool) -> None:
        self._models = models
        self._budget = TimeBudget(_START_UP_SECONDS, 0) if at_start else None
        self._is_following_up = False
        self._operations_left = 0
        self.inference_calls = 0

    def follow_up(self) -> None:
        """Turns tracing on for the next steps, after a fault whose origin was not found."""
        if not self._is_following_up:
            self._is_following_up = True
            self._budget = TimeBudget(_FOLLOW_UP_SECONDS, _FOLLOW_UP_SHARE)

    def follow_inference(self, calls: int) -> None:
        """Also traces this many of the next calls that have no gradient."""
        self.inference_calls, self._operations_left = calls, _MAX_OPERATIONS

    def end_follow_up(self) -> None:
        if self._is_following_up:
            self._is_following_up, self._budget = False, None

    def step_begins(self) -> None:
        self._operations_left = _MAX_OPERATIONS if self._budget and self._budget.has_room else 0
        if not (self._operations_left or self._is_following_up):
            self._budget = None  # That of the start gains no more.

    @property
    def is_on(self) -> bool:
        return self._operations_left > 0

    def charged(self) -> contextlib.AbstractContextManager[None]:
        return self._budget.charged(_BACKWARD_FACTOR) if self._budget else contextlib.nullcontext()

    def begin(self, call: ModelCall, model: Module) -> None:
        """Starts to trace a call. Skips sharded models, whose weights other ranks write unseen."""
        with self.charged():
            if is_sharded(model) or any(map(dispatches_itself, model.parameters())):
                self._budget, self._operations_left = None, 0
                return
            stack = functools.partial(_stack, self._models, call.stack)
            call.live = live = LiveTrace(stack, self._operations_left, is_inside_model=True)
            for label, tensor, role in self._models.stored_in(model):
                live.values.came_from(tensor, functools.partial(_read, role=role, label=label))
            self._mark_inputs(call, live)

    def end(self, call: ModelCall, output: object) -> None:
        if (live := call.live) is None:
            return
        with self.charged():
            self._mark_inputs(call, live)  # now with the keyword arguments
            outputs = floats_in(output)
            live.outputs = [live.values.value_of(tensor) for tensor in outputs]
            live.follow_gradients(outputs)
            self._operations_left -= live.size

    @staticmethod
    def _mark_inputs(call: ModelCall, live: LiveTrace) -> None:
        for held in call.held:
            earlier = held.earlier if isinstance(held, Argument) else None
            for tensor in held_tensors(held.value):
                live.values.is_input(tensor, call.label, earlier)


def _stack(models: Models, caller: Stack) -> Stack:
    return within(tuple(it for it in module_stack(None, models.label) if it.model), caller)


def _read(tensor: Tensor, *, role: Any, label: Frame) -> Value:
    return Value(Reading(contents_of(tensor)), role=role, label=label)

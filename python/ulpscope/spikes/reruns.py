"""Runs a batch through its model and its loss code again, within a budget of time."""

from __future__ import annotations

import copy
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType

import torch
from torch import Tensor

from ..core.budget import TimeBudget
from ..core.frames import Frame, Stack
from ..isolation.barrier import Refused
from ..observe.gradient_shares import norm_of
from ..observe.measure import to_host, unseen, values_of
from ..observe.operations import OperationWatch
from ..observe.source import module_stack
from ..replay.kept_inputs import KeptInputs, may_keep
from ..replay.loss_tape import LossTape
from ..replay.model_call import ModelCall
from ..replay.passes import Passes
from ..step.context import Context
from ..step.step import Update
from .modes import Inside

_UP_FRONT_SECONDS, _SHARE_OF_RUN = 20.0, 0.002
_MAX_CALLS = 64
_SMALL_BYTES = 1 << 20


@dataclass
class Batch:
    """A micro-batch of the step in progress."""

    index: int
    call: ModelCall
    tape: LossTape
    loss: Tensor


def batches_of(update: Update) -> list[Batch]:
    """Raises `Refused` unless each of the step's losses comes from one model call."""
    trace = update.step.trace
    calls = [call for call in trace.calls if call.had_backward]
    if not calls or len(calls) < len(trace.losses) or len(calls) >= _MAX_CALLS:
        raise Refused("not all of its model calls were seen")
    if len(calls) > len(trace.losses):
        raise Refused("its loss comes from several model calls")
    tapes = [it.loss_tape for it in calls if it.loss_tape and it.loss_tape.is_complete]
    if len(tapes) < len(calls):
        raise Refused("its loss code is compiled, or has a custom function")
    parts = enumerate(zip(calls, tapes, trace.losses, strict=True))
    return [Batch(index, call, tape, loss.tensor) for index, (call, tape, loss) in parts]


@dataclass
class EarlierBatch:
    """A copy of an ordinary step's first micro-batch, to try on later weights."""

    step: int
    model: int  # its id
    inputs: tuple[KeptInputs, KeptInputs]
    tape: LossTape
    was_training: bool
    own_loss: Tensor
    step_loss: float

    @staticmethod
    def of(update: Update, loss: float) -> EarlierBatch:
        """Raises `Refused` if the batch cannot be kept."""
        batch = batches_of(update)[0]
        call, tape = batch.call, batch.tape
        size = sum(held.bytes for held in call.held) + tape.bytes
        # Two copies are kept, beside the inputs of the step in progress.
        if size > _SMALL_BYTES and not may_keep(4 * size, call.device):
            raise Refused("it was too large to keep")
        parts = call.copy_inputs(), tape.copied(), call.was_training, batch.loss, loss
        return EarlierBatch(update.step.number, id(call.module), *parts)


@dataclass
class Result:
    loss: float
    gradient_norm: float = math.nan
    # Of the reduction that adds most to the loss.
    terms: Tensor | None = field(default=None, repr=False)


Mode = Callable[[Callable[[], Frame]], OperationWatch]


class Reruns:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._budget = TimeBudget(_UP_FRONT_SECONDS, _SHARE_OF_RUN)

    def run(
        self, call: ModelCall, tape: LossTape, *, backward: bool, mode: Mode | None = None
    ) -> Result:
        """Raises `Refused` if it cannot. `mode` gets a function that gives the current line."""
        if not self._budget.has_room:
            raise Refused("earlier reruns had used the time that they are given")
        call, label = copy.copy(call), self._context.models.label  # A replay leaves notes on it.

        def work(passes: Passes) -> Result:
            boundary: FrameType | None = sys._getframe()
            outside = [call.stack]

            def place() -> Frame:
                inside: Stack = module_stack(boundary, label) if len(outside) == 1 else ()
                return (inside or outside[-1] or (Frame(""),))[0]

            watch = mode(place) if mode else None
            try:
                if watch:
                    watch.start()
                passes.forward()
                loss = tape.run(passes.outputs, is_scaled=False, before=outside.append)
            finally:
                boundary = None  # A frame that refers to itself would keep the whole step alive.
                if watch:
                    watch.stop()
            terms = _main_terms(loss, watch) if isinstance(watch, Inside) else None
            norms: list[Tensor] = []

            def measure(gradient: Tensor) -> None:
                with unseen():
                    if (values := values_of(gradient)) is not None:
                        norms.append(norm_of(values))

            value = float(loss.detach())
            if backward and loss.requires_grad:
                passes.backward_from(loss, measure)
            return Result(value, math.hypot(*to_host(norms)), terms)

        with self._budget.charged():
            result = self._context.replayer.run(call, work, backward=backward)
        if result is None:
            raise Refused(call.failure)
        return result

    def run_earlier(
        self, earlier: EarlierBatch, call: ModelCall, *, backward: bool, mode: Mode | None = None
    ) -> Result:
        """Runs an earlier batch on the model as it is in `call`."""
        if earlier.model != id(call.module):
            raise Refused("it went through another model")
        call = call.with_inputs(earlier.inputs)
        return self.run(call, earlier.tape, backward=backward, mode=mode)


def _main_terms(loss: Tensor, inside: Inside) -> Tensor | None:
    reductions, inside.reductions = inside.reductions, []
    if len(reductions) < 2 or not loss.requires_grad:
        return reductions[0][1] if reductions else None
    scalars = [scalar for scalar, _ in reductions]
    weights = torch.autograd.grad(loss, scalars, retain_graph=True, allow_unused=True)
    pairs = zip(weights, scalars, strict=True)
    parts = [0.0 if weight is None else float(weight * it.detach()) for weight, it in pairs]
    return reductions[parts.index(max(parts))][1]

"""Makes a tape of the step at which the trainer is stopped, from replays of its model calls.

A replay runs only forward and the loss code. The tape differentiates itself, so the gradients that
the stopped step holds are never touched.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal

import torch
from torch import Tensor

from ..core.frames import Frame, Stack
from ..core.log import Json
from ..observe.measure import unseen
from ..observe.models import Models, is_sharded
from ..observe.operations import OperationWatch
from ..replay.model_call import ModelCall
from ..replay.passes import Passes
from ..step.context import Context
from ..step.step import Update
from .calls import Call
from .local import Watched
from .names import named_weights
from .plan import Graph
from .profiler import Profiler
from .recording import Recording, reason_for
from .store import Abandoned, Store
from .sums import norm
from .tape import Line, Op, Tape, is_narrow
from .trials import fitted

_NOT_REPLAYED = (
    "what lies outside the trained model and its loss, such as the data's preparation and the "
    "clipping, since this step was replayed. A profile of the next step has those"
)
_NOT_GATHERED = (
    "the other ranks' batches, any other micro-batch, and the rounding of the weights as they are "
    "gathered, since the model is sharded"
)
_SAME_LOSS = 0.01

Verdict = tuple[Literal["precision", "data-or-maths", "undecided"], str]


class StoppedSteps:
    def __init__(self, context: Context, profiler: Profiler) -> None:
        self._context = context
        self._profiler = profiler

    def profile(self, update: Update, is_stopped: Callable[[], bool]) -> Json:
        number, profiler = update.step.number, self._profiler
        if profiler.report_recorded(number):
            return {"step": number}
        try:
            trace = update.step.trace
            calls = [it for it in trace.calls if it.had_backward]
            if reason := profiler.obstacle(
                is_asked_for=True, is_gathered=any(map(_is_sharded, calls))
            ):
                raise Abandoned(reason)
            if trace.dropped_calls:
                raise Abandoned("not all of its model calls were kept")
            recording = self._replayed(update, calls)
        except Exception as error:
            profiler.requests.ask()
            message = (
                f"Step {number} cannot be profiled now, as {reason_for(error)}. The next step "
                "will be, when the run goes on."
            )
            self._context.log.emit("profiling", step=number + 1, state="waiting", message=message)
            return {"step": number + 1}
        recording.note_unseen(_NOT_REPLAYED, here=False)
        profiler.report_replayed(update, recording, is_stopped)
        return {"step": number}

    def judge_loss(self, update: Update, origin: Frame) -> Verdict | None:
        calls = [it for it in update.step.trace.calls if it.had_backward and _has_loss(it)]
        try:
            recording = self._replayed(update, calls)
            weights = named_weights(self._context.models, self._context.optimizers.built())
            with recording.finished(weights) as (tape, store):
                return _judge(tape, store, Line(origin.file or "", origin.line or 0))
        except Abandoned:
            return None

    def _replayed(self, update: Update, calls: list[ModelCall]) -> Recording:
        if not calls or not all(map(_has_loss, calls)):
            raise Abandoned("its loss code cannot be run again")
        recording = Recording(self._context.models.label, lambda _: None, is_asked_for=True)
        try:
            if any(map(_is_sharded, calls)):
                recording.note_unseen(_NOT_GATHERED, here=False)
                # Each replay has its own stand-ins, whose gradients the tape would not add up.
                suspect = update.step.trace.suspect
                calls = [suspect if suspect and suspect in calls else calls[-1]]
            for call in calls:
                work = functools.partial(_record, recording, call, self._context.models)
                is_recorded = self._context.replayer.run(call, work, backward=False)
                if call.has_collectives:
                    raise Abandoned("its layers are split across ranks")
                if is_recorded is None:
                    raise Abandoned(f"it could not be replayed: {call.failure}")
        except BaseException:
            recording.close()
            raise
        live = [float(it.tensor) for it in update.step.trace.losses]
        replayed = [it / (update.vitals.loss_scale or 1) for it in recording.replayed_losses]
        if len(calls) == len(live) == 1 and not _is_same(live[0], replayed[0]):
            recording.close()
            raise Abandoned("a replay does not give its loss")
        return recording


def _is_sharded(call: ModelCall) -> bool:
    return call.module is not None and is_sharded(call.module)


def _has_loss(call: ModelCall) -> bool:
    return call.loss_tape is not None and call.loss_tape.is_complete


def _is_same(live: float, replayed: float) -> bool:
    if not math.isfinite(live):
        return not math.isfinite(replayed)
    return math.isclose(live, replayed, rel_tol=_SAME_LOSS, abs_tol=1e-6)


def _record(recording: Recording, call: ModelCall, models: Models, passes: Passes) -> bool:
    assert call.loss_tape and call.module is not None
    if passes.blocks and any(map(passes.blocks.holds, call.module.parameters())):
        # The tape refers to weights, so each goes to its file before the next block is gathered.
        passes.blocks.before_free = recording.weight_will_be_freed
        stored = models.stored_in(call.module)
        named = {id(it): (at.name, it) for at, it, role in stored if role == "parameter"}
        recording.gathered = list(named.values())
    watch: OperationWatch = OperationWatch(
        lambda *heard: recording.operation(Call(watch.function, *heard))
    )

    def called_from(stack: Stack) -> None:
        frame = stack[0] if stack else Frame("")
        recording.places.outside = boundary, Line(frame.file or "", frame.line or 0)

    boundary: Any = sys._getframe()
    called_from(call.stack)
    try:
        watch.start()
        with _saving_nothing():
            passes.forward()
            loss = call.loss_tape.run(passes.outputs, before=called_from)
    finally:
        watch.stop()
        # A frame that refers to itself would keep the whole step alive.
        recording.places.outside = boundary = None
    with unseen():
        recording.replayed_losses.append(float(loss.detach()))
        recording.differentiate(loss)
    return True


@contextlib.contextmanager
def _saving_nothing() -> Iterator[None]:
    def unpack(_: Any) -> Tensor:
        raise Abandoned("its forward pass takes gradients")

    with torch.autograd.graph.saved_tensors_hooks(lambda _: None, unpack):
        yield


def _judge(tape: Tape, store: Store, origin: Line) -> Verdict | None:
    graph = fitted(tape, store)
    plan = graph.plan()
    own = [op for op in graph.ops if op.place.line == origin]
    loss_code = {op for op in graph.ops if op.place.model is None}

    def is_finite(is_wide: Callable[[Op], bool]) -> bool:
        run = Watched(store, graph, is_wide)
        run.run(plan, lambda _: None)
        lengths = (norm(run.read(ref)) for _, ref in graph.tape.gradients)
        return math.isfinite(run.loss) and all(map(math.isfinite, lengths))

    if not own or is_finite(lambda _: False):
        return None
    line = f"{os.path.basename(origin.file)}:{origin.line}"
    if is_finite(own.__contains__):
        return "precision", f"With {line} in float32, the step is finite. Cast there with .float()."
    if is_finite(loss_code.__contains__):
        advice = "Call .float() on the model's output and on what the loss combines it with."
        return "precision", f"With the loss code in float32, the step is finite. {advice}"
    if is_finite(lambda _: True):
        advice = "The loss code alone is not enough, as the model's output is rounded too far."
        return "precision", f"With the model and its loss in float32, the step is finite. {advice}"
    if _has_spoiled_constant(graph, loss_code):
        return None
    return "data-or-maths", "It fails with the model and its loss in float32 too."


def _has_spoiled_constant(graph: Graph, loss_code: set[Op]) -> bool:
    """Whether the loss got a value that an earlier rounding may have made zero or infinite."""
    for op in loss_code:
        for value in (ref.value for ref in op.operands):
            if value.data and value.dtype.is_floating_point and not value.is_weight:
                data = value.data.get()
                if is_narrow(value.dtype) and not (data.isfinite().all() and data.all()):
                    return True
    return False

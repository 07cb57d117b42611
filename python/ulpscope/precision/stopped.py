"""Makes a tape of the step at which the trainer is stopped, from replays of its model calls.

The tape comes from forward and the loss code, and differentiates itself. The gradients that the
stopped step holds are never touched.
"""

from __future__ import annotations

import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from ..core.frames import Frame, Stack
from ..core.frameworks import Framework, ask
from ..core.log import Json
from ..observe.measure import unseen
from ..observe.operations import OperationWatch
from ..observe.samples import looks_rounded
from ..observe.shards import is_split, local_values
from ..replay.model_call import ModelCall
from ..replay.passes import Passes
from ..replay.peers import Job
from ..step.context import Context
from ..step.step import Update
from . import real_gradients
from .calls import Call, Finisher
from .distributed import LocalOperations
from .joined_tapes import joined
from .local import Watched
from .names import named_weights
from .plan import Graph
from .profiler import Profiler
from .real_gradients import Samples
from .recording import Recording, reason_for
from .sent_tapes import gather_tapes
from .store import Abandoned, Store
from .sums import norm
from .tape import Line, Op, Tape, is_narrow
from .trials import fitted

_NOT_REPLAYED = (
    "what lies outside the trained model and its loss, such as the data's preparation and the "
    "clipping, since this step was replayed"
)
_IN_THE_NEXT = ". A profile of the next step has those"
_NOT_GATHERED = (
    "the other replicas' batches, any other micro-batch, and the rounding of the weights as they "
    "are gathered, since the model is sharded"
)
_SAME_LOSS = 0.01

Verdict = tuple[Literal["precision", "data-or-maths", "undecided"], str]


class StoppedSteps:
    def __init__(self, context: Context, profiler: Profiler) -> None:
        self._context = context
        self._profiler = profiler
        self._partners: list[int] = []  # the ranks that shared the last tape's collectives
        context.replayer.send_tape = self._take_part

    def profile(self, update: Update, is_stopped: Callable[[], bool]) -> Json:
        number, profiler = update.step.number, self._profiler
        if profiler.report_recorded(number):
            return {"step": number}
        try:
            recording = self.recording_of(update)
        except Exception as error:
            if profiler.is_spread():  # A later step would need the same replay.
                profiler.report_failure(number, reason_for(error), is_asked_for=True)
                return {"step": number}
            profiler.requests.ask()
            message = (
                f"Step {number} cannot be profiled now, as {reason_for(error)}. The next step "
                "will be, when the run goes on."
            )
            self._context.log.emit("profiling", step=number + 1, state="waiting", message=message)
            return {"step": number + 1}
        profiler.report_replayed(update, recording, is_stopped)
        return {"step": number}

    def recording_of(self, update: Update) -> Recording:
        """Replays the step. Raises `Abandoned` if it cannot."""
        trace = update.step.trace
        calls = [it for it in trace.calls if it.had_backward]
        is_spread = self._profiler.has_split_layers or any(it.is_spread for it in calls)
        if reason := self._profiler.obstacle(is_asked_for=True, is_gathered=is_spread):
            raise Abandoned(reason)
        if not is_spread:
            try:
                if trace.dropped_calls:
                    raise Abandoned("not all of its model calls were kept")
                return self._replayed(update, calls, is_spread=False)
            except Abandoned:
                if not any(it.has_collectives for it in calls):
                    raise
        # A trainer that computes the loss itself may call a part of the model there.
        calls = [it for it in calls if _trainers_loss(it)][-1:] or calls
        return self._replayed(update, calls, is_spread=True, checks_backward=True)

    def judge_loss(self, update: Update, origin: Frame) -> Verdict | None:
        calls = [it for it in update.step.trace.calls if it.had_backward and _has_loss(it)]
        try:
            recording = self._replayed(update, calls, is_spread=any(it.is_spread for it in calls))
            weights = named_weights(self._context.models, self._context.optimizers.built())
            with recording.finished(weights) as (tape, store):
                return _judge(tape, store, Line(origin.file or "", origin.line or 0))
        except Abandoned:
            return None

    def _replayed(
        self,
        update: Update,
        calls: list[ModelCall],
        *,
        is_spread: bool,
        checks_backward: bool = False,
    ) -> Recording:
        if not calls or not all(map(_has_loss, calls)):
            raise Abandoned("its loss code cannot be run again")
        recording, job = self._new_recording(), Job(profiler=self._context.identity.rank)
        recording.note_unseen(_NOT_REPLAYED + ("" if is_spread else _IN_THE_NEXT), here=False)
        try:
            if is_spread:
                recording.note_unseen(_NOT_GATHERED, here=False)
                # Each replay has its own stand-ins, whose gradients the tape would not add up.
                suspect = update.step.trace.suspect
                calls = [suspect if suspect and suspect in calls else calls[-1]]
            for call in calls:
                self._replay(recording, call, job if is_spread else None)
            if (tape := recording.joined) and tape.derived:
                if not checks_backward:
                    raise Abandoned("it has a backward of its own")
                real_gradients.attach(tape, self._sampled(calls[0], replace(job, seeds="own")))
        except BaseException:
            recording.close()
            raise
        live = [float(local_values(it.tensor)) for it in update.step.trace.losses]
        replayed = [it / (update.vitals.loss_scale or 1) for it in recording.replayed_losses]
        if len(calls) == len(live) == 1 and not _is_same(live[0], replayed[0]):
            recording.close()
            raise Abandoned("a replay does not give its loss")
        return recording

    def _new_recording(self) -> Recording:
        return Recording(self._context.models.label, lambda _: None, is_asked_for=True)

    def _take_part(self, call: ModelCall, job: Job) -> None:
        """Takes part in another rank's profile, which says so if this rank drops out."""
        with contextlib.closing(self._new_recording()) as recording, contextlib.suppress(Abandoned):
            if _has_loss(call):
                self._sampled(call, job) if job.seeds else self._replay(recording, call, job)

    def _sampled(self, call: ModelCall, job: Job) -> Samples:
        """Replays a call with its own backward, and returns a part of each rank's gradients."""
        context, peers = self._context, self._context.replayer.peers

        def work(passes: Passes) -> Samples:
            passes.forward()
            loss = _loss_of(call, passes, lambda _: None)
            own = real_gradients.sampled(passes, loss, _weights_of(call, context))
            if not (peers and self._partners):
                return own
            assert job.profiler is not None
            with unseen():
                return real_gradients.gathered(own, peers.exchange, self._partners, job.profiler)

        if (samples := context.replayer.run(call, work, job, backward=True)) is None:
            raise Abandoned(f"its backward could not be replayed: {call.failure}")
        return samples

    def _replay(self, recording: Recording, call: ModelCall, job: Job | None) -> None:
        """`job` is for a model that is spread over ranks."""
        context = self._context

        def work(passes: Passes) -> str:
            """Returns why it gave up, which a replay would take for an error of the model."""
            try:
                if job:
                    self._partners = _record_spread(recording, call, context, job, passes)
                else:
                    _record(recording, call, recording.operation, passes)
            except Abandoned as reason:
                return str(reason)
            return ""

        reason = context.replayer.run(call, work, job, backward=False)
        if call.has_collectives and not job:
            raise Abandoned("its layers are split across ranks")
        if reason != "":
            raise Abandoned(reason or f"it could not be replayed: {call.failure}")


def _has_loss(call: ModelCall) -> bool:
    return bool(_trainers_loss(call) or (call.loss_tape and call.loss_tape.is_complete))


def _trainers_loss(call: ModelCall) -> Callable[[list[Tensor]], Tensor] | None:
    return None if call.module is None else ask(Framework.loss_code, call.module)


def _loss_of(call: ModelCall, passes: Passes, before: Callable[[Stack], None]) -> Tensor:
    if compute := _trainers_loss(call):
        with torch.enable_grad():
            return compute([passes.outputs.pop(index) for index in list(passes.outputs)])
    assert call.loss_tape
    return call.loss_tape.run(passes.outputs, before=before)


def _weights_of(call: ModelCall, context: Context) -> list[tuple[str, Tensor]]:
    assert call.module is not None
    stored = context.models.stored_in(call.module)
    return list({id(it): (at.name, it) for at, it, role in stored if role == "parameter"}.values())


def _is_same(live: float, replayed: float) -> bool:
    if not math.isfinite(live):
        return not math.isfinite(replayed)
    return math.isclose(live, replayed, rel_tol=_SAME_LOSS, abs_tol=1e-6)


def _record_spread(
    recording: Recording, call: ModelCall, context: Context, job: Job, passes: Passes
) -> list[int]:
    """Records a sharded or split model. Returns the ranks that share its collectives."""
    assert passes.blocks and job.profiler is not None
    # The tape refers to weights, so each goes to its file before the next block is gathered.
    passes.blocks.before_free = recording.weight_will_be_freed
    weights = _weights_of(call, context)
    recording.gathered = [(name, local_values(it)) for name, it in weights]
    split = {name for name, it in weights if is_split(it)}
    with (local := LocalOperations(recording)):
        _record(recording, call, local.operation, passes)
    peers, receiver = context.replayer.peers, job.profiler

    def join(tape: Tape, store: Store) -> Tape:
        if not (peers and local.ranks):
            return joined([tape], split) if local.has_collectives else tape
        tapes = gather_tapes(tape, store, peers.exchange, local.ranks, receiver)
        return joined(tapes, split) if tapes else tape

    recording.join(join)
    return local.ranks


def _record(
    recording: Recording, call: ModelCall, hear: Callable[[Call], Finisher | None], passes: Passes
) -> None:
    watch: OperationWatch = OperationWatch(lambda *heard: hear(Call(watch.function, *heard)))

    def called_from(stack: Stack) -> None:
        frame = stack[0] if stack else Frame("")
        recording.places.outside = boundary, Line(frame.file or "", frame.line or 0)

    boundary: Any = sys._getframe()
    called_from(call.stack)
    try:
        watch.start()
        with _saving_nothing():
            passes.forward()
            loss = _loss_of(call, passes, called_from)
    finally:
        watch.stop()
        # A frame that refers to itself would keep the whole step alive.
        recording.places.outside = boundary = None
    with unseen():
        recording.replayed_losses.append(float(local_values(loss).detach()))
        recording.differentiate(loss)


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
                is_rounded = is_narrow(value.dtype) or looks_rounded(data)
                if is_rounded and not (data.isfinite().all() and data.all()):
                    return True
    return False

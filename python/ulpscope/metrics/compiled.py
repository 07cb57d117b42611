"""Audits the inside of compiled code, by running it again uncompiled before the update."""

import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..core import clock
from ..core.findings import Finding
from ..core.frames import Stack
from ..core.torch_internals import LAYERS
from ..observe import compiled
from ..observe.audit import Audit
from ..observe.measure import to_host, unseen
from ..observe.models import unwrap
from ..observe.nested import floats_in
from ..observe.operations import Finisher, OperationHook, OperationWatch
from ..observe.samples import sample
from ..observe.source import module_stack, within
from ..replay.blocks import sharding_of
from ..replay.model_call import ModelCall
from ..replay.passes import Passes
from ..replay.peers import Job
from ..replay.replay import Observer, observed_by
from ..step.context import Context
from ..step.listener import Listener
from ..step.step import Step, Update
from .joint_schedule import MAX_RANKS, MAX_SECONDS, NEVER, JointSchedule, Plan, seconds_to_fetch

_MAX_CALLS = 4
_IN_GRAPHS = "that would add to the memory of the script's CUDA graphs"
_ABSENT = "that takes every rank, and one did not come"
_ROUNDINGS = 8  # by which the outputs may differ, as multiples of a 16-bit format's epsilon


@dataclass
class _Live:
    """What the compiled code itself gave."""

    sample: Tensor | None
    is_random: bool


class CompiledAudits(Listener):
    part = "auditing compiled code"
    starts_active = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._live: dict[int, _Live] = {}  # of each model's last call, by the model's id
        # Places whose replay gave other results than the step, and whether chance may be why.
        self._doubtful: dict[tuple[str | None, str | None], bool] = {}
        self._is_new = True  # It has heard of no update.
        self._has_trained = False  # any compiled code
        self._plan: Plan | None = None  # if that code is spread over ranks
        self._has_met = False
        self._schedule: JointSchedule  # on rank 0, from the first meeting on
        self._has_joint_ranges = False  # from the last meeting

    def first_compiled_call(self) -> None:
        self.is_active = True

    def step_begins(self, step: Step) -> None:
        plan = self._plan
        if plan and step.number >= plan.step and self._is_auditor(plan) and not step.is_audited:
            step.is_audited = True
            self.context.audits.begin(step.number)
            self.context.listeners.tell(Listener.audit_is_due)

    def renumbered(self, step: int) -> None:
        if self._plan and self._plan != NEVER:
            self._plan = self._plan._replace(step=step)

    def call_ended(self, call: ModelCall, output: object) -> None:
        is_wanted = call.is_compiled and call.grad_enabled and self.context.step.is_audited
        if is_wanted and not self.context.has_cuda_graphs:
            with self.context.audits.charged(), unseen():
                values = next(map(sample, floats_in(output)), None)
                self._live[id(call.module)] = _Live(values, call.random.has_drawn_since())

    def before_update(self, update: Update) -> None:
        step, vitals, context = update.step, update.vitals, self.context
        # Every rank must look on the same steps, which its audited ones need not be.
        may_look, self._is_new = self._is_new or step.number.bit_count() <= 1, False
        if may_look and not self._has_trained and (calls := _compiled_calls(step)):
            self._has_trained = True
            if context.options.audits and any(it.is_spread for it in calls):
                self._plan = Plan(step.number)
        plan = self._plan
        is_due = plan is not None and step.number >= plan.step
        is_wanted = step.is_audited or step.ranges is not None
        if not (is_due or is_wanted) or (update.position and vitals.loss is None):
            return
        # The search for the origin replays a step that has failed.
        is_finite = vitals.loss_finite and (vitals.gradients_finite or vitals.skipped)
        calls = _compiled_calls(step) if is_wanted and is_finite else []
        spread = [it for it in calls if it.is_spread] if plan else []
        self._doubtful.clear()
        if plan and is_due:
            self._plan = NEVER  # if an error ends the meeting
            self._plan = self._meet(step, spread, plan)
            self._has_joint_ranges &= self._plan != NEVER
        elif spread and self._has_joint_ranges and not step.needs_ranges:
            step.ranges = None  # They would take the place of those that have the inner layers.
        with context.audits.charged():
            self._audit_all(step, [it for it in calls if it not in spread])
        context.findings.qualify = self._qualify if self._doubtful else None

    def _meet(self, step: Step, calls: list[ModelCall], plan: Plan) -> Plan:
        """Audits calls that need other ranks. Every rank must come, with or without any."""
        context, self._has_joint_ranges = self.context, False
        if context.has_cuda_graphs:
            return self._give_up(_IN_GRAPHS)
        if context.identity.world_size > MAX_RANKS:
            return self._give_up(f"it is sharded, in a job of more than {MAX_RANKS} ranks")
        if not self._has_met:
            self._has_met = True
            if (plan := self._agree("audit-timing", lambda: self._first_plan(step))) == NEVER:
                return NEVER
        started, replays = clock.timer(), bool(calls) and self._is_auditor(plan)
        with context.audits.charged(), context.meetings.held("audit") as meeting:
            if not meeting.has_all:
                return self._give_up(_ABSENT)
            if replays:
                context.audits.mark_full()
                with context.replayer.jointly(True):
                    self._has_joint_ranges = self._audit_all(step, calls)

        def next_plan() -> Plan:
            return self._schedule.after(
                step.number, started, has_replayed=replays, is_starting=not context.audits.is_spent
            )

        # Only now, so that the cost includes the wait for the slowest rank's replay.
        return self._agree("audit-plan", next_plan)

    def _first_plan(self, step: Step) -> Plan:
        context = self.context
        sharding, peers = sharding_of(context.models), context.replayer.peers
        seconds = seconds_to_fetch(sharding.blocks, peers) if peers and not sharding.obstacle else 0
        self._schedule = JointSchedule(context.identity.world_size, seconds)
        return self._schedule.first(step.number)

    def _agree(self, purpose: str, make: Callable[[], Plan]) -> Plan:
        """Returns the plan that rank 0 makes, while the others wait."""
        with self.context.audits.charged(), self.context.meetings.held(purpose) as meeting:
            if meeting.has_all and not self.context.identity.rank:
                meeting.note = make()
        if meeting.note is None:
            return self._give_up(_ABSENT)
        if (plan := Plan(*meeting.note)) == NEVER:
            return self._give_up(f"that would hold up all ranks for over {MAX_SECONDS:g} s")
        return plan

    def _is_auditor(self, plan: Plan) -> bool:
        return self.context.identity.rank < plan.auditors

    def _give_up(self, reason: str) -> Plan:
        self._report_gap(reason)
        return NEVER

    def _audit_all(self, step: Step, calls: list[ModelCall]) -> bool:
        """Returns whether every call was replayed."""
        failures = {call: failure for call in calls if (failure := self._audit(step, call))}
        for call, failure in failures.items():
            if call in step.trace.calls:
                self._report_gap(failure)
        return not failures

    def _report_gap(self, reason: str) -> None:
        self.context.gaps.report(
            "compiled",
            "Activations inside compiled code are not measured, since it could not be "
            f"replayed uncompiled: {reason}. Its loss, gradients and weights are checked.",
        )

    def _audit(self, step: Step, call: ModelCall) -> str | None:
        """Replays a call for the step's audit. Returns why, if it could not."""
        if self.context.has_cuda_graphs:
            return _IN_GRAPHS
        replay, job = (
            _Replay(self.context, step, call),
            Job("own" if call.has_own_gradients else None),
        )
        # Without `backward`, nothing is written to a file. That pass then runs only if it fits.
        self.context.replayer.run(call, replay.run, job, backward=False)
        failure, call.failure, call.error, call.needs_force = call.failure, None, None, False
        if not replay.has_ended:
            return failure
        if step.ranges and replay.ranges:
            step.ranges.complete_from(replay.ranges)
        live = self._live.get(id(call.module))
        if live and _differ(live.sample, replay.sample, call):
            self._doubtful.update(dict.fromkeys(replay.places, live.is_random))
        return None

    def _qualify(self, finding: Finding) -> None:
        """Lowers a finding that the compiled code may not share, as fused operations round less."""
        top = finding.stack[0] if finding.stack and finding.phase == "forward" else None
        is_random = self._doubtful.get((top.file, top.module)) if top else None
        if is_random is None:
            return
        if is_random:
            sentence = "which draws other random numbers and may round less"
        else:
            sentence = "which gave other results, and so may not have this fault"
        finding.consequences.append(f"This was seen in a replay of compiled code, {sentence}.")
        lowered = "warning" if is_random and finding.severity != "info" else "info"
        finding.explanation = replace(finding.explanation, severity=lowered)  # type: ignore[arg-type]

    def update_judged(self, update: Update) -> None:
        self.context.findings.qualify = None
        self._live.clear()


class _Replay:
    """Passes on what happens in the parts of a call that were compiled. The rest was seen live."""

    def __init__(self, context: Context, step: Step, call: ModelCall) -> None:
        self._context = context
        self._call = call
        self._observers = step.replay_observers
        own = step.ranges.operation if step.ranges else None
        self._hooks: list[OperationHook] = [it for it in step.model_hooks if it != own]
        self._is_inside = call.whole is not None
        self.ranges: Audit | None = step.ranges.twin() if step.ranges else None
        self.places: set[tuple[str | None, str | None]] = set()  # files and modules, of checks
        self.sample: Tensor | None = None
        self.has_ended = False  # its forward pass

    def run(self, passes: Passes) -> None:
        watch = OperationWatch(self._operation)
        self._context.here_in_replay = functools.partial(self._here, sys._getframe())
        try:
            for observer in self._observers:
                observer.replay_begins()
            with compiled.telling(self), observed_by([self]):
                watch.start()
                passes.forward()
        finally:
            watch.stop()
            self._context.here_in_replay = None
        self.has_ended = True
        with unseen():
            self.sample = next(map(sample, passes.outputs.values()), None)
        if self._call.has_own_gradients:
            passes.backward("own", lambda _: None)

    def call_begins(self, *_: object) -> bool:
        was_inside, self._is_inside = self._is_inside, True
        return not was_inside

    def call_returned(self, _output: object) -> None:
        self._is_inside = False

    def enter(self, module: Module, args: tuple[Any, ...]) -> None:
        for observer in self._observers_of(module):
            self._attempt(observer.enter, module, args)

    def leave(self, module: Module, kwargs: dict[str, Any], output: object) -> None:
        for observer in self._observers_of(module):
            self._attempt(observer.leave, module, kwargs, output)

    def _observers_of(self, module: Module) -> list[Observer]:
        if unwrap(module) is not module:
            return []
        checks = self._observers if self._is_inside else []
        return [*checks, self.ranges] if self.ranges else [*checks]

    def _operation(self, *call: Any) -> Finisher | None:
        hooks = [*(self._hooks if self._is_inside else ())]
        hooks += [self.ranges.operation] if self.ranges else []
        finishers = [it for hook in hooks if (it := self._attempt(hook, *call))]
        return lambda result: [self._attempt(it, result) for it in finishers]

    def _attempt(self, work: Callable[..., Any], *args: object) -> Any:
        return self._context.gaps.attempt(LAYERS.part, work, *args)

    def _here(self, boundary: FrameType) -> Stack:
        stack = within(module_stack(boundary, self._context.models.label), self._call.stack)
        self.places.update((it.file, it.module) for it in stack[:1])
        return stack


def _compiled_calls(step: Step) -> list[ModelCall]:
    """Returns the last call of each compiled model or loss that was trained on."""
    calls = [*step.trace.calls, *step.trace.loss_calls]
    latest = {id(it.module): it for it in calls if it.is_compiled and it.had_backward}
    return list(latest.values())[:_MAX_CALLS]


def _differ(live: Tensor | None, replayed: Tensor | None, call: ModelCall) -> bool:
    if live is None or replayed is None or live.shape != replayed.shape:
        return False
    weights = call.module.parameters() if call.module is not None else ()
    is_coarse = torch.bfloat16 in {
        live.dtype,
        *call.autocast.values(),
        *(it.dtype for it in weights),
    }
    tolerance = _ROUNDINGS * torch.finfo(torch.bfloat16 if is_coarse else torch.float16).eps
    with unseen():
        live, replayed = (it.float().nan_to_num(0, 0, 0) for it in (live, replayed))
        difference, size = to_host([(live - replayed).norm(), live.norm()])
    return difference > tolerance * size

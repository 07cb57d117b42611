"""Notices when a notebook goes on to train another model, and moves that step to the next run."""

import itertools
import sys
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch.nn import Module
from torch.optim import Optimizer

from ..core.by_identity import ByIdentity
from ..replay.model_call import ModelCall
from ..replay.step_trace import StepTrace
from ..step.step import Step
from .integration import Integration, Probe, in_use
from .returned_gradients import ReturnedGradients

# A model may be evaluated once before its training. With more turns, it is part of the same loop.
_MAX_TURNS = 2


@dataclass
class BegunStep:
    """A new model's first step, as far as the earlier run has followed it."""

    trace: StepTrace
    scaler: Any
    is_in_closure: bool


class NewModels(Integration):
    """Decides at the end of a model's first backward pass whether it begins a run.

    Until then it may be a teacher or an EMA copy, which get no gradient, or half of a GAN, whose
    gradient passes through the other half.
    """

    part = "telling the notebook's models apart"
    starts_active = False  # until a model is called that this run has not trained

    def __init__(
        self,
        probe: Probe,
        is_new: Callable[[list[Module]], bool],
        begin_run: Callable[[list[Module], Callable[[], BegunStep]], None],
    ) -> None:
        super().__init__(probe)
        self._is_new = is_new
        self._begin_run = begin_run
        self._members: ByIdentity[bool] = ByIdentity()  # the models that belong to this run
        self._has_members = False
        self._before: list[ModelCall] = []  # the step's calls that had a gradient before this pass
        self._losses_before = 0
        # These concern the present cell.
        self.updates = 0
        self._turns: deque[weakref.ref[Module]] = deque(maxlen=16)
        self._was_left = False  # The script has left a model at a NaN, before its update.
        self._trains_several = False

    @property
    def has_trained(self) -> bool:
        """Whether this run has had an update, or an error before its first."""
        errors = (it for it in self.context.findings.faults() if it.severity == "error")
        return self.context.optimizers.has_stepped or any(errors)

    def turn_taken(self, call: ModelCall) -> None:
        """Notes a call of another module than the one that was called last."""
        for model in self._models_of([call]):
            self._turns.append(weakref.ref(model))
            if self._members.get(model):
                continue
            self.is_active = True
            if self.has_trained:
                in_use(ReturnedGradients).follow()
                self._let_loads_be_read(False)  # They may be the new model's, and so no rollback.
            trace = self.context.step.trace
            may_have_left = self._has_members or trace.read_loss
            if may_have_left and self._turns_of([model]) <= _MAX_TURNS:
                self._check_left_step(call)

    def _check_left_step(self, call: ModelCall) -> None:
        trace = self.context.step.trace
        earlier = [it for it in trace.calls if it is not call and it.grad_enabled]
        if earlier and self.steps.skips.report_left_step():
            self._was_left = True
            self._join(self._models_of(earlier[-1:]))

    def batch_dropped(self) -> None:
        if not self._has_members:
            trained = [it for it in self.context.step.trace.calls if it.grad_enabled]
            self._join(self._models_of(trained[:1]))

    def backward_begins(self) -> None:
        trace = self.context.step.trace
        self._before = [call for call in trace.calls if call.had_backward]
        self._losses_before = len(trace.losses)

    def backward_ended(self) -> None:
        calls = self.context.step.trace.calls
        self._decide([it for it in calls if it.had_backward and it not in self._before])

    def cell_ended(self) -> None:
        """Gives a run of its own to a model that failed before its first backward pass."""
        trace = self.context.step.trace
        loss, calls = trace.loss_code.last_scalar, list(trace.calls)[-1:]
        if self.is_active and loss and not loss.reading.is_finite:
            self.backward_begins()
            self._decide([it for it in calls if it.grad_enabled and not it.had_backward])

    def cell_begins(self) -> None:
        self._turns.clear()
        self.updates, self._was_left, self._trains_several = 0, False, False

    def _decide(self, calls: list[ModelCall]) -> None:
        models = self._models_of(calls)
        if models and self._has_members and not any(map(self._members.get, models)):
            if self._takes_over(models):
                self._begin_run(models, self._give_up_step)
            else:
                self._trains_several |= self.has_trained
        self._join(models)
        self._before, self.is_active = [], False
        self._let_loads_be_read(True)

    def _let_loads_be_read(self, is_allowed: bool) -> None:
        if self.probe.checkpoints.loads:
            for reader in self.probe.checkpoints.readers:
                reader.is_active = is_allowed

    def _takes_over(self, models: list[Module]) -> bool:
        """Returns whether the earlier training is over, and does not take turns with these."""
        is_amid_step = bool(self._before) and any(self._members.get(it()) for it in self._turns)
        is_over = self._was_left or self.updates > 1 or not (self.updates or is_amid_step)
        is_alone = not self._trains_several and self._turns_of(models) <= _MAX_TURNS
        return is_over and is_alone and self.has_trained and self._is_new(models)

    def _turns_of(self, models: list[Module]) -> int:
        is_theirs = (any(it() is model for model in models) for it in self._turns)
        return sum(key for key, _ in itertools.groupby(is_theirs))

    def _join(self, models: list[Module]) -> None:
        for model in models:
            self._has_members = self._members.set(model, True)

    def _models_of(self, calls: Iterable[ModelCall]) -> list[Module]:
        """Returns the whole models, of which the script may have called parts."""
        by_name = dict(self.context.models.items())
        return [by_name[name] for name in {it.label.model for it in calls} if name in by_name]

    def _give_up_step(self) -> BegunStep:
        """Takes the step in progress out of this run, without the earlier model's share of it."""
        step, scaler = self.context.step, self.steps.backward.scaler
        trace = step.trace
        for call in list(trace.calls):
            if call.grad_enabled and any(map(self._members.get, self._models_of([call]))):
                trace.calls.remove(call)
        for _ in range(min(self._losses_before, len(trace.losses))):
            trace.losses.popleft()
        trace.forget_clips()
        trace.forget_replays()
        self.context.step = Step(step.number, StepTrace(self.context.replayer))
        self.steps.end()
        self.steps.finish(failed=False)
        return BegunStep(trace, scaler, self.guard.is_in_update(sys._getframe()))

    def take_step(self, begun: BegunStep, optimizers: list[Optimizer]) -> None:
        """Goes on with a step that began in the earlier run."""
        context, trace = self.context, begun.trace
        trace.replayer, trace.suspect = context.replayer, None
        for call in trace.calls:
            label = None if call.module is None else context.models.find(call.module)
            if label and label != call.label:
                call.label, call.live = label, None  # That trace has the model's earlier name.
        context.step = Step(0, trace)
        self._join(self._models_of(it for it in trace.calls if it.had_backward))
        if trace.trained_models():
            self.steps.backward.scaler = begun.scaler
            self.steps.backward.ended()
        if begun.is_in_closure and optimizers:  # This run's hook came too late for that update.
            self.steps.before_update(optimizers[0])

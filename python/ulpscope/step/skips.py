"""Notices when the script drops a batch or discards its gradients, and so skips an update."""

import math
from collections import deque
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ..core.gaps import NO_STEPS
from ..observe.measure import all_finite
from ..observe.optimizers import parameters_of
from ..replay.model_call import ModelCall
from ..replay.step_trace import Loss
from .context import Context
from .listener import Listener
from .pending_gradients import PendingGradients

# In a row. One pass proves little: SAM moves the weights, and an attack drops the gradients.
_PASSES_THAT_WROTE = 4
_PASSES_BEFORE_ANY_STEP = 100


class Skips:
    """Tells a skip from a way of training, by comparing it with the steps that were applied."""

    def __init__(
        self,
        context: Context,
        pending: PendingGradients,
        skip: Callable[[list[Optimizer], list[ModelCall]], None],
    ) -> None:
        """`skip` ends the step for these optimizers. The calls given to it begin the next one."""
        self._context = context
        self._pending = pending
        self._skip = skip
        self._discards = self._writes = 0  # since the last update
        self._lately_discarded: deque[bool] = deque(maxlen=2)  # on the last applied steps
        self._usual_calls: list[str] = []  # the models that the last applied step trained

    def step_applied(self) -> None:
        calls = self._context.step.trace.calls
        self._usual_calls = [call.label.name for call in calls if call.had_backward]
        self._lately_discarded.append(self._discards > 0)
        self._discards = self._writes = 0

    def model_called(self, model: Module) -> None:
        """Checks for a loss that the script has read and then left without a backward pass."""
        context, trace = self._context, self._context.step.trace
        calls = [it for it in trace.calls if it.module is model and it.grad_enabled]
        if not (calls and trace.read_loss) or calls[-1].had_backward:
            return
        loss, trace.read_loss = trace.read_loss, None
        if loss.reading.is_finite:
            return
        # With micro-batches the step goes on. A rank that drops a batch alone must count as the
        # others do.
        is_whole_step = self._usual_calls.count(calls[-1].label.name) == 1 and not self._pending
        optimizers = self._optimizers_of(list(model.parameters()))
        number = math.nan if loss.reading.has_nan else math.inf
        trace.losses.append(Loss(torch.tensor(number, device="cpu"), loss, calls[-1].stack))
        if is_whole_step and optimizers and context.identity.world_size == 1:
            self._skip(optimizers, [])
            trace.calls.clear()
        else:
            context.listeners.tell(Listener.batch_dropped)
            trace.losses.pop()

    def gradients_zeroed(self, owner: Module | Optimizer) -> None:
        """Runs just before `zero_grad`, when gradients await an update."""
        weights = owner.parameters() if isinstance(owner, Module) else parameters_of(owner)
        self._pending.zeroed(weights, is_final=bool(self._context.step.trace.clips))
        self.check()

    def check(self) -> None:
        """Ends the step as skipped, or else forgets its losses, if its gradients are discarded."""
        context, pending, trace = self._context, self._pending, self._context.step.trace
        if not (pending and pending.are_discarded):
            return
        is_written, optimizers = pending.were_weights_written, self._optimizers_of(pending.weights)
        has_others = context.optimizers.has_stepped or context.optimizers.built()
        if has_others and not (optimizers or is_written):
            pending.clear()  # The optimizer holds copies, to which the gradients may have moved.
            return
        is_usual = bool(self._lately_discarded) and all(self._lately_discarded)
        if optimizers and not (is_written or is_usual):
            # A script that takes a norm and then discards the gradients has judged them by it.
            was_judged = bool(trace.clips and self._lately_discarded)
            has_failed = trace.has_failed() or not all_finite(it.norm for it in trace.clips)
            if was_judged or (has_failed and (trace.clips or self._is_alike_on_all_ranks())):
                self._skip(optimizers, trace.calls_since_backward())
                return
            if has_failed:
                context.listeners.tell(Listener.batch_dropped)
        pending.clear()
        trace.dropped_losses.extend(trace.losses)
        trace.losses.clear()
        trace.clips.clear()
        self._discards += 1
        self._writes = self._writes + 1 if is_written else 0
        self._report_unseen_updates()

    def _is_alike_on_all_ranks(self) -> bool:
        """Returns whether every rank has these gradients, and so can be expected to skip too."""
        return self._context.identity.world_size == 1 or self._context.step.gradients_ready_at > 0

    def _optimizers_of(self, weights: list[Tensor]) -> list[Optimizer]:
        """Lists the optimizers that would have stepped next. Some models have two."""
        known, trace = self._context.optimizers, self._context.step.trace
        ids = {id(it) for model in trace.trained_models() for it in model.parameters()}
        ids.update(map(id, weights))
        owners = [it for it in known.built() if not ids.isdisjoint(map(id, parameters_of(it)))]
        return known.still_to_step(owners)

    def _report_unseen_updates(self) -> None:
        gaps, has_stepped = self._context.gaps, self._context.optimizers.has_stepped
        is_overdue = self._discards >= _PASSES_BEFORE_ANY_STEP and not has_stepped
        if self._writes >= _PASSES_THAT_WROTE or is_overdue:
            since = f"since step {gaps.step() - 1}" if has_stepped else "so far"
            message = (
                f"No update was seen in the {self._discards} backward passes {since}, so that "
                "training is not watched. If the script compiles the optimizer's step, compile "
                "only the model."
            )
            gaps.report(NO_STEPS, message, unwatched=True)

"""Notices when the script drops a batch or discards its gradients, and so skips an update."""

import contextlib
import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ..core.budget import TimeBudget
from ..core.frames import Stack
from ..core.gaps import NO_STEPS
from ..core.torch_internals import has_compiled
from ..observe.measure import all_finite
from ..observe.optimizers import gradients_of, parameters_of
from ..replay.model_call import ModelCall
from ..replay.provenance import Value
from ..replay.search import SEARCH_SECONDS, Search
from ..replay.step_trace import Loss
from .context import Context
from .listener import Listener
from .pending_gradients import PendingGradients, without_gradients

# In a row. One pass proves little: SAM moves the weights, and an attack drops the gradients.
_PASSES_THAT_WROTE = 4
_PASSES_WITHOUT_A_STEP = 100


class _Applied(NamedTuple):
    """Where the script made the calls that led to an update."""

    calls: list[tuple[str, Stack]]  # each with its model's name
    passes: list[Stack]  # of `backward`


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
        self._end_as_skipped = skip
        self._replays = TimeBudget(up_front=SEARCH_SECONDS, share=0.002)
        self.discards = self._writes = 0  # since the last update
        self._most_gradient_writes = 0  # between a backward pass and its update
        self.is_zeroed_by_optimizer = False  # the last time that gradients awaited an update
        self._lately_discarded: deque[bool] = deque(maxlen=2)  # on the last applied steps
        self._applied: deque[_Applied] = deque(maxlen=8)

    def update_applied(self, position: int) -> None:
        trace = self._context.step.trace
        calls = [(call.label.name, call.stack) for call in trace.calls if call.had_backward]
        self._applied.append(_Applied(calls, [loss.stack for loss in trace.losses]))
        # This is written out, since every step runs it. Each clip writes the gradients once.
        sample = self._pending.sample
        if sample and (gradient := getattr(sample[0](), "grad", None)) is not None:
            version = getattr(gradient, "_version", 0)
            writes = version - sample[2] - len(trace.clips) if gradient is sample[1]() else 1
            if writes > self._most_gradient_writes:
                self._most_gradient_writes = writes
                self._context.listeners.tell(Listener.gradients_discarded, True)
        if not position:
            self._lately_discarded.append(self.discards > 0)
            self.discards = self._writes = 0

    def model_called(self, model: Module) -> None:
        """Checks for a loss that the script has read and then left without a backward pass."""
        context, trace = self._context, self._context.step.trace
        calls = [it for it in trace.calls if it.module is model and it.grad_enabled]
        if not calls or calls[-1].had_backward or not (loss := trace.take_bad_reading()):
            return
        last, name = calls[-1], calls[-1].label.name
        usual = next((it for it in reversed(self._applied) if (name, last.stack) in it.calls), None)
        if not (usual or last.was_training):
            return  # It is an evaluation without `no_grad`.
        # With micro-batches the step goes on. A rank that drops a batch alone must count as the
        # others do.
        count = sum(it == name for it, _ in usual.calls) if usual else 0
        is_whole_step = usual and (count == 1 or (len(usual.passes) == 1 and len(calls) >= count))
        models = (it.module for it in trace.calls if it.grad_enabled)
        weights = [it for called in models if called is not None for it in called.parameters()]
        optimizers = self._optimizers_of(weights)
        trace.losses.append(_as_loss(loss, last.stack))
        if is_whole_step and optimizers and not self._pending and context.identity.world_size == 1:
            self._end_as_skipped(optimizers, [])
            trace.calls.clear()
        else:
            context.listeners.tell(Listener.batch_dropped)
            trace.losses.pop()

    def report_left_step(self) -> bool:
        """Reports a NaN at which the script has left one model for another, if there is one."""
        trace = self._context.step.trace
        if loss := trace.take_bad_reading():
            trace.losses.append(_as_loss(loss, ()))
        elif not (trace.losses and self._has_failed()):
            return False
        with contextlib.nullcontext() if loss else self._pending.globals.rewound():
            self._context.listeners.tell(Listener.batch_dropped)
        if loss:
            trace.losses.pop()
        return True

    def gradients_zeroed(self, owner: Module | Optimizer) -> None:
        """Runs just before `zero_grad`, when gradients await an update."""
        self.is_zeroed_by_optimizer = not isinstance(owner, Module)
        weights = owner.parameters() if isinstance(owner, Module) else parameters_of(owner)
        self._pending.zeroed(weights, is_final=self._context.step.trace.has_norm)
        self._check()

    def backward_begins(self) -> None:
        """Runs before a further pass. If an update usually comes first, it looks for a skip."""
        pending, trace = self._pending, self._context.step.trace
        if trace.losses and self._is_update_due():
            known = self._context.optimizers
            if pending.have_moved:
                waiting = known.still_to_step(known.built())
                copies = gradients_of([it for other in waiting for it in parameters_of(other)])
                is_skip = bool(trace.clips) or trace.has_failed() or not all_finite(copies)
                is_skip = is_skip or (not copies and self._fails_again())
            else:
                pending.look_for_zeros()
                # A GAN's script goes on to its other model, and zeroes only that one's gradients.
                kept = pending.kept
                models = [it for it in trace.trained_models() if pending.is_kept_by(it)]
                waiting = self._optimizers_of([it for one in models for it in one.parameters()])
                is_skip = 0 < len(kept) < len(pending.weights) and self._has_failed()
            if is_skip and waiting and (trace.clips or self._is_alike_on_all_ranks()):
                self._skip(waiting)
        self._check()  # The script may have set each gradient to None by hand.

    def _check(self) -> None:
        """Ends the step as skipped, or else forgets its losses, if its gradients are discarded."""
        context, pending, trace = self._context, self._pending, self._context.step.trace
        if not pending or pending.kept:
            return
        trained = [it for model in trace.trained_models() for it in model.parameters()]
        optimizers = self._optimizers_of([*trained, *pending.weights])
        is_written = pending.were_weights_written
        has_others = context.optimizers.has_stepped or context.optimizers.built()
        if has_others and not (optimizers or is_written):
            pending.clear()
            pending.have_moved = True
            return
        is_usual = all(self._lately_discarded or [self.discards])
        if optimizers and not (is_written or is_usual):
            # A script that takes a step's norm and then discards the gradients has judged them.
            was_judged = trace.has_norm and self._is_update_due()
            has_failed = self._has_failed() or (not was_judged and self._fails_again())
            is_shared = trace.has_norm or self._is_alike_on_all_ranks()
            if was_judged or (has_failed and is_shared and self._is_training_pass()):
                self._skip(optimizers)
                return
            if has_failed:
                with pending.globals.rewound():
                    context.listeners.tell(Listener.batch_dropped)
            elif not is_shared and self._replays.has_room and self._is_update_due():
                with self._replays.charged(), pending.globals.rewound():
                    context.listeners.tell(Listener.finite_batch_dropped)
        pending.clear()
        trace.dropped_losses.extend(trace.losses)
        trace.losses.clear()
        trace.forget_clips()
        self.discards += 1
        self._writes = self._writes + 1 if is_written else 0
        self._report_unseen_updates()

    def _skip(self, optimizers: list[Optimizer]) -> None:
        """Ends a step that has had its backward pass. The next may have begun."""
        self._context.listeners.tell(Listener.gradients_discarded, False)
        with self._pending.globals.rewound():
            self._end_as_skipped(optimizers, self._context.step.trace.calls_since_backward())

    def _fails_again(self) -> bool:
        """Returns whether a replay shows bad gradients, for the script's own may be gone."""
        context = self._context
        if context.identity.world_size > 1 or not (
            self._replays.has_room and self._is_update_due()
        ):
            return False
        hidden = without_gradients(context.step.trace.trained_models())
        with self._replays.charged(), self._pending.globals.rewound(), hidden:
            return bool(context.gaps.attempt("diagnosis", Search(context.step.trace).origin))

    def _is_update_due(self) -> bool:
        """Returns whether the same backward passes as this step's have lately led to an update."""
        losses = self._context.step.trace.losses
        as_many = [it.passes for it in self._applied if len(it.passes) == len(losses)]
        return bool(as_many) and [loss.stack for loss in losses] in as_many

    def _is_training_pass(self) -> bool:
        """Returns False for a pass from a line that leads to no update, as for a saliency map."""
        losses, usual = self._context.step.trace.losses, [it.passes for it in self._applied]
        return not (losses and any(usual)) or any(losses[-1].stack in it for it in usual)

    def _has_failed(self) -> bool:
        trace = self._context.step.trace
        return trace.has_failed() or not all_finite(it.norm for it in trace.clips)

    def _is_alike_on_all_ranks(self) -> bool:
        """Returns whether every rank has these gradients, and so can be expected to skip too."""
        return self._context.identity.world_size == 1 or self._context.step.gradients_ready_at > 0

    def _optimizers_of(self, weights: Sequence[Tensor]) -> list[Optimizer]:
        """Lists the weights' optimizers that would have stepped next. Some models have two."""
        known, ids = self._context.optimizers, set(map(id, weights))
        owners = [it for it in known.built() if not ids.isdisjoint(map(id, parameters_of(it)))]
        return known.still_to_step(owners)

    def _report_unseen_updates(self) -> None:
        gaps, has_stepped = self._context.gaps, self._context.optimizers.has_stepped
        # Where nothing is compiled, such passes are an inner loop's, or estimate a Fisher matrix.
        is_overdue = self.discards >= _PASSES_WITHOUT_A_STEP and not has_stepped
        is_hidden = (self._writes >= _PASSES_THAT_WROTE or is_overdue) and has_compiled()
        if is_hidden or self._writes >= _PASSES_WITHOUT_A_STEP:
            since = f"since step {gaps.step() - 1}" if has_stepped else "so far"
            message = (
                f"No update was seen in the {self.discards} backward passes {since}, so that "
                "training is not watched. If the script compiles the optimizer's step, compile "
                "only the model."
            )
            gaps.report(NO_STEPS, message, unwatched=True)


def _as_loss(value: Value, stack: Stack) -> Loss:
    number = math.nan if value.reading.has_nan else math.inf
    return Loss(torch.tensor(number, device="cpu"), value, stack)

"""Begins, numbers and ends each step, and takes it through its update."""

import math
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..core.by_identity import ByIdentity
from ..core.gaps import STEPS, is_out_of_memory
from ..core.torch_internals import has_compiled
from ..observe.clips import Clip, of_others, whole_norm
from ..observe.memory import HEAP
from ..observe.optimizers import has_unscaled_any, is_dry_run, parameters_of
from ..observe.source import script_stack
from ..observe.vitals import UNMEASURED, UpdateAccount, Vitals, take_vitals
from ..replay.model_call import ModelCall
from ..replay.step_trace import StepTrace
from .backward import Backward
from .context import Context
from .forward import Forward
from .listener import Listener
from .operations import Operations
from .pending_gradients import PendingGradients
from .skips import Skips
from .step import BY_SCRIPT, Step, Update

_TENSOR = attrgetter("tensor")


class Steps:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._tell = context.listeners.tell
        self.operations = Operations(context)
        pending = PendingGradients()
        self.skips = Skips(context, pending, self._skip)
        self.backward = Backward(context, self.operations, self.begin, pending, self.skips)
        self.forward = Forward(context, self.operations, self.backward, self.begin)
        self._stepped: ByIdentity[bool] = ByIdentity()  # optimizers
        self.account: UpdateAccount | None = None  # of a framework whose update is under way
        self._update: Update | None = None  # between `before_update` and `after_update`

    def begin(self, trace: StepTrace | None = None, *, may_audit: bool = True) -> Step:
        """Returns the step in progress, which it begins if there is none."""
        context = self._context
        if context.step.is_over:
            # An update that comes with no call before it has been numbered already.
            optimizers = context.optimizers
            number = optimizers.steps_done - 1 if trace else optimizers.steps_finished
            is_audited = may_audit and context.options.audits and context.audits.takes(number)
            context.step = Step(number, trace or context.step.trace.next(), is_audited=is_audited)
            context.tracing.step_begins()
            HEAP.limit = None
            if is_audited or context.tracing.is_on:
                HEAP.audit_begins(is_start_up=not context.audits.is_spent)
            if is_audited:
                self._tell(Listener.audit_is_due)
            self._tell(Listener.step_begins, context.step)
        return context.step

    def end(self) -> None:
        step = self._context.step
        step.is_over = True
        step.observers, step.model_hooks, step.loss_hooks = [], [], []
        step.trace.forget_losses()
        self.operations.stop()
        self.forward.step_ended()
        self.backward.step_ended()
        self._context.gaps.step_ends()

    def pass_over(self, steps: int) -> None:
        """Counts steps whose updates were not seen. The calls since backward begin the next."""
        optimizers, trace = self._context.optimizers, self._context.step.trace
        trace.early_calls = trace.calls_since_backward()
        optimizers.go_on_from(optimizers.steps_done + steps)
        self.end()

    def norm_taken(
        self,
        norm: object,
        weights: Sequence[Tensor] | None = None,
        *,
        is_own: bool = False,
        is_l2: bool = True,
    ) -> None:
        """Keeps the gradients' norm before clipping. Without `weights`, it is that of them all."""
        trace = self._context.step.trace
        if (whole := whole_norm(norm)) is not None:
            passes, is_local = len(trace.losses), is_own and whole is norm
            clip = Clip(whole, self._is_scaled(), weights, passes, is_own, is_local, is_l2)
            trace.clips.append(clip)
        elif hasattr(norm, "placements"):
            trace.has_partial_norm = True

    def clipped_by_l2_norm(self, limit: float, norm: object) -> None:
        """Lets the clip's norm serve as the step's, if the gradients stay as they are now."""
        step = self._context.step
        clips, is_sharded = step.trace.clips, type(norm) is not Tensor
        # An editor that stops on this step shows the norm of this rank's shards.
        if is_sharded and (step.keeps_inputs or whole_norm(norm) is None):
            return
        is_exact = len(clips) == 1 and clips[0].norm.dtype is torch.float32
        # Compiled code could change them unseen. The first step is where it is compiled.
        if is_exact and self._context.optimizers.has_stepped and not has_compiled():
            clips[0].limit, clips[0].is_sharded = limit, is_sharded
            self.operations.after_clip.start()

    def clipped(self, function: str, limit: object) -> None:
        self._tell(Listener.clipped, function, limit, self._is_scaled())

    def before_update(
        self,
        optimizer: Optimizer,
        scaler: Any = None,
        account: UpdateAccount | None = None,
        *,
        made_by: str | None = None,
        is_skipped: bool = False,
    ) -> None:
        """Measures the step with one sync, and lets every listener judge it."""
        context, optimizers = self._context, self._context.optimizers
        is_untouched = self.operations.after_clip.is_on and scaler is None
        self.operations.stop()
        is_new = not self._stepped.get(optimizer)
        if is_new and is_dry_run(optimizer):
            context.deferred.clear()
            self.end()
            return
        later_clips = self._take_clips_of_others(optimizer) if optimizers.are_several else ()
        vitals, weight_norms = self._measure(optimizer, scaler, is_untouched)
        if account := account or self.account:
            vitals, made_by = account.applied_to(vitals), account.framework
        elif is_skipped:
            vitals = vitals.as_skipped()
        elif not (scaler or vitals.grad_norm or math.isfinite(vitals.unclipped_grad_norm or 0)):
            # The script has seen a bad norm, removed the gradients by hand, and steps on nothing.
            vitals, made_by, is_skipped = vitals.as_skipped(), BY_SCRIPT, True
        elif context.step.is_over and not vitals.grad_norm:
            return  # Some libraries step with zero gradients, only to create the state.
        self._tell(Listener.before_numbering)
        if is_new:
            self._stepped.set(optimizer, True)
        number, position = optimizers.count_step(optimizer)
        step = context.step if position else self.begin(context.step.trace)
        step.number, step.is_over = number, False
        if is_new and not step.trace.calls:  # Compiled code may hide every call of the model.
            parameters = parameters_of(optimizer)
            context.gaps.attempt("naming layers", context.models.find_owners, parameters)
        if not is_skipped:
            self.skips.update_applied(position)
        stack = script_stack()
        update = Update(step, optimizer, position, scaler, vitals, stack, made_by, weight_norms)
        optimizers.begin(scaler, vitals.loss_scale)
        try:
            self._update = update
            self._tell(Listener.before_update, update)
            self._tell(Listener.update_judged, update)
        finally:
            optimizers.end()
            self.end()
            step.trace.clips += later_clips
        if optimizers.steps_finished == optimizers.steps_done:  # No other optimizer is to come.
            step.trace.release()

    def after_update(self) -> None:
        update, self._update = self._update, None
        if update:
            self._tell(Listener.after_update, update)
            self.operations.follow_until_next_step()

    def script_leaves(self, *, failed: bool) -> None:
        self.operations.stop()
        self._tell(Listener.script_leaves, failed)

    def finish(self, *, failed: bool) -> None:
        self.operations.stop()
        self._tell(Listener.training_ends, failed)
        self._context.findings.flush()

    def _is_scaled(self) -> bool:
        return bool(self.backward.scaler) and not has_unscaled_any(self.backward.scaler)

    def _take_clips_of_others(self, optimizer: Optimizer) -> list[Clip]:
        """Sets aside the clips that belong to an optimizer which is yet to step."""
        clips = self._context.step.trace.clips
        others = of_others(clips, optimizer, self._context.optimizers.built()) if clips else []
        for clip in others:
            clips.remove(clip)
        return others

    def _skip(self, optimizers: list[Optimizer], early_calls: list[ModelCall]) -> None:
        """Ends a step whose update the script has left out."""
        scaler = self.backward.scaler
        self._context.step.trace.early_calls = early_calls
        for optimizer in optimizers:
            self.before_update(optimizer, scaler, made_by=BY_SCRIPT, is_skipped=True)
            self.after_update()
        self._context.step.trace.forget_clips()
        if early_calls:
            self.operations.stop()
            self.begin()
            self.operations.follow_loss_code()

    def _measure(
        self, optimizer: Optimizer, scaler: Any, is_untouched: bool
    ) -> tuple[Vitals, list[float]]:
        context, trace = self._context, self._context.step.trace
        stated, context.step.stated_loss = context.step.stated_loss, None
        losses = list(map(_TENSOR, trace.losses)) if stated is None else [stated]
        try:
            return take_vitals(
                optimizer, scaler, losses, trace.clips, context.weight_norms, is_untouched
            )
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            # The step is still counted, so that later ones and other ranks keep their numbers.
            context.gaps.ran_out_of_memory(STEPS)
            return UNMEASURED, []

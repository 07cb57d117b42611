"""What happens at the one point in each step where the probe may wait: before the update."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from .auditing import LAYERS, Auditing
from .diagnose.findings import Finding, Findings
from .diagnose.replay import Observer, Replayer
from .faults import Fault, Faults
from .forward import Forward
from .gaps import Gaps
from .layer_tensors import LayerTensors
from .link.debugger import Debugger, TensorRequest
from .link.events import EventLog
from .live_state import LiveState
from .observe.checkpoints import Checkpoints
from .observe.models import Models
from .observe.optimizers import Optimizers, has_unscaled_any, innermost
from .observe.source import Stack, script_stack
from .observe.vitals import Vitals, fetch, take_vitals
from .options import Options
from .pacing import Thinning
from .silent.check import Context, Update
from .stops import Stop


class Follower(Protocol):
    """Hears every update, sound or not."""

    def before_update(self, update: Update) -> list[Finding]:
        """Returns the new findings that it reported, so that the trainer can stop for them."""

    def after_update(self, optimizer: Optimizer) -> None: ...


class Training:
    def __init__(
        self, log: EventLog, gaps: Gaps, debugger: Debugger, options: Options, rank: int
    ) -> None:
        self._log = log
        self._gaps = gaps
        self._debugger = debugger
        self._options = options
        self.models = Models(log)
        self.optimizers = Optimizers()
        self.checkpoints = Checkpoints(log, gaps, lambda: self.steps_done)
        self.findings = Findings(log, rank)
        replayer = Replayer(self.models)
        context = Context(self.models, self.optimizers, replayer, self.findings)
        self.auditing = Auditing(context, log, gaps, enabled=options.audits)
        self.forward = Forward(self.models, replayer, gaps, self.auditing, self._choose_observers)
        self._faults = Faults(self.findings, self.models, gaps)
        self._tensors = LayerTensors(self.models, self.optimizers, replayer)
        self.followers: dict[str, Follower] = {}  # by the part that an error in one turns off
        self._thinning = Thinning()
        self._was_healthy = True
        self._vitals: Vitals | None = None  # of the update in progress
        self._update_site: Stack = ()
        state = LiveState(self.models, self.optimizers.built, lambda: self.steps_done - 1)
        debugger.offer_state(state)

    @property
    def steps_done(self) -> int:
        return self.optimizers.steps_done

    def watch(self, model: Module, optimizer: Optimizer | None, name: str | None) -> None:
        self.models.add(model, name)
        if optimizer is not None:
            self.optimizers.add(innermost(optimizer))

    def before_update(
        self, optimizer: Optimizer, scaler: Any, amend: Callable[[Vitals], Vitals] | None = None
    ) -> None:
        """`amend` is for a framework that knows the scale and the skips better than torch does."""
        self.forward.stop_following()
        trace, pending = self.forward.trace, self._faults.weights.pending
        losses = [loss.tensor for loss in trace.losses]
        vitals, weight_norms = take_vitals(optimizer, scaler, losses, trace.clips, pending)
        # DeepSpeed and distributed checkpoints step with zero gradients, just to create the state.
        if self.forward.is_between_steps and not vitals.grad_norm and not amend:
            return
        self._vitals = vitals = amend(vitals) if amend else vitals
        step, position = self.optimizers.count_step(optimizer)
        self._update_site = script_stack()
        self.optimizers.begin(scaler, vitals.loss_scale)
        try:
            self._record_step(step, position, vitals)
            fault = self._judge(optimizer, scaler, vitals, weight_norms, step)
            self._faults.weights.before_update(optimizer)
            self._tensors.send_live(self.forward.trace, step)
            self._debugger.serve_state()
            self._stop_if_asked(fault, vitals, step)
        finally:
            self.optimizers.end()
            self.forward.end_step()

    def after_update(self, optimizer: Optimizer) -> None:
        vitals, self._vitals = self._vitals, None
        if vitals is None:
            return
        step, site, audited = self.steps_done - 1, self._update_site, self.auditing.is_on
        self._faults.weights.after_update(optimizer, step, site, vitals, audited=audited)
        self.auditing.checks.after_update()
        for part, follower in self.followers.items():
            self._gaps.attempt(part, follower.after_update, optimizer)
        if self.auditing.is_on:
            self.forward.follow_until_next_step()

    def finish(self, *, failed: bool) -> None:
        self.forward.stop_following()
        self._faults.check_update(fetch(self._faults.weights.pending)[0])
        # A script may also leave its loop at a NaN, or skip every batch from then on.
        last = list(self.forward.trace.calls)[-1:]
        was_training = any(call.grad_enabled and any(call.training.values()) for call in last)
        if failed or (was_training and not self.forward.is_between_steps):
            self._faults.check_unfinished_step(self.forward.trace, self.steps_done)
        self.findings.flush()

    # What happens around the update

    def clipped(self, function: str, limit: object, norm: object) -> None:
        scaler = self.forward.scaler
        if type(norm) is Tensor:
            self.forward.trace.add_clip(norm, scaled=bool(scaler) and not has_unscaled_any(scaler))
        self.auditing.checks.clipping.clipping(function, limit, scaler)

    def unscale_failed(self, optimizer: Optimizer, scaler: Any) -> None:
        resume = self.auditing.checks.resume
        step = self.steps_done - self.forward.is_between_steps
        finding = resume.half_parameter_under_scaler(optimizer, scaler, step)
        if finding and not self.findings.of_kind(finding.kind):
            self.findings.report(finding)

    def optimizer_state_taken(self, optimizer: Optimizer) -> None:
        self.auditing.checks.saved_state.state_taken(optimizer)
        self.forward.follow_until_next_step()

    def saving(self, target: object) -> None:
        self.forward.stop_following_between_steps()
        self.auditing.checks.saved_state.saved(self.steps_done)
        self.auditing.checks.resume.file_saved(target)

    def optimizer_state_loaded(self, optimizer: Optimizer, saved: Any) -> None:
        if saved.get("state"):  # Accelerate loads an empty state, to move it
            self.auditing.resumed()
            self._faults.weights.state_loaded(optimizer)
            self.auditing.checks.resume.state_loaded(optimizer, saved)
            self.auditing.checks.saved_state.state_loaded(optimizer)

    def _choose_observers(self) -> list[Observer]:
        captures = self._tensors.capture_live(self._debugger.take_requests())
        insist = self._debugger.pause_requested or self._faults.wants_live_ranges
        return [*captures, *self.auditing.begin(self.steps_done, insist=insist)]

    def _record_step(self, step: int, position: int, vitals: Vitals) -> None:
        healthy = vitals.loss_finite and vitals.gradients_finite
        news = healthy != self._was_healthy and self._thinning.stride < 64
        self._was_healthy = healthy
        if step % self._thinning.stride == 0 or news or self._debugger.pause_requested:
            size = self._log.emit(
                "step",
                step=step,
                optimizer=position or None,
                loss=vitals.loss,
                gradNorm=vitals.grad_norm,
                unclippedGradNorm=vitals.unclipped_grad_norm,
                lossScale=vitals.loss_scale,
                skipped=vitals.skipped or None,
            )
            self._thinning.wrote(size)

    def _judge(
        self,
        optimizer: Optimizer,
        scaler: Any,
        vitals: Vitals,
        weight_norms: list[float],
        step: int,
    ) -> Fault | None:
        faults, trace, site = self._faults, self.forward.trace, self._update_site
        from_update = faults.check_update(weight_norms)
        # An editor that has not stopped for this yet needs the call stack of this very step.
        insist = self._debugger.would_stop_for(faults.latest.id if faults.latest else None)
        from_step = faults.check_step(
            vitals, trace, self.auditing.ranges, step, site, insist=insist
        )
        fault = from_update or from_step

        is_sound = not (fault or trace.had_bad_loss or faults.has_ruined_weights)
        update = Update(step, optimizer, scaler, vitals, trace, site, self.auditing.is_on)
        silent = self.auditing.judge(update if is_sound else None)
        for part, follower in self.followers.items():
            silent += self._gaps.attempt(part, follower.before_update, update) or []
        errors = (Fault(f, f.stack, is_new=True) for f in silent if f.severity == "error")
        return fault or next(errors, None)

    def _stop_if_asked(self, fault: Fault | None, vitals: Vitals, step: int) -> None:
        stop = Stop(self._debugger, self._options, fault)
        trace, finite = self.forward.trace, vitals.loss_finite
        shows_fault = stop.is_for_fault or bool(fault and fault.is_new and fault.is_non_finite)
        if self.auditing.ranges or shows_fault or stop.holds:
            record = self.auditing.record_layers
            events = self._gaps.attempt(
                LAYERS, record, step, trace, loss_finite=finite, fault=shows_fault
            )
            self._tensors.remember(step, events or [])
        if stop.holds:
            self.findings.flush()

        def serve(request: TensorRequest) -> None:
            self._tensors.send_replayed(request, trace, step, backward=finite)

        stop.carry_out(step, self._update_site, serve)

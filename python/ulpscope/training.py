"""What happens at the one point in each step where the probe may wait: before the update."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from .auditing import LAYERS, Auditing
from .diagnose.findings import Finding, Findings
from .diagnose.live_tracing import LiveTracing
from .diagnose.replay import Observer, Replayer
from .faults import Fault, Faults
from .forward import Forward
from .gaps import STEPS, Gaps, is_out_of_memory
from .layer_tensors import LayerTensors
from .link.debugger import Debugger
from .link.events import EventLog
from .live_state import LiveState
from .observe.checkpoints import Checkpoints
from .observe.models import Models
from .observe.optimizers import Optimizers, has_unscaled_any, innermost, is_dry_run
from .observe.source import Stack, script_stack
from .observe.vitals import UNMEASURED, Vitals, fetch, take_vitals
from .options import Options
from .pacing import StepPace
from .silent.check import Context, Update
from .stops import Stops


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
        self.models = Models(log)
        self.optimizers = Optimizers()
        self.checkpoints = Checkpoints(log, gaps, lambda: self.steps_done)
        self.findings = Findings(log, rank)
        self._replayer = replayer = Replayer(self.models)
        tracing = LiveTracing(self.models, at_start=options.audits)
        context = Context(self.models, self.optimizers, replayer, tracing, self.findings)
        self._pauses_on_fault = options.on_fault == "pause"
        self._is_updating = False
        gaps.step = lambda: self.steps_done - self._is_updating
        self.auditing = Auditing(context, log, gaps, enabled=options.audits)
        self.forward = Forward(
            self.models, replayer, gaps, self.auditing, tracing, self._choose_observers
        )
        self.faults = Faults(self.findings, self.models, gaps, tracing)
        self._tensors = LayerTensors(self.models, self.optimizers, replayer)
        self._stops = Stops(
            debugger, options, log, gaps, context, self.forward, self._tensors, rank
        )
        self.followers: dict[str, Follower] = {}  # by the part that an error in one turns off
        self.on_update: Callable[[Update], None] = lambda _: None  # told before it is judged
        self._step_pace = StepPace(log)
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
        if is_dry_run(optimizer):
            self.auditing.judge(None)
            self.forward.end_step()
            return
        trace, pending = self.forward.trace, self.faults.weights.pending
        losses = [loss.tensor for loss in trace.losses]
        try:
            vitals, weight_norms = take_vitals(optimizer, scaler, losses, trace.clips, pending)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            # The step is still counted, so that later ones and other ranks keep their numbers.
            self._gaps.ran_out_of_memory(STEPS)
            self.faults.weights.lose_track(optimizer)
            vitals, weight_norms = UNMEASURED, []
        # DeepSpeed and distributed checkpoints step with zero gradients, just to create the state.
        if self.forward.is_between_steps and not vitals.grad_norm and not amend:
            return
        self._vitals = vitals = amend(vitals) if amend else vitals
        step, position = self.optimizers.count_step(optimizer)
        self._update_site = script_stack()
        self.optimizers.begin(scaler, vitals.loss_scale)
        self._is_updating = True
        try:
            self._record_step(step, position, vitals)
            trace, site, audited = self.forward.trace, self._update_site, self.auditing.is_on
            update = Update(step, optimizer, scaler, vitals, trace, site, audited)
            self.on_update(update)
            faults = self._judge(update, weight_norms)
            self.faults.weights.before_update(optimizer)
            self._tensors.send_live(trace, step)
            self._debugger.serve_state()
            self._stop_if_asked(update, faults, is_first=position == 0, is_torchs=amend is None)
        finally:
            self._is_updating = False
            self.optimizers.end()
            self.forward.end_step()
        if self.optimizers.steps_finished == self.steps_done:  # no other optimizer is to come
            trace.release()

    def after_update(self, optimizer: Optimizer) -> None:
        self._stops.actions.after_update()
        vitals, self._vitals = self._vitals, None
        if vitals is None:
            return
        step, site, audited = self.steps_done - 1, self._update_site, self.auditing.is_on
        self.faults.weights.after_update(optimizer, step, site, vitals, audited=audited)
        self.auditing.checks.after_update()
        for part, follower in self.followers.items():
            self._gaps.attempt(part, follower.after_update, optimizer)
        if self.auditing.is_on:
            self.forward.follow_until_next_step()

    def finish(self, *, failed: bool) -> None:
        self.forward.stop_following()
        self.faults.check_update(fetch(self.faults.weights.pending)[0])
        # A script may also leave its loop at a NaN, or skip every batch from then on.
        last = list(self.forward.trace.calls)[-1:]
        was_training = any(call.grad_enabled and any(call.training.values()) for call in last)
        if failed or (was_training and not self.forward.is_between_steps):
            self.faults.check_unfinished_step(self.forward.trace, self.steps_done)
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
            self.faults.weights.lose_track(optimizer)
            self.auditing.checks.resume.state_loaded(optimizer, saved)
            self.auditing.checks.saved_state.state_loaded(optimizer)

    def _choose_observers(self) -> list[Observer]:
        captures = self._tensors.capture_live(self._debugger.take_requests())
        debugger = self._debugger
        is_debugged = debugger.breakpoints or debugger.pause_requested or self._pauses_on_fault
        self.forward.keeps_inputs = bool(is_debugged or captures)
        insist = debugger.pause_requested or self.faults.wants_live_ranges
        watches = self._stops.step_begins(self.steps_done)
        return [*captures, *watches, *self.auditing.begin(self.steps_done, insist=insist)]

    def _record_step(self, step: int, position: int, vitals: Vitals) -> None:
        self._step_pace.record(
            is_healthy=vitals.loss_finite and vitals.gradients_finite,
            insist=self._debugger.pause_requested,
            step=step,
            optimizer=position or None,
            loss=vitals.loss,
            gradNorm=vitals.grad_norm,
            unclippedGradNorm=vitals.unclipped_grad_norm,
            lossScale=vitals.loss_scale,
            skipped=vitals.skipped or None,
        )

    def _judge(self, update: Update, weight_norms: list[float]) -> list[Fault]:
        """This step's errors and warnings, the gravest first."""
        faults, trace, step = self.faults, update.trace, update.step
        from_update = faults.check_update(weight_norms)
        # An editor that has not stopped for this yet needs the call stack of this very step.
        insist = self._stops.needs_origin(faults.latest.id if faults.latest else None, step)
        vitals, ranges = update.vitals, self.auditing.ranges
        with self._replayer.auditing(insist) as audits:
            from_step = faults.check_step(vitals, trace, ranges, step, update.stack, insist=insist)
        if from_step and (ranges is None or ranges.lacks_counts):
            self.auditing.ranges = audits.get((trace.suspect, vitals.loss_finite), ranges)
        fault = from_update or from_step

        is_sound = not (fault or trace.had_bad_loss or faults.has_ruined_weights)
        silent = self.auditing.judge(update if is_sound else None)
        for part, follower in self.followers.items():
            silent += self._gaps.attempt(part, follower.before_update, update) or []
        silent.sort(key=lambda finding: finding.severity != "error")
        news = [Fault(f, f.stack, is_new=True) for f in silent if f.severity != "info"]
        return [fault, *news] if fault else news

    def _stop_if_asked(
        self, update: Update, faults: list[Fault], *, is_first: bool, is_torchs: bool
    ) -> None:
        stop = self._stops.decide(update, faults, is_first=is_first)
        step, finite = update.step, update.vitals.loss_finite
        is_news = any(fault.is_new and fault.is_non_finite for fault in faults)
        shows_fault = is_news or bool(stop and stop.fault)
        if self.auditing.ranges or shows_fault or (stop and stop.reason):
            record = self.auditing.record_layers
            events = self._gaps.attempt(
                LAYERS, record, step, update.trace, loss_finite=finite, fault=shows_fault
            )
            self._tensors.remember(step, events or [])
        if stop:
            self.findings.flush()
            with self._replayer.forced(by_user=True):
                self._stops.carry_out(stop, is_torchs=is_torchs)
        self._stops.actions.before_update(update)

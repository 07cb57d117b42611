"""What happens at the one point in each step where the probe may wait: before the update."""

from __future__ import annotations

import math
import time
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from .console import say
from .diagnose.findings import Findings
from .diagnose.replay import Replayer
from .faults import Fault, Faults
from .forward import Forward
from .gaps import Gaps
from .layer_tensors import LayerTensors
from .link.debugger import Debugger
from .link.events import EventLog
from .observe.audit import Audit
from .observe.checkpoints import Checkpoints
from .observe.models import Models
from .observe.optimizers import Optimizers, innermost
from .observe.source import Stack, script_stack
from .observe.vitals import Vitals, fetch, take_vitals
from .options import FAULT_EXIT_CODE, Options
from .pacing import AuditPace, Thinning

_LAYERS = "layer measurements"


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
        self._replayer = Replayer(self.models)
        self.forward = Forward(self.models, self._replayer, gaps)
        self.forward.on_step_begin = self._choose_observers
        self._findings = Findings(log, rank)
        self._faults = Faults(self._findings, self.models, gaps)
        self._tensors = LayerTensors(self.models, self.optimizers, self._replayer)
        self._audits = AuditPace()
        self._thinning = Thinning()
        self._was_healthy = True
        self._update_site: Stack = ()

    @property
    def steps_done(self) -> int:
        return self.optimizers.steps_done

    def watch(self, model: Module, optimizer: Optimizer | None, name: str | None) -> None:
        self.models.add(model, name)
        if optimizer is not None:
            self.optimizers.add(innermost(optimizer))

    def before_update(self, optimizer: Optimizer, scaler: Any) -> None:
        self.forward.stop_following()
        trace = self.forward.trace
        step, position = self.optimizers.count_step(optimizer)
        self._update_site = script_stack()
        weights = self._faults.weights
        losses = [loss.tensor for loss in trace.losses]
        vitals, weight_norms = take_vitals(
            optimizer, scaler, losses, list(trace.clip_norms), weights.pending
        )
        self.optimizers.begin(scaler, vitals.loss_scale)
        try:
            self._record_step(step, position, vitals)
            fault = self._judge(vitals, weight_norms, step)
            weights.before_update(optimizer)
            self._tensors.send_live(trace, step)
            self._stop_if_asked(fault, vitals, step)
        finally:
            self.optimizers.end()
            self.forward.end_step()

    def after_update(self, optimizer: Optimizer) -> None:
        self._faults.weights.after_update(optimizer, self.steps_done - 1, self._update_site)

    def finish(self, *, failed: bool) -> None:
        self.forward.stop_following()
        self._faults.check_update(fetch(self._faults.weights.pending)[0])
        if failed:
            self._faults.check_unfinished_step(self.forward.trace, self.steps_done)
        self._findings.flush()

    def _choose_observers(self) -> None:
        forward = self.forward
        forward.observers = [*self._tensors.capture_live(self._debugger.take_requests())]
        wanted = self._debugger.pause_requested or self._audits.is_due(self.steps_done)
        if wanted and not self._gaps.is_off(_LAYERS):
            forward.audit = Audit(self.models)
            forward.observers.append(forward.audit)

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

    def _judge(self, vitals: Vitals, weight_norms: list[float], step: int) -> Fault | None:
        faults = self._faults
        from_update = faults.check_update(weight_norms)
        # An editor that has not stopped for this yet needs the call stack of this very step.
        insist = self._debugger.would_stop_for(faults.latest.id if faults.latest else None)
        trace, site = self.forward.trace, self._update_site
        from_step = faults.check_step(vitals, trace, step, site, insist=insist)
        return from_update or from_step

    def _stop_if_asked(self, fault: Fault | None, vitals: Vitals, step: int) -> None:
        is_new = fault is not None and fault.is_new
        on_fault = self._options.on_fault if is_new else "continue"
        breaks = fault is not None and self._debugger.would_stop_for(fault.finding.id)
        stops = breaks or on_fault == "pause"
        pauses = self._debugger.pause_requested
        if self.forward.audit or is_new or stops or pauses:
            self._gaps.attempt(
                _LAYERS, self._record_layers, step, vitals, fault if is_new or stops else None
            )

        if fault and stops:
            patience = self._options.pause_timeout if on_fault == "pause" else 0
            if not breaks:
                say(f"Paused for up to {min(patience, _hold_limit()):g} s. Attach an editor.")
            self._hold("fault", step, vitals, fault.stack, fault.finding.id, patience)
        elif pauses:
            self._hold("pause", step, vitals, self._update_site, None, 0)
        if on_fault == "exit":
            say(f"Ending the job with code {FAULT_EXIT_CODE}, as on-fault is exit.")
            raise SystemExit(FAULT_EXIT_CODE)

    def _record_layers(self, step: int, vitals: Vitals, fault: Fault | None) -> None:
        started = time.perf_counter()
        trace, audit = self.forward.trace, self.forward.audit
        if audit is None or (fault and self._gaps.has("compiled")):
            audit = Audit(self.models)
            calls = [trace.suspect] if fault and trace.suspect else list(trace.calls)[-4:]
            for call in calls:
                self._replayer.observe(call, audit, backward=vitals.loss_finite)
        for _, model in self.models.items():
            self.models.add(model)  # its layers may have changed, as when adapters are put in
        events = audit.events(self.optimizers)
        self._audits.wrote(sum(self._log.emit("layers", step=step, **event) for event in events))
        self._audits.budget.spend(time.perf_counter() - started + self.forward.observing_seconds)

    def _hold(
        self,
        reason: str,
        step: int,
        vitals: Vitals,
        at: Stack,
        finding: int | None,
        patience: float,
    ) -> None:
        self._findings.flush()
        self._debugger.hold(
            reason,
            step=step,
            frames=[frame.to_json() for frame in at],
            finding=finding,
            serve=lambda request: self._tensors.send_replayed(
                request, self.forward.trace, step, backward=vitals.loss_finite
            ),
            patience=patience,
            limit=_hold_limit(),
        )


def _hold_limit() -> float:
    """Seconds. The other ranks wait in their next collective, and fail when it times out."""
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return math.inf
    if distributed.get_world_size() == 1:
        return math.inf
    group: Any = distributed.group.WORLD
    try:
        backends = [group._get_backend(device) for device in group._device_types]
        timeout: float = min(backend.options._timeout.total_seconds() for backend in backends)
    except (AttributeError, RuntimeError, ValueError):
        timeout = 600.0  # the shortest of torch's defaults
    return 0.8 * timeout

"""Holds the trainer, or ends it, when an editor, another rank or `--on-fault` asks.

Every stop is before an update. The whole step is known there, gradients included, nothing has been
written yet, and no rank is in the middle of a collective.
"""

import math
from dataclasses import dataclass, replace

from ..core import kinds
from ..core.console import say
from ..core.gaps import STEPS
from ..link.coordinator import StopRequest
from ..link.debugger import Debugger
from ..options import FAULT_EXIT_CODE
from ..step.context import Context
from ..step.listener import Listener
from ..step.step import Fault, Step, Update
from .actions import Actions
from .held_step import HeldStep
from .inspection import Inspection
from .layer_tensors import LayerTensors
from .sources import Sources
from .triggers import Hit, Triggers

_BREAKPOINTS = "breakpoints"
_SOURCES = "hashing the source files"


@dataclass
class Stop:
    step: Inspection
    hits: list[Hit]
    reason: str | None  # None if the job is only to end
    fault: Fault | None  # that the stop is for
    faults: list[Fault]
    patience: float = 0  # seconds to wait for a first editor
    exits: bool = False


class Stops(Listener):
    part = STEPS

    def __init__(self, context: Context, debugger: Debugger, tensors: LayerTensors) -> None:
        super().__init__(context)
        self._debugger = debugger
        self._options = context.options
        self._gaps = context.gaps
        self._tensors = tensors
        self.triggers = Triggers(context, debugger)
        self.actions = Actions(context)
        self._sources = Sources(context.log, context.models)
        self._has_updated = False
        self._stop: Stop | None = None
        self._gaps.attempt(_SOURCES, self._sources.record)

    def step_begins(self, step: Step) -> None:
        debugger = self._debugger
        step.needs_ranges |= debugger.pause_requested
        step.keeps_inputs |= bool(
            debugger.breakpoints or debugger.pause_requested or self._options.on_fault == "pause"
        )
        step.observers += (
            self._gaps.attempt(_BREAKPOINTS, self.triggers.observers, step.number) or []
        )

    def before_update(self, update: Update) -> None:
        self.triggers.spikes.add(None if update.position else update.vitals.loss)
        if not self._has_updated:
            self._has_updated = True
            self._gaps.attempt(_SOURCES, self._sources.record)
        if stop := self._decide(update, self._take_faults(update)):
            self._stop, update.is_stopping, update.shows_fault = (
                stop,
                bool(stop.reason),
                bool(stop.fault),
            )

    def update_judged(self, update: Update) -> None:
        stop, self._stop = self._stop, None
        if stop is None:
            return
        self.context.findings.flush()
        if stop.reason:
            with self.context.replayer.forced(by_user=True):
                self._hold(stop, stop.reason)
        if stop.exits:
            say(f"Ending the job with code {FAULT_EXIT_CODE}, as on-fault is exit.")
            raise SystemExit(FAULT_EXIT_CODE)

    def _take_faults(self, update: Update) -> list[Fault]:
        """Returns this step's NaN or Inf, and then the new errors and warnings."""
        new, self.context.findings.new = self.context.findings.new, []
        faults = [update.fault] if update.fault else []
        for finding in sorted(new, key=lambda finding: finding.severity != "error"):
            is_told = finding.kind in kinds.NON_FINITE_KINDS or (
                faults and faults[0].finding is finding
            )
            if finding.severity != "info" and not is_told:
                faults.append(Fault(finding, finding.stack, is_new=True))
        return faults

    def _decide(self, update: Update, faults: list[Fault]) -> Stop | None:
        debugger, step = self._debugger, Inspection(self.context, update)
        hits = []
        if debugger.breakpoints:
            hits = self._gaps.attempt(_BREAKPOINTS, self.triggers.hits, step, faults) or []
        error = next((f for f in faults if f.is_new and f.finding.severity == "error"), None)
        on_fault = self._options.on_fault if error else "continue"
        # At a later optimizer of the step, a pause would come too late.
        is_paused = debugger.pause_requested and not update.position

        request: StopRequest | None = (
            "now" if hits or on_fault == "pause" else "pause" if is_paused else None
        )
        verdict = debugger.coordinator.before_update("exit" if on_fault == "exit" else request)
        if verdict is None:
            return None
        stop = Stop(step, hits, None, None, faults, exits=verdict == "exit")
        if on_fault == "pause":
            stop.reason, stop.fault, stop.patience = "fault", error, self._options.pause_timeout
        elif hits:
            stop.reason, stop.fault = hits[0].reason, hits[0].fault
        elif is_paused:
            stop.reason = "pause"
        elif not stop.exits:
            stop.reason, stop.patience = "peer", math.inf
        return stop

    def _hold(self, stop: Stop, reason: str) -> None:
        debugger, update, fault = self._debugger, stop.step.update, stop.fault
        if fault and stop.patience and not stop.hits:
            seconds = min(stop.patience, debugger.coordinator.seconds_left())
            say(f"Paused for up to {seconds:g} s. Attach an editor.")
        self._gaps.attempt(_SOURCES, self._sources.record)
        stack = fault.stack if fault else stop.hits[0].stack if stop.hits else None
        concern = fault or next(iter(stop.faults), None)
        held = HeldStep(
            stop.step,
            stop.hits,
            # A cause that recurs may do so in another layer.
            replace(concern.finding, stack=concern.stack) if concern else None,
            debugger,
            self.triggers,
            self.actions,
            self._sources,
            self._tensors,
        )
        debugger.wait_at_stop(
            reason,
            step=update.step.number,
            frames=[frame.to_json() for frame in stack or update.stack],
            finding=fault.finding.id if fault else None,
            handler=held,
            attach_timeout=stop.patience,
        )

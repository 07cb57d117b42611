"""Holds the trainer, or ends it, when an editor, another rank or `--on-fault` asks.

Every stop is before an update. The whole step is known there, gradients included, nothing has been
written yet, and no rank is in the middle of a collective.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from .console import say
from .debug.actions import Actions
from .debug.held_step import HeldStep
from .debug.inspection import Inspection
from .debug.sources import Sources
from .debug.triggers import Hit, Triggers
from .diagnose.replay import Observer
from .faults import Fault
from .forward import Forward
from .gaps import Gaps
from .layer_tensors import LayerTensors
from .link.company import Wish
from .link.debugger import Debugger
from .link.events import EventLog
from .options import FAULT_EXIT_CODE, Options
from .silent.check import Context, Update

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


class Stops:
    def __init__(
        self,
        debugger: Debugger,
        options: Options,
        log: EventLog,
        gaps: Gaps,
        context: Context,
        forward: Forward,
        tensors: LayerTensors,
        rank: int,
    ) -> None:
        self._debugger = debugger
        self._options = options
        self._gaps = gaps
        self._context = context
        self._tensors = tensors
        self._rank = rank
        self._triggers = Triggers(debugger, context.models, forward, rank)
        self.actions = Actions(log, context.models, context.optimizers, forward.compiled)
        self._sources = Sources(log, context.models)
        self._has_updated = False
        gaps.attempt(_SOURCES, self._sources.record)

    def step_begins(self, step: int) -> list[Observer]:
        self.actions.step_begins()
        self._debugger.company.step_begins()
        return self._gaps.attempt(_BREAKPOINTS, self._triggers.observers, step) or []

    def needs_origin(self, finding: int | None, step: int) -> bool:
        return self._triggers.needs_origin(finding, step)

    def decide(self, update: Update, faults: list[Fault], *, is_first: bool) -> Stop | None:
        """`is_first` is false for a step's later optimizers, where a pause would come too late."""
        debugger, context = self._debugger, self._context
        self._triggers.spikes.add(update.vitals.loss if is_first else None)
        if not self._has_updated:
            self._has_updated = True
            self._gaps.attempt(_SOURCES, self._sources.record)
        step = Inspection(update, context.models, context.optimizers, context.replayer, self._rank)
        hits = []
        if debugger.breakpoints:
            hits = self._gaps.attempt(_BREAKPOINTS, self._triggers.hits, step, faults) or []
        error = next((f for f in faults if f.is_new and f.finding.severity == "error"), None)
        on_fault = self._options.on_fault if error else "continue"
        is_paused = debugger.pause_requested and is_first

        wish: Wish | None = "now" if hits or on_fault == "pause" else "pause" if is_paused else None
        verdict = debugger.company.before_update("exit" if on_fault == "exit" else wish)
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

    def carry_out(self, stop: Stop, *, is_torchs: bool) -> None:
        """`is_torchs` is false where a framework scales and steps in its own way."""
        if stop.reason:
            self._hold(stop, stop.reason, is_torchs)
        if stop.exits:
            say(f"Ending the job with code {FAULT_EXIT_CODE}, as on-fault is exit.")
            raise SystemExit(FAULT_EXIT_CODE)

    def _hold(self, stop: Stop, reason: str, is_torchs: bool) -> None:
        debugger, update, fault = self._debugger, stop.step.update, stop.fault
        if fault and stop.patience and not stop.hits:
            seconds = min(stop.patience, debugger.company.seconds_left())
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
            self._triggers,
            self.actions,
            self._sources,
            self._tensors,
            is_torchs=is_torchs,
        )
        debugger.hold(
            reason,
            step=update.step,
            frames=[frame.to_json() for frame in stack or update.stack],
            finding=fault.finding.id if fault else None,
            held=held,
            patience=stop.patience,
        )

"""Pauses the trainer, or ends it, when an editor, another rank or `--on-fault` asks.

Every stop is before an update. The whole step is known there, gradients included, nothing has been
written yet, and no rank is in the middle of a collective.
"""

import functools
import math
import sys
from dataclasses import dataclass, replace

from ..core import kinds
from ..core.console import say
from ..core.frameworks import Framework, ask
from ..core.gaps import STEPS
from ..link.coordinator import StopRequest
from ..link.debugger import Debugger
from ..options import FAULT_EXIT_CODE
from ..step.context import Context
from ..step.listener import Listener
from ..step.step import Fault, Step, Update
from .actions import Actions
from .held_step import PausedStep
from .inspection import Inspection
from .layer_tensors import LayerTensors
from .reruns import Reruns
from .sources import Sources
from .triggers import Hit, Triggers

_BREAKPOINTS = "breakpoints"
_SOURCES = "hashing the source files"


@dataclass
class Stop:
    step: Inspection
    hits: list[Hit]
    faults: list[Fault]
    reason: str | None = None  # None if the job only has to exit
    fault: Fault | None = None  # the one that caused the stop
    attach_timeout: float = 0  # seconds to wait for a first editor
    exits: bool = False


def _is_new_error(fault: Fault) -> bool:
    return fault.is_new and fault.finding.severity == "error"


class Stops(Listener):
    part = STEPS

    def __init__(
        self, context: Context, debugger: Debugger, tensors: LayerTensors, reruns: Reruns
    ) -> None:
        super().__init__(context)
        self._debugger = debugger
        self._tensors = tensors
        self._reruns = reruns
        self.triggers = Triggers(context, debugger)
        self.actions = Actions(context)
        context.replayer.promote = functools.partial(self.actions.promotions.trying, context.models)
        self._sources = Sources(context)
        self._has_updated = False
        self._stop: Stop | None = None
        self.context.gaps.attempt(_SOURCES, self._sources.record)

    def step_begins(self, step: Step) -> None:
        debugger, context = self._debugger, self.context
        step.needs_ranges |= debugger.pause_requested
        may_pause = debugger.pause_requested or context.options.on_fault == "pause"
        if debugger.breakpoints or may_pause:
            step.keeps_inputs = True
            ask(Framework.keep_loss_code)
        if debugger.breakpoints or self.triggers.has_sites:
            observers = context.gaps.attempt(_BREAKPOINTS, self.triggers.observers, step.number)
            step.observers += observers or []

    def before_update(self, update: Update) -> None:
        if not self._has_updated:
            self._has_updated = True
            self.context.gaps.attempt(_SOURCES, self._sources.record)
        has_faults = update.fault or self.context.findings.new
        if stop := self._decide(update, self._take_faults(update) if has_faults else []):
            self._stop = stop
            update.is_stopping, update.shows_fault = bool(stop.reason), bool(stop.fault)

    def update_judged(self, update: Update) -> None:
        stop, self._stop = self._stop, None
        if stop is None:
            return
        self.context.findings.flush()
        if stop.reason:
            with self.context.replayer.forced(by_user=True):
                self._pause(stop, stop.reason)
        if stop.exits:
            say(f"Ending the job with code {FAULT_EXIT_CODE}, as on-fault is exit.")
            sys.exit(FAULT_EXIT_CODE)

    def _take_faults(self, update: Update) -> list[Fault]:
        """Returns this step's NaN or Inf, and then the new errors and warnings."""
        new, self.context.findings.new = self.context.findings.new, []
        faults = [update.fault] if update.fault else []
        for finding in sorted(new, key=lambda finding: finding.severity != "error"):
            is_listed = bool(faults) and faults[0].finding is finding
            # A step may be finite in spite of a hidden overflow, or of a batch that was dropped.
            is_hidden = finding.kind is kinds.HIDDEN_OVERFLOW or not update.fault
            is_reported = is_listed or (finding.kind in kinds.NON_FINITE_KINDS and not is_hidden)
            if finding.severity != "info" and not is_reported:
                faults.append(Fault(finding, finding.stack, is_new=True))
        return faults

    def _decide(self, update: Update, faults: list[Fault]) -> Stop | None:
        debugger, step, hits = self._debugger, None, []
        if debugger.breakpoints:
            step = Inspection(self.context, update)
            hits = self.context.gaps.attempt(_BREAKPOINTS, self.triggers.hits, step, faults) or []
        error = next(filter(_is_new_error, faults), None) if faults else None
        on_fault = self.context.options.on_fault if error else "continue"
        # At a later optimizer of the step, a pause would come too late.
        is_paused = debugger.pause_requested and not update.position

        request: StopRequest | None = (
            "now" if hits or on_fault == "pause" else "pause" if is_paused else None
        )
        verdict = debugger.coordinator.before_update("exit" if on_fault == "exit" else request)
        if verdict is None:
            return None
        stop = Stop(step or Inspection(self.context, update), hits, faults, exits=verdict == "exit")
        if on_fault == "pause":
            stop.reason, stop.fault = "fault", error
            stop.attach_timeout = self.context.options.pause_timeout
        elif hits:
            stop.reason, stop.fault = hits[0].reason, hits[0].fault
        elif is_paused:
            stop.reason = "pause"
        elif not stop.exits:
            stop.reason, stop.attach_timeout = "peer", math.inf
        return stop

    def _pause(self, stop: Stop, reason: str) -> None:
        debugger, update, fault = self._debugger, stop.step.update, stop.fault
        if fault and stop.attach_timeout and not stop.hits:
            seconds = min(stop.attach_timeout, debugger.coordinator.seconds_left())
            say(f"Paused for up to {seconds:g} s. Attach an editor.")
        self.context.gaps.attempt(_SOURCES, self._sources.record)
        stack = fault.stack if fault else stop.hits[0].stack if stop.hits else None
        main_fault = fault or next(iter(stop.faults), None)
        # A cause that recurs may do so in another layer.
        finding = replace(main_fault.finding, stack=main_fault.stack) if main_fault else None
        paused = PausedStep(
            stop.step,
            stop.hits,
            finding,
            debugger,
            self.triggers,
            self.actions,
            self._sources,
            self._tensors,
            self._reruns,
        )
        debugger.wait_at_stop(
            reason,
            step=update.step.number,
            frames=[frame.to_json() for frame in stack or update.stack],
            finding=fault.finding.id if fault else None,
            handler=paused,
            attach_timeout=stop.attach_timeout,
        )

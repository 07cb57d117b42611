"""Measures each layer's dtypes and ranges on some steps, and writes the `layers` events."""

import weakref
from collections import deque

from torch.nn import Module

from ..link.pacing import LayersPace
from ..observe.audit import Audit
from ..step.context import Context
from ..step.listener import Listener
from ..step.operations import MEASURING
from ..step.step import Step, Update
from .settings import SettingEvents

_SETTINGS = "recording versions and flags"
_MAX_REPLAYED_CALLS = 4
_MAX_CLIPS = 4


class LayerEvents(Listener):
    part = MEASURING

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._pace = LayersPace(context.log)
        self._settings = SettingEvents(context)
        self._lacks_settings = True
        self._clips: deque[tuple[str, object]] = deque(maxlen=_MAX_CLIPS)  # since the last update
        self._troubled: weakref.WeakSet[Module] = weakref.WeakSet()

    def step_begins(self, step: Step) -> None:
        step.needs_ranges |= step.number in self.context.options.profile_at
        if step.needs_ranges or (step.is_audited and self._pace.takes(step.number)):
            if step.is_audited:
                self.context.audits.mark_full()
            troubled = None if step.needs_ranges else self._troubled
            step.ranges = Audit(self.context.models, troubled, self.context.audits.charged)
            step.observers.append(step.ranges)
            step.model_hooks.append(step.ranges.operation)

    def renumbered(self, step: int) -> None:
        self._pace = LayersPace(self.context.log)

    def clipped(self, function: str, limit: object, is_scaled: bool) -> None:
        self._clips.append((function, limit))

    def before_update(self, update: Update) -> None:
        context, step, fault = self.context, update.step, update.fault
        if step.is_audited or self._lacks_settings:
            self._lacks_settings = False
            with context.audits.charged():
                context.gaps.attempt(_SETTINGS, self._settings.record, update, self._clips)
        self._clips.clear()
        shows_fault = update.shows_fault or bool(fault and fault.is_new and fault.is_non_finite)
        audit, step.ranges = step.ranges, None
        if not (audit or shows_fault or update.is_stopping):
            return
        is_compiled = any(call.is_compiled for call in step.trace.calls)
        if audit is None or (shows_fault and (is_compiled or audit.lacks_counts)):
            audit = self._replay(update, shows_fault=shows_fault, otherwise=audit)
        with context.audits.charged():
            for _, model in context.models.items():  # Layers may have been added, such as adapters.
                context.models.add(model)
            step.layer_events = events = list(audit.events(context.optimizers))
            size = sum(context.log.emit("layers", step=step.number, **it) for it in events)
            self._pace.wrote(step.number, size)

    def _replay(self, update: Update, *, shows_fault: bool, otherwise: Audit | None) -> Audit:
        """Measures a step that was not measured live, or not inside its compiled modules."""
        audit, trace = Audit(self.context.models), update.step.trace
        calls = [trace.suspect] if shows_fault and trace.suspect else list(trace.calls)
        for call in calls[-_MAX_REPLAYED_CALLS:]:
            self.context.replayer.observe(call, audit, backward=update.vitals.loss_finite)
        return audit if audit.saw_calls else otherwise or audit

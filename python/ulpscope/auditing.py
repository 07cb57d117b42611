"""Audited steps: when they come, what hears them, and the `layers` events that they give."""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn import Module

from . import torch_internals
from .diagnose.findings import Finding
from .diagnose.replay import Observer
from .diagnose.step_trace import StepTrace
from .gaps import Gaps
from .link.events import EventLog, Json
from .observe.audit import Audit
from .pacing import LayersPace, TimeBudget
from .silent.check import Context, Update
from .silent.checks import Checks

LAYERS = torch_internals.LAYERS.part

_UP_FRONT_SECONDS = 5.0
# As clocked here. With the caches that an audit cools, it comes to nearly 1%.
_SHARE_OF_RUN = 0.006
# What torch spends on sending one function through a mode, which no clock of ours sees.
_SECONDS_PER_OPERATION = 5e-6
_MAX_REPLAYED_CALLS = 4

Finisher = Callable[[Any], object]


class Auditing:
    def __init__(self, context: Context, log: EventLog, gaps: Gaps, *, enabled: bool) -> None:
        self._context = context
        self._log = log
        self._gaps = gaps
        self._enabled = enabled
        self.checks = Checks(context, gaps)
        self.budget = TimeBudget(_UP_FRONT_SECONDS, _SHARE_OF_RUN)
        self._pace = LayersPace(log)
        self._troubled: weakref.WeakSet[Module] = weakref.WeakSet()
        # True from an audited step's first model call until the next step's.
        self.is_on = False
        # The ranges of this step, if it is to be recorded.
        self.ranges: Audit | None = None

    def begin(self, step: int, *, insist: bool) -> list[Observer]:
        """Decides on a step, and returns what has to hear its module calls."""
        self.is_on = self._enabled and self.budget.has_room
        wants_ranges = insist or (self.is_on and self._pace.is_due(step))
        self.ranges = None
        if wants_ranges and not self._gaps.is_off(LAYERS):
            troubled = None if insist else self._troubled
            self.ranges = Audit(self._context.models, troubled, self.charged)
        if self.is_on:
            with self.charged():
                self.checks.audit_begins()
        return [*([self.ranges] if self.ranges else []), *([self.checks] if self.is_on else [])]

    def resumed(self) -> None:
        self.budget.refill()

    @contextlib.contextmanager
    def charged(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self.budget.spend(time.perf_counter() - started)

    def in_model(self, *call: Any) -> list[Finisher | None]:
        ranges = self.ranges.operation(*call) if self.ranges else None
        return [ranges, *self.in_loss_code(*call)]

    def in_loss_code(self, *call: Any) -> list[Finisher | None]:
        self.budget.spend(_SECONDS_PER_OPERATION)
        return [self.checks.in_forward(*call)] if self.is_on else []

    def between_steps(self, *call: Any) -> list[Finisher | None]:
        self.budget.spend(_SECONDS_PER_OPERATION)
        return [self.checks.between_steps(*call)]

    def judge(self, update: Update | None) -> list[Finding]:
        with self.charged() if self.is_on else contextlib.nullcontext():
            return self.checks.before_update(update)

    def record_layers(
        self, step: int, trace: StepTrace, *, loss_finite: bool, fault: bool
    ) -> list[Json]:
        """Where the step was not measured live, or not inside a compiled module, it is replayed."""
        audit = live = self.ranges
        self.ranges = None
        models = self._context.models
        if audit is None or (fault and (self._gaps.has("compiled") or audit.lacks_counts)):
            audit = Audit(models)
            calls = [trace.suspect] if fault and trace.suspect else list(trace.calls)
            for call in calls[-_MAX_REPLAYED_CALLS:]:
                self._context.replayer.observe(call, audit, backward=loss_finite)
            audit = audit if audit.heard_calls else live or audit
        with self.charged():
            for _, model in models.items():
                models.add(model)  # its layers may have changed, as when adapters are put in
            events = list(audit.events(self._context.optimizers))
            self._pace.wrote(sum(self._log.emit("layers", step=step, **event) for event in events))
        return events

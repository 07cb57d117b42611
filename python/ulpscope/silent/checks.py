"""Runs the silent-fault checks. One that fails is turned off alone."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from ..diagnose.findings import Finding
from ..gaps import Gaps
from ..observe.measure import to_host, unseen
from ..observe.nested import floats_in
from ..observe.operations import plain_name
from ..torch_internals import is_in_transform
from .accumulation import NarrowAccumulation
from .autocast_cache import StaleAutocastCache
from .buffers import PoisonedBuffer
from .check import Call, Check, Context, Finisher, Update
from .clipping import ClipBeforeUnscale
from .ema import LostEmaUpdate
from .epsilon import FlushedEps
from .fp8 import Fp8Range
from .headroom import LowHeadroom
from .hidden_overflow import HiddenOverflow
from .integers import IntegerCollision
from .lost_update import LostUpdate
from .resume import Resume
from .saved_state import FlushedState
from .tables import RoundedTable
from .underflow import GradientUnderflow

_CHECKS: list[type[Check]] = [
    HiddenOverflow,
    IntegerCollision,
    RoundedTable,
    PoisonedBuffer,
    Fp8Range,
    StaleAutocastCache,
    FlushedEps,
    GradientUnderflow,
    NarrowAccumulation,
    LostUpdate,
    LostEmaUpdate,
    LowHeadroom,
]


class Checks:
    def __init__(self, context: Context, gaps: Gaps) -> None:
        self._context = context
        self._gaps = gaps
        # These three also hear from hooks of their own.
        self.saved_state = FlushedState(context)
        self.resume = Resume(context)
        self.clipping = ClipBeforeUnscale(context)
        others = (check(context) for check in _CHECKS)
        self._all = [self.saved_state, self.resume, self.clipping, *others]
        self._in_forward = self._by_function(lambda check: check.in_forward)
        self._between_steps = self._by_function(lambda check: check.between_steps)
        self._update: Update | None = None

    def audit_begins(self) -> None:
        self._each(lambda check: check.audit_begins())

    def enter(self, module: Module, args: tuple[Any, ...]) -> None: ...

    def leave(self, module: Module, kwargs: dict[str, Any], output: object) -> None:
        if not module._modules:
            for tensor in floats_in(output)[:1]:
                self._each(lambda check: check.layer_output(module, tensor))  # noqa: B023

    def in_forward(self, name: str, *arguments: Any) -> Finisher | None:
        return self._operation(self._in_forward, name, *arguments)

    def between_steps(self, name: str, *arguments: Any) -> Finisher | None:
        return self._operation(self._between_steps, name, *arguments)

    def before_update(self, update: Update | None) -> list[Finding]:
        """The new findings. With None the step has failed, and its measurements mean nothing."""
        context = self._context
        waiting, context.waiting = context.waiting, []
        self._update = update
        if update:
            context.step = update.step
            pending = [scalar for scalars, _ in waiting for scalar in scalars]
            values = iter(to_host(pending) if pending else ())
            for scalars, then in waiting:
                self._gaps.attempt(
                    "the silent-fault checks", then, *[next(values) for _ in scalars]
                )
            self._each(lambda check: check.before_update(update), hidden=False)
        self._each(lambda check: check.step_ends())
        reported, context.reported = context.reported, []
        return reported

    def after_update(self) -> None:
        update, self._update = self._update, None
        if update:
            self._each(lambda check: check.after_update(update))

    def _by_function(self, names: Callable[[Check], frozenset[str]]) -> dict[str, list[Check]]:
        every = {name for check in self._all for name in names(check)}
        return {name: [check for check in self._all if name in names(check)] for name in every}

    def _operation(
        self, listeners: dict[str, list[Check]], name: str, args: tuple[Any, ...], kwargs: Any
    ) -> Finisher | None:
        checks = listeners.get(plain_name(name))
        if not checks or is_in_transform():
            return None
        call = Call(plain_name(name), args[::-1] if name == "__rdiv__" else args, kwargs)
        finishers = [(check, self._attempt(check, check.operation, call)) for check in checks]

        def finish(result: Any) -> None:
            for check, finisher in finishers:
                if finisher:
                    self._attempt(check, finisher, result)

        return finish

    def _each(self, tell: Callable[[Check], None], *, hidden: bool = True) -> None:
        # A check that may replay needs its modes, and is not hidden.
        with unseen() if hidden else contextlib.nullcontext():
            for check in self._all:
                self._gaps.attempt(_part(check), tell, check)

    def _attempt(self, check: Check, work: Callable[[Any], Any], argument: object) -> Any:
        with unseen():
            return self._gaps.attempt(_part(check), work, argument)


def _part(check: Check) -> str:
    return f"the {type(check).__name__} check"

"""Runs the silent-fault checks on audited steps. A check that raises is turned off alone."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from torch.nn import Module

from ..core.torch_internals import is_in_transform
from ..observe.measure import to_host, unseen
from ..observe.nested import floats_in
from ..observe.operations import Finisher, plain_name
from ..step.context import Context
from ..step.listener import Listener, Listeners
from ..step.step import Step, Update
from .check import Check, FunctionCall


class SilentChecks(Listener):
    part = "the silent-fault checks"

    def __init__(self, context: Context, checks: Iterable[type[Check]]) -> None:
        super().__init__(context)
        self._all = [check(context) for check in checks]
        self._listeners = Listeners(context.gaps)
        self._listeners.extend(self._all)
        every = {name for check in self._all for name in check.in_forward}
        by_name = {name: [it for it in self._all if name in it.in_forward] for name in every}
        self._in_forward = functools.partial(self._operation, by_name)
        self._needs_reset = True

    def audit_is_due(self) -> None:
        self.is_active = True

    def step_begins(self, step: Step) -> None:
        if self._needs_reset:
            self._reset()
        if step.is_audited:
            self._needs_reset = True
            step.observers.append(self)
            step.replay_observers.append(self)
            step.model_hooks.append(self._in_forward)
            step.loss_hooks.append(self._in_forward)
            with self.context.audits.charged(), unseen():
                self.context.listeners.tell(Listener.audit_begins)
                self._listeners.tell(Listener.step_begins, step)

    def replay_begins(self) -> None:
        for check in self._all:
            self._attempt(check, check.replay_begins)

    def enter(self, module: Module, args: tuple[Any, ...]) -> None: ...

    def leave(self, module: Module, kwargs: dict[str, Any], output: object) -> None:
        for tensor in () if module._modules else floats_in(output)[:1]:
            for check in self._all:
                self._attempt(check, check.layer_output, module, tensor)

    def before_update(self, update: Update) -> None:
        context = self.context
        deferred, context.deferred = context.deferred, []
        if deferred and update.is_sound:
            values = iter(to_host([scalar for _, scalars, _ in deferred for scalar in scalars]))
            for part, scalars, then in deferred:
                context.gaps.attempt(part, then, *[next(values) for _ in scalars])
        if update.step.is_audited and update.is_sound:
            with context.audits.charged():  # Not `unseen`, since a replay needs its modes.
                self._listeners.tell(Listener.before_update, update)
        if self._needs_reset:
            self._reset()
        self.is_active = update.step.is_audited

    def after_update(self, update: Update) -> None:
        if update.step.is_audited:
            self._needs_reset = True
            if update.is_sound:
                with unseen():
                    self._listeners.tell(Listener.after_update, update)

    def _reset(self) -> None:
        self._needs_reset = False
        for check in self._all:
            self._attempt(check, check.reset)

    def _operation(
        self, by_name: dict[str, list[Check]], name: str, args: tuple[Any, ...], kwargs: Any
    ) -> Finisher | None:
        checks = by_name.get(plain_name(name))
        if not checks or is_in_transform():
            return None
        call = FunctionCall(plain_name(name), args[::-1] if name == "__rdiv__" else args, kwargs)
        finishers = [(check, self._attempt(check, check.operation, call)) for check in checks]

        def finish(result: Any) -> None:
            for check, finisher in finishers:
                if finisher:
                    self._attempt(check, finisher, result)

        return finish

    def _attempt(self, check: Check, work: Callable[..., Any], *args: object) -> Any:
        with unseen():
            return self.context.gaps.attempt(check.part, work, *args)

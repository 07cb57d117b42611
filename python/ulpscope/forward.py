"""Follows a step from its first model call to its last `backward()`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .auditing import LAYERS, Auditing, Finisher
from .diagnose.live_tracing import LiveTracing
from .diagnose.model_call import ModelCall
from .diagnose.replay import Observer, Replayer
from .diagnose.step_trace import StepTrace
from .gaps import Gaps
from .observe.models import Models, is_compiled, is_replicating_wrapper, unwrap
from .observe.nested import floats_in
from .observe.operations import OperationWatch
from .torch_internals import (
    is_being_traced,
    is_compiled_in_place,
    next_node_number,
    without_function_modes,
)
from .unseen_updates import UnseenUpdates

# In evaluation these take a fused path, with other rounding, unless a function mode is on.
_MODE_SHY = (
    torch.nn.MultiheadAttention,
    torch.nn.TransformerEncoderLayer,
    torch.nn.TransformerEncoder,
)

_COMPILED = (
    "Activations inside a compiled module are not measured. Its loss, gradients and weights are, "
    "and a NaN is traced by running it again uncompiled."
)

_LOSS = "following the loss"
_LIVE = "tracing steps as they run"
_MAX_OPERATIONS_BETWEEN_STEPS = 20_000


class Forward:
    def __init__(
        self,
        models: Models,
        replayer: Replayer,
        gaps: Gaps,
        auditing: Auditing,
        tracing: LiveTracing,
        choose_observers: Callable[[], list[Observer]],
    ) -> None:
        self._models = models
        self._replayer = replayer
        self._gaps = gaps
        self.trace = StepTrace(replayer)
        self.scaler: Any = None  # the one that scaled this step's loss
        self.compiled: weakref.WeakSet[Module] = weakref.WeakSet()
        # Told when a model is called, and when backward begins and returns.
        self.on_call: Callable[[], None] = lambda: None
        self.on_backward: Callable[[], None] = lambda: None
        self.on_backward_end: Callable[[], None] = lambda: None
        self._auditing = auditing
        self._tracing = tracing
        self.keeps_inputs = False  # whatever their size, since an editor may stop on this step
        self._choose_observers = choose_observers
        self._observers: list[Observer] = []
        self._looks_inside = self._is_audited = False  # of the call in progress
        self._operations_between_steps = 0
        self.is_between_steps = True
        self._open: list[Module] = []
        # The model being called, when nothing listens to its layers. The hooks pass over those.
        self.unheard: Module | None = None
        self._call: ModelCall | None = None
        self._first_node = 0
        self._shy_depth: int | None = None
        self._in_loss_code = False
        self._scaled: weakref.ref[Tensor] | None = None
        self._unscaled: Tensor | None = None
        self._declared: tuple[Tensor, int] | None = None
        self._scalings: set[int] = set()  # since the last backward, by the node that each made
        self._updates = UnseenUpdates(gaps)
        self._loss_watch = OperationWatch(self._loss_operation)
        self._audit_watch = OperationWatch(self._audit_operation)
        self._between_watch = OperationWatch(self._operation_between_steps)

    @property
    def is_inside_model(self) -> bool:
        return bool(self._open)

    @property
    def call(self) -> ModelCall | None:
        """The model call in progress."""
        return self._call

    def enter(self, module: Module, args: tuple[Any, ...]) -> None:
        if not self._open and not self._enter_model(module, args):
            return
        self._open.append(module)
        if is_compiled(module):
            self.compiled.add(unwrap(module))
            self._gaps.report("compiled", _COMPILED)
        if self._call and self._call.grad_enabled:
            if self._shy_depth is None and _is_mode_shy(module):
                self._shy_depth = len(self._open)
                self._audit_watch.stop()
            self._tell(lambda observer: observer.enter(unwrap(module), args), module)

    def leave(self, module: Module, kwargs: dict[str, Any], output: object) -> None:
        if not self._open or self._open[-1] is not module:
            return
        if self._call and self._call.grad_enabled:
            self._tell(lambda observer: observer.leave(unwrap(module), kwargs, output), module)
        if self._shy_depth == len(self._open):
            self._shy_depth = None
            if self._looks_inside:
                self._audit_watch.start()
        self._open.pop()
        if not self._open:
            self.unheard = None
            self._leave_model(kwargs, output)

    def scaled(self, loss: object, scaled: object, scaler: Any = None) -> None:
        """The loss is what went into the scaler, not what came out."""
        self.scaler = scaler
        self._scalings.add(next_node_number())
        if isinstance(loss, Tensor) and isinstance(scaled, Tensor) and loss.numel() == 1:
            self._scaled = weakref.ref(scaled)
            self._unscaled = loss.detach()

    def declare_loss(self, loss: Tensor, divisor: int) -> None:
        """For a framework that goes on to scale the loss in its own way."""
        self._declared = (loss.detach(), divisor)

    def before_backward(self, tensors: object) -> None:
        self.on_backward()
        self.stop_following()
        self._begin_step()
        if self._updates.backward_begins():  # as after a bad batch
            self.trace.losses.clear()
        ends = floats_in(tensors)
        self.trace.has_scaled_penalty |= len(self._scalings) > len(ends)
        self._scalings.clear()
        self.trace.backward_begins(ends)
        declared, self._declared = self._declared, None
        for tensor in ends:
            if declared:
                self.trace.add_loss(*declared)
            elif self._unscaled is not None and self._scaled and self._scaled() is tensor:
                self.trace.add_loss(self._unscaled)
            elif tensor.numel() == 1:
                self.trace.add_loss(tensor)

    def after_backward(self) -> None:
        self.on_backward_end()
        modules = (call.module for call in reversed(self.trace.calls) if call.had_backward)
        if (module := next(modules, None)) is not None:
            reached = next((p for p in module.parameters() if p.grad is not None), None)
            self._updates.backward_ended(reached)
        self._trim(keeps_newest=True)

    def stop_following(self) -> None:
        self._in_loss_code = False
        self._loss_watch.stop()
        self._audit_watch.stop()
        self._between_watch.stop()

    def follow_until_next_step(self) -> None:
        """For what a script does after the update: an EMA, or casts on the way to a checkpoint."""
        # Where the model's call cannot be seen, nothing would end it in time.
        if self.is_between_steps and self.trace.calls:
            self._operations_between_steps = 0
            self._between_watch.start()

    def stop_following_between_steps(self) -> None:
        self._between_watch.stop()

    def end_step(self) -> None:
        """The trace stays until the next step begins, since another optimizer may need it."""
        self.stop_following()
        self.is_between_steps = True
        self._open.clear()
        self._call = self._shy_depth = self.scaler = self.unheard = None
        self._updates.step_seen()
        self._scalings.clear()
        self._gaps.step_ends()
        self._observers = []
        self.trace.losses.clear()
        self.trace.clips.clear()
        self.trace.loss_code.last_scalar = None

    def _begin_step(self) -> None:
        if self.is_between_steps:
            self.is_between_steps = False
            # A GAN's generator runs before one optimizer steps, and gets its gradient after.
            awaiting = [c for c in self.trace.calls if c.grad_enabled and not c.had_backward]
            self.trace = StepTrace(self._replayer)
            self.trace.calls.extend(awaiting[-1:])
            self._tracing.step_begins()
            self._observers = self._choose_observers()

    def _trim(self, *, keeps_newest: bool) -> None:
        if not self.keeps_inputs:
            self.trace.trim(keeps_newest=keeps_newest)

    def _enter_model(self, module: Module, args: tuple[Any, ...]) -> bool:
        if is_being_traced():
            return False
        if is_replicating_wrapper(module):
            self.on_call()  # it may wait here, for the other ranks' buffers
            return False
        with without_function_modes():
            label = self._models.find(module)
        if label is None:
            return False
        self.on_call()
        self._loss_watch.stop()
        self._between_watch.stop()
        self._begin_step()
        self._trim(keeps_newest=False)
        if (gradient := self._updates.gradient) is not None:
            self.trace.micro_batch_ended(gradient)
        self.trace.loss_code.follow_gradients(floats_in(args))
        self._call = ModelCall(module, label, args, self.trace.loss_code.find)
        self._first_node = next_node_number()
        is_audited = self._auditing.is_on or self._auditing.ranges is not None
        self._is_audited = is_audited and self._call.grad_enabled and not self.trace.dropped_calls
        is_traced = self._tracing.is_on and self._call.grad_enabled and not is_compiled(module)
        if (is_audited or is_traced) and any(map(is_compiled_in_place, module.modules())):
            self._gaps.report("compiled", _COMPILED)
            self._is_audited = is_traced = False
        if is_traced:
            self._gaps.attempt(_LIVE, self._tracing.begin, self._call, module)
        self._looks_inside = self._is_audited or self._call.live is not None
        if self._looks_inside:
            self._audit_watch.start()
        elif not self._observers:
            self.unheard = module
        return True

    def _leave_model(self, kwargs: dict[str, Any], output: object) -> None:
        self._audit_watch.stop()
        call, self._call = self._call, None
        if call is None:
            return
        self.trace.loss_code.follow_gradients(floats_in(kwargs))
        call.finish(kwargs, output)
        self._gaps.attempt(_LIVE, self._tracing.end, call, output)
        if not self._gaps.is_running(_LIVE):
            call.live = None  # it has holes, in which a later operation would take the blame
        self.trace.add_call(call, self._first_node, output)
        self._in_loss_code |= call.grad_enabled and any(t.requires_grad for t in floats_in(output))
        if self._in_loss_code and not self.trace.loss_code.is_full:
            self._loss_watch.start()

    def _tell(self, tell: Callable[[Observer], None], module: Module) -> None:
        if not self._observers:
            return
        if unwrap(module) is not module and not is_compiled(module):
            return  # the module inside the wrapper speaks for itself
        with self._auditing.charged():
            for observer in self._observers:
                self._gaps.attempt(LAYERS, tell, observer)

    def _loss_operation(self, *call: Any) -> Finisher | None:
        function = self._loss_watch.function
        attempt: Callable[..., Any] = self._gaps.attempt
        follow = attempt(_LOSS, self.trace.loss_operation, function, *call)
        audit = self._audited(self._auditing.in_loss_code, call) if self._auditing.is_on else None
        return _both(follow and functools.partial(attempt, _LOSS, follow), audit)

    def _audit_operation(self, *call: Any) -> Finisher | None:
        audit = self._audited(self._auditing.in_model, call) if self._is_audited else None
        if not (self._call and self._call.live):
            return audit
        follow = self._traced(self._call.live.operation, *call)
        return _both(follow and functools.partial(self._traced, follow), audit)

    def _traced(self, work: Callable[..., Any], *args: Any) -> Any:
        with self._tracing.charged():
            return self._gaps.attempt(_LIVE, work, *args)

    def _operation_between_steps(self, *call: Any) -> Finisher | None:
        self._operations_between_steps += 1
        if self._operations_between_steps > _MAX_OPERATIONS_BETWEEN_STEPS:
            self._between_watch.stop()
        return self._audited(self._auditing.between_steps, call)

    def _audited(
        self, listener: Callable[..., list[Finisher | None]], call: tuple[Any, ...]
    ) -> Finisher | None:
        with self._auditing.charged():
            finishers = [f for f in self._gaps.attempt(LAYERS, listener, *call) or () if f]

        def finish(result: object) -> None:
            with self._auditing.charged():
                for finisher in finishers:
                    self._gaps.attempt(LAYERS, finisher, result)

        return finish if finishers else None


def _both(first: Finisher | None, second: Finisher | None) -> Finisher | None:
    if not (first and second):
        return first or second
    return lambda result: (first(result), second(result))


def _is_mode_shy(module: Module) -> bool:
    # A compiled module would be compiled a second time, for the mode.
    return is_compiled(module) or (isinstance(module, _MODE_SHY) and not module.training)

"""Follows a step from its first model call to its last `backward()`."""

from __future__ import annotations

import time
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import _symbolic_trace
from torch.nn import Module

from .diagnose.loss_code import next_node_number
from .diagnose.model_call import ModelCall
from .diagnose.replay import Observer, Replayer
from .diagnose.step_trace import StepTrace
from .gaps import Gaps
from .observe.audit import Audit
from .observe.models import Models, unwrap
from .observe.nested import floats_in
from .observe.operations import OperationWatch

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


class Forward:
    def __init__(self, models: Models, replayer: Replayer, gaps: Gaps) -> None:
        self._models = models
        self._replayer = replayer
        self._gaps = gaps
        self.trace = StepTrace(replayer)
        self.audit: Audit | None = None
        self.observers: list[Observer] = []
        self.observing_seconds = 0.0
        # Called at a step's first model call, to choose its observers.
        self.on_step_begin: Callable[[], None] = lambda: None
        self._is_between_steps = True
        self._open: list[Module] = []
        self._call: ModelCall | None = None
        self._first_node = 0
        self._shy_depth: int | None = None
        self._in_loss_code = False
        self._scaled: weakref.ref[Tensor] | None = None
        self._unscaled = torch.empty(0)
        self._sentinel: weakref.ref[Tensor] | None = None
        self._loss_watch = OperationWatch(self._loss_operation)
        self._audit_watch = OperationWatch(self._audit_operation)

    @property
    def is_inside_model(self) -> bool:
        return bool(self._open)

    def enter(self, module: Module, args: tuple[Any, ...]) -> None:
        if not self._open and not self._enter_model(module, args):
            return
        self._open.append(module)
        if _is_compiled(module):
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
            if self.audit:
                self._audit_watch.start()
        self._open.pop()
        if not self._open:
            self._leave_model(kwargs, output)

    def scaled(self, loss: object, scaled: object) -> None:
        """The loss is what went into the scaler, not what came out."""
        if isinstance(loss, Tensor) and isinstance(scaled, Tensor) and loss.numel() == 1:
            self._scaled = weakref.ref(scaled)
            self._unscaled = loss.detach()

    def before_backward(self, tensors: object) -> None:
        self.stop_following()
        self._begin_step()
        if (
            self._sentinel
            and (parameter := self._sentinel()) is not None
            and parameter.grad is None
        ):
            # The script threw the last gradients away without a step, as after a bad batch.
            self.trace.losses.clear()
        self._sentinel = None
        ends = floats_in(tensors)
        self.trace.loss_code.follow_gradients(ends)
        for tensor in ends:
            if tensor.numel() == 1:
                is_scaled = self._scaled is not None and self._scaled() is tensor
                self.trace.add_loss(self._unscaled if is_scaled else tensor)

    def after_backward(self) -> None:
        modules = (call.module for call in reversed(self.trace.calls) if call.had_backward)
        if (module := next(modules, None)) is not None:
            reached = next((p for p in module.parameters() if p.grad is not None), None)
            self._sentinel = None if reached is None else weakref.ref(reached)

    def stop_following(self) -> None:
        self._in_loss_code = False
        self._loss_watch.stop()
        self._audit_watch.stop()

    def end_step(self) -> None:
        """The trace stays until the next step begins, since another optimizer may need it."""
        self.stop_following()
        self._is_between_steps = True
        self._open.clear()
        self._call = self._shy_depth = self._sentinel = self.audit = None
        self.observers = []
        self.observing_seconds = 0.0
        self.trace.losses.clear()
        self.trace.clip_norms.clear()
        self.trace.loss_code.last_scalar = None

    def _begin_step(self) -> None:
        if self._is_between_steps:
            self._is_between_steps = False
            # A GAN's generator runs before one optimizer steps, and gets its gradient after.
            awaiting = [c for c in self.trace.calls if c.grad_enabled and not c.had_backward]
            self.trace = StepTrace(self._replayer)
            self.trace.calls.extend(awaiting[-1:])
            self.on_step_begin()

    def _enter_model(self, module: Module, args: tuple[Any, ...]) -> bool:
        if isinstance(module, torch.nn.parallel.DistributedDataParallel) or _is_being_traced():
            return False  # DDP calls the model in turn, with its inputs on the right device
        with torch._C.DisableTorchFunction():
            label = self._models.find(module)
        if label is None:
            return False
        self._loss_watch.stop()
        self._begin_step()
        self.trace.loss_code.follow_gradients(floats_in(args))
        self._call = ModelCall(module, label, args, self.trace.loss_code.find)
        self._first_node = next_node_number()
        if self.audit and self._call.grad_enabled and not self.trace.dropped_calls:
            self._audit_watch.start()
        return True

    def _leave_model(self, kwargs: dict[str, Any], output: object) -> None:
        self._audit_watch.stop()
        call, self._call = self._call, None
        if call is None:
            return
        self.trace.loss_code.follow_gradients(floats_in(kwargs))
        call.finish(kwargs, output)
        self.trace.add_call(call, self._first_node, output)
        self._in_loss_code |= call.grad_enabled and any(t.requires_grad for t in floats_in(output))
        if self._in_loss_code and not self.trace.loss_code.is_full:
            self._loss_watch.start()

    def _tell(self, tell: Callable[[Observer], None], module: Module) -> None:
        if not self.observers:
            return
        if unwrap(module) is not module and not _is_compiled(module):
            return  # the module inside the wrapper speaks for itself
        started = time.perf_counter()
        for observer in self.observers:
            self._gaps.attempt("layer measurements", tell, observer)
        self.observing_seconds += time.perf_counter() - started

    def _loss_operation(self, *call: Any) -> Callable[[Any], object] | None:
        return self._guarded("following the loss", self.trace.loss_code.operation, call)

    def _audit_operation(self, *call: Any) -> Callable[[Any], object] | None:
        if self.audit is None:
            return None
        return self._guarded("layer measurements", self.audit.operation, call)

    def _guarded(
        self, part: str, listener: Callable[..., Any], call: tuple[Any, ...]
    ) -> Callable[[Any], object] | None:
        finish = self._gaps.attempt(part, listener, *call)
        return finish and (lambda result: self._gaps.attempt(part, finish, result))


def _is_compiled(module: Module) -> bool:
    return type(module).__name__ == "OptimizedModule"


def _is_mode_shy(module: Module) -> bool:
    # A compiled module would be compiled a second time, for the mode.
    return _is_compiled(module) or (isinstance(module, _MODE_SHY) and not module.training)


def _is_being_traced() -> bool:
    return bool(
        torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
        or _symbolic_trace._is_fx_tracing_flag
        or (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())
    )

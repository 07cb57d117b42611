"""Notes what a script captures in a CUDA graph, so that each replay of it can be checked.

A replay of the graph runs no Python, but writes to the same tensors. So this keeps the models'
inputs and the losses. It reads no value, since that would end the capture with an error.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ..core.frames import Frame, Stack
from ..core.patching import Call
from ..core.torch_internals import version_of
from ..observe.measure import unseen
from ..observe.models import unwrap
from ..observe.nested import floats_in
from ..observe.operations import Finisher, OperationWatch
from ..observe.optimizers import gradients_of, parameters_of
from ..observe.source import script_stack
from ..observe.vitals import norms
from ..replay.ambient import AutocastState, accelerators, autocast_state
from ..replay.function_call import FunctionModule
from ..replay.kept_inputs import KeptInputs, may_keep
from ..replay.loss_tape import LossTape
from .context import Context

GRAPHS = "following CUDA graphs"


@dataclass(eq=False)
class CapturedCall:
    """A model's call, with the code from its outputs to the loss if that could be recorded."""

    model: weakref.ref[Module]
    label: Frame
    stack: Stack
    autocast: AutocastState
    args: KeptInputs
    kwargs: KeptInputs
    tape: LossTape | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> object:
        model = self.model()
        output = None if model is None else model(*args, **kwargs)
        if not (self.tape and self.tape.is_complete):
            return output
        return self.tape.run(dict(enumerate(floats_in(output))))


@dataclass(eq=False)
class CapturedPass:
    loss: Tensor  # without the loss scale
    scaler: Any
    call: CapturedCall | None  # the last one before it


@dataclass(eq=False)
class CapturedUpdate:
    optimizer: weakref.ref[Optimizer]
    gradients: list[tuple[int, int | None]]  # their ids and versions, as the update began
    norms: list[Tensor] = field(default_factory=list)  # where the graph goes on to zero them

    @property
    def has_lost_gradients(self) -> bool:
        return not self.norms and self.gradients != _gradient_versions(self.optimizer())


class _RecordingWatch(OperationWatch):
    runs_in_capture = True


class Capture:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._watch = _RecordingWatch(self._operation)
        self._open: tuple[Module, CapturedCall] | None = None
        self._latest: CapturedCall | None = None
        self._scaled: tuple[object, Tensor, Any] | None = None
        self._is_in_backward = False
        self.passes: list[CapturedPass] = []
        self.updates: list[CapturedUpdate] = []

    def enter(
        self, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None
    ) -> None:
        if self._open or self._is_in_backward or not torch.is_grad_enabled():
            return
        model = unwrap(module)
        is_function = isinstance(model, FunctionModule)
        label = Frame("a compiled function") if is_function else self._context.models.label(model)
        if label:
            self._watch.stop()
            inputs = KeptInputs(args, _untraced), KeptInputs(kwargs or {}, _untraced)
            autocast = autocast_state(accelerators())
            call = CapturedCall(weakref.ref(model), label, script_stack(), autocast, *inputs)
            self._open = module, call

    def leave(self, module: Module, kwargs: dict[str, Any], output: object) -> None:
        if not self._open or self._open[0] is not module:
            return
        call, self._open = self._open[1], None
        call.kwargs = KeptInputs(kwargs, _untraced)
        if trained := {at: it for at, it in enumerate(floats_in(output)) if it.grad_fn is not None}:
            call.tape, self._latest = LossTape(trained, is_needed=True), call
            held = call.args.held + call.kwargs.held
            earlier = [it.call for it in self.passes if it.call]
            kept = held + [it for other in earlier for it in other.args.held + other.kwargs.held]
            if not may_keep(sum(it.bytes for it in kept), next(iter(trained.values())).device):
                for argument in held:
                    argument.release()
        if self._latest:
            self._watch.start()

    def scaled(self, loss: object, scaled: object, scaler: Any) -> None:
        if isinstance(loss, Tensor):
            self._scaled = scaled, loss, scaler

    @contextlib.contextmanager
    def backward(self, tensors: object) -> Iterator[None]:
        """Surrounds a backward pass, in which checkpointed layers are called again."""
        was_inside, self._is_in_backward = self._is_in_backward, True
        if not was_inside:
            self._context.gaps.attempt(GRAPHS, self._add_pass, tensors)
        try:
            yield
        finally:
            self._is_in_backward = was_inside

    def update_begins(self, optimizer: Optimizer) -> None:
        self._watch.stop()
        self.updates.append(CapturedUpdate(weakref.ref(optimizer), _gradient_versions(optimizer)))

    def gradients_zeroed(self) -> None:
        """Adds the gradients' norm to the graph, since they will be gone when it has run."""
        for update in self.updates if self.passes else ():
            if not update.norms and (optimizer := update.optimizer()):
                update.norms = norms(gradients_of(parameters_of(optimizer)))

    def end(self) -> None:
        self._watch.stop()
        self._open = self._latest = self._scaled = None

    def _add_pass(self, tensors: object) -> None:
        if self._open and isinstance(self._open[0], FunctionModule):  # It calls backward itself.
            self._latest, self._open = self._open[1], None
        self._watch.stop()
        ends, call, self._latest = floats_in(tensors), self._latest, None
        if call and call.tape:
            call.tape.backward_begins(ends)
        scaled, self._scaled = self._scaled, None
        with unseen():
            for end in ends:
                loss, scaler = scaled[1:] if scaled and scaled[0] is end else (end, None)
                if loss.numel() == 1:
                    self.passes.append(CapturedPass(loss.detach(), scaler, call))

    def _operation(self, name: str, args: tuple[Any, ...], kwargs: Any) -> Finisher | None:
        if name == "backward" or not (self._latest and (tape := self._latest.tape)):
            return None
        stack = script_stack()
        function = _called_from(stack, self._watch.function)
        attempt = self._context.gaps.attempt
        return lambda result: attempt(GRAPHS, tape.record, function, args, kwargs, result, stack)


def _called_from(stack: Stack, function: Call) -> Call:
    """Returns a function that calls this one from the script's line, where a trace will see it."""
    if not (stack and stack[0].file and stack[0].line):
        return function
    code = _CALLER.__code__.replace(
        co_filename=stack[0].file, co_firstlineno=stack[0].line, co_name=stack[0].name
    )
    return functools.partial(FunctionType(code, {}), function)


_CALLER = lambda function, /, *args, **kwargs: function(*args, **kwargs)  # noqa: E731


def _gradient_versions(optimizer: Optimizer | None) -> list[tuple[int, int | None]]:
    gradients = gradients_of(parameters_of(optimizer)) if optimizer else []
    return [(id(it), version_of(it)) for it in gradients]


def _untraced(_: Tensor) -> None:
    return None

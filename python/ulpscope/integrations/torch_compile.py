"""Follows compiled code, inside which no hook runs: a model, a loss, or a whole training step."""

import sys
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from ..core.frames import Frame
from ..core.torch_internals import next_node_number
from ..observe import compiled as compiled_code
from ..observe.compiled import Compiled
from ..observe.measure import unseen
from ..observe.nested import floats_in
from ..replay.function_call import FunctionCall, FunctionModule
from ..replay.loss_tape import nodes_behind
from ..step.guard import CALLS
from ..step.listener import Listener
from .integration import Integration, Probe
from .torch_modules import TorchModules
from .torch_optim import TorchOptimizers


@dataclass
class _Open:
    """A compiled call that the script made outside any model."""

    compiled: Compiled
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    module: Module | None = None  # if it is followed as that module's call
    start: FunctionCall | None = None  # otherwise: the state in which it began
    passes: int = 0  # of backward, inside it


@dataclass
class _Known:
    modules: list[FunctionModule] = field(default_factory=list)  # one for each backward pass
    calls: int = 0


class TorchCompile(Integration):
    part = "following compiled code"
    starts_active = False

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self._known: weakref.WeakKeyDictionary[Compiled, _Known] = weakref.WeakKeyDictionary()
        self._open: _Open | None = None
        self._has_run = False

    def install(self) -> None:
        hooks = [*TorchModules.hooks(), *TorchOptimizers.hooks()]
        self.when_imported(
            compiled_code.WRAPPERS, lambda it: compiled_code.install(it, self, hooks)
        )

    def call_begins(self, compiled: Compiled, args: Any, kwargs: Any) -> bool:
        if not self._has_run:
            self._has_run = True
            tell = self.context.listeners.tell
            self.guard.run_on_any_thread(self.part, tell, Listener.first_compiled_call)
        if call := self.context.step.open_call:
            if not call.is_compiled and compiled.is_call_of(call.module):
                call.whole = weakref.ref(compiled)
            call.is_compiled = True
            return False
        if self._open or self.steps.forward.outermost is not None:
            return False
        if self.guard.capture:
            self.guard.run_in_capture(self._begin_in_capture, _Open(compiled, args, kwargs))
        elif torch.is_grad_enabled() or compiled.module is not None:
            self.guard.run(self.part, self._begin, _Open(compiled, args, kwargs))
        return self._open is not None

    def call_returned(self, output: object) -> None:
        call, self._open, self.steps.backward.on_begin = self._open, None, None
        if call and call.module is not None and (capture := self.guard.capture):
            self.guard.run_in_capture(capture.leave, call.module, call.kwargs, output)
        elif call and call.module is not None:
            self.guard.run(CALLS, self.steps.forward.leave, call.module, call.kwargs, output)
        elif call and call.start:
            self.steps.forward.is_hidden = False
            if not call.passes:
                self.guard.run(self.part, self._add, call, output)

    def _begin(self, call: _Open) -> None:
        context, compiled = self.context, call.compiled
        if (module := compiled.module) is not None and context.models.find(module):
            self.steps.forward.enter(module, call.args)
            if entered := context.step.open_call:
                entered.is_compiled = entered.is_wrapped = True  # Its own hooks run inside.
            call.module, self._open = module, call
        elif torch.is_grad_enabled():
            known = self._known.setdefault(compiled, _Known())
            known.calls += 1
            module = self._module_for(compiled, 0)
            layers = context.models.layers_in(module, refresh=known.calls.bit_count() == 1)
            label = Frame(getattr(compiled.function, "__name__", "a compiled function"))
            loss_code = context.step.trace.loss_code
            find = (lambda _: None) if context.step.is_over else loss_code.values.find
            with unseen():
                call.start = FunctionCall(module, label, layers, call.args, find)
            call.start.is_compiled = True
            self._open, self.steps.backward.on_begin = call, self._backward_begins
            # A layer that runs uncompiled in there is no call of a model by the script.
            self.steps.forward.is_hidden = True

    def _begin_in_capture(self, call: _Open) -> None:
        """Takes the function for a model, if the steps before the capture showed it to call one."""
        known, module = self._known.get(call.compiled), call.compiled.module
        if module is None and known and known.modules[0]._modules:
            module = known.modules[0]
        if module is not None and self.guard.capture:
            self.guard.capture.enter(module, call.args, call.kwargs)
            call.module, self._open = module, call

    def _backward_begins(self, tensors: object) -> None:
        if call := self._open:
            # Compiled autograd would trace the hook that keeps the gradient.
            autograd = sys.modules.get("torch._dynamo.compiled_autograd")
            if not getattr(autograd, "compiled_autograd_enabled", False):
                self.context.gaps.attempt(self.part, self._add, call, tensors)
            call.passes += 1

    def _add(self, opened: _Open, output: object) -> None:
        """Adds what the function has computed so far to the step, if that can be trained on."""
        start, compiled, context = opened.start, opened.compiled, self.context
        with unseen():
            outputs = floats_in(output)
            if start is None or not any(it.grad_fn is not None for it in outputs):
                return
            module = self._module_for(compiled, opened.passes)
            # The search walks through every weight, so it is made on ever fewer calls.
            is_unknown = context.step.is_over and not module._modules
            if is_unknown or self._known[compiled].calls.bit_count() == 1:
                self._find_models(module, opened, nodes_behind(outputs, start.first_node))
        call = start.of(module, compiled)
        start.first_node = next_node_number()
        if module._modules:
            self.steps.forward.add_unseen_call(call, opened.args, opened.kwargs, output)
        elif not context.step.is_over:
            context.step.trace.add_loss_call(call, opened.args, opened.kwargs, outputs)

    def _module_for(self, compiled: Compiled, passes: int) -> FunctionModule:
        modules = self._known[compiled].modules
        while len(modules) <= passes:
            modules.append(FunctionModule(weakref.ref(compiled), len(modules)))
        return modules[passes]

    def _find_models(self, module: FunctionModule, call: _Open, nodes: set[Any]) -> None:
        """Gives the module the models whose weights these autograd nodes lead to."""
        leaves = (getattr(node, "variable", None) for node in nodes)
        weights = [it for it in leaves if it is not None]
        models, used = self.context.models, set(map(id, weights))
        if not used <= set(map(id, module.parameters())):
            models.find_owners(weights)
            # A model of one layer has no parent, by which it would be known.
            scope = getattr(call.compiled.function, "__globals__", {})
            for it in [*call.args, *call.kwargs.values(), *scope.values()]:
                if issubclass(type(it), Module) and not used.isdisjoint(map(id, it.parameters())):
                    models.find(it)
            owners = (model for _, model in models.items())
            module.adopt(it for it in owners if not used.isdisjoint(map(id, it.parameters())))

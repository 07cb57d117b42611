"""Replaces a module's tensors and hook tables with substitutes for the length of a replay."""

import contextlib
import copy
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ..observe.measure import unseen
from .model_call import ModelCall

# What torch itself keeps in every module: parameters, buffers, children and hooks.
_TABLES = [name for name, value in vars(Module()).items() if isinstance(value, dict | set)]


class StandIns:
    def __init__(self, call: ModelCall, dtype: torch.dtype | None) -> None:
        """With `dtype`, floating-point weights and buffers are cast to it."""
        self._call = call
        self._dtype = dtype
        self._has_switched = call.module is not None and call.module.training != call.was_training
        self._parameters: dict[int, Parameter] = {}
        self._layers: set[int] = set()
        self.restorers = contextlib.ExitStack()
        self.made: dict[int, Tensor] = {}  # by their own id

    def isolate(self, module: Module) -> list[Module]:
        """Gives each layer a copy of its `__dict__`, once. Returns the layers that were new."""
        if id(module) in self._layers:
            return []
        layers = [layer for layer in module.modules() if id(layer) not in self._layers]
        for layer in layers:
            self._layers.add(id(layer))
            state = dict(vars(layer))
            if not isinstance(layer, torch.jit.ScriptModule):
                state.update({name: _copied(state[name]) for name in _TABLES if name in state})
                self._rewind(state, layer)
            self.restorers.callback(object.__setattr__, layer, "__dict__", vars(layer))
            object.__setattr__(layer, "__dict__", state)
        return layers

    def _rewind(self, state: dict[str, Any], layer: Module) -> None:
        """Puts the layer's state from before the call into a copy of its attributes."""
        earlier = self._call.attributes.get(id(layer), {})
        # FSDP1 sets its weights as attributes on each call, and they would hide the gathered ones.
        state.update({name: it for name, it in earlier.items() if name not in layer._parameters})
        mode = self._call.was_training if self._has_switched else layer.training
        state["training"] = self._call.modes.get(id(layer), mode)
        for name, parameter in layer._parameters.items():
            if type(parameter) is Parameter:
                state["_parameters"][name] = self._stand_in(parameter)
        for name, buffer in layer._buffers.items():
            if buffer is not None:
                before = self._call.buffers.get((id(layer), name))
                with unseen(buffer):
                    substitute = self._cast(buffer.data if before is None else before.clone())
                state["_buffers"][name] = self.made[id(substitute)] = substitute
        for name, value in state.items():
            # As in `self.total += loss`, which would tie the real tensor to the replay's graph.
            if type(value) is Tensor and value.grad_fn is not None:
                with unseen():
                    state[name] = substitute = value.data
                self.made[id(substitute)] = substitute
            elif type(value) is list and value and type(value[0]) is Parameter:
                state[name] = list(value)  # an RNN refreshes its list of weights in place

    def _stand_in(self, parameter: Parameter) -> Parameter:
        """Returns a new leaf on the parameter's memory, without its gradient and hooks."""
        if id(parameter) not in self._parameters:
            with unseen():
                substitute = Parameter(self._cast(parameter.data), parameter.requires_grad)
            vars(substitute).update(vars(parameter))
            self._parameters[id(parameter)] = self.made[id(substitute)] = substitute
        return self._parameters[id(parameter)]

    def _cast(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._dtype) if self._dtype and tensor.is_floating_point() else tensor


def _copied(table: Any) -> Any:
    """Each layer has a dozen tables, and `copy.copy` is slow for an `OrderedDict`."""
    return table.copy() if type(table) in (dict, set, OrderedDict) else copy.copy(table)

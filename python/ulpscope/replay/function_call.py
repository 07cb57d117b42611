"""Lets a compiled function, or what a CUDA graph holds, be replayed as a model's call is."""

from __future__ import annotations

import contextlib
import copy
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..core import frameworks
from ..core.frameworks import Framework
from ..core.patching import Call, temporarily_replaced
from ..isolation.barrier import Refused
from .kept_inputs import KeptInputs
from .model_call import ModelCall


class _ReachedBackward(BaseException):
    """Ends the function with its loss. The script's `except Exception` lets it through."""


class FunctionModule(Module):
    """Stands for a function. Its children are the models that the function was seen to train.

    It returns what the function would give to its next backward pass after `passes` of them, or
    else what the function returns.
    """

    def __init__(self, function: Callable[[], Call | None], passes: int = 0) -> None:
        """`function` is a weak reference. The models are not kept alive either."""
        super().__init__()
        vars(self)["_modules"] = weakref.WeakValueDictionary()
        self._function, self._passes = function, passes

    def adopt(self, models: Iterable[Module]) -> None:
        self._modules.update({str(id(model)): model for model in models})

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if (function := self._function()) is None:
            raise Refused("the function no longer exists")
        try:
            with _up_to_backward(self._passes):
                return function(*args, **kwargs)
        except _ReachedBackward as end:
            return end.args[0]


class FunctionCall(ModelCall):
    """The call of a `FunctionModule`, which it keeps alive with its function."""

    _owned: object = None

    def of(self, module: FunctionModule, function: Call) -> FunctionCall:
        """Returns a call that begins as this one does, for one of the function's passes."""
        call = copy.copy(self)
        call.assign(module, function)
        return call

    def assign(self, module: FunctionModule, function: Call) -> None:
        self._module, self._owned = weakref.ref(module), (module, function)
        self.gradients, self._gradient_bytes, self.unkept_gradients = {}, {}, set()
        self.is_wrapped = True
        if (weight := next(module.parameters(), None)) is not None:
            self.device = weight.device

    def set_inputs(self, args: KeptInputs, kwargs: KeptInputs) -> None:
        """Takes the inputs of a CUDA graph, which the script writes anew before each replay."""
        self._args, self._kwargs = args.as_of_now(), kwargs.as_of_now()


@contextlib.contextmanager
def _up_to_backward(passes: int) -> Iterator[None]:
    """Keeps a training step's code from everything but its forward passes."""
    seen = itertools.count()

    def backward(tensors: object, *_args: object, **_kwargs: object) -> None:
        if next(seen) == passes:
            raise _ReachedBackward(tensors)

    with (
        temporarily_replaced(torch.autograd, "backward", backward),
        temporarily_replaced(Optimizer, "zero_grad", lambda *_args, **_kwargs: None),
        # Its reducer would wait for gradients that never come.
        temporarily_replaced(DistributedDataParallel, "forward", _without_reducer),
        register_optimizer_step_pre_hook(_refuse_update),
        register_module_forward_pre_hook(_refuse_shards),
    ):
        yield


def _without_reducer(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    return wrapper.module(*args, **kwargs)


def _refuse_update(*_: object) -> NoReturn:
    raise Refused("the compiled function had updated weights before that pass")


def _refuse_shards(module: Module, _args: object) -> None:
    if frameworks.ask(Framework.is_sharded, module):
        raise Refused("the model is sharded across ranks")

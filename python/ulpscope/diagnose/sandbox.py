"""Lets a model run again and leave no trace: not in weights, gradients, buffers or RNG."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.nn import Module, Parameter

from ..observe.measure import unseen
from ..observe.nested import tensors_in
from ..ranks.unsharded import whole
from ..torch_internals import REPLAYS, TorchDispatchMode
from .ambient import RandomState
from .model_call import ModelCall
from .provenance import ByStorage, shares_memory
from .scratch import Scratch

_SHARDED = {"FSDPModule", "FullyShardedDataParallel"}


class CannotReplay(Exception):
    """The message completes "The step could not be replayed, because ..."."""


@contextlib.contextmanager
def sandbox(
    call: ModelCall, part: Module | None = None, dtype: torch.dtype | None = None
) -> Iterator[Module]:
    """Gives the model, or a part of it, as it was before `call`; in `dtype` if one is given."""
    module = call.module if part is None else part
    if REPLAYS.missing:
        raise CannotReplay(f"this version of torch lacks {REPLAYS.missing[0]}")
    if module is None:
        raise CannotReplay("the model no longer exists")
    with contextlib.ExitStack() as undo:
        undo.enter_context(whole(module))
        # Up front, since their hooks change state before they reach a collective.
        if is_sharded(module):
            raise CannotReplay("the model is sharded across ranks")
        undo.callback(RandomState(call.device).restore)
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        undo.enter_context(torch.autograd.set_detect_anomaly(False))
        if "torch._dynamo" in sys.modules:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        undo.enter_context(_without_reentrant_checkpoints())
        stand_ins: dict[int, Tensor] = {}
        scratch = Scratch()
        for layer in list(module.modules()):
            # Counters, caches and hooks change in this copy, and are dropped with it.
            state = scratch.attributes(layer)
            _rewind(state, layer, call, dtype, stand_ins)
            undo.callback(object.__setattr__, layer, "__dict__", vars(layer))
            object.__setattr__(layer, "__dict__", state)
        call.random.restore()
        guard = _Guard()
        undo.callback(guard.undo)
        with guard:
            yield module


def is_sharded(module: Module) -> bool:
    return any(
        any(cls.__name__ in _SHARDED for cls in type(layer).__mro__)
        or any(hasattr(parameter, "ds_id") for parameter in layer.parameters(recurse=False))
        for layer in module.modules()
    )


def _rewind(
    state: dict[str, Any],
    layer: Module,
    call: ModelCall,
    dtype: torch.dtype | None,
    stand_ins: dict[int, Tensor],
) -> None:
    """Puts the layer's mode and tensors from before the call into a copy of its attributes."""
    if isinstance(layer, torch.jit.ScriptModule):
        return
    state["training"] = call.training.get(id(layer), layer.training)

    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if dtype and tensor.is_floating_point() else tensor

    for name, parameter in layer._parameters.items():
        if type(parameter) is Parameter:
            # The same memory, but a leaf of its own, without the real one's gradient hooks.
            if id(parameter) not in stand_ins:
                stand_ins[id(parameter)] = Parameter(cast(parameter.data), parameter.requires_grad)
                vars(stand_ins[id(parameter)]).update(vars(parameter))
            state["_parameters"][name] = stand_ins[id(parameter)]
    for name, buffer in layer._buffers.items():
        # Batch norm writes its statistics without declaring it, so the guard would miss that.
        if (before := call.buffers.get((id(layer), name))) is not None:
            state["_buffers"][name] = cast(before.clone())
        elif buffer is not None:
            state["_buffers"][name] = cast(buffer.clone() if buffer.dim() == 1 else buffer.data)


@contextlib.contextmanager
def _without_reentrant_checkpoints() -> Iterator[None]:
    """The reentrant kind works only with `backward()`, which would write real gradients."""

    def apply(function: Callable[..., Any], preserve_rng: bool, *args: Any) -> Any:
        return torch.utils.checkpoint.checkpoint(
            function, *args, use_reentrant=False, preserve_rng_state=preserve_rng
        )

    reentrant: Any = torch.utils.checkpoint.CheckpointFunction
    reentrant.apply = staticmethod(apply)
    try:
        yield
    finally:
        del reentrant.apply


def written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    return [
        tensor
        for index, argument in enumerate(func._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
        for tensor in tensors_in(args[index] if index < len(args) else kwargs.get(argument.name))
    ]


class _Guard(TorchDispatchMode):
    """Refuses collectives, and can undo writes to any tensor or generator from outside."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._scratch: ByStorage[bool] = ByStorage()
        self._restorers: list[Callable[[], object]] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if "c10d" in func.namespace:
            raise CannotReplay("the model talks to other ranks")
        for tensor in written_by(func, args, kwargs):
            if not self._scratch.get(tensor):
                self._keep(tensor)
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, torch.Generator):
                self._keep_generator(argument)
        result = func(*args, **kwargs)
        operands = list(tensors_in((args, kwargs)))
        for tensor in tensors_in(result):
            if not shares_memory(tensor, operands):
                self._scratch[tensor] = True
        return result

    def _keep(self, tensor: Tensor) -> None:
        target, before = tensor.data, tensor.clone()

        def restore() -> None:
            with unseen(target):
                target.copy_(before)

        self._restorers.append(restore)

    def _keep_generator(self, generator: torch.Generator) -> None:
        state = generator.get_state()
        self._restorers.append(lambda: generator.set_state(state))

    def undo(self) -> None:
        with torch.no_grad():
            for restore in reversed(self._restorers):
                restore()

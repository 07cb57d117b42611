"""Runs chosen layers in a wider dtype: in a what-if, or in training on the user's command.

The hooks are global, and are registered only while some layer is promoted. They also apply to
replays, and to checkpointed blocks that backward recomputes.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as modules
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from ..core.torch_internals import (
    PROMOTIONS,
    current_backward_id,
    get_eval_frame_callback,
    tree_map_only,
)
from ..link.refusal import Refusal
from ..observe.nested import floats_in
from ..observe.operations import OperationWatch, autocast_dtype

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}

_FLOAT8 = {torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz}
_NARROWER = {
    torch.float32: {torch.float16, torch.bfloat16, *_FLOAT8},
    torch.bfloat16: {torch.float16, *_FLOAT8},
}
_CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16}
# These must get the tensor itself: they describe it, or give a view that may be written to.
_NOT_ARITHMETIC = {
    *("__get__", "__set__", "__len__", "size", "dim", "numel", "stride", "element_size"),
    *("data_ptr", "untyped_storage", "is_contiguous", "is_floating_point"),
    *("__getitem__", "view", "view_as", "narrow", "select", "unbind", "split", "chunk"),
    *("t", "transpose", "permute", "squeeze", "unsqueeze"),
    *("detach", "register_hook", "retain_grad"),
}
_IN_PLACE_OPERATORS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}
_WRITE_STATISTICS = {"batch_norm", "instance_norm"}


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    # Without autocast, the layers that follow can take only the dtype that they had before.
    casts_back: bool = True


class Promotions:
    def __init__(self) -> None:
        self._chosen = WeakIdKeyDictionary()
        self._inside = WeakIdKeyDictionary()
        self._hooks: list[RemovableHandle] = []
        self._thread = _OpenCalls()

    @property
    def chosen(self) -> dict[Module, Precision]:
        return dict(self._chosen.items())

    def set(self, chosen: Mapping[Module, Precision]) -> None:
        if chosen and PROMOTIONS.missing:
            raise Refusal("unsupported", PROMOTIONS.absence)
        self._chosen = WeakIdKeyDictionary(chosen)
        self._inside = WeakIdKeyDictionary(
            {part: precision for layer, precision in chosen.items() for part in layer.modules()}
        )
        if chosen and not self._hooks:
            registry: Any = modules  # its types do not let a hook return anything
            after = registry.register_module_forward_hook(self._leave, always_call=True)
            self._hooks = [registry.register_module_forward_pre_hook(self._enter), after]
            # First, so that every other hook sees the output that the next layer will.
            registry._global_forward_hooks.move_to_end(after.id, last=False)
        while self._hooks and not chosen:
            self._hooks.pop().remove()

    @contextlib.contextmanager
    def trying(self, more: Mapping[Module, Precision]) -> Iterator[None]:
        before = self.chosen
        self.set({**before, **more})
        try:
            yield
        finally:
            self.set(before)

    def _enter(self, module: Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if torch.compiler.is_compiling() or get_eval_frame_callback():
            return None
        precision = self._chosen.get(module)
        if precision is None and current_backward_id() != -1 and not self._thread.calls:
            precision = self._inside.get(module)  # a checkpointed block of a promoted layer
        if precision is None:
            return None
        tensors = (*floats_in(args), *module.parameters())
        narrow = next((t.dtype for t in tensors if t.dtype in _CASTS.values()), None)
        mode = _Widening(precision.dtype)
        args = tuple(mode.widen(arg) if isinstance(arg, Tensor) else arg for arg in args)
        self._thread.calls.append((module, mode, narrow))
        mode.__enter__()  # type: ignore[no-untyped-call]
        return args

    def _leave(self, module: Module, _args: object, output: object) -> object:
        if torch.compiler.is_compiling() or get_eval_frame_callback():
            return None
        calls = self._thread.calls
        if not calls or calls[-1][0] is not module:
            return None
        _, mode, narrow = calls.pop()
        mode.stop()
        precision = self._chosen.get(module)
        if precision is None or not precision.casts_back:
            return None

        def cast_back(tensor: Tensor) -> Tensor:
            if tensor.dtype != precision.dtype:
                return tensor
            if autocast := autocast_dtype(tensor.device.type):
                # Autocast takes float32 anywhere, but refuses to mix the two 16-bit dtypes.
                return tensor if tensor.dtype == autocast else tensor.float()
            return tensor.to(narrow or tensor.dtype)

        return tree_map_only(Tensor, cast_back, output)


class _OpenCalls(threading.local):
    """The promoted calls in progress. On a GPU, backward has a thread of its own."""

    def __init__(self) -> None:
        self.calls: list[tuple[Module, _Widening, torch.dtype | None]] = []


class _Widening(OperationWatch):
    """Widens each operation's operands, and overrides autocast and the code's own casts."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__(lambda *_: None)
        self._dtype = dtype

    def widen(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(self._dtype) if value.dtype in _NARROWER[self._dtype] else value
        if isinstance(value, torch.dtype):
            return self._dtype if value in _NARROWER[self._dtype] else value
        return type(value)(map(self.widen, value)) if type(value) in (list, tuple) else value

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in _NOT_ARITHMETIC:
            return func(*args, **kwargs)
        if name in _CASTS:
            return args[0].to(self.widen(_CASTS[name]))
        is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and name[-2:] != "__")
        wide = [*args[:1], *self.widen(args[1:])] if is_in_place else self.widen(args)
        named = {key: it if key == "out" else self.widen(it) for key, it in kwargs.items()}
        with self._overriding_autocast(floats_in((args, kwargs))):
            result = func(*wide, **named)
        if name in _WRITE_STATISTICS:
            for own, copy in zip(args[1:3], wide[1:3], strict=True):
                if own is not copy and not own.requires_grad:
                    own.data.copy_(copy)
        return result

    def _overriding_autocast(
        self, operands: list[Tensor]
    ) -> contextlib.AbstractContextManager[Any]:
        device = operands[0].device.type if operands else "cpu"
        if not autocast_dtype(device):
            return contextlib.nullcontext()
        # Uncached, since the cache would give back a weight in the dtype that it had outside.
        dtype = None if self._dtype == torch.float32 else self._dtype
        return torch.autocast(device, dtype, dtype is not None, cache_enabled=False)

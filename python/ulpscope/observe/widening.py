"""Runs torch functions in a wider dtype than the code asks for."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from .nested import floats_in
from .operations import OperationWatch, autocast_dtype, is_in_place

_FLOAT8 = {torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz}
_NARROWER = {
    torch.float32: {torch.float16, torch.bfloat16, *_FLOAT8},
    torch.bfloat16: {torch.float16, *_FLOAT8},
}
_CASTS = {"half": torch.float16, "bfloat16": torch.bfloat16}
# These must get the tensor itself: they describe it, or give a view that may be written to.
NOT_ARITHMETIC = {
    *("__get__", "__set__", "__len__", "size", "dim", "numel", "stride", "element_size"),
    *("data_ptr", "untyped_storage", "is_contiguous", "is_floating_point"),
    *("__getitem__", "view", "view_as", "narrow", "select", "unbind", "split", "chunk"),
    *("t", "transpose", "permute", "squeeze", "unsqueeze"),
    *("detach", "register_hook", "retain_grad"),
}
_WRITE_STATISTICS = {"batch_norm", "instance_norm"}


class Widening(OperationWatch):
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
        if name in NOT_ARITHMETIC:
            return func(*args, **kwargs)
        if name in _CASTS:
            return args[0].to(self.widen(_CASTS[name]))
        wide = [*args[:1], *self.widen(args[1:])] if is_in_place(name, {}) else self.widen(args)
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

"""Observes the torch functions that live code calls.

It is a function mode, above autograd and autocast, so the same kernels run in the same order. A
dispatch mode would not do: under one, torch takes other formulas for some operations.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..core.torch_internals import (
    FUNCTION_MODES,
    count_modes,
    function_modes,
    get_eval_frame_callback,
    is_jit_tracing,
    mode_at,
    pop_mode,
    push_mode,
    set_function_modes,
)

Finisher = Callable[[Any], object]
# Given a function's name and arguments, it returns what to call with the result, if anything.
OperationHook = Callable[[str, tuple[Any, ...], dict[str, Any]], Finisher | None]


class _Aside(threading.local):
    # While compiled code runs: the watches that come back when it returns.
    watches: "list[OperationWatch] | None" = None


ASIDE = _Aside()


class OperationWatch(TorchFunctionMode):
    on_skip: Callable[[], None] | None = None  # It hears of each call of compiled code.
    runs_in_capture = False  # of a CUDA graph, where its hook must read no value

    def __init__(self, hook: OperationHook, *, sees_attributes: bool = False) -> None:
        self._hook = hook
        self._ignored = () if sees_attributes else ("__get__", "__set__")
        self.function: Any = None  # the one that is being passed to the hook
        self.is_on = False
        self.is_installed = False  # It may be on torch's stack, even if it is muted.

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or get_eval_frame_callback() or not self.is_on:
            return func(*args, **kwargs)
        if is_being_recorded() and not self.runs_in_capture:
            return func(*args, **kwargs)
        # A traced graph calls `exp.default`.
        name = getattr(func, "__name__", "").partition(".")[0]
        self.function = func
        finish = None if name in self._ignored else self._hook(name, args, kwargs)
        result = func(*args, **kwargs)
        if finish:
            finish(args[0] if name == "__setitem__" else result)
        return result

    def start(self) -> None:
        """Installs the mode, unless an unknown mode is active, since that one may be tracing."""
        if FUNCTION_MODES.missing:
            return
        if ASIDE.watches is not None:
            ASIDE.watches.append(self)
        elif not count_modes():
            push_mode(self)
        elif not self._join_others():
            return
        self.is_on = self.is_installed = True

    def _join_others(self) -> bool:
        self.is_on = False
        stack = function_modes()
        while self in stack:  # It is there twice after a start from inside its own hook.
            stack.remove(self)
        if not all(map(_is_harmless, stack)):
            return False
        # `with torch.device(...)` ends by popping the top, and the default device the bottom.
        stack.insert(1 if stack and hasattr(stack[0], "old_device") else 0, self)
        set_function_modes(stack)
        return True

    def stop(self) -> None:
        """Removes the mode. Inside the hook it only mutes it, since torch then puts it back."""
        self.is_on = False
        count = 0 if FUNCTION_MODES.missing else count_modes()
        if count == 1 and mode_at(0) is self:
            pop_mode()
            self.is_installed = False
        elif count and self in (stack := function_modes()):
            set_function_modes([mode for mode in stack if mode is not self])
            self.is_installed = False
        elif ASIDE.watches and self in ASIDE.watches:
            self.is_installed = False


def step_aside() -> None:
    """Takes the watches off torch's stack, and keeps any from starting, until `step_back`."""
    ASIDE.watches = []
    for mode in () if FUNCTION_MODES.missing else function_modes():
        if isinstance(mode, OperationWatch):
            was_on = mode.is_on
            mode.stop()
            if was_on:
                mode.start()
            if was_on and mode.on_skip:
                mode.on_skip()


def step_back() -> None:
    watches, ASIDE.watches = ASIDE.watches, None
    for watch in reversed(watches or ()):
        if watch.is_on:
            watch.start()


def is_being_recorded() -> bool:
    """Returns whether a JIT trace or CUDA graph is recording, so the probe must not run ops."""
    return is_jit_tracing() or is_capturing_graph()


def is_capturing_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def autocast_dtype(device_type: str) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None


def _is_harmless(mode: object) -> bool:
    return isinstance(mode, OperationWatch) or type(mode).__name__ == "DeviceContext"


@functools.cache
def plain_name(name: str) -> str:
    """`__rtruediv__`, `div_` and `true_divide` are all "div"."""
    if name.startswith("__") and name[3:-2] in _BINARY and name[2] in "ri":
        name = name[3:]
    name = name.strip("_")
    return _SYNONYMS.get(name, name)


def is_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    if name.startswith("__"):
        return name == "__setitem__" or (name[2] == "i" and plain_name(name) != name.strip("_"))
    return name.endswith("_") or bool(kwargs.get("inplace")) or kwargs.get("out") is not None


CASTS = frozenset({"to", "type", "type_as", "float", "half", "bfloat16", "double"})

_BINARY = {"add", "sub", "mul", "div", "truediv", "floordiv", "mod", "pow", "matmul"}
_SYNONYMS = {
    "truediv": "div",
    "true_divide": "div",
    "divide": "div",
    "to_copy": "to",
    "safe_softmax": "softmax",
}

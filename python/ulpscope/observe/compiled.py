"""Sees each call of compiled code, and takes the probe's function modes off for its length.

torch.compile guards on the stack of function modes, so code that met one more would compile again.
It also offers no hook. So the function that its wrapper calls is replaced, inside that wrapper, by
one that the compiler passes over. What the compiler traces stays as it was.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import CellType, FunctionType, ModuleType
from typing import Any, Protocol

import torch
from torch.nn import Module

from ..core.patching import Call, follow_at_graph_breaks, on_undo, patch
from ..core.torch_internals import COMPILER, get_eval_frame_callback, set_eval_frame
from .measure import uncompiled
from .models import unwrap
from .operations import ASIDE, step_aside, step_back

WRAPPERS = "torch._dynamo.eval_frame"
# torch compiles these by itself, in a script that never asked for it.
_TORCHS_OWN = ("torch._higher_order_ops", "torch.nn.attention")


@dataclass(eq=False)
class Compiled:
    """A function that was given to torch.compile."""

    function: Call
    compiler: Call  # It compiles another function, with the same backend and options.
    is_scripts: bool

    @property
    def module(self) -> Module | None:
        """The module, if it was compiled by `module.compile()`."""
        owner = getattr(self.function, "__self__", None)
        is_call = isinstance(owner, Module) and self.function == owner._call_impl
        return owner if is_call else None

    def is_call_of(self, model: Module | None) -> bool:
        """Whether it calls this model, which a replay does without the compiler's wrapper."""
        function = self.function
        is_method = getattr(function, "__name__", None) == Module.__call__.__name__
        owner = getattr(function, "__self__" if is_method else "__wrapped__", None)
        return isinstance(owner, Module) and unwrap(owner) is model

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _call(self, *args, **kwargs)


class CallListener(Protocol):
    """Hears of compiled calls, but not of those inside another."""

    def call_begins(self, compiled: Compiled, args: Any, kwargs: Any) -> bool:
        """Returns whether it wants to hear of the call's end."""

    def call_returned(self, output: object) -> None:
        """The output is None after an exception."""


class _Listening(threading.local):
    is_replaying = False
    in_replay: CallListener | None = None
    is_inside = False  # code that would have been compiled, had this not been a replay


_THREAD = _Listening()
_LIVE: list[CallListener] = []  # A forked worker adds its own to that of its parent.


def can_step_aside() -> bool:
    wrappers = sys.modules.get(WRAPPERS)
    return wrappers is None or (
        hasattr(wrappers, "_TorchDynamoContext") and hasattr(wrappers, "skip_code")
    )


def is_replaying() -> bool:
    return _THREAD.is_replaying


def install(wrappers: ModuleType, listener: CallListener, hooks: list[Call]) -> None:
    """Follows the calls of all compiled functions. The compiler is told to pass over `hooks`."""
    if COMPILER.missing or not can_step_aside():
        return
    patch(wrappers._TorchDynamoContext, "__call__", _wrap)
    # All patches share the code of this one.
    for function in (wrappers._TorchDynamoContext.__call__, _call, _outside, uncompiled, *hooks):
        wrappers.skip_code(function.__code__)
    if isinstance(get_eval_frame_callback, FunctionType):
        wrappers.skip_code(get_eval_frame_callback.__code__)
    follow_at_graph_breaks(get_eval_frame_callback, _outside)
    _LIVE.append(listener)
    on_undo(_LIVE.clear)
    # A script may compile before it calls `watch`. The search takes a moment, so it needs a reason.
    if any(getattr(wrappers, "cached_backends", {0: True}).values()):
        for wrapper in gc.get_referrers(vars(wrappers)):
            _replace_function(wrapper)


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Runs compiled code uncompiled, under any function modes. A replay does so."""
    before = ASIDE.watches, _THREAD.is_replaying
    ASIDE.watches, _THREAD.is_replaying = None, True
    try:
        with contextlib.ExitStack() as stance:
            if WRAPPERS in sys.modules:
                stance.enter_context(torch.compiler.set_stance("force_eager"))
            yield
    finally:
        ASIDE.watches, _THREAD.is_replaying = before


@contextlib.contextmanager
def telling(listener: CallListener) -> Iterator[None]:
    """Tells the listener which parts of a replay were compiled in the step itself."""
    _THREAD.in_replay = listener
    try:
        yield
    finally:
        _THREAD.in_replay = None


def _outside(work: Call, original: Call, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a patch at a graph break, with the compiler on only for the function that it wraps."""
    compiler = set_eval_frame(None)
    try:
        inner = functools.update_wrapper(functools.partial(_inside, compiler, original), original)
        return work(inner, *args, **kwargs)
    finally:
        set_eval_frame(compiler)


def _inside(compiler: object, function: Call, /, *args: Any, **kwargs: Any) -> Any:
    set_eval_frame(compiler)
    try:
        return function(*args, **kwargs)
    finally:
        set_eval_frame(None)


def _wrap(original: Call, *args: Any, **kwargs: Any) -> Any:
    wrapper = original(*args, **kwargs)
    _replace_function(wrapper)
    return wrapper


def _replace_function(wrapper: object) -> None:
    if type(wrapper) is not FunctionType:
        return
    cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True))
    if not {"fn", "self", "callback"} <= cells.keys():
        return
    function, compiler = cells["fn"].cell_contents, cells["self"].cell_contents
    is_replaced = isinstance(function, functools.partial) and function.func is _call
    if not (is_replaced or getattr(compiler, "export", False)):
        is_scripts = not str(getattr(function, "__module__", "")).startswith(_TORCHS_OWN)
        compiled = Compiled(function, compiler, is_scripts)
        # Such as `aot_compile`, which shares the variable and needs the function itself.
        for name, sibling in list(vars(wrapper).items()):
            if type(sibling) is FunctionType:
                setattr(wrapper, name, _with_own_copy(sibling, cells["fn"]))
        cells["fn"].cell_contents = functools.partial(_call, compiled)


def _with_own_copy(function: FunctionType, cell: CellType) -> FunctionType:
    closure = function.__closure__ or ()
    if not any(it is cell for it in closure):
        return function
    own = tuple(CellType(cell.cell_contents) if it is cell else it for it in closure)
    return FunctionType(function.__code__, function.__globals__, None, function.__defaults__, own)


def _call(compiled: Compiled, /, *args: Any, **kwargs: Any) -> Any:
    # Until this is undone, any Python function that is called would be compiled.
    compiler = set_eval_frame(None)
    is_outermost = compiler is not None and ASIDE.watches is None
    listener = output = None
    try:
        if is_outermost:
            listener = _tell(_LIVE[-1] if _LIVE else None, compiled, args, kwargs)
            step_aside()
        elif _THREAD.in_replay and not _THREAD.is_inside:
            listener = _tell(_THREAD.in_replay, compiled, args, kwargs)
            _THREAD.is_inside = listener is not None
        set_eval_frame(compiler)
        output = compiled.function(*args, **kwargs)
        return output
    finally:
        set_eval_frame(None)
        if is_outermost:
            step_back()
        if listener:
            _THREAD.is_inside = False
            listener.call_returned(output)
        set_eval_frame(compiler)


def _tell(
    listener: CallListener | None, compiled: Compiled, args: Any, kwargs: Any
) -> CallListener | None:
    is_wanted = listener and compiled.is_scripts and listener.call_begins(compiled, args, kwargs)
    return listener if is_wanted else None

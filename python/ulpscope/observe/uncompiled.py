"""A function mode that steps aside while compiled code runs.

torch.compile guards on the stack of function modes, so code that met one more would compile again.
"""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..core.imports import when_imported
from ..core.torch_internals import function_modes, set_eval_frame
from .operations import OperationHook, OperationWatch

_COMPILER = "torch._dynamo.eval_frame"
# A compiled function calls this as it begins and as it ends.
_SWITCH = "_maybe_set_eval_frame"
_MAX_EVENTS = 10_000


def can_step_aside() -> bool:
    compiler = sys.modules.get(_COMPILER)
    return compiler is None or (hasattr(compiler, _SWITCH) and hasattr(compiler, "skip_code"))


class UncompiledWatch(OperationWatch):
    def __init__(self, hook: OperationHook, on_skip: Callable[[], None] = lambda: None) -> None:
        """`on_skip` hears of each call of compiled code."""
        super().__init__(hook)
        self._on_skip = on_skip
        self._resumes_after: FrameType | None = None

    def start(self) -> None:
        _SWITCHING.add(self)
        self._resumes_after = _compiled_caller()
        if self._resumes_after is None:
            super().start()
        else:
            self.is_installed = True

    def stop(self) -> None:
        _SWITCHING.discard(self)
        if self._resumes_after is not None:
            self._resumes_after, self.is_installed = None, False
        super().stop()

    def stop_from_hook(self) -> None:
        """Mutes the mode now, and removes it at the script's next call or return.

        Torch takes a mode off its stack while the hook runs, and puts it back afterwards.
        """
        self.stop()
        events = itertools.count()

        def remove(*_: object) -> None:
            if not self.is_on:
                self.stop()
            if self.is_on or not self.is_installed or next(events) > _MAX_EVENTS:
                sys.setprofile(None)

        if sys.getprofile() is None:
            sys.setprofile(remove)

    def switched(self, caller: FrameType, is_compiled: bool) -> None:
        if caller is self._resumes_after:
            self._resumes_after = None
            super().start()
        elif is_compiled and self.is_on and self in function_modes():
            self._resumes_after = caller
            super().stop()
            self.is_installed = True  # It comes back unless its owner stops it.
            self._on_skip()


class _Switching:
    """Replaces the compiler's switch only while a watch is on, so ordinary steps pay nothing."""

    def __init__(self) -> None:
        self._watches: list[UncompiledWatch] = []
        self._original: Any = None
        self._is_waiting = False

    def add(self, watch: UncompiledWatch) -> None:
        if watch not in self._watches:
            self._watches.append(watch)
        if not self._is_waiting or _COMPILER in sys.modules:
            self._is_waiting = True
            when_imported(_COMPILER, self._install)

    def discard(self, watch: UncompiledWatch) -> None:
        self._watches = [it for it in self._watches if it is not watch]
        compiler = sys.modules.get(_COMPILER)
        if not self._watches and getattr(compiler, _SWITCH, None) == self._switch:
            setattr(compiler, _SWITCH, self._original)

    def _install(self, compiler: Any) -> None:
        if can_step_aside() and self._watches and getattr(compiler, _SWITCH) != self._switch:
            self._original = getattr(compiler, _SWITCH)
            compiler.skip_code(_Switching._switch.__code__)
            setattr(compiler, _SWITCH, self._switch)

    def _switch(self, callback: object) -> object:
        current = set_eval_frame(None)
        try:
            for watch in self._watches:
                watch.switched(sys._getframe(1), callback is not None)
        finally:
            set_eval_frame(current)
        return self._original(callback)


_SWITCHING = _Switching()


def _compiled_caller() -> FrameType | None:
    """The outermost call of a compiled function that is in progress."""
    compiler = sys.modules.get(_COMPILER)
    found = None
    frame: FrameType | None = sys._getframe(1)
    while compiler and frame:
        if frame.f_globals is vars(compiler) and "callback" in frame.f_code.co_freevars:
            found = frame
        frame = frame.f_back
    return found

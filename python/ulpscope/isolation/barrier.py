"""Inspects each function of a replay just before it runs, through Python's profiling hook."""

import builtins
import contextlib
import contextvars
import cProfile
import enum
import inspect
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, Protocol, TypeVar

from ..core.ignored_warnings import ignoring_warnings
from ..core.patching import temporarily_replaced
from . import native
from .bytecode import Access, access_of
from .journal import Journal
from .reach import Host, Reach
from .threads import shared_objects

T = TypeVar("T")

# From Python 3.12 on, each change of the hook rewrites the code of every running function.
_REMOVES_HOOK = sys.version_info < (3, 12)


class Refused(BaseException):
    """Ends a replay. The message completes "The step could not be replayed, because ...".

    It is no `Exception`, so that the model's own `except Exception` lets it through.
    """


class Trust(enum.Enum):
    USER = enum.auto()  # inspected
    LIBRARY = enum.auto()  # inspected
    HELPER = enum.auto()  # inspected unless the framework itself called it
    FRAMEWORK = enum.auto()  # not inspected, though what it calls may be
    RANDOM = enum.auto()  # the framework's, and reads or seeds its generator on the host
    KERNEL = enum.auto()  # launches a kernel, which writes only to tensors
    COLLECTIVE = enum.auto()  # the framework's, and talks to other processes
    REFUSED = enum.auto()  # the framework's own way to write a file


_FRAMEWORK = Trust.FRAMEWORK  # Most calls have it, and an enum's member is slow to look up.


class Framework(Host, Protocol):
    def trust_in(self, code: CodeType, module_name: object) -> Trust: ...

    def uses_host_generator(self) -> None: ...

    def collective_call(self) -> None: ...

    def native_call(self, function: Any, frame: FrameType) -> None:
        """Called before each built-in function or method that the user's code calls."""

    def kernel_call(self, frame: FrameType) -> None:
        """Called before `frame` launches a kernel, which may write to any of its tensors."""


class Barrier:
    """Undoes what a replay changes in Python, and ends it before anything that cannot be undone.

    With `force` the replay goes on regardless, and all else is still undone.
    """

    def __init__(self, framework: Framework, *, force: bool) -> None:
        self._framework = framework
        self._force = force
        self.journal = Journal()
        self.reach = Reach(self.journal, framework, self.refuse)
        self.refusal: str | None = None
        self.needs_force = False  # whether `force` would have let it go on
        self._is_paused = False
        self._hook: Any = None  # the profiling hook that a pause has removed
        self._checked: dict[int, Access] = {}  # the running frames that were inspected, by id
        self._opaque: FrameType | None = None  # nothing is inspected until this frame returns
        self._trust: dict[int, tuple[CodeType, Trust]] = {}

    def run(self, work: Callable[[], T]) -> T:
        """Runs `work` and undoes its effects. Raises a refusal even if the model caught it."""
        self.reach.shared = shared_objects(self._is_users)
        with contextlib.ExitStack() as undo:
            # The journal may save the muted functions, so it must put them back before they go.
            undo.enter_context(_muted())
            undo.callback(self.journal.undo)
            undo.enter_context(_profiling(self._event))
            result = contextvars.copy_context().run(work)
        self.check()
        return result

    def detach(self) -> None:
        """Drops the references that lead back to this object. Its outcome can still be read."""
        del self._framework, self.reach

    def refuse(self, what: str) -> None:
        if not self._force:
            self.needs_force = True
            self.refusal = self.refusal or f"its code {what}"
            self.check()

    def check(self) -> None:
        if self.refusal:
            raise Refused(self.refusal)

    def paused(self, work: Callable[..., T], *args: Any) -> T:
        """Calls the probe's own code without the hook, under which it is several times slower."""
        if self._is_paused:
            return work(*args)
        try:
            self._pause()
            return work(*args)
        finally:
            self._resume()

    def inspected(self, work: Callable[..., T], *args: Any) -> T:
        """Calls code that may be the user's, from inside `paused`."""
        try:
            self._resume()
            return work(*args)
        finally:
            self._pause()

    def _pause(self) -> None:
        self._is_paused = True
        if _REMOVES_HOOK:
            self._hook = sys.getprofile()
            sys.setprofile(None)

    def _resume(self) -> None:
        hook, self._hook, self._is_paused = self._hook, None, False
        if hook:
            sys.setprofile(hook)

    def _event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._is_paused:
            return
        if self._opaque:
            if event == "return" and frame is self._opaque:
                self._opaque = None
            return
        try:
            if event == "c_call":
                if id(frame) in self._checked:
                    self._native_call(argument, frame)
            elif event == "call":
                known = self._trust.get(id(frame.f_code))
                if known is None or known[1] is not _FRAMEWORK:
                    self._call(frame)
            elif event == "return":
                self._checked.pop(id(frame), None)
                if access := self._checked.get(id(frame.f_back)):
                    self.reach.returned(argument, access)
        except Refused:
            self._reinstall_hook(frame)
            raise
        except Exception as error:
            self.refusal = self.refusal or "its code holds an object that the probe cannot examine"
            self._reinstall_hook(frame)
            raise Refused(self.refusal) from error

    def _call(self, frame: FrameType) -> None:
        code, caller = frame.f_code, frame.f_back
        trust = self._trust_in(code, frame.f_globals)
        if trust is Trust.FRAMEWORK:
            return
        if trust is Trust.RANDOM:
            self._framework.uses_host_generator()
        elif trust is Trust.COLLECTIVE:
            self._framework.collective_call()
        elif trust is Trust.HELPER and id(caller) not in self._checked:
            if code.co_filename.startswith("<frozen importlib"):  # a lazy import of torch's
                self._opaque = frame
        elif trust is Trust.KERNEL:
            self._framework.kernel_call(caller or frame)
            self._opaque = frame
        elif trust is Trust.REFUSED:
            self.refuse(f"calls {code.co_name} in {frame.f_globals.get('__name__')}")
            self._opaque = frame
        else:
            if trust is not Trust.HELPER and code in self.reach.cached_code:
                self.refuse(f"adds to the cache of {code.co_name}")
            # A generator is called again for each item. This flag of its frame is otherwise
            # unused, and unlike a set of frames it keeps no variables alive.
            if frame.f_trace_lines:
                self.reach.enter(frame)
                frame.f_trace_lines = not code.co_flags & inspect.CO_GENERATOR
            self._checked[id(frame)] = access_of(code)

    def _native_call(self, function: Any, frame: FrameType) -> None:
        if not native.is_allowed(function):
            name = getattr(function, "__qualname__", function.__name__)
            self.refuse(f"calls {name}, which cannot be undone")
        self._framework.native_call(function, frame)

    def _trust_in(self, code: CodeType, names: dict[str, Any]) -> Trust:
        # By id, since two dataclasses with the same fields have methods with equal code.
        if (known := self._trust.get(id(code))) is None:
            known = code, self._framework.trust_in(code, names.get("__name__"))
            self._trust[id(code)] = known
        return known[1]

    def _is_users(self, code: CodeType) -> bool:
        return self._framework.trust_in(code, "") is Trust.USER

    def _reinstall_hook(self, frame: FrameType) -> None:
        """Reinstalls the profiling hook, which Python removes when it raises.

        Otherwise `finally` blocks would run uninspected. A tracing hook does it, since that is
        called first when the exception propagates.
        """
        tracer = sys.gettrace()
        frames = [(it, it.f_trace) for it in (frame, frame.f_back) if it]

        def put_back(*_: object) -> None:
            sys.settrace(tracer)
            for it, own in frames:
                it.f_trace = own
            frames.clear()
            sys.setprofile(self._event)

        for it, _ in frames:
            it.f_trace = put_back
        sys.settrace(put_back)


@contextlib.contextmanager
def _profiling(hook: Callable[[FrameType, str, Any], None]) -> Iterator[None]:
    earlier = sys.getprofile()
    if not (earlier is None or isinstance(earlier, cProfile.Profile) or inspect.isroutine(earlier)):
        raise Refused("a profiler is running, which the probe could not start again")
    sys.setprofile(hook)
    try:
        yield
    finally:
        if isinstance(earlier, cProfile.Profile):
            earlier.enable()
        else:
            sys.setprofile(earlier)


@contextlib.contextmanager
def _muted() -> Iterator[None]:
    """Drops what this thread prints, logs or warns, since the live call already did so."""
    thread = threading.get_ident()

    def on_other_threads(original: Callable[..., Any]) -> Callable[..., Any]:
        def muted(*args: Any, **kwargs: Any) -> Any:
            return None if threading.get_ident() == thread else original(*args, **kwargs)

        return muted

    with contextlib.ExitStack() as undo:
        for owner, name in ((builtins, "print"), (logging.Logger, "_log"), (warnings, "warn")):
            muted = on_other_threads(getattr(owner, name))
            undo.enter_context(temporarily_replaced(owner, name, muted))
        undo.enter_context(ignoring_warnings())  # for those that torch gives from C++
        yield

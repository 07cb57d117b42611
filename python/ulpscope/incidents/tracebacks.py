"""Makes a printed traceback read as it would without the probe.

The frames through which the probe only passed a call on are left out, with those that torch added
for the probe's modes and hooks. Frames of the probe's own work stay. Nothing here runs until an
exception is printed.
"""

import contextlib
import dis
import itertools
import linecache
import os
import re
import sys
import threading
import traceback
from collections.abc import Iterator
from types import CodeType, TracebackType
from typing import Any

from ..core.gaps import Gaps
from ..core.patching import Call, patch

_PACKAGE = __name__.partition(".")[0]
_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LAUNCH = os.path.join(_FOLDER, "launch.py")
_CALLED_NAME = re.compile(r"(?<![.\w])(\w+)\)?\(")
_MODULES = "torch.nn.modules.module"
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def install() -> None:
    """Covers threads and the `traceback` module, through which logging and workers print."""

    def summarise(
        original: Call,
        summary: object,
        /,
        exc_type: object,
        exc_value: object,
        exc_traceback: TracebackType | None,
        **kwargs: Any,
    ) -> None:
        original(summary, exc_type, exc_value, _plain(exc_traceback), **kwargs)

    def on_thread_error(original: Call, failure: Any, /) -> None:
        kind, error, trace, thread = failure
        trace = _make_plain(error, trace) if error is not None else trace
        original(type(failure)((kind, error, trace, thread)))

    patch(traceback.TracebackException, "__init__", summarise)
    patch(threading, "excepthook", on_thread_error)


def cover_excepthook() -> None:
    """Gives plain tracebacks to the hook that is now in `sys.excepthook`."""
    hook = sys.excepthook

    def on_exception(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        hook(kind, error, _make_plain(error, trace))

    sys.excepthook = on_exception


def _make_plain(error: BaseException, trace: TracebackType | None) -> TracebackType | None:
    """Replaces the tracebacks of an exception's whole chain, and returns the plain `trace`."""
    chain: list[Any] = [error]
    with contextlib.suppress(Exception):
        for link in chain:
            link.__traceback__ = _plain(link.__traceback__)
            is_group = any(it.__name__ == "BaseExceptionGroup" for it in type(link).__mro__)
            for other in (link.__cause__, link.__context__, *(link.exceptions if is_group else ())):
                if other is not None and id(other) not in map(id, chain):
                    chain.append(other)
    return _plain(trace)


def _plain(trace: TracebackType | None) -> TracebackType | None:
    """Returns a new traceback, or the same one if the probe added nothing to it."""
    try:
        entries = list(_entries(trace))
        # One that begins in the probe was caught by the probe, which prints only its own errors.
        if not entries or _is_probes(entries[0]):
            return trace
        kept = _on_fast_path(_without_passing_on(entries))
        if kept == entries:
            return trace
        plain = None
        for entry in reversed(kept):
            plain = TracebackType(plain, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
        return plain
    except Exception:  # The script's error must be printed, whatever happens here.
        return trace


def _entries(trace: TracebackType | None) -> Iterator[TracebackType]:
    while trace is not None:
        yield trace
        trace = trace.tb_next


def _without_passing_on(entries: list[TracebackType]) -> list[TracebackType]:
    kept: list[TracebackType] = []
    is_own_work = False
    for is_probes, group in itertools.groupby(entries, _is_probes):
        run = list(group)
        codes = list(map(_code, run))
        is_own_work |= is_probes and (Gaps.attempt.__code__ in codes or not _passes_on(run[-1]))
        if is_own_work or not is_probes:
            kept += run
        elif any(code.co_filename == _LAUNCH for code in codes):
            kept.clear()  # These started the probe.
        elif kept and _code(kept[-1]).co_name == "handle_torch_function":
            # A function in Python reaches a mode through this one, and the mode calls it again.
            del kept[-2:]
    return kept


def _passes_on(entry: TracebackType) -> bool:
    """Returns whether the frame was calling a function that it was given, or the script."""
    code = _code(entry)
    line = linecache.getline(code.co_filename, entry.tb_lineno)
    given = {*code.co_varnames, *code.co_freevars, "exec", "compile"}
    return "(*args, **kwargs)" in line or not given.isdisjoint(_CALLED_NAME.findall(line))


def _on_fast_path(entries: list[TracebackType]) -> list[TracebackType]:
    """Rewrites each module call that took torch's slow path only for the probe's global hooks."""
    kept: list[TracebackType] = []
    for entry in entries:
        frame, code = entry.tb_frame, _code(entry)
        is_slow = code.co_name == "inner" and frame.f_globals.get("__name__") == _MODULES
        line = linecache.getline(code.co_filename, entry.tb_lineno) if is_slow else ""
        if "forward_call(" in line and kept and not _has_scripts_hooks(entry):
            kept[-1] = _at_call_of_forward(kept[-1])
        else:
            kept.append(entry)
    return kept


def _has_scripts_hooks(entry: TracebackType) -> bool:
    module, names = entry.tb_frame.f_locals["self"], entry.tb_frame.f_globals
    hooks = [hook for table in _HOOK_TABLES for hook in names[f"_global{table}"].values()]
    owners = {str(getattr(hook, "__module__", "")).partition(".")[0] for hook in hooks}
    return owners != {_PACKAGE} or any(getattr(module, table) for table in _HOOK_TABLES)


def _at_call_of_forward(entry: TracebackType) -> TracebackType:
    """Moves an entry for `Module._call_impl` to its first call with `*args`, that of `forward`."""
    code = _code(entry)
    at = next(it.offset for it in dis.get_instructions(code) if it.opname == "CALL_FUNCTION_EX")
    line = next(line for start, end, line in code.co_lines() if start <= at < end)
    return TracebackType(None, entry.tb_frame, at, line or entry.tb_lineno)


def _code(entry: TracebackType) -> CodeType:
    return entry.tb_frame.f_code


def _is_probes(entry: TracebackType) -> bool:
    return _code(entry).co_filename.startswith(_FOLDER)

"""Gives a warning the file, line and module that it would have without the probe.

Python attributes a warning to a frame at a fixed depth, and a function mode or a patch puts frames
of its own there. Such a warning is let past the filters, and issued again for the right frame. So
nothing is done until there is a warning.
"""

import contextlib
import re
import sys
import traceback
import warnings
from collections.abc import Iterator
from inspect import CO_VARKEYWORDS
from types import FrameType
from typing import Any

from ..core.patching import Call, on_undo, patch
from .integration import Integration

_PACKAGE = __name__.partition(".")[0]
_LET_PAST = ("always", None, Warning, re.compile(rf"{_PACKAGE}\."), 0)


class PythonWarnings(Integration):
    part = "keeping the lines of warnings"

    def install(self) -> None:
        patch(warnings, "_showwarnmsg", _show)
        patch(warnings, "filterwarnings", _add_filter)
        _put_filter(0)
        on_undo(_remove_filter)


def _add_filter(original: Call, *args: Any, **kwargs: Any) -> None:
    """Keeps the filters that follow one for a module from judging the probe's frame in its place.

    The new filter stays first, since some libraries remove theirs with `filters.pop(0)`.
    """
    original(*args, **kwargs)
    first = warnings.filters[0]
    if first is not _LET_PAST and (first[3] or first[4]):
        _put_filter(1)


def _put_filter(index: int) -> None:
    # Not through `filterwarnings`, after which each warning that was shown once is shown again.
    _remove_filter()
    warnings.filters.insert(index, _LET_PAST)  # type: ignore[attr-defined]


def _remove_filter() -> None:
    with contextlib.suppress(ValueError):
        warnings.filters.remove(_LET_PAST)  # type: ignore[attr-defined]


def _show(original: Call, shown: warnings.WarningMessage) -> None:
    # The caller of this function is the patch's wrapper.
    stack = [frame for frame, _ in traceback.walk_stack(sys._getframe(2))]
    places = [(frame.f_code.co_filename, frame.f_lineno) for frame in stack]
    is_again = any(frame.f_code is _issue_for.__code__ for frame in stack)
    if is_again or (shown.filename, shown.lineno) not in places:
        original(shown)
        return
    depth = places.index((shown.filename, shown.lineno))
    named, added = stack[depth], set(_added_frames(stack))
    if named not in added and not _is_probes(named):
        original(shown)
        return
    # A filter has noted it as shown at that frame, which stands for many of the script's lines.
    registry, key = named.f_globals.get("__warningregistry__", {}), str(shown.message)
    for line in ((shown.lineno,), (0,), ()):
        registry.pop((key, shown.category, *line), None)
    plain = [frame for frame in stack if frame not in added]
    _issue_for(plain[min(depth, len(plain) - 1)] if named in added else named, shown)


def _issue_for(frame: FrameType, shown: warnings.WarningMessage) -> None:
    warnings.warn_explicit(
        shown.message,
        shown.category,
        frame.f_code.co_filename,
        frame.f_lineno,
        _PACKAGE if _is_probes(frame) else frame.f_globals.get("__name__", "<string>"),
        frame.f_globals.setdefault("__warningregistry__", {}),
        source=shown.source,
    )


def _added_frames(stack: list[FrameType]) -> Iterator[FrameType]:
    """Yields the frames through which the probe passes on a call. The stack is innermost first."""
    is_passing_on = False
    for depth, frame in enumerate(stack):
        code = frame.f_code
        if is_passing_on and code.co_name == "handle_torch_function":
            # A function in Python reaches a mode through this one, and the mode calls it again.
            yield from stack[depth : depth + 2]
        # A patch takes any arguments. Other functions call torch for the probe's own ends.
        passes_on = code.co_name == "__torch_function__" or bool(code.co_flags & CO_VARKEYWORDS)
        is_passing_on = (is_passing_on or passes_on) and _is_probes(frame)
        if is_passing_on:
            yield frame


def _is_probes(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith(f"{_PACKAGE}.")

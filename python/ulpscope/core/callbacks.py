"""The functions that the script has given to `ulpscope.on_finding`."""

import traceback
from collections.abc import Callable
from types import FunctionType

from .console import say
from .log import Json
from .redact import redact_fields

CALLBACKS: list[Callable[[Json], object]] = []

_FIELDS = (
    *("kind", "severity", "message", "fix", "step", "rank", "phase", "model", "module"),
    *("op", "file", "line", "fromRank", "trainerStep", "cause", "consequences"),
)


def add(callback: Callable[[Json], object]) -> None:
    """Adds a callback. A function that a notebook has defined again replaces its earlier self."""
    if name := _name_in_notebook(callback):
        CALLBACKS[:] = [it for it in CALLBACKS if _name_in_notebook(it) != name]
    if callback not in CALLBACKS:
        CALLBACKS.append(callback)


def _name_in_notebook(callback: object) -> str | None:
    if not isinstance(callback, FunctionType) or "get_ipython" not in callback.__globals__:
        return None
    name = callback.__qualname__
    return name if name.isidentifier() and name != "_" else None


def public_fields(finding: Json) -> Json:
    """Returns the fields of a `finding` event that callbacks and webhooks get, without secrets."""
    fields: Json = redact_fields({it: finding[it] for it in _FIELDS if finding.get(it) is not None})
    return fields


def call_back(finding: Json) -> None:
    for callback in CALLBACKS.copy():
        try:
            callback(public_fields(finding))
        except Exception as error:
            raised = "".join(traceback.format_exception_only(error)).strip()
            say(f"A callback of on_finding raised {raised}. Training goes on.")

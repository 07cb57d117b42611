"""The functions that the script has given to `ulpscope.on_finding`."""

import traceback
from collections.abc import Callable

from .console import say
from .log import Json
from .redact import redact_fields

CALLBACKS: list[Callable[[Json], object]] = []

_FIELDS = (
    *("kind", "severity", "message", "fix", "step", "rank", "phase", "model", "module"),
    *("op", "file", "line", "fromRank", "consequences"),
)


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

"""What the lowest layers need to know of the event log."""

from typing import Any, Protocol

Json = dict[str, Any]


class Log(Protocol):
    def emit(self, type: str, **fields: Any) -> int: ...

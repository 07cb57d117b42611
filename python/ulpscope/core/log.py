"""The event log's interface, for code that may not import `link/`."""

from typing import Any, Protocol

Json = dict[str, Any]


class Log(Protocol):
    def emit(self, type: str, **fields: Any) -> int: ...

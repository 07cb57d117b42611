"""What the probe does not watch, be it by design or because a part of it failed."""

from __future__ import annotations

import os
import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from .console import say
from .link.events import EventLog
from .redact import redact

P = ParamSpec("P")
R = TypeVar("R")


class Gaps:
    def __init__(self, log: EventLog) -> None:
        self._log = log
        self._reported: set[str] = set()
        self._failed: set[str] = set()
        # Raised by the script's signal handler, which may run in the middle of the probe's work.
        self.scripts_own_error: Exception | None = None

    def report(self, part: str, message: str) -> None:
        if part not in self._reported:
            self._reported.add(part)
            self._log.emit("gap", part=part, message=message)
            say(message)

    def turn_off(self, part: str, message: str) -> None:
        self._failed.add(part)
        self.report(part, message)

    def has(self, part: str) -> bool:
        return part in self._reported

    def is_off(self, part: str) -> bool:
        return part in self._failed

    def attempt(
        self, part: str, work: Callable[P, R], *args: P.args, **kwargs: P.kwargs
    ) -> R | None:
        """Does the work, unless its part has failed before. An error turns the part off."""
        if part in self._failed:
            return None
        try:
            return work(*args, **kwargs)
        except Exception as error:
            if error is self.scripts_own_error:
                raise
            self.turn_off(
                part, f"The probe turned off {part} after {_brief(error)}. Training goes on."
            )
            if os.environ.get("ULPSCOPE_DEBUG", "0") not in ("", "0"):
                say(traceback.format_exc())
            return None


def _brief(error: Exception) -> str:
    where = traceback.extract_tb(error.__traceback__)[-1]
    return f"{describe(error)} at {os.path.basename(where.filename)}:{where.lineno}"


def describe(error: BaseException) -> str:
    # A secret that has been cut in half can no longer be recognised.
    first_line = redact(str(error).partition("\n")[0][:4000])[:300]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__

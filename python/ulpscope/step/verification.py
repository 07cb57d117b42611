"""Writes the `verification` event, which says what was compared and with what result."""

from dataclasses import dataclass, field
from typing import Literal

from ..core.findings import Finding
from ..link.events import EventLog
from ..observe.fingerprint import Narrow
from ..observe.trained import display_name

Occasion = Literal["resume", "heal", "routine"]

_MAX_NAMES = 16


@dataclass
class Verification:
    step: int
    after: Occasion
    against: Literal["saved", "replicas"]
    outcome: Literal["same", "differs", "unverified"]
    message: str
    tensors: int = 0
    differing: list[str] = field(default_factory=list)
    rounded: Narrow | None = None
    finding: Finding | None = None

    def emit(self, log: EventLog) -> None:
        names = [display_name(name) for name in self.differing[:_MAX_NAMES]]
        finding = self.finding.id if self.finding and self.finding.id >= 0 else None
        log.emit("verification", **{**vars(self), "differing": names or None, "finding": finding})


def some_of(names: list[str]) -> str:
    more = len(names) - 1
    others = f" and {more:,} more tensor{'s' if more > 1 else ''}" if more else ""
    return f"{display_name(names[0])}{others}"

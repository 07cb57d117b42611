"""One cause is one finding, however many steps it spoils."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from ..console import say
from ..link.events import EventLog, Json
from ..observe.source import Frame, Stack

Phase = Literal["forward", "backward", "optimizer", "checkpoint"]

_MAX_FINDINGS = 100


@dataclass(frozen=True)
class Explanation:
    kind: str
    message: str
    fix: str


@dataclass
class Finding:
    explanation: Explanation
    phase: Phase
    step: int
    stack: Stack
    # The layer or the parameter at fault, where it is not the innermost frame's module.
    subject: Frame | None = None
    op: str | None = None
    evidence: list[Json] = field(default_factory=list)
    consequences: list[str] = field(default_factory=list)
    severity: Literal["error", "warning", "info"] = "error"
    id: int = -1
    count: int = 0
    last_step: int = -1

    @property
    def place(self) -> Frame:
        top = self.stack[0] if self.stack else Frame("")
        return self.subject.at(top) if self.subject else top


class Findings:
    def __init__(self, log: EventLog, rank: int) -> None:
        self._log = log
        self._rank = rank
        self._by_cause: dict[object, Finding] = {}
        self._unsent: dict[int, Finding] = {}

    def report(self, finding: Finding) -> Finding:
        """Returns the finding that stands for this cause, which may be an earlier one."""
        place = finding.place
        cause = (finding.explanation.kind, finding.phase, place.model, place.module, place.file)
        known = self._by_cause.get((*cause, place.line))
        if known is None and len(self._by_cause) >= _MAX_FINDINGS:
            known = next(reversed(self._by_cause.values()))
        if known is None:
            finding.id = len(self._by_cause)
            known = self._by_cause[(*cause, place.line)] = finding
            self._print(finding)
        self.recur(known, finding.step)
        return known

    def recur(self, finding: Finding, step: int) -> None:
        if step > finding.last_step:
            finding.count += 1
            finding.last_step = step
            self._unsent[finding.id] = finding
            if finding.count.bit_count() == 1:  # so a run that stays broken writes few lines
                self.flush()

    def add_consequence(self, finding: Finding, sentence: str) -> None:
        finding.consequences.append(sentence)
        self._unsent[finding.id] = finding
        self.flush()

    def flush(self) -> None:
        while self._unsent:
            self._emit(self._unsent.pop(next(iter(self._unsent))))

    def _emit(self, finding: Finding) -> None:
        place = finding.place
        fields = {
            "id": finding.id,
            **vars(finding.explanation),
            "severity": finding.severity,
            "step": finding.step,
            "rank": self._rank,
            "phase": finding.phase,
            "model": place.model,
            "module": place.module,
            "op": finding.op,
            "file": place.file,
            "line": place.line,
            "count": finding.count,
            "lastStep": finding.last_step,
            "evidence": finding.evidence,
            "consequences": finding.consequences,
        }
        self._log.emit("finding", finding=fields)

    def _print(self, finding: Finding) -> None:
        place = finding.place
        rank = f", rank {self._rank}" if self._rank else ""
        lines = [f"{finding.severity} at step {finding.step}{rank}: {finding.explanation.message}"]
        if place.file:
            lines.append(f"  at {place.file}:{place.line}")
        lines += [f"  {sentence}" for sentence in finding.consequences]
        say("\n".join([*lines, f"  Fix: {finding.explanation.fix}"]))

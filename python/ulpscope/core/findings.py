"""Collects, prints and records findings: one per cause, however many steps or layers it hits."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from . import frameworks, kinds
from .callbacks import call_back
from .console import say
from .frames import Frame, Stack
from .frameworks import Cell, Framework
from .identity import Identity
from .kinds import Kind, Severity
from .log import Json, Log

Phase = Literal["forward", "backward", "optimizer", "checkpoint"]

_MAX_FINDINGS = 100
_MAX_NAMED = 4
_MAX_MODULES = 1024


@dataclass(frozen=True)
class Explanation:
    kind: Kind
    message: str
    # These override the kind's defaults.
    fix: str | None = None
    severity: Severity | None = None


@dataclass(frozen=True)
class BrokenUpdate:
    """An update that made a weight NaN or infinite. The references are weak."""

    optimizer: Callable[[], Any]
    weight: Callable[[], Any]
    grad_norm: float | None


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
    id: int = -1
    count: int = 0
    last_step: int = -1
    other_modules: dict[str, None] = field(default_factory=dict)  # an ordered set
    also_concerns: list[str] = field(default_factory=list)  # modules that its text already names
    from_rank: int | None = None  # where it began, if this rank only received it
    may_be_received: bool = False  # It gives way to another rank's origin on the same step.
    from_finding: Json | None = None  # the `process` and `id` of that rank's finding
    trainer_step: tuple[str, int] | None = None  # a trainer's name, and its number for the step
    is_announced: bool = False  # to the script's callbacks
    covers: object = None  # the cause of a lesser finding that this one makes redundant
    broken_update: BrokenUpdate | None = None
    # What If's verdict, for a fault that a replay of the paused step would not show.
    verdict: Literal["precision", "data-or-maths", "undecided"] | None = None
    key: object = None  # It tells apart findings of one kind, where their line does not.
    details: Json = field(default_factory=dict)  # more fields for the record
    is_quiet: bool = False  # Another rank prints it.

    @property
    def kind(self) -> Kind:
        return self.explanation.kind

    @property
    def severity(self) -> Severity:
        return self.explanation.severity or self.kind.severity

    @property
    def fix(self) -> str:
        return self.explanation.fix or self.kind.fix

    @property
    def place(self) -> Frame:
        top = self.stack[0] if self.stack else Frame("")
        return self.subject.at(top) if self.subject else top

    @property
    def cause(self) -> object:
        """The key for merging findings. Layers that fail on the same line share one cause."""
        return self.key or (self.kind.name, self.phase, self.place.file, self.place.line)


def listed(names: list[str], most: int = _MAX_NAMED) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def percent(share: float) -> str:
    """Formats a share. It is 100% only if it is all."""
    return f"{min(share, 0.999) * 100:.3g}%" if share < 1 else "100%"


def _cell_of(place: Frame) -> Cell | None:
    return frameworks.ask(Framework.cell_of, place.file) if place.file else None


def _where(place: Frame) -> list[str]:
    if cell := _cell_of(place):
        return [f"  at {cell.name}, line {place.line}"]
    return [f"  at {place.file}:{place.line}"] if place.file else []


def _in_the_log(finding: Finding) -> list[str]:
    name, number = finding.trainer_step or ("", finding.step)
    return [f"In {name}'s own count, this is step {number}."] if number != finding.step else []


class Findings:
    def __init__(self, log: Log, identity: Identity) -> None:
        self._log = log
        self._identity = identity
        self.new: list[Finding] = []  # new since the last time that a stop was considered
        # The name of a trainer with a count of its own, and how far that is ahead of the probe's.
        self.trainer: tuple[str, int] | None = None
        self.qualify: Callable[[Finding], None] | None = None  # It may amend each that is reported.
        self._all: list[Finding] = []
        self._unsent: dict[int, Finding] = {}

    def of_kind(self, *wanted: Kind) -> Finding | None:
        return next((finding for finding in self._all if finding.kind in wanted), None)

    def faults(self) -> list[Finding]:
        """Lists the errors and warnings so far, without spikes, which a fault may have caused."""
        return [it for it in self._all if it.severity != "info" and it.kind is not kinds.LOSS_SPIKE]

    def since(self, step: int, phase: Phase) -> Finding | None:
        """Returns the first error or warning of that phase that was seen on `step` or later."""
        return next((f for f in self.faults() if f.phase == phase and f.last_step >= step), None)

    def report(self, finding: Finding, *, replacing: Finding | None = None) -> Finding:
        """Adds a finding, or merges it into an earlier one. Returns the one that is kept."""
        if self.qualify:
            self.qualify(finding)
        if covering := next((other for other in self._all if other.covers == finding.cause), None):
            return covering
        known = next((other for other in self._all if other.cause == finding.cause), None)
        replacing = replacing or next((f for f in self._all if f.cause == finding.covers), None)
        if known is None and replacing and replacing.id >= 0:
            known = self._publish(finding, replacing)
        elif known and known.severity == "info" and finding.severity != "info":
            known = self._publish(finding, replacing=known)
        elif known is None and (forecast := self._forecast_of(finding)):
            where = f"{forecast.place.name} was heading for overflow"
            finding.consequences.append(f"A warning on step {forecast.step} said that {where}.")
            known = self._publish(finding, replacing=forecast)
        elif known is None and len(self._all) < _MAX_FINDINGS:
            known = self._publish(finding, replacing=None)
        elif known is None:
            return finding  # with no id, and unrecorded
        elif finding.place.module and finding.place.module != known.place.module:
            known.other_modules[finding.place.module] = None
            self._unsent[known.id] = known
        self.recur(known, finding.step)
        return known

    def recur(self, finding: Finding, step: int) -> None:
        """Counts another step on which the finding occurred."""
        if step > finding.last_step and finding.id >= 0:
            finding.count += 1
            finding.last_step = step
            self._unsent[finding.id] = finding
            if finding.count.bit_count() == 1:  # so a run that stays broken writes few lines
                self.flush()

    def revise(self, known: Finding, finding: Finding) -> Finding:
        """Replaces a finding. The new one is printed only if its severity is another."""
        if known.id < 0:
            return known
        finding.id, finding.count, finding.last_step = known.id, known.count, known.last_step
        if finding.severity == known.severity:
            self._all[known.id], finding.is_announced = finding, True
        else:
            self._publish(finding, replacing=known)
        self._unsent[finding.id] = finding
        self.flush()
        return finding

    def add_consequence(self, finding: Finding, sentence: str) -> None:
        if len(finding.consequences) < 2 * _MAX_NAMED and finding.id >= 0:
            finding.consequences.append(sentence)
            self._unsent[finding.id] = finding
            self.flush()

    def print_recurring(self, since: int) -> None:
        """Prints the errors that began before step `since`, and have occurred from it on."""
        for finding in self._all:
            if finding.severity == "error" and finding.step < since <= finding.last_step:
                again = f"error at step {finding.last_step}, as at step {finding.step}"
                say("\n".join([f"{again}: {finding.explanation.message}", *_where(finding.place)]))

    def flush(self) -> None:
        while self._unsent:
            self._emit(self._unsent.pop(next(iter(self._unsent))))

    def _forecast_of(self, finding: Finding) -> Finding | None:
        is_overflow = finding.kind in (kinds.OVERFLOW, kinds.HIDDEN_OVERFLOW)
        return self.of_kind(kinds.LOW_HEADROOM) if is_overflow else None

    def _publish(self, finding: Finding, replacing: Finding | None) -> Finding:
        finding.id = replacing.id if replacing else len(self._all)
        self._all[finding.id : finding.id + 1] = [finding]
        self.new.append(finding)
        if self.trainer and finding.step + self.trainer[1] > 0:
            finding.trainer_step = self.trainer[0], finding.step + self.trainer[1]
        if finding.from_rank is not None or finding.is_quiet:
            return finding  # that rank has printed it
        place = finding.place
        rank = f", rank {self._identity.rank}" if self._identity.rank else ""
        lines = [f"{finding.severity} at step {finding.step}{rank}: {finding.explanation.message}"]
        lines += _where(place)
        lines += [f"  {sentence}" for sentence in finding.consequences + _in_the_log(finding)]
        say("\n".join([*lines, f"  Fix: {finding.fix}"]))
        return finding

    def _emit(self, finding: Finding) -> None:
        place, others = finding.place, list(finding.other_modules)
        elsewhere = [f"The same happens in {listed(others)}."] if others else []
        fields = {
            "id": finding.id,
            "kind": finding.kind.name,
            "severity": finding.severity,
            "message": finding.explanation.message,
            "fix": finding.fix,
            "step": finding.step,
            "trainerStep": finding.trainer_step and finding.trainer_step[1],
            "rank": self._identity.rank,
            "phase": finding.phase,
            "model": place.model,
            "module": place.module,
            "otherModules": [*others, *finding.also_concerns][:_MAX_MODULES] or None,
            "fromRank": finding.from_rank,
            "fromFinding": finding.from_finding,
            "op": finding.op,
            "file": cell.file if (cell := _cell_of(place)) else place.file,
            "line": place.line,
            "count": finding.count,
            "lastStep": finding.last_step,
            "evidence": finding.evidence,
            "consequences": finding.consequences + elsewhere + _in_the_log(finding),
            **finding.details,
        }
        self._log.emit("finding", finding=fields)
        if not finding.is_announced:
            finding.is_announced = True
            call_back(fields)

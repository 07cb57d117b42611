"""Turns profiles into findings, where an error is large and avoidable, and repeats."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass

from ..core import kinds
from ..core.findings import Explanation, Finding, Findings, Phase, listed
from ..core.frames import Frame
from ..core.kinds import Kind
from ..observe.operations import CASTS
from ..step.step import Update
from .lapse import Lapse
from .profile import LocalError, Profile, Remedy
from .state import Change
from .tape import Line, Place

PRECISION_LOSS = Kind(
    "precision-loss",
    "warning",
    "In two profiled steps, the gradients, those of one weight, the loss or some samples of the "
    "data were far off those of the same step in float32, and running at most four lines in "
    "float32 removed most of that.",
    "Compute the named lines in float32: call .float() on their operands, outside autocast, and "
    "cast back only after the result has been used.",
)
FLIPPED_DECISIONS = Kind(
    "flipped-decisions",
    "warning",
    "In two profiled steps, a tenth or more of the results of a comparison, a top-k, an argmax or "
    "a cast to integers were not those of float32, and a few lines in float32 restored them.",
    "Compute the values that this decision reads in float32.",
)
LOST_STATE_UPDATE = Kind(
    "lost-state-update",
    "warning",
    "In two profiled steps, a 16-bit tensor that outlives the step kept a quarter or less of the "
    "change that float32 gives it. That may be a buffer, an average, an optimizer's state or a "
    "weight. It does not count if another tensor carries the rest, as in Kahan summation, or if "
    "the tensor soon forgets its past anyway.",
    "Keep this tensor in float32. If it is a buffer, restore its dtype after model.to(dtype).",
)
STATE_DRIFT = Kind(
    "state-drift",
    "warning",
    "In two profiled steps, a 16-bit tensor changed although in float32 it ends the step as it "
    "began, as when an adapter is merged into frozen weights and subtracted again. Or float32 "
    "weights were cast to 16 bits and back during training.",
    "Restore the tensor from a copy, or leave it alone and compute the sum in a new tensor.",
)

_OWN_KINDS = (PRECISION_LOSS, FLIPPED_DECISIONS, LOST_STATE_UPDATE, STATE_DRIFT)
_MIN_VALUES = 4
_MAX_SUSPICIONS = 32
_MIN_DRIFT = 0.02
# A moment that cannot decay does no harm until it should have lost this much.
_MIN_DECAY = 0.25
_FIXES = {
    "optimizer state": "Keep the parameters, and with them the optimizer's state, in float32.",
    "weight": "Keep float32 master weights, or use stochastic rounding or Kahan summation.",
}


@dataclass
class _Suspicion:
    lines: frozenset[Line]
    finding: Finding
    role: str = ""  # of the tensor, where it is about lasting state
    reported: Finding | None = None


class Verdicts:
    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        self._earlier: list[_Suspicion] = []

    def judge(
        self, update: Update, profile: Profile | None, changes: list[Change], lapses: list[Lapse]
    ) -> bool | None:
        """Reports what has now shown twice.

        Returns True if something has shown for the first time, and else False if something has
        been reported.
        """
        step = update.step.number
        suspicions = [*(_of_profile(step, profile) if profile else ()), *_of_state(step, changes)]
        if profile and profile.remedy and profile.is_zeroed:
            lapses = [it for it in lapses if it.phase != "optimizer"]
        suspicions += [_of_lapse(update, it) for it in lapses]
        is_new = is_reported = False
        for it in suspicions:
            if self._is_explained(it.finding):
                continue
            first = next((old for old in self._earlier if _repeats(old, it)), None)
            if first is None:
                self._earlier = [*self._earlier[-_MAX_SUSPICIONS:], it]
                is_new = True
                continue
            if first.reported is None:
                is_rounding = first.finding.kind in (*_OWN_KINDS, kinds.HIDDEN_OVERFLOW)
                first.finding.verdict = "precision" if is_rounding else "data-or-maths"
                first.reported, is_reported = self._findings.report(first.finding), True
            self._findings.recur(first.reported, step)
        return is_new if is_new or is_reported else None

    def _is_explained(self, finding: Finding) -> bool:
        """Whether a more specific check has reported what is probably the same fault."""
        others = [it for it in self._findings.faults() if it.kind not in _OWN_KINDS]
        others = [it for it in others if not any(it is old.finding for old in self._earlier)]
        if finding.kind in (LOST_STATE_UPDATE, STATE_DRIFT):
            if any(it.phase == "checkpoint" for it in others):
                return True
            is_moment = finding.explanation.fix == _FIXES["optimizer state"]
            same = (it for it in others if it.place.file == finding.place.file)
            return not is_moment and any(
                it.place.line == finding.place.line or it.kind.name == "lost-ema-update"
                for it in same
            )
        return any(it.phase in ("forward", "backward") for it in others)


def _repeats(old: _Suspicion, new: _Suspicion) -> bool:
    is_alike = old.finding.kind is new.finding.kind and old.role == new.role
    return is_alike and old.finding.step != new.finding.step and not old.lines.isdisjoint(new.lines)


def _of_profile(step: int, profile: Profile) -> Iterator[_Suspicion]:
    if not profile.is_faithful:
        return
    if remedy := profile.remedy:
        harm = f"the gradients are {_percent(profile.error)} off those of float32"
        if profile.is_zeroed:
            harm = "the gradients are zero when the optimizer gets them"
        kind = kinds.HIDDEN_OVERFLOW if remedy.overflows else PRECISION_LOSS
        yield _blame(step, kind, remedy, harm, f"the error is {_percent(remedy.left)}")
        return
    if focus := profile.loss or profile.weight:
        harm = f"{focus.name} is {_percent(focus.error)} off that of float32"
        outcome = f"the error is {_percent(focus.remedy.left)}"
        yield _blame(step, PRECISION_LOSS, focus.remedy, harm, outcome)
        return
    for it in profile.flips:
        if it.remedy:
            harm = (
                f"{_some(it, 'results')} of {it.op}() at {_title(it.place.line)} are not float32's"
            )
            yield _blame(
                step, FLIPPED_DECISIONS, it.remedy, harm, f"{_percent(it.remedy.left)} differ"
            )
            return
    for it in profile.samples:
        if it.remedy:
            worst = f"up to {_percent(it.count.worst)} off"
            harm = f"{_some(it, 'samples')} are {worst} at {_title(it.place.line)}"
            yield _blame(
                step, PRECISION_LOSS, it.remedy, harm, f"{_percent(it.remedy.left)} are off"
            )


def _blame(step: int, kind: Kind, remedy: Remedy, harm: str, outcome: str) -> _Suspicion:
    first, *others = remedy.places
    is_cast = remedy.op.startswith("the cast of")
    where = f" in {first.module}" if first.module else ""
    subject = "a cast" if remedy.op in CASTS else remedy.op if is_cast else f"{remedy.op}()"
    cause = f"{subject}{where} {'overflows' if remedy.overflows else 'rounds to'} {remedy.dtype}"
    if remedy.cancels_at and not remedy.overflows:
        cause += f", and nearly equal values then cancel at {_title(remedy.cancels_at)}"
    lines = "this line"
    if others:
        lines += f" and {', '.join(_title(place.line) for place in others)}"
    message = f"Because {cause}, {harm}. With {lines} in float32, {outcome}."
    fix = "Keep this buffer out of the model's cast, or put its float32 values back afterwards."
    explanation = Explanation(kind, message, fix if is_cast else None)
    phase: Phase = "optimizer" if remedy.phase == "optimizer" else "forward"
    finding = Finding(
        explanation, phase, step, (frame_of(first),), op=None if is_cast else remedy.op
    )
    return _Suspicion(frozenset(place.line for place in remedy.places), finding)


def _of_state(step: int, changes: list[Change]) -> Iterator[_Suspicion]:
    groups: dict[tuple[Line, str, bool], list[Change]] = {}
    for change in changes:
        if change.drifted >= _MIN_DRIFT or _is_lost(step, change):
            groups.setdefault((change.place.line, change.role, change.drifted > 0), []).append(
                change
            )
    for (line, role, drifts), (worst, *others) in groups.items():
        name = worst.name or "a tensor that outlives the step"
        if drifts:
            message = (
                f"Rounding to {worst.dtype} moves {_percent(worst.drifted)} of {name} in one step. "
                "In float32 it would end the step as it began."
            )
            explanation = Explanation(STATE_DRIFT, message)
        else:
            message = (
                f"Updates are lost to rounding in {worst.dtype}: {name} keeps "
                f"{_percent(max(worst.kept, 0))} of the change that it gets in float32."
            )
            explanation = Explanation(LOST_STATE_UPDATE, message, _FIXES.get(role))
        subject = worst.owner.label if worst.owner else None
        finding = Finding(
            explanation, "optimizer", step, (frame_of(worst.place),), subject, worst.op
        )
        if named := [it.name for it in others if it.name]:
            finding.consequences = [f"The same holds for {listed(named)}."]
            finding.also_concerns = [
                it.owner.label.name for it in others if it.owner and it.owner.label
            ]
        yield _Suspicion(frozenset([line]), finding, role)


def _of_lapse(update: Update, lapse: Lapse) -> _Suspicion:
    stack = (frame_of(lapse.place),) if lapse.place else update.stack
    finding = Finding(lapse.explanation, lapse.phase, update.step.number, stack, lapse.subject)
    line = Line(finding.place.file or "", finding.place.line or 0)
    return _Suspicion(frozenset([line]), finding, "lapse")


def _is_lost(step: int, change: Change) -> bool:
    if not change.is_lost or change.values < (1 if change.role == "buffer" else _MIN_VALUES):
        return False
    if change.role == "optimizer state":
        return step * (1 - change.memory) >= _MIN_DECAY
    return change.owner is None or change.owner.is_judged


def frame_of(place: Place) -> Frame:
    name = place.module or place.model or "the script"
    return Frame(name, place.line.file, place.line.line, place.model, place.module)


def _some(error: LocalError, noun: str) -> str:
    return f"{error.count.wrong:,} of {error.count.total:,} {noun}"


def _title(line: Line) -> str:
    return f"{os.path.basename(line.file)}:{line.line}"


def _percent(share: float) -> str:
    return f"{share * 100:.2g}%" if share < 0.995 else f"{share * 100:,.0f}%"

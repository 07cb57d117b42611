"""What a precision profile says, and its form in the record."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from .local import Count
from .tape import Line, Place

Json = dict[str, Any]

_MAX_LINES = 100
_MAX_SITES = 400
_MAX_LISTED = 20
_LEAST_SHARE = 1e-4


@dataclass
class Remedy:
    """Lines that were run in float32 together, and the error that was left. The first is blamed."""

    places: list[Place]
    left: float
    op: str
    phase: str
    dtype: str
    overflows: bool = False
    cancels_at: Line | None = None

    def to_json(self) -> Json:
        return {"lines": [_line(it.line) for it in self.places], "left": _short(self.left)}


@dataclass
class LocalError:
    """Decisions that flip, or samples that are wrong, at one operation."""

    place: Place
    op: str
    count: Count
    floor: Count | None = None
    remedy: Remedy | None = None

    def to_json(self) -> Json:
        return {
            **_place(self.place),
            "op": self.op,
            "wrong": self.count.wrong,
            "total": self.count.total,
            "worst": _short(self.count.worst) or None,
            "floor": self.floor and self.floor.wrong,
            "remedy": self.remedy and self.remedy.to_json(),
        }


@dataclass
class Focus:
    """A figure that is far off although the whole gradient has no remedy, and what restores it."""

    name: str
    error: float
    remedy: Remedy

    def to_json(self) -> Json:
        return {"name": self.name, "error": _short(self.error), "remedy": self.remedy.to_json()}


@dataclass
class Profile:
    error: float = 0.0
    floor: float = 0.0
    dtypes: list[str] = field(default_factory=list)
    shares: dict[Place, float] = field(default_factory=dict)
    ops: dict[Line, list[str]] = field(default_factory=dict)
    in_float32: dict[Line, float] = field(default_factory=dict)  # the error with that line alone
    # The share of the squared error that the first-order estimates add up to, before scaling.
    explained: float | None = None
    remedy: Remedy | None = None  # only where the error is large and these lines avoid most of it
    loss: Focus | None = None  # only where the loss itself is far off
    weight: Focus | None = None  # only where one weight's gradient is far worse than the whole
    weights: list[tuple[str, float]] = field(default_factory=list)  # each one's own error
    without_gradient: list[str] = field(default_factory=list)
    is_zeroed: bool = False  # the optimizer gets only zeros, where in float32 it would not
    flips: list[LocalError] = field(default_factory=list)
    samples: list[LocalError] = field(default_factory=list)
    unseen: dict[str, Place | None] = field(default_factory=dict)
    is_faithful: bool = True  # whether running the tape gave the live step's gradients
    runs: int = 0

    @property
    def is_rough(self) -> bool:
        """Whether the shares rest on estimates that did not add up. A remedy's were measured."""
        return not (self.remedy or self.explained is None or 0.5 <= self.explained <= 1.5)

    def line_shares(self) -> dict[Line, float]:
        """Largest first."""
        totals: dict[Line, float] = defaultdict(float)
        for place, share in self.shares.items():
            totals[place.line] += share
        return dict(sorted(totals.items(), key=lambda item: -item[1]))

    def place_of(self, line: Line) -> Place:
        """The module in which the line has its largest share."""
        return max((it for it in self.shares if it.line == line), key=self.shares.__getitem__)

    def to_json(self) -> Json:
        sites = sorted(self.shares.items(), key=lambda item: -item[1])[:_MAX_SITES]
        lines = [
            {
                **_place(self.place_of(line)),
                "share": _short(share),
                "ops": self.ops.get(line, [])[:6],
                "errorInFloat32": _short(self.in_float32[line])
                if line in self.in_float32
                else None,
            }
            for line, share in list(self.line_shares().items())[:_MAX_LINES]
            if share >= _LEAST_SHARE or line in self.in_float32
        ]
        return {
            "error": _short(self.error),
            "floor": _short(self.floor),
            "dtypes": self.dtypes,
            "lines": lines,
            "sites": [{**_place(it), "share": _short(s)} for it, s in sites if s >= _LEAST_SHARE],
            "rough": self.is_rough,
            "remedy": self.remedy and self.remedy.to_json(),
            "focus": [it.to_json() for it in (self.loss, self.weight) if it],
            "weights": [{"name": n, "error": _short(e)} for n, e in self.weights[:_MAX_LISTED]],
            "withoutGradient": self.without_gradient[:_MAX_LISTED],
            "flips": [it.to_json() for it in self.flips[:_MAX_LISTED]],
            "samples": [it.to_json() for it in self.samples[:_MAX_LISTED]],
            "unseen": [
                {"what": what, **(_line(place.line) if place else {})}
                for what, place in list(self.unseen.items())[:_MAX_LISTED]
            ],
            "faithful": self.is_faithful,
            "runs": self.runs,
        }


def _short(number: float) -> float:
    return float(f"{number:.4g}")


def _line(line: Line) -> Json:
    return {"file": line.file, "line": line.line}


def _place(place: Place) -> Json:
    return {**_line(place.line), "model": place.model, "module": place.module}

"""Chooses the lines of a record that stay when it is thinned.

Only metrics are dropped, and never those that another event needs, such as the steps around a
failure. Of the rest, the latest all stay. Older ones stay at the smallest stride that fits, with a
separate stride for those that show a change. Strides are powers of two, so that ranks keep the
same steps.
"""

import contextlib
import json
import re
from array import array
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from ..core.log import Json
from .heartbeat import RECENT_STEPS

# Each type of metric's share of the quota.
SHARES = {"step": 0.5, "layers": 0.25, "pace": 0.25}

# A straggler costs at threshold 0.1 s and a third of the step, so these detect its start and end.
_CHANGE_SECONDS = 0.05
_CHANGE_SHARE = 1 / 5
_PHASES = ("optimizer", "between", "forward", "backward")
_TOP_LEVEL = 64
_BLOCK = 8  # steps; the reader dates a change of pace by three blocks before it and two after

_METRIC = re.compile(
    rb'\{"type":"(step|layers|pace)",[^[]*?"step":(\d{1,18})(,"model":"(?:[^"\\]|\\.)*")?'
)
_METRIC_OPENINGS = tuple(f'{{"type":"{type}"' for type in SHARES)
_BAD_STEP = re.compile(rb'"skipped":|"NaN"|Infinity"')

Throttle = Callable[[Iterable[Any]], Iterable[Any]]


def is_metric(line: str) -> bool:
    return line.startswith(_METRIC_OPENINGS)


class _Metrics:
    """The lines of one type, stored in arrays so that the garbage collector need not scan them."""

    def __init__(self) -> None:
        self.lines, self.steps, self.sizes = array("q"), array("q"), array("q")
        # At a stride of 2**n, the lines above level n stay: the first of each span of steps.
        self.levels = bytearray()
        self.needed: set[int] = set()  # steps
        self.changes: set[int] = set()  # steps

    @property
    def latest(self) -> int:
        return self.steps[-1] if self.steps else 0

    def add(self, line: int, step: int, size: int) -> None:
        if not self.steps:
            self.levels.append(_TOP_LEVEL)
        elif step == self.latest:  # one for each optimizer or model, which stay or go together
            self.levels.append(self.levels[-1])
        else:
            self.levels.append((step ^ self.latest).bit_length())
        self.lines.append(line)
        self.steps.append(step)
        self.sizes.append(size)


class Thinning:
    """Takes each line of a record through `add`. Then `choose` says which lines stay."""

    def __init__(self) -> None:
        self._count = 0
        self._metrics = {type: _Metrics() for type in SHARES}
        self._was_bad = False
        self._pace: Json | None = None
        self._changed_blocks: set[int] = set()
        self._measured: dict[bytes, int] = {}  # by model: the step of its latest ranges
        self._findings: set[tuple[object, ...]] = set()

    def add(self, line: bytes) -> None:
        with contextlib.suppress(ValueError, KeyError, TypeError):  # a damaged line stays
            if metric := _METRIC.match(line):
                type, step = metric[1].decode(), int(metric[2])
                if type == "step":
                    self._add_step(step, is_bad=bool(_BAD_STEP.search(line)))
                elif type == "layers":
                    self._measured[metric[3]] = step
                else:
                    self._add_pace(json.loads(line))
                self._metrics[type].add(self._count, step, len(line))
            elif not line.startswith(b'{"type":"model"'):  # which may be slow to parse
                self._add_event(json.loads(line))
        self._count += 1

    def choose(self, quota: int, throttle: Throttle) -> bytearray:
        """Returns whether each line stays. Long loops use `throttle`, which yields the GIL."""
        steps, layers, paces = (self._metrics[type] for type in ("step", "layers", "pace"))
        steps.needed.add(steps.latest)
        layers.needed.update(self._measured.values())
        paces.needed.add(paces.latest)
        self._pace_changed(paces.latest)
        steps.changes.update(
            s for s in throttle(steps.steps) if s // _BLOCK in self._changed_blocks
        )

        stays = bytearray([True]) * self._count
        for type, metrics in self._metrics.items():
            _thin(metrics, int(quota * SHARES[type]), stays, throttle)
        return stays

    def _add_step(self, step: int, *, is_bad: bool) -> None:
        steps = self._metrics["step"]
        # The first steps align the ranks' clocks, and show a restart's recovery.
        if not steps.steps:
            steps.needed.update(range(step, step + RECENT_STEPS))
        if is_bad != self._was_bad:
            steps.changes.add(step)
        self._was_bad = is_bad

    def _add_pace(self, pace: Json) -> None:
        before, self._pace = self._pace, pace
        if before is None:
            self._pace_changed(pace["step"])
        elif _differ(before, pace):
            self._pace_changed(before["step"])
            self._pace_changed(pace["step"])

    def _pace_changed(self, step: int) -> None:
        self._metrics["pace"].changes.add(step)
        self._changed_blocks.update(range(step // _BLOCK - 3, step // _BLOCK + 2))

    def _add_event(self, event: Json) -> None:
        steps, type = self._metrics["step"], event["type"]
        around = range(steps.latest - RECENT_STEPS, steps.latest + RECENT_STEPS + 1)
        if type == "finding":
            finding = event["finding"]
            if (key := (finding["id"], finding["kind"], finding["severity"])) not in self._findings:
                self._findings.add(key)
                steps.needed.update(around, [finding.get("step", 0)])
                self._metrics["layers"].needed.update(self._measured.values(), [steps.latest])
        elif type in ("failure", "restore"):
            step = event.get("step", steps.latest + 1)
            steps.needed.update(around, range(step, step + RECENT_STEPS))
        elif type in ("checkpoint", "quorum", "commitFailed"):
            # These steps show where repeated work begins, or where a wait for a replica ends.
            steps.needed.update((event["step"], event["step"] + 1))


def _differ(before: Json, pace: Json) -> bool:
    seconds = sum(pace[phase] for phase in _PHASES)
    threshold = max(_CHANGE_SECONDS, _CHANGE_SHARE * seconds)
    if any(abs(pace.get(it, 0) - before.get(it, 0)) > threshold for it in (*_PHASES, "exchange")):
        return True
    # Fast steps have no pace events, so there may have been some between the two.
    steps = pace["step"] - before["step"]
    return bool(steps <= 0 or pace["time"] - before["time"] < (seconds - threshold) * steps)


def _thin(metrics: _Metrics, room: int, stays: bytearray, throttle: Throttle) -> None:
    steps, sizes, levels = metrics.steps, metrics.sizes, metrics.levels
    ordinary, changes = Counter[int](), Counter[int]()  # the bytes of old lines, by level
    old, recent_bytes = array("q"), 0
    for row in throttle(reversed(range(len(steps)))):
        if steps[row] in metrics.needed:
            continue
        if not old and recent_bytes + sizes[row] <= room // 2:
            recent_bytes += sizes[row]
        else:
            old.append(row)
            (changes if steps[row] in metrics.changes else ordinary)[levels[row]] += sizes[row]

    # Changes and ordinary lines get half the room each, plus what the other does not use.
    room -= recent_bytes
    change_level, used = _finest(changes, max(room // 2, room - ordinary.total()))
    ordinary_level, _ = _finest(ordinary, room - used)
    for row in throttle(old):
        level = change_level if steps[row] in metrics.changes else ordinary_level
        stays[metrics.lines[row]] = levels[row] > level


def _finest(bytes_by_level: Counter[int], room: int) -> tuple[int, int]:
    """Returns the lowest level above which the lines fit in `room`, and their total bytes."""
    used = 0
    for level in sorted(bytes_by_level, reverse=True):
        if used + bytes_by_level[level] > room:
            return level, used
        used += bytes_by_level[level]
    return 0, used

"""Runs a tape with chosen lines in float32, and measures each run against the float32 step."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

from .local import Watched
from .plan import Graph, Plan
from .shares import Recorded, Reference
from .split import split
from .store import Abandoned, Store
from .sums import distance, norm
from .tape import Line, Op, Tape

# What an operation may need for each element of its largest tensor, with its backward and copies.
_BYTES_PER_ELEMENT = 48
_LEAST_PART = 1 << 16

# Told the share of the work that is done. It may raise, which ends the profile.
Progress = Callable[[float], None]


class Errors(NamedTuple):
    """Each is relative to float32's."""

    total: float  # of all the gradients that the optimizer gets
    by_weight: dict[str, float]
    loss: float


def fitted(tape: Tape, store: Store) -> Graph:
    """The tape's graph, with operations in parts where they need more memory than is left."""
    devices = {ref.value.device for _, ref in tape.gradients}
    room = min((store.room(device) for device in devices), default=0)
    return Graph(split(tape, max(room // _BYTES_PER_ELEMENT, _LEAST_PART)))


class Trials:
    def __init__(self, tape: Tape, store: Store, progress: Progress, expected_runs: int) -> None:
        self.graph = fitted(tape, store)
        self.store = store
        self.runs = 0
        self.in_float32: dict[Line, float] = {}  # the error with each line that was tried alone
        self._progress = progress
        self._expected_runs = expected_runs
        self._known: dict[frozenset[Op], Errors] = {}

    def begin(self) -> Recorded:
        """Runs the step as it was, and then in float32."""
        self.plan = self.graph.plan()
        recorded = Recorded(self.store, self.graph)
        self.run(recorded, self.plan)
        self.roundings = recorded.roundings
        self.plan_through_constants = self.graph.plan(through_constants=True)
        self.reference = Reference(self.store, self.graph, self.roundings)
        self.run(self.reference, self.plan_through_constants)
        return recorded

    def run(self, run: Watched, plan: Plan) -> None:
        done = self.runs
        self._expected_runs = max(self._expected_runs, done + 1)
        run.run(plan, lambda share: self._progress((done + share) / self._expected_runs))
        self.runs += 1

    def errors_of(self, run: Watched) -> Errors:
        errors: dict[str, float] = defaultdict(float)
        truths: dict[str, float] = defaultdict(float)
        for name, ref in self.graph.tape.gradients:  # A large weight's comes in pieces.
            self.store.make_room(ref.value.device, 8 * ref.value.size)
            truth = self.reference.read(ref)
            errors[name] = math.hypot(errors[name], distance(run.read(ref), truth))
            truths[name] = math.hypot(truths[name], norm(truth))
        total, loss = math.hypot(*truths.values()), self.reference.loss
        if not math.isfinite(total):
            raise Abandoned("its gradients are not finite in float32 either")
        return Errors(
            math.hypot(*errors.values()) / total if total else float(any(errors.values())),
            # Some gradients are zero but for noise, such as that of the bias of attention's keys.
            {name: errors[name] / it for name, it in truths.items() if it > 1e-4 * total},
            abs(run.loss / loss - 1) if loss else 0.0,
        )

    def with_lines(self, lines: Collection[Line], *, with_products: bool = True) -> Errors:
        floor = () if with_products else self.graph.floor
        wide = frozenset(op for op in self.graph.ops if op.place.line in lines and op not in floor)
        if wide not in self._known:
            run = Watched(self.store, self.graph, wide.__contains__)
            self.run(run, self.plan)
            self._known[wide] = self.errors_of(run)
        if len(lines) == 1 and not any(op.place.line in lines for op in floor):
            self.in_float32[next(iter(lines))] = self._known[wide].total
        return self._known[wide]

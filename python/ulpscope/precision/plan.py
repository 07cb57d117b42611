"""Works out which operations a run needs, in what order, and when each value can be freed."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from .tape import Backward, Op, Tape, Value


class Task(NamedTuple):
    """An operation, its part of a backward, or the start or the end of a backward."""

    op: Op | None
    backward: Backward | None = None
    wanted: tuple[int, ...] = ()  # the operands whose gradients are needed
    ends: bool = False


class Plan(NamedTuple):
    tasks: list[Task]
    frees: dict[int, list[Value]]  # by the index of the last task that reads them

    def without_update(self) -> Plan:
        """Leaves out what follows the last backward: the sum into `.grad`, and clipping."""
        last = max(at for at, task in enumerate(self.tasks) if task.ends)
        return self._replace(tasks=self.tasks[:last])


class Graph:
    """The part of a tape that the gradients depend on."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.entries = needed(tape.entries, [gradient.ref.value for gradient in tape.gradients])
        self.ops = [entry for entry in self.entries if isinstance(entry, Op)]
        self.backwards = [entry for entry in self.entries if isinstance(entry, Backward)]
        # The gradient of each weight, as the last backward left it.
        self.raw = {it.weight.value: it for entry in self.backwards for it in entry.accumulations}
        self.seeds = [seed for entry in self.backwards for seed in entry.seeds]
        self.losses = {it.receiver.value for it in self.seeds if it.is_loss}
        self.floor: set[Op] = set()  # products that involve weights, which the dtype was chosen for
        self.after_backward: set[Op] = set()
        self.from_weights: set[Value] = set()
        self._rounded: set[Value] = set()
        self._classify()

    @property
    def reads_gradients(self) -> bool:
        """Whether a backward pass may depend on the weights' gradients from an earlier one."""
        earlier = self.entries[: self.entries.index(self.backwards[-1])]
        return not self.after_backward.isdisjoint(earlier)

    def plan(self, *, through_constants: bool = False) -> Plan:
        """With `through_constants`, backward also enters data and frozen models that round."""
        tasks: list[Task] = []
        for index, entry in enumerate(self.entries):
            if isinstance(entry, Op):
                tasks.append(Task(entry))
            else:
                tasks += self._reverse(self.entries[:index], entry, through_constants)
        kept = [it.ref.value for it in self.tape.gradients]
        return _with_frees(tasks, kept + [it.after.value for it in self.raw.values()])

    def plan_for(self, op: Op) -> Plan:
        """Only what leads to one operation, which must come before backward."""
        entries = needed(self.entries, [ref.value for ref in op.results])
        return _with_frees([Task(it) for it in entries if isinstance(it, Op)], [])

    def _classify(self) -> None:
        gradients: set[Value] = set()
        for entry in self.entries:
            if isinstance(entry, Backward):
                gradients.update(it.after.value for it in entry.accumulations)
                continue
            inputs = [ref.value for ref in entry.operands]
            outputs = [ref.value for ref in entry.results if ref.value.dtype.is_floating_point]
            if not gradients.isdisjoint(inputs):
                gradients.update(ref.value for ref in entry.results)
                self.after_backward.add(entry)
                continue
            if any(value.is_weight or value in self.from_weights for value in inputs):
                self.from_weights.update(outputs)
                if entry.is_product and entry.rounds:
                    self.floor.add(entry)
            if entry.is_in_floor:
                self.floor.add(entry)
            if entry.rounds or not self._rounded.isdisjoint(inputs):
                self._rounded.update(outputs)

    def _reverse(
        self, earlier: list[Op | Backward], entry: Backward, through_constants: bool
    ) -> list[Task]:
        reached = {seed.receiver.value for seed in entry.seeds}
        tasks = [Task(None, entry)]
        for op in reversed(earlier):
            if not isinstance(op, Op) or reached.isdisjoint(ref.value for ref in op.results):
                continue
            wanted = tuple(
                position
                for position, ref in enumerate(op.operands)
                if ref.flows
                or (through_constants and not ref.value.is_active and ref.value in self._rounded)
            )
            reached.update(op.operands[position].value for position in wanted)
            if op.written is not None and op.operands[op.written].value.is_active:
                reached.add(op.operands[op.written].value)
            tasks.append(Task(op, entry, wanted))
        return [*tasks, Task(None, entry, ends=True)]


def needed(entries: list[Op | Backward], targets: Iterable[Value]) -> list[Op | Backward]:
    wanted, kept = set(targets), []
    for entry in reversed(entries):
        if isinstance(entry, Op):
            if wanted.isdisjoint(ref.value for ref in entry.results):
                continue
            wanted.update(ref.value for ref in entry.operands)
        else:
            if wanted.isdisjoint(it.after.value for it in entry.accumulations):
                continue
            wanted.update(seed.receiver.value for seed in entry.seeds)
            wanted.update(seed.computed.value for seed in entry.seeds if seed.computed)
            wanted.update(it.before.value for it in entry.accumulations if it.before)
        kept.append(entry)
    return kept[::-1]


def _with_frees(tasks: list[Task], kept: list[Value]) -> Plan:
    last: dict[Value, int] = {}
    for index, task in enumerate(tasks):
        if task.op:
            refs = task.op.operands if task.backward else task.op.operands + task.op.results
        elif task.backward and task.ends:
            refs = [it.before for it in task.backward.accumulations if it.before]
        elif task.backward:
            refs = [seed.computed for seed in task.backward.seeds if seed.computed]
        else:
            continue
        last.update((ref.value, index) for ref in refs)
    for value in kept:
        last.pop(value, None)
    frees = defaultdict(list)
    for value, index in last.items():
        frees[index].append(value)
    return Plan(tasks, frees)

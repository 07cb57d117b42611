"""Runs a tape from its leaves to its gradients, with a chosen set of operations in float32."""

from __future__ import annotations

import os
from collections.abc import Callable

import torch
from torch import Tensor

from . import execute
from .plan import Plan, Task
from .store import Abandoned, Held, NoRoom, Store
from .tape import Accumulation, Backward, Op, Ref, Seed, Value, is_narrow


class Run:
    """Subclasses measure things on the way, by overriding the methods that do nothing."""

    extra_bytes = 0  # that a subclass needs for each value that an operation makes
    needs_weight_gradients = True

    def __init__(self, store: Store, is_wide: Callable[[Op], bool]) -> None:
        self.store = store
        self._is_wide = is_wide
        self.values: dict[Value, Held] = {}
        self._gradients: dict[Value, Held] = {}

    def run(self, plan: Plan, tick: Callable[[float], None]) -> None:
        """`tick` is given the share that is done, and may raise to stop the run."""
        for index, task in enumerate(plan.tasks):
            tick(index / len(plan.tasks))
            if task.op:
                self._operation(task.op, task)
            elif task.backward and task.ends:
                self._accumulate(task.backward)
            elif task.backward:
                self._seed(task.backward)
            for value in plan.frees.get(index, ()):
                self.values.pop(value, None)

    def _operation(self, op: Op, task: Task) -> None:
        try:
            self._backward(op, task) if task.backward else self.forward(op)
        except NoRoom as error:
            file, line = op.place.line
            raise NoRoom(error.lacking, f"{op.name} at {os.path.basename(file)}:{line}") from None

    def read(self, ref: Ref) -> Tensor:
        held = self.values.get(ref.value) or ref.value.data
        assert held is not None
        return ref.window(held.get())

    def computed(self, op: Op, operands: list[Tensor], results: list[Tensor]) -> None:
        """Hears of an operation that has run."""

    def seeding(self, seed: Seed) -> None:
        """Hears of a gradient that a backward is about to start from."""

    def arrived(self, op: Op, gradients: list[Tensor | None]) -> None:
        """Hears of the gradients of an operation's results."""

    def differentiated(
        self,
        task: Task,
        operands: list[Tensor],
        arrived: list[Tensor | None],
        sent: list[Tensor | None],
    ) -> None:
        """Hears of the gradients of an operation's wanted operands."""

    def accumulated(self, accumulation: Accumulation, gradient: Tensor) -> None:
        """Hears of what one backward adds to a weight's gradient."""

    def forward(self, op: Op) -> None:
        self.store.make_room(op.device, self._bytes_for(op, ()))
        operands = [self.read(ref) for ref in op.operands]
        results = execute.forward(op, operands, self._is_wide(op))
        self.computed(op, operands, results)
        for position, (ref, result) in enumerate(zip(op.results, results, strict=True)):
            if op.decisions and position in op.decisions:
                self.values[ref.value] = op.decisions[position]
                continue
            if result.shape != ref.shape:
                raise Abandoned(f"the result of {op.name} has another shape in float32")
            self.values[ref.value] = self.store.keep(self._flat(op, ref, result))

    def _bytes_for(self, op: Op, wanted: tuple[int, ...]) -> int:
        """An estimate of the memory that an operation needs, with the gradients of `wanted`."""
        total = execute.internal_bytes(op)
        for ref in op.operands:
            size = min(ref.numel, ref.value.size)
            is_loaded = ref.value.data is not None and ref.value.data.tensor is not None
            total += 0 if is_loaded else 4 * ref.value.size
            total += 4 * size if op.rounds and (is_narrow(ref.value.dtype) or op.autocast) else 0
            total += size * self.extra_bytes // 2 if ref.value.is_weight and ref.flows else 0
        for ref in op.results:
            total += ref.value.size * (8 if wanted else 4 + self.extra_bytes)
        for ref in (op.operands[position] for position in wanted):
            total += ref.numel * (4 + self.extra_bytes)
            total += 4 * ref.value.size * ((ref.value in self._gradients) + (not ref.covers))
        return total * (2 if op.uses_tf32 else 1)

    def _flat(self, op: Op, ref: Ref, result: Tensor) -> Tensor:
        if op.written is None or ref.covers:
            return ref.flatten(result)
        old = op.operands[op.written].value
        flat = self.read(Ref(old, (old.size,), (1,), 0))
        flat = flat.to(torch.promote_types(flat.dtype, result.dtype), copy=True)
        ref.window(flat).copy_(result)
        return flat

    def _seed(self, entry: Backward) -> None:
        for seed in entry.seeds:
            ref = seed.receiver
            self.store.make_room(ref.value.device, 12 * ref.value.size)
            self.seeding(seed)
            if seed.computed:
                self._add(ref, self.read(seed.computed))
            elif seed.live:
                self._add(ref, seed.live.get().view(ref.shape))
            else:
                self._add(ref, torch.ones(ref.shape, device=ref.value.device))

    def _backward(self, op: Op, task: Task) -> None:
        self.store.make_room(op.device, self._bytes_for(op, task.wanted))
        held = [self._gradients.pop(ref.value, None) for ref in op.results]
        flats = [it.get() if it else None for it in held]
        arrived = [
            None if flat is None else ref.window(flat)
            for ref, flat in zip(op.results, flats, strict=True)
        ]
        if all(gradient is None for gradient in arrived):
            return
        self.arrived(op, arrived)
        if op.written is not None and flats[0] is not None:
            self._pass_around(op, op.operands[op.written].value, task, flats[0])
        if not task.wanted:
            return
        operands = [self.read(ref) for ref in op.operands]
        try:
            sent = self._sent(op, operands, arrived, task.wanted)
        except (RuntimeError, NotImplementedError) as error:
            flowing = tuple(it for it in task.wanted if op.operands[it].flows)
            if flowing == task.wanted or isinstance(error, torch.OutOfMemoryError):
                raise
            # Torch has no derivative for an operand that the live step held constant.
            task = task._replace(wanted=flowing)
            sent = self._sent(op, operands, arrived, flowing)
        self.differentiated(task, operands, arrived, sent)
        for position, gradient in zip(task.wanted, sent, strict=True):
            if gradient is not None:
                self._add(op.operands[position], gradient)

    def _sent(
        self, op: Op, operands: list[Tensor], arrived: list[Tensor | None], wanted: tuple[int, ...]
    ) -> list[Tensor | None]:
        needed = [
            position
            for position in wanted
            if self.needs_weight_gradients or not op.operands[position].value.is_weight
        ]
        found = execute.backward(op, operands, self._is_wide(op), arrived, needed) if needed else []
        return list(map(dict(zip(needed, found, strict=True)).get, wanted))

    def _pass_around(self, op: Op, old: Value, task: Task, flat: Tensor) -> None:
        """Sends on the gradient of what a write in place left alone, or that autograd never saw."""
        whole = Ref(old, (old.size,), (1,), 0)
        if old.is_active and not op.flows:
            self._add(whole, flat)
        elif (old.is_active or op.written in task.wanted) and not op.results[0].covers:
            rest = flat.clone()
            op.results[0].window(rest).zero_()
            self._add(whole, rest)

    def _add(self, ref: Ref, gradient: Tensor) -> None:
        if ref.overlaps:
            ref, gradient = _without_overlap(ref, gradient)
        flat = ref.flatten(gradient)
        if known := self._gradients.get(ref.value):
            flat = known.get() + flat
        self._gradients[ref.value] = self.store.keep(flat)

    def _accumulate(self, entry: Backward) -> None:
        for it in entry.accumulations:
            self.store.make_room(
                it.after.value.device, (12 if it.before else 4) * it.after.value.size
            )
            if held := self._gradients.pop(it.weight.value, None):
                gradient = it.weight.window(held.get())
            else:
                value = it.after.value
                gradient = torch.zeros(it.after.shape, dtype=value.dtype, device=value.device)
            self.accumulated(it, gradient)
            total = self.read(it.before) + gradient if it.before else gradient
            self.values[it.after.value] = self.store.keep(it.after.flatten(total))
        self._gradients.clear()


def _without_overlap(ref: Ref, gradient: Tensor) -> tuple[Ref, Tensor]:
    """Sums the gradients of elements that a window shows more than once."""
    expanded = [dim for dim, stride in enumerate(ref.stride) if not stride and ref.shape[dim] > 1]
    if expanded:
        gradient = gradient.sum(expanded, keepdim=True)
        ref = ref._replace(shape=tuple(gradient.shape))
    if not ref.overlaps:
        return ref, gradient
    size = ref.value.size
    positions = ref.window(torch.arange(size, device=gradient.device)).flatten()
    flat = gradient.new_zeros(size).index_add_(0, positions, gradient.flatten())
    return Ref(ref.value, (size,), (1,), 0), flat

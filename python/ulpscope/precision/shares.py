"""Splits the gradients' error among all operations, in three runs of the tape.

Let `e` be the error of the weights' gradients. To first order, a rounding `d` of a value adds
`d . t` to `e . e`, where `t` is how that value's gradient changes as the weights move along `e`. A
rounding of a gradient likewise adds its product with how the value itself changes. So `Recorded`
notes every rounding, and `Reference` and `Nudged` multiply them by float32 values and gradients,
before and after a small move of the weights.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from . import execute
from .local import Watched
from .plan import Graph, Task
from .repeats import Sampled
from .run import Run
from .store import Held, Store
from .sums import difference, distance, dot, norm
from .tape import Backward, Op, Ref, Seed, Value

_NUDGE = (
    1e-3  # of a weight's norm, at most: small enough to be linear, and far above float32's noise
)
_LEAST_WEIGHT = 2e-3  # stands for the size of weights that start at zero
_OTHER_DRAWS = 0.2  # a difference this large between two dtypes is another dropout mask
_SAME_GRADIENT = 0.01
_CANCELLING = 16.0
_SUMS = ("add", "sub", "rsub")


@dataclass
class Roundings:
    """What each operation's results differ by from its float32 results on the same operands."""

    values: dict[tuple[Op, int], Held] = field(default_factory=dict)
    gradients: dict[tuple[Op, Backward | None, int], Held] = field(default_factory=dict)
    sizes: dict[Op, float] = field(default_factory=dict)  # relative to the result
    overflows: list[Op] = field(default_factory=list)
    cancellations: set[Op] = field(default_factory=set)


class Recorded(Sampled):
    """Runs the step as it was, and each operation again in float32."""

    extra_bytes = 6

    def __init__(self, store: Store, graph: Graph) -> None:
        super().__init__(store, graph, lambda _: False)
        self.roundings = Roundings()

    def computed(self, op: Op, operands: list[Tensor], results: list[Tensor]) -> None:
        super().computed(op, operands, results)
        if op.name in _SUMS and operands and results[0].is_floating_point():
            sizes = [norm(it) / math.sqrt(it.numel() or 1) for it in (results[0], *operands)]
            if sizes[0] * _CANCELLING < max(sizes):
                self.roundings.cancellations.add(op)
        if not op.rounds or op.is_fixed or not any(it.is_floating_point() for it in results):
            return
        try:
            exact = execute.forward(op, operands, wide=True)
        except (RuntimeError, TypeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            op.is_fixed = True
            return
        for position, (low, wide) in enumerate(zip(results, exact, strict=True)):
            if low.is_floating_point() and (held := self._rounding(op, low, wide)):
                self.roundings.values[op, position] = held
        size = self.roundings.sizes.get(op, 0.0)
        op.is_fixed = op.random_state is not None and _OTHER_DRAWS < size < math.inf
        op.is_exact = op.name in execute.MOVES

    def seeding(self, seed: Seed) -> None:
        if seed.computed and seed.live:
            live = seed.live.get().view(seed.receiver.shape)
            if not distance(self.read(seed.computed), live) <= _SAME_GRADIENT * norm(live):
                seed.computed = None

    def differentiated(
        self,
        task: Task,
        operands: list[Tensor],
        arrived: list[Tensor | None],
        sent: list[Tensor | None],
    ) -> None:
        op = task.op
        if op is None or not op.rounds or op.is_fixed:
            return
        exact = execute.backward(op, operands, True, arrived, list(task.wanted))
        for position, low, wide in zip(task.wanted, sent, exact, strict=True):
            if low is not None and wide is not None and (held := self._rounding(op, low, wide)):
                self.roundings.gradients[op, task.backward, position] = held

    def _rounding(self, op: Op, low: Tensor, wide: Tensor) -> Held | None:
        rounding, length, overflows = difference(low, wide)
        if overflows and op not in self.roundings.overflows:
            self.roundings.overflows.append(op)
        size = math.inf if overflows else length and max(length / max(norm(wide), length), 1e-9)
        self.roundings.sizes[op] = max(size, self.roundings.sizes.get(op, 0.0))
        return self.store.keep_for_later_run(rounding.view(-1)) if length else None


class _Projecting(Watched):
    """Runs the step in float32, and multiplies each rounding by what it would be added to."""

    extra_bytes = 2

    def __init__(self, store: Store, graph: Graph, roundings: Roundings) -> None:
        super().__init__(store, graph, lambda _: True)
        self._roundings = roundings
        self.sums: dict[Op, float] = defaultdict(float)

    def arrived(self, op: Op, gradients: list[Tensor | None]) -> None:
        for position, gradient in enumerate(gradients):
            if gradient is not None and (held := self._roundings.values.get((op, position))):
                self.sums[op] += dot(held.get().view(gradient.shape), gradient)

    def differentiated(
        self,
        task: Task,
        operands: list[Tensor],
        arrived: list[Tensor | None],
        sent: list[Tensor | None],
    ) -> None:
        assert task.op
        for position in task.wanted:
            if held := self._roundings.gradients.get((task.op, task.backward, position)):
                operand = operands[position]
                self.sums[task.op] += dot(held.get().view(operand.shape), operand)


class Reference(_Projecting):
    def __init__(self, store: Store, graph: Graph, roundings: Roundings) -> None:
        super().__init__(store, graph, roundings)
        # Values of weights' functions that the step detaches, and so holds constant.
        self.constants: dict[Value, Held] = {}

    def forward(self, op: Op) -> None:
        for ref in op.operands:
            if ref.value.is_active and not ref.flows and ref.value in self.values:
                self.constants[ref.value] = self.values[ref.value]
        super().forward(op)


class Nudged(_Projecting):
    """The weights have moved by `step` times their gradients' error, wherever a gradient flows."""

    extra_bytes = 6

    def __init__(self, reference: Reference, errors: dict[Value, Held]) -> None:
        super().__init__(reference.store, reference.graph, reference._roundings)
        self._constants = reference.constants
        self._errors = errors
        self.needs_weight_gradients = self.graph.reads_gradients
        self.step = math.inf
        for value, held in errors.items():
            assert value.data
            self.store.make_room(value.device, 2 * value.size)
            size = max(norm(value.data.get()), _LEAST_WEIGHT * math.sqrt(value.size))
            if error := norm(held.get()):
                self.step = min(self.step, _NUDGE * size / error)

    def read(self, ref: Ref) -> Tensor:
        if not ref.flows and (held := self._constants.get(ref.value)):
            return ref.window(held.get())
        if ref.flows and (held := self._errors.get(ref.value)):
            assert ref.value.data
            return ref.window(held.get().float().mul_(self.step).add_(ref.value.data.get()))
        return super().read(ref)

    def computed(self, op: Op, operands: list[Tensor], results: list[Tensor]) -> None:
        """Decisions and samples are of no interest here."""


def errors_of(run: Run, reference: Run, graph: Graph) -> tuple[dict[Value, Held], float, float]:
    """Each gradient's error as backward left it, and the norms of the errors and the gradients."""
    errors, lengths, truths = {}, [], []
    for value, it in graph.raw.items():
        run.store.make_room(value.device, 10 * value.size)
        truth = reference.read(it.after)
        error, length, overflows = difference(run.read(it.after), truth)
        lengths.append(math.inf if overflows else length)
        truths.append(norm(truth))
        errors[value] = run.store.keep(it.weight.flatten(error))
    return errors, math.hypot(*lengths), math.hypot(*truths)

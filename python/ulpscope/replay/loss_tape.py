"""Records the operations from a model's outputs to the loss, to run them again without Python.

With this tape a replay gets the loss, and the gradient of logits that was too large to keep.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..core.autograd_nodes import edges_of
from ..core.frames import Stack
from ..core.frameworks import Framework, ask
from ..core.torch_internals import tree_flatten, tree_unflatten
from ..isolation.barrier import Refused
from ..observe.measure import unseen
from ..observe.nested import tensors_in
from ..observe.samples import is_narrow
from .ambient import AutocastState, autocast_as, autocast_state
from .kept_inputs import Held, may_keep

_MAX_OPERATIONS = 512
_MAX_SPARE_BYTES = 256 << 10  # of operands, where no replay's backward depends on the tape
_UNREPEATABLE = (
    *("rand", "dropout", "uniform", "bernoulli", "multinomial", "gumbel"),
    *("exponential", "poisson", "empty"),
)
_NESTING = {list, tuple, dict}


class _Slot(int):
    """Identifies a tensor that the tape computes. Model outputs are numbered by position."""


@dataclass(slots=True)
class _Operation:
    function: Callable[..., Any]
    leaves: list[object]
    shape: Any  # of the arguments' tree or, if they are flat, a list of the keywords
    results: list[_Slot]
    grad_enabled: bool
    autocast: AutocastState
    stack: Stack


class LossTape:
    def __init__(self, outputs: dict[int, Tensor], *, is_needed: bool) -> None:
        """`is_needed` says that the outputs' gradients are too large to keep."""
        # By the tensor's id, with whether it had a gradient when it was made.
        self._slots: dict[int, tuple[weakref.ref[Tensor], _Slot, bool]] = {}
        self._output_nodes: set[int] = set()
        for index, tensor in outputs.items():
            self._slots[id(tensor)] = weakref.ref(tensor), _Slot(index), True
            self._output_nodes.add(_number(tensor.grad_fn))
        self._is_needed = is_needed
        self._is_missing_operations = False
        self._next = max(outputs) + 1
        self._operations: list[_Operation] = []
        self.bytes = 0
        # Whether to record 16-bit arithmetic on targets too, for a what-if at a stop.
        self.follows_targets = False
        self.keeps_large_operands = False  # for a replay that the user has asked for
        self._loss: _Slot | None = None
        self._unscaled: _Slot | None = None

    @property
    def is_complete(self) -> bool:
        """Whether the tape reaches the loss. Compiled code or a custom function breaks it."""
        return self._loss is not None and not self._is_missing_operations

    def record(self, function: Any, args: Any, kwargs: Any, result: object, stack: Stack) -> None:
        """Adds an operation to the tape. If it is in place, `result` is the tensor it wrote."""
        results = [result] if isinstance(result, Tensor) else tensors_in(result)
        if self._loss is not None or len(self._operations) >= _MAX_OPERATIONS or not results:
            return
        leaves: list[Any] = [*args, *kwargs.values()]
        shape: Any = list(kwargs)
        if not _NESTING.isdisjoint(map(type, leaves)):
            leaves, shape = tree_flatten((args, kwargs))
        tensors = {at: self._slot_of(it) for at, it in enumerate(leaves) if isinstance(it, Tensor)}
        # A function among the arguments would be the user's Python.
        is_apart = set(tensors.values()) <= {None}
        if self.follows_targets and not any(leaves[at].requires_grad for at in tensors):
            is_apart = self._leaves_out(function, results, is_apart=is_apart)
        if is_apart or any(map(callable, leaves)):
            return
        for at, slot in tensors.items():
            leaves[at] = self._keep(leaves[at]) if slot is None else slot
        slots = list(map(_Slot, range(self._next, self._next + len(results))))
        self._next += len(slots)
        for tensor, slot in zip(results, slots, strict=True):
            self._slots[id(tensor)] = weakref.ref(tensor), slot, tensor.requires_grad
        state = torch.is_grad_enabled(), autocast_state([results[0].device]), stack
        self._operations.append(_Operation(function, leaves, shape, slots, *state))

    def _leaves_out(self, function: Any, results: list[Tensor], *, is_apart: bool) -> bool:
        """For an operation without a gradient. One that draws numbers is kept as its result."""
        name = getattr(function, "__name__", "")
        if name.rstrip("_") == "normal" or any(word in name for word in _UNREPEATABLE):
            for tensor in results:
                self._slots.pop(id(tensor), None)
            return True
        writes = name == "__setitem__" or name.startswith("__i") or name[-2:].count("_") == 1
        return is_apart and (writes or not is_narrow(results[0]))

    def loss_scaled(self, loss: Tensor) -> None:
        self._unscaled = self._slot_of(loss)

    def backward_begins(self, ends: list[Tensor]) -> None:
        if len(ends) == 1 and ends[0].numel() == 1 and not self.is_complete:
            self._loss = self._slot_of(ends[0])

    def run(
        self,
        outputs: dict[int, Tensor],
        *,
        is_scaled: bool = True,
        before: Callable[[Stack], None] = lambda _: None,
    ) -> Tensor:
        """Recomputes the loss. Empties `outputs`, so that each is freed after its last use.

        `before` is told where in the script each operation was, just before it runs.
        """
        loss, plan = self._plan(is_scaled=is_scaled)
        values = {_Slot(index): outputs.pop(index) for index in list(outputs)}
        for operation, last_used in plan:
            before(operation.stack)
            values.update(_run(operation, values))
            for slot in last_used:
                del values[slot]
        return values[loss]

    def release(self) -> None:
        """Frees large operands. The tape still runs while the script holds them."""
        for operation in self._operations:
            for leaf in operation.leaves:
                if isinstance(leaf, Held):
                    leaf.release()

    def copied(self) -> LossTape:
        """Returns a tape with copies of the operands. Raises `Refused` if one is gone."""
        twin = copy.copy(self)
        twin._operations = [
            replace(it, leaves=[at.copied() if isinstance(at, Held) else at for at in it.leaves])
            for it, _ in self._plan(is_scaled=False)[1]
        ]
        return twin

    def with_factors_of(self, other: LossTape) -> LossTape | None:
        """Returns this tape with the other's numeric factors, such as the weight of a term.

        That is the tape itself if they are the same, and None if the operations differ.
        """
        own, others = ([it for it, _ in tape._plan(is_scaled=False)[1]] for tape in (self, other))
        outlines = [[(it.function, len(it.leaves)) for it in tape] for tape in (own, others)]
        if outlines[0] != outlines[1]:
            return None
        twin, differs = copy.copy(self), False
        twin._operations = [replace(it, leaves=list(it.leaves)) for it in own]
        for operation, model in zip(twin._operations, others, strict=True):
            # Other integers are shapes and indices.
            name = getattr(operation.function, "__name__", "")
            kinds = (int, float) if "mul" in name or "div" in name else (float,)
            for at, number in enumerate(model.leaves):
                if type(number) in kinds and type(operation.leaves[at]) in kinds:
                    differs |= operation.leaves[at] != number
                    operation.leaves[at] = number
        return twin if differs else self

    def _plan(self, *, is_scaled: bool) -> tuple[_Slot, list[tuple[_Operation, set[_Slot]]]]:
        """Returns the loss, and the operations that it needs, each with what it uses last."""
        loss = self._loss if is_scaled or self._unscaled is None else self._unscaled
        assert loss is not None
        needed, plan = {loss}, []
        for operation in reversed(self._operations):
            if not needed.isdisjoint(operation.results):
                used = {leaf for leaf in operation.leaves if isinstance(leaf, _Slot)}
                plan.append((operation, used - needed))
                needed |= used
        return loss, plan[::-1]

    def _slot_of(self, leaf: Tensor) -> _Slot | None:
        """Returns a tensor's slot, unless an unrecorded custom function has given it a gradient."""
        reference, slot, had_gradient = self._slots.get(id(leaf), (None, None, False))
        is_known = reference is not None and reference() is leaf
        if not is_known or had_gradient == leaf.requires_grad:
            return slot if is_known else None
        if not ask(Framework.changes_nothing, leaf.grad_fn):
            return None
        source = next((it.leaves[0] for it in self._operations if slot in it.results), None)
        return source if isinstance(source, _Slot) else None

    def _depends_on_outputs(self, tensor: Tensor) -> bool:
        nodes = nodes_behind([tensor], first=min(self._output_nodes))
        return not self._output_nodes.isdisjoint(map(_number, nodes))

    def _keep(self, leaf: Tensor) -> Held:
        kept = leaf
        if leaf.requires_grad:
            with unseen(leaf):
                if torch.is_grad_enabled() and self._depends_on_outputs(leaf):
                    self._is_missing_operations = True
                kept = leaf.detach()
        held = Held(leaf, kept, leaf.numel() * leaf.element_size())
        total = self.bytes + held.bytes
        is_large = total > _MAX_SPARE_BYTES and not self.keeps_large_operands
        if is_large and not (self._is_needed and may_keep(total, leaf.device)):
            held.release()
        self.bytes += held.bytes
        return held


def nodes_behind(tensors: list[Tensor], first: int = 0) -> set[Any]:
    """Returns the autograd nodes that lead to the tensors, back to sequence number `first`."""
    found = set()
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found and _number(node) >= first:
            found.add(node)
            waiting += (earlier for earlier, _ in edges_of(node))
    return found


def _number(node: Any) -> int:
    return int(node._sequence_nr())


def _run(operation: _Operation, values: dict[_Slot, Tensor]) -> dict[_Slot, Tensor]:
    def resolved(leaf: object) -> object:
        if isinstance(leaf, Held):
            try:
                return leaf.value.detach()
            except Refused:
                raise Refused("an operand of the loss was too large to keep") from None
        return values[leaf] if isinstance(leaf, _Slot) else leaf

    leaves, shape = list(map(resolved, operation.leaves)), operation.shape
    if isinstance(shape, list):
        count = len(leaves) - len(shape)
        args, kwargs = leaves[:count], dict(zip(shape, leaves[count:], strict=True))
    else:
        args, kwargs = tree_unflatten(leaves, shape)
    with torch.set_grad_enabled(operation.grad_enabled), autocast_as(operation.autocast):
        result = operation.function(*args, **kwargs)
    results = tensors_in(args[0] if result is None else result)
    return dict(zip(operation.results, results, strict=True))

"""Records the operations from a model's outputs to the loss, to run them again without Python.

The gradient of large logits is too large to keep. With this tape a replay makes it again.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core.torch_internals import tree_flatten, tree_unflatten
from ..isolation.barrier import Refused
from ..observe.measure import unseen
from ..observe.nested import tensors_in
from .ambient import AutocastState, autocast_as, autocast_state
from .kept_inputs import Held, may_keep

_MAX_OPERATIONS = 512


@dataclass(frozen=True)
class _Slot:
    """Identifies a tensor that the tape computes. Model outputs are numbered by position."""

    number: int


@dataclass
class _Operation:
    function: Callable[..., Any]
    leaves: list[object]
    shape: Any
    results: list[_Slot]
    grad_enabled: bool
    autocast: AutocastState


class LossTape:
    def __init__(self, outputs: dict[int, Tensor]) -> None:
        # By the tensor's id, with whether it had a gradient when it was made.
        self._slots: dict[int, tuple[weakref.ref[Tensor], _Slot, bool]] = {}
        for index, tensor in outputs.items():
            self._assign(tensor, _Slot(index))
        self._output_nodes = {_number(tensor.grad_fn) for tensor in outputs.values()}
        self._is_missing_operations = False
        self._next = max(outputs) + 1
        self._operations: list[_Operation] = []
        self._kept_bytes = 0
        self._loss: _Slot | None = None

    @property
    def is_complete(self) -> bool:
        """Whether the tape reaches the loss. Compiled code or a custom function breaks it."""
        return self._loss is not None and not self._is_missing_operations

    def record(self, function: Any, args: Any, kwargs: Any, result: object) -> None:
        """Adds an operation to the tape. If it is in place, `result` is the tensor it wrote."""
        results = tensors_in(result)
        if self._loss is not None or len(self._operations) >= _MAX_OPERATIONS or not results:
            return
        leaves, shape = tree_flatten((args, kwargs))
        # A function among the arguments would be the user's Python.
        if not any(map(self._slot_of, leaves)) or any(map(callable, leaves)):
            return
        leaves = [self._slot_of(leaf) or self._keep(leaf) for leaf in leaves]
        slots = [_Slot(self._next + index) for index in range(len(results))]
        self._next += len(slots)
        for tensor, slot in zip(results, slots, strict=True):
            self._assign(tensor, slot)
        state = torch.is_grad_enabled(), autocast_state([results[0].device])
        self._operations.append(_Operation(function, leaves, shape, slots, *state))

    def backward_begins(self, ends: list[Tensor]) -> None:
        if len(ends) == 1 and ends[0].numel() == 1 and not self.is_complete:
            self._loss = self._slot_of(ends[0])

    def run(self, outputs: dict[int, Tensor]) -> Tensor:
        """Recomputes the loss. Empties `outputs`, so that each is freed after its last use."""
        assert self._loss is not None
        needed, plan = {self._loss}, []
        for operation in reversed(self._operations):
            if not needed.isdisjoint(operation.results):
                used = {leaf for leaf in operation.leaves if isinstance(leaf, _Slot)}
                plan.append((operation, used - needed))
                needed |= used
        values = {_Slot(index): outputs.pop(index) for index in list(outputs)}
        for operation, last_used in reversed(plan):
            values.update(_run(operation, values))
            for slot in last_used:
                del values[slot]
        return values[self._loss]

    def _slot_of(self, leaf: object) -> _Slot | None:
        """Returns a tensor's slot, unless an unrecorded custom function has given it a gradient."""
        reference, slot, had_gradient = self._slots.get(id(leaf), (None, None, False))
        if reference is None or (tensor := reference()) is not leaf or tensor is None:
            return None
        return slot if had_gradient == tensor.requires_grad else None

    def _assign(self, tensor: Tensor, slot: _Slot) -> None:
        self._slots[id(tensor)] = weakref.ref(tensor), slot, tensor.requires_grad

    def _depends_on_outputs(self, tensor: Tensor) -> bool:
        nodes = nodes_behind([tensor], first=min(self._output_nodes))
        return not self._output_nodes.isdisjoint(map(_number, nodes))

    def _keep(self, leaf: object) -> object:
        if not isinstance(leaf, Tensor):
            return leaf
        with unseen(leaf):
            if torch.is_grad_enabled() and self._depends_on_outputs(leaf):
                self._is_missing_operations = True
            held = Held(leaf, leaf.detach(), leaf.numel() * leaf.element_size())
        if not may_keep(self._kept_bytes + held.bytes, leaf.device):
            held.release()
        self._kept_bytes += held.bytes
        return held


def nodes_behind(tensors: list[Tensor], first: int = 0) -> set[Any]:
    """Returns the autograd nodes that lead to the tensors, back to sequence number `first`."""
    found = set()
    waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found and _number(node) >= first:
            found.add(node)
            waiting += (earlier for earlier, _ in node.next_functions)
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

    args, kwargs = tree_unflatten(map(resolved, operation.leaves), operation.shape)
    with torch.set_grad_enabled(operation.grad_enabled), autocast_as(operation.autocast):
        result = operation.function(*args, **kwargs)
    results = tensors_in(args[0] if result is None else result)
    return dict(zip(operation.results, results, strict=True))

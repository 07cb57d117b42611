"""Follows the code between a model's output and `backward()`, which cannot be called again.

Every value there is read as it is made, on its device. The readings come to the host only if the
step fails.
"""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..observe.measure import Reading, contents_of
from ..observe.nested import floats_in
from ..observe.operations import plain_name
from ..observe.source import script_stack
from ..torch_internals import FUNCTION_MODES, next_node_number
from .guards import FlushedGuards
from .provenance import (
    ABSORBERS,
    POLES,
    ByStorage,
    Operation,
    Value,
    new_operation,
    read_nearest_zero,
    shares_memory,
)

_MAX_OPERATIONS = 2048  # in one step, and as many autograd nodes
_LEAF_NODE = 2**64 - 1  # the sequence number of a node that accumulates into `.grad`


class LossCode:
    def __init__(self) -> None:
        self._values: ByStorage[Value | Callable[[Tensor], Value]] = ByStorage()
        self._guards = FlushedGuards()
        self._operations: list[Operation] = []
        # Autograd numbers its nodes in order, which tells who made each.
        self._nodes_after: list[int] = []
        self._saved: list[list[Value]] = []  # what each one's backward may read
        self._model_bounds: list[int] = []
        self._hooked: set[int] = set()
        self._arriving: dict[int, list[Value]] = defaultdict(list)
        # Gradients handed to a model or a parameter, in the order backward made them.
        self.handed_on: list[Value] = []
        self.last_scalar: Value | None = None
        # Each with the one operand whose infinity it would hide.
        self.absorbed: list[Operation] = []

    @property
    def is_full(self) -> bool:
        return len(self._operations) >= _MAX_OPERATIONS

    def model_ran(self, first_node: int, outputs: dict[Tensor, Callable[[Tensor], Value]]) -> None:
        """Outputs are read only if the loss code uses them, which spares a pass over logits."""
        if next_node_number() > first_node:
            self._model_bounds += [first_node, next_node_number()]
        for tensor, read in outputs.items():
            self._values[tensor] = read
            if tensor.dim() == 0:
                self.last_scalar = self.value_of(tensor)

    def find(self, tensor: Tensor) -> Value | None:
        found = self._values.get(tensor)
        if callable(found):
            found = self._values[tensor] = found(tensor)
        return found

    def value_of(self, tensor: Tensor) -> Value:
        found = self.find(tensor)
        # Otherwise it is a part of what was read, whose NaN may lie elsewhere.
        if found and _size(found.reading) == tensor.numel():
            return found
        return Value(Reading(contents_of(tensor)), same_as=lambda: found)

    def operation(
        self, raw_name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[Any], None] | None:
        name = plain_name(raw_name)
        in_place = _is_in_place(raw_name, kwargs)
        if "empty" in name or self.is_full or (in_place and not torch.is_grad_enabled()):
            return None
        if raw_name.startswith("__r") and name in POLES:  # `1 / x` arrives as `x.__rdiv__(1)`
            args = args[::-1]
        tensors = floats_in((args, kwargs))

        def read_operands() -> tuple[list[Value], Reading | None]:
            return [self.value_of(tensor) for tensor in tensors], read_nearest_zero(name, args)

        before = read_operands() if in_place else None

        def finish(result: object) -> None:
            results = floats_in(result)
            if not results:
                return
            arguments = (*args, *kwargs.values())
            operation = new_operation(name, script_stack(), arguments)
            operation.flushed_eps = self._guards.follow(name, arguments, result, script_stack)
            self._operations.append(operation)
            self._nodes_after.append(next_node_number())
            made = [tensor for tensor in results if in_place or not shares_memory(tensor, tensors)]
            if made:
                operation.operands, operation.nearest_zero = before or read_operands()
            hidden = ABSORBERS[name](args) if name in ABSORBERS and name != "clamp" else None
            for tensor, operand in zip(tensors, operation.operands, strict=False):
                if tensor is hidden:
                    self.absorbed.append(Operation(name, operation.stack, [operand]))
            self._saved.append(list(operation.operands))
            for tensor in made:
                value = self._values[tensor] = Value(Reading(contents_of(tensor)), operation)
                if name not in POLES:  # at a pole, the derivative is the cause and not the value
                    self._saved[-1].append(value)
                if tensor.dim() == 0 and tensor.requires_grad:
                    self.last_scalar = value

        return finish

    def follow_gradients(self, tensors: Iterable[Tensor]) -> None:
        """Hooks the autograd nodes that the loss code made on the way to these tensors."""
        if FUNCTION_MODES.missing:
            return
        waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
        while waiting and len(self._hooked) < _MAX_OPERATIONS:
            node = waiting.pop()
            if self._is_ours(node) and node._sequence_nr() not in self._hooked:
                self._hooked.add(node._sequence_nr())
                receivers = [receiver for receiver, _ in node.next_functions]
                # Numbers and not nodes, or the hook would keep its own graph alive.
                ours = [r._sequence_nr() if self._is_ours(r) else None for r in receivers]
                hook = _node_hook(weakref.ref(self), node._sequence_nr(), node.name(), ours)
                node.register_hook(hook)
                waiting += receivers

    def _is_ours(self, node: Any) -> bool:
        if node is None or node._sequence_nr() == _LEAF_NODE:
            return False
        passed = bisect.bisect_right(self._model_bounds, node._sequence_nr())
        return passed > 0 and passed % 2 == 0

    def _node_ran(
        self, number: int, node: str, receivers: list[int | None], sent: Any, received: Any
    ) -> None:
        at = bisect.bisect_right(self._nodes_after, number)
        operands = self._arriving.pop(number, None) or [
            Value(Reading(contents_of(gradient)), role="gradient")
            for gradient in floats_in(received)
        ]
        if at < len(self._operations):
            forward = self._operations[at]
            operation = dataclasses.replace(forward, operands=operands + self._saved[at], node=node)
        else:
            operation = Operation(node, (), operands, node=node)
        for gradient, receiver in zip(sent, receivers, strict=False):
            if gradient is not None:
                value = Value(Reading(contents_of(gradient)), operation)
                (self.handed_on if receiver is None else self._arriving[receiver]).append(value)


def _node_hook(
    reference: weakref.ref[LossCode], number: int, node: str, receivers: list[int | None]
) -> Callable[[Any, Any], None]:
    def hook(sent: Any, received: Any) -> None:
        with contextlib.suppress(Exception):  # it runs inside the user's backward
            if loss_code := reference():
                loss_code._node_ran(number, node, receivers, sent, received)

    return hook


def _is_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    if name.startswith("__"):
        return name == "__setitem__" or (name[2] == "i" and plain_name(name) != name.strip("_"))
    return name.endswith("_") or bool(kwargs.get("inplace")) or kwargs.get("out") is not None


def _size(reading: Reading) -> int:
    return torch.Size(reading.shape).numel()

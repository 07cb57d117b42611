"""Looks at every operation of a replay, and keeps those that make a NaN or an infinity."""

from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..core.autograd_nodes import note_node
from ..core.frames import Frame, Stack
from ..core.torch_internals import current_autograd_node, next_node_number
from ..observe.measure import Reading, contents_of
from ..observe.nested import floats_in
from ..observe.operations import plain_name
from ..observe.shards import is_distributed
from ..observe.source import module_stack, within
from .collectives import Collective, Collectives, is_collective
from .guards import FlushedGuards
from .provenance import ByStorage, Operation, Value, absorbed_by, read_pole, shares_memory
from .unseen_writes import UnseenWrites
from .write_guard import Run, is_operator, is_plain_view, written_by

# They replace what their first argument held, so that is no operand.
_OVERWRITERS = {"copy", "fill", "zero", "normal", "uniform", "bernoulli"}
_MAX_SENT = 32
# With these a hook or a custom backward finds NaN or Inf, or replaces them.
_VALUE_TESTS = {
    *("nan_to_num", "isnan", "isinf", "isposinf", "isneginf", "eq", "ne"),
    *("clamp", "clamp_min", "clamp_max"),
}


class Tracer:
    def __init__(
        self,
        boundary: FrameType,
        caller: Stack,
        label: Callable[[Module], Frame | None],
        collectives: Collectives,
    ) -> None:
        self._boundary = boundary
        self._caller = caller
        self._label = label
        self._collectives = collectives
        self._moment = 0
        # It may give an operation's result, if that is sure to be finite. It is then not run.
        self.shortcut: Callable[[Any, tuple[Any, ...]], Tensor | None] | None = None
        self.sent: list[Value] = []  # to other ranks, and not finite
        self.made: ByStorage[Value | None] = ByStorage()  # only what is not finite
        self.unseen = UnseenWrites(self.value_of, self._stack_here)
        self._outside: ByStorage[Callable[[Reading], Value]] = ByStorage()
        self._guards = FlushedGuards()
        self._forward_of_node: dict[int, Stack] = {}
        # Operations that turned an infinity finite, each with only the operand that held it.
        self.absorbed: list[Operation] = []
        # The non-finite gradients that were given to one of `_VALUE_TESTS`, by the node's name.
        self.tested_gradients: dict[str, list[Value]] = {}

    @property
    def tags(self) -> list[ByStorage[Any]]:
        """All that is known of where tensors came from."""
        return [self.made, self._outside, self.unseen.writers]

    def came_from(self, tensor: Tensor, read: Callable[[Reading], Value]) -> None:
        """Marks a tensor as existing before the call, even if the replay has just copied it."""
        self._outside[tensor], self.made[tensor] = read, None

    def close(self) -> None:
        """Drops the references that lead back to this object.

        The frame leads on to the script's own, whose tensors would stay until a full collection.
        """
        del self._boundary, self.unseen, self.shortcut

    def value_of(self, tensor: Tensor) -> Value:
        if unseen := self.unseen.value_of(tensor, thorough=True):
            return unseen
        reading = Reading(contents_of(tensor), thorough=True)
        if made := self.made.get(tensor):
            return Value(reading, same_as=lambda: made)
        return (self._outside.get(tensor) or Value)(reading)

    def operation(
        self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Run
    ) -> Any:
        """Traces an operation, which `run` carries out, and returns its result."""
        if is_operator(func) and any(map(is_distributed, types)):
            return NotImplemented  # Its local operations and its collectives then come here.
        if self.shortcut and (known := self.shortcut(func, args)) is not None:
            return known
        note_node(node := current_autograd_node())
        # Autograd has just made this operation's node, if it needs one.
        if node is None and next_node_number() - 1 not in self._forward_of_node:
            self._forward_of_node[next_node_number() - 1] = self._stack()

        if is_plain_view(func, args):
            return run()
        if is_collective(func):
            return self._follow_collective(Collective.of(func, args, kwargs), run)

        name = plain_name((func.overloadpacket if is_operator(func) else func).__name__)
        written = written_by(func, args, kwargs)
        inputs = {key: value for key, value in kwargs.items() if key != "out"}
        tensors = floats_in((args[1:] if written and name in _OVERWRITERS else args, inputs))

        def read_operands() -> tuple[list[Value], Reading | None]:
            return [self.value_of(tensor) for tensor in tensors], read_pole(name, args)

        before = read_operands() if written else None
        hidden = absorbed_by(name, args) if node is None else None
        absorbed = self.value_of(hidden) if isinstance(hidden, Tensor) else None
        if node and name in _VALUE_TESTS and tensors:
            self._note_test(node.name(), self.made.get(tensors[0]))
        result = run()
        if name == "set":  # It computes nothing, and a checkpoint's placeholder has no memory.
            return result
        if "empty" in name or name == "lift_fresh":
            for tensor in floats_in(result):
                (self.unseen.allocated if "empty" in name else self.unseen.imported)(tensor)
            return result

        fresh = [t for t in floats_in(result) if not shares_memory(t, tensors + written)]
        readings = [(t, Reading(contents_of(t), thorough=True)) for t in fresh + floats_in(written)]
        guard = self._guards.follow(name, args, result, self._stack)
        if bad := [(tensor, reading) for tensor, reading in readings if not reading.is_finite]:
            operation = self._operation(name, (*args, *kwargs.values()))
            operation.operands, operation.nearest_zero = before or read_operands()
            operation.flushed_eps = guard
            for tensor, reading in bad:
                self.made[tensor] = Value(reading, operation)
                self.unseen.overwritten(tensor)
        elif absorbed and not absorbed.reading.is_finite and _changes_result(name, readings[0][1]):
            self.absorbed.append(Operation(name, self._stack(), [absorbed]))
        return result

    def _note_test(self, node: str, value: Value | None) -> None:
        if value and value.made_by and value.made_by.node:
            self.tested_gradients.setdefault(node, []).append(value)

    def _follow_collective(self, collective: Collective, run: Run) -> Any:
        operands = [self.value_of(tensor) for tensor in floats_in(collective.sent)]
        self.sent += [it for it in operands if not it.reading.is_finite][
            : _MAX_SENT - len(self.sent)
        ]
        result = run()
        self._moment += 1
        for tensor in floats_in(collective.targets or result):
            self.unseen.overwritten(tensor)
            if not (reading := Reading(contents_of(tensor), thorough=True)).is_finite:
                operation = self._operation(collective.kind, ())
                operation.operands = operands
                operation.unseen = None if self._collectives.has_overflowed else "collective"
                self.made[tensor] = Value(reading, operation)
        return result

    def _operation(self, name: str, arguments: tuple[object, ...]) -> Operation:
        operation, node = Operation.of(name, self._stack_here(), arguments), current_autograd_node()
        operation.is_in_backward, operation.moment = node is not None, self._moment
        # A block that is computed again for checkpointing is still forward code.
        operation.node = node.name() if node and not torch.is_grad_enabled() else None
        return operation

    def _stack(self) -> Stack:
        return within(module_stack(self._boundary, self._label), self._caller)

    def _stack_here(self) -> Stack:
        """Returns the current stack or, in backward, that of the line which made the node."""
        if not (node := current_autograd_node()):
            return self._stack()
        forward = self._forward_of_node.get(node._sequence_nr(), self._caller)
        own = module_stack(self._boundary, self._label)
        if own and own[0].file and forward:  # a custom function, whose backward line goes on top
            return (forward[0].at(own[0]), *forward)
        return forward


def _changes_result(absorber: str, result: Reading) -> bool:
    """Whether the infinity changed the result. It does not for a clamp far inside the range."""
    return absorber != "clamp" or max(map(abs, result.numbers)) > torch.finfo(result.dtype).max / 2

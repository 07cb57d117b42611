"""Follows operations as they run, where the code cannot be called again.

That is the loss code on every step, and the inside of a model on a few. Every value is read as it
is made, on its device. The readings come to the host only if the step fails.

An operation is blamed only on readings of its operands from when it ran, so they are read again
at their use. On the host, where a reading costs no sync, that is skipped if the result is finite.
"""

import dataclasses
import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..core.autograd_nodes import edges_of
from ..core.frames import Stack
from ..core.torch_internals import FUNCTION_MODES, next_node_number
from ..observe.collective_count import CollectiveCount, world_size
from ..observe.measure import Reading, backward_hook, contents_of, resolve
from ..observe.nested import floats_in, tensors_in
from ..observe.operations import is_in_place, plain_name
from ..observe.source import script_stack
from .guards import FlushedGuards
from .live_values import LiveValues
from .provenance import POLES, Operation, Value, absorbed_by, read_pole, shares_memory
from .traced_nodes import TracedNodes
from .unseen_writes import COLLECTIVES, HANDS_OUT_MEMORY

_GIVE_NUMBERS = {"item", "tolist", "__float__"}
_MAX_NUMBERS = 256
# Each stands for many operations, of which a live trace sees none.
_OPAQUE_NODES = ("CompiledFunction", "CheckpointFunction")
# Set on a weight whose backward has added to `main_grad` itself, and returned uninitialized memory.
_FUSED = "grad_added_to_main_grad"


class LiveTrace:
    def __init__(
        self,
        stack: Callable[[], Stack] = script_stack,
        limit: int = 2048,
        *,
        is_inside_model: bool = False,
    ) -> None:
        """`limit` is the most operations to record, and also the most autograd nodes to hook."""
        self._stack = stack
        self._limit = limit
        self._is_inside_model = is_inside_model
        self._nodes = TracedNodes(is_inside_model=is_inside_model)
        self.values = LiveValues(self._nodes, stack, is_inside_model=is_inside_model)
        self._guards: FlushedGuards | None = None
        self._operations: list[Operation] = []
        self._saved: list[list[Value]] = []  # for each operation, what its backward may read
        self._hooked: set[int] = set()
        self._arriving: dict[int, list[Value]] = defaultdict(list)
        # Gradients passed on to a model or a parameter, in the order in which backward made them.
        self.outgoing_gradients: list[Value] = []
        self.last_scalar: Value | None = None
        # Operations that could turn an infinity finite, each with only the operand in question.
        self.absorbed: list[Operation] = []
        self.outputs: list[Value] = []  # of the model, for a trace inside one
        self._bad_number: Value | None = None  # the last to give Python a NaN or an infinity
        self._collectives: CollectiveCount | None = None  # only in a job of several ranks
        self.missed_collective = False  # One ran, and it is not known what that wrote to.
        if is_inside_model:
            self._count_collectives()

    @property
    def size(self) -> int:
        return len(self._operations)

    @property
    def latest_stack(self) -> Stack:
        return self._operations[-1].stack if self._operations else ()

    @property
    def is_full(self) -> bool:
        return len(self._operations) >= self._limit

    @property
    def has_steep_operation(self) -> bool:
        """Whether the derivative of any operation may have been infinite."""
        resolve(it.nearest_zero for it in self._operations if it.nearest_zero)
        return any(it.is_singular for it in self._operations)

    def cast_weights(self) -> set[int]:
        """Returns the ids of the trainable leaves from which it computed in float16."""
        made = (it for results in self._nodes.results for it in results)
        operations = (it.made_by for it in made if it.reading.dtype is torch.float16)
        operands = (it for operation in operations if operation for it in operation.operands)
        return {self.values.weights[it] for it in operands if it in self.values.weights}

    def model_ran(self, first_node: int, outputs: Callable[[], list[Value]]) -> None:
        """Records the autograd nodes of a model call. Calling `outputs` may run a replay."""
        self._nodes.model_ran(first_node, outputs)
        self._count_collectives()

    def backward_ended(self) -> None:
        if self._collectives:
            self.values.follows_collective = False
            self._collectives.forget()  # Those of a model's backward are not the loss code's.

    def _count_collectives(self) -> None:
        self._collectives = CollectiveCount() if world_size() > 1 else None

    def _note_missed_collective(self) -> None:
        if self._collectives and self._collectives.has_risen():
            self.missed_collective = self.values.follows_collective = True

    def operation(
        self, raw_name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[Any], None] | None:
        """Starts to record an operation. Returns what to call with its result, if anything."""
        name, values = plain_name(raw_name), self.values
        in_place = is_in_place(raw_name, kwargs)
        if self.is_full:
            return None
        if self._collectives:
            self._note_missed_collective()
        if "empty" in name:
            return self._allocated
        if raw_name in HANDS_OUT_MEMORY:
            values.unseen.exposed(floats_in(args[:1]))
            return None
        if name in COLLECTIVES:
            return self._exchange(name, (args, kwargs))
        if raw_name in _GIVE_NUMBERS:
            return functools.partial(self._gave_numbers, args[0])
        # Without gradients, a write to an untraced tensor usually updates a metric or an average.
        is_aside = in_place and not torch.is_grad_enabled()
        if is_aside and not any(map(values.knows, floats_in(args[:1]))):
            for target in floats_in(args[:1])[:1]:
                values.copied_into(target, floats_in(args[1:]))
            return None
        if raw_name.startswith("__r") and name in POLES:  # `1 / x` arrives as `x.__rdiv__(1)`
            args = args[::-1]
        tensors = floats_in((args, kwargs))

        def read_operands(rereads: bool) -> tuple[list[Value], Reading | None]:
            return [values.value_of(it, rereads=rereads) for it in tensors], read_pole(name, args)

        before = read_operands(True) if in_place else None
        first_node = next_node_number()

        def finish(result: object) -> None:
            results = floats_in(result)
            if not results:
                return
            arguments = (*args, *kwargs.values())
            operation = Operation.of(name, self._stack(), arguments)
            operation.may_communicate = bool(self._collectives and self._collectives.has_risen())
            self._guards = self._guards or FlushedGuards()
            operation.flushed_eps = self._guards.follow(name, arguments, result, self._stack)
            made = [tensor for tensor in results if in_place or not shares_memory(tensor, tensors)]
            computed = [Value(Reading(contents_of(tensor)), operation) for tensor in made]
            if made:
                rereads = not all(it.reading.is_known_finite for it in computed)
                operation.operands, operation.nearest_zero = before or read_operands(rereads)
                if operation.has_infinite_literal and self._is_number_read(arguments):
                    operation.has_infinite_literal = False
                    operation.operands += filter(None, [self._bad_number])
            hidden = absorbed_by(name, args) if name != "clamp" else None
            for tensor, operand in zip(tensors, operation.operands, strict=False):
                if tensor is hidden:
                    self.absorbed.append(Operation(name, operation.stack, [operand]))
            self._operations.append(operation)
            self._nodes.operation_ran(first_node, computed)
            # At a pole, the derivative is the cause and not the value.
            self._saved.append(operation.operands + ([] if name in POLES else computed))
            for tensor, value in zip(made, computed, strict=True):
                (values.written if in_place or len(made) > 1 else values.came_from)(tensor, value)
                if not tensors:
                    values.keep_source(tensor, value)
                if tensor.dim() == 0 and tensor.requires_grad:
                    self.last_scalar = value

        return finish

    def _gave_numbers(self, tensor: Tensor, result: object) -> None:
        numbers = result[:_MAX_NUMBERS] if isinstance(result, list) else [result]
        if any(isinstance(it, float) and not math.isfinite(it) for it in numbers):
            self._bad_number = self.values.value_of(tensor)

    def _is_number_read(self, arguments: tuple[object, ...]) -> bool:
        """Whether a NaN or an infinity among them may be the one that `item` or the like gave."""
        if self._bad_number is None:
            return False
        numbers = (it for it in arguments if isinstance(it, float) and not math.isfinite(it))
        return any(math.isnan(it) or it in self._bad_number.reading.numbers for it in numbers)

    def _exchange(self, name: str, arguments: object) -> Callable[[object], None] | None:
        if any(it.dtype is torch.uint8 for it in tensors_in(arguments)):
            return None  # Pickled objects may hold any tensor, so it counts as missed.
        record = self.values.unseen.exchanged(name, floats_in(arguments))

        def finish(result: object) -> None:
            record(result)
            self._count_collectives()

        return finish

    def _allocated(self, result: object) -> None:
        for tensor in floats_in(result):
            self.values.unseen.allocated(tensor)

    def follow_inputs(self, arguments: object) -> None:
        """Follows the gradients of a call's arguments. Before the first call, no node is ours."""
        if self._nodes.model_bounds:
            self._hook_nodes(floats_in(arguments))

    def model_begins(self, arguments: object) -> None:
        if self._collectives:
            self._note_missed_collective()
        self.follow_inputs(arguments)

    def follow_gradients(self, tensors: Iterable[Tensor]) -> None:
        """Hooks the autograd nodes that were made under this trace, on the way to these tensors."""
        if self._collectives:
            self._note_missed_collective()
        self._hook_nodes(tensors)

    def _hook_nodes(self, tensors: Iterable[Tensor]) -> None:
        # With no node since the only call, as where a model returns its loss, none is ours.
        if FUNCTION_MODES.missing or self._nodes.model_bounds[1:] == [next_node_number()]:
            return
        waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
        is_traced = self._nodes.is_traced
        while waiting and len(self._hooked) < self._limit:
            node = waiting.pop()
            if is_traced(node) and node._sequence_nr() not in self._hooked:
                self._hooked.add(node._sequence_nr())
                receivers = [receiver for receiver, _ in edges_of(node)]
                # Numbers and not nodes, or the hook would keep its own graph alive.
                ours = [r._sequence_nr() if is_traced(r) else None for r in receivers]
                fused = _fused_weights(receivers) if self._is_inside_model else {}
                is_custom = isinstance(node, BackwardCFunction)
                bound = (node._sequence_nr(), node.name(), is_custom, ours, fused)
                node.register_hook(backward_hook(LiveTrace._node_ran, weakref.proxy(self), *bound))
                waiting += receivers

    def arriving_at(self, node: int) -> list[Value]:
        """Returns the gradients that were sent to a node which is about to run."""
        return self._arriving.get(node, [])

    def _node_ran(
        self,
        number: int,
        node: str,
        is_custom: bool,
        receivers: list[int | None],
        fused: dict[int, weakref.ref[Tensor]],
        sent: Any,
        received: Any,
    ) -> None:
        placeholders = {at for at, weight in fused.items() if getattr(weight(), _FUSED, False)}
        readings = [
            (Reading(contents_of(gradient)), receiver)
            for index, (gradient, receiver) in enumerate(zip(sent, receivers, strict=False))
            if gradient is not None and index not in placeholders
        ]
        operands = arrived = self._arriving.pop(number, [])
        # A hook may have changed the gradients on their way, and so may adding them up. But a
        # custom backward may itself have written to those that it received.
        if not arrived or not (is_custom or all(it.is_known_finite for it, _ in readings)):
            operands = [
                Value(Reading(contents_of(gradient)), earlier=arrived, role="gradient")
                for gradient in floats_in(received)
            ]
        if (at := self._nodes.operation_at(number)) < len(self._operations):
            forward = self._operations[at]
            operation = dataclasses.replace(forward, operands=operands + self._saved[at], node=node)
        else:
            operation = Operation(node, (), operands, node=node)
        if node.startswith(_OPAQUE_NODES):
            operation = Operation(node, operation.stack, operands, node=node, unseen="compiled")
        if self._collectives:
            has_risen = self._collectives.has_risen()
            self.missed_collective |= has_risen
            operation.may_communicate = has_risen or is_custom  # Sends may go uncounted.
        for reading, receiver in readings:
            values = self.outgoing_gradients if receiver is None else self._arriving[receiver]
            values.append(Value(reading, operation))


def _fused_weights(receivers: list[Any]) -> dict[int, weakref.ref[Tensor]]:
    weights = enumerate(getattr(receiver, "variable", None) for receiver in receivers)
    return {at: weakref.ref(it) for at, it in weights if it is not None and hasattr(it, _FUSED)}

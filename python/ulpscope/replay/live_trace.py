"""Follows operations as they run, where the code cannot be called again.

That is the loss code on every step, and the inside of a model on a few. Every value is read as it
is made, on its device. The readings come to the host only if the step fails.
"""

import bisect
import dataclasses
import functools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..core.autograd_nodes import edges_of
from ..core.frames import Frame, Stack
from ..core.torch_internals import FUNCTION_MODES, next_node_number
from ..observe.measure import Reading, backward_hook, contents_of, resolve
from ..observe.nested import floats_in
from ..observe.operations import is_in_place, plain_name
from ..observe.source import script_stack
from .guards import FlushedGuards
from .provenance import POLES, ByStorage, Operation, Value, absorbed_by, read_pole, shares_memory
from .unseen_writes import COLLECTIVES, HANDS_OUT_MEMORY, UnseenWrites

_LEAF_NODE = 2**64 - 1  # the sequence number of a node that accumulates into `.grad`
_MAX_UNFOLLOWED_NODES = 64
_MAX_KEPT_BYTES = 64 << 10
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
        self._values: ByStorage[Value | Callable[[Tensor], Value]] = ByStorage()
        self._writes: UnseenWrites | None = None  # Few traces have any.
        self._guards: FlushedGuards | None = None
        self._operations: list[Operation] = []
        # Autograd numbers its nodes in order, so these bounds map a node to its operation.
        self._nodes_before: list[int] = []
        self._nodes_after: list[int] = []
        self._saved: list[list[Value]] = []  # for each operation, what its backward may read
        self._results: list[list[Value]] = []
        # Start and end (exclusive) of each range of node numbers that this trace does not cover: a
        # model's call or, for a trace inside a model, everything before it.
        self._model_bounds: list[int] = [0, next_node_number()] if is_inside_model else []
        self._model_outputs: list[Callable[[], list[Value]]] = [list] if is_inside_model else []
        self._hooked: set[int] = set()
        self._arriving: dict[int, list[Value]] = defaultdict(list)
        # Gradients passed on to a model or a parameter, in the order in which backward made them.
        self.outgoing_gradients: list[Value] = []
        self.last_scalar: Value | None = None
        # Operations that could turn an infinity finite, each with only the operand in question.
        self.absorbed: list[Operation] = []
        self.outputs: list[Value] = []  # of the model, for a trace inside one
        self.keeps_sources = False  # since an editor may stop on this step
        # Whether a gradient may overflow in code that neither this trace nor a replay follows.
        self.has_other_gradients = False
        self._weights: dict[Value, int] = {}  # the trainable leaves that it used, with their ids

    @property
    def _unseen(self) -> UnseenWrites:
        if self._writes is None:
            # By a weak proxy, so that a finished trace is freed without the garbage collector.
            value_of = functools.partial(LiveTrace.value_of, weakref.proxy(self))
            self._writes = UnseenWrites(value_of, self._stack)
        return self._writes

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
        made = (it for results in self._results for it in results)
        operations = (it.made_by for it in made if it.reading.dtype is torch.float16)
        operands = (it for operation in operations if operation for it in operation.operands)
        return {self._weights[it] for it in operands if it in self._weights}

    def came_from(self, tensor: Tensor, origin: Value | Callable[[Tensor], Value]) -> None:
        """Sets a tensor's origin. A function runs only on first use, which may save a pass."""
        self._values[tensor] = origin
        if self._writes:
            self._writes.overwritten(tensor)

    def forget_freed(self) -> None:
        self._values.forget_freed()

    def is_input(self, tensor: Tensor, model: Frame, earlier: Value | None) -> None:
        """Marks a model input, possibly after its use: keyword arguments are seen only later."""
        known = self._values.get(tensor)
        if known is None:
            self._values[tensor] = lambda it: Value(
                Reading(contents_of(it)), same_as=lambda: earlier, role="input", label=model
            )
        elif isinstance(known, Value) and known.role == "unfollowed":
            known.role, known.label, known.same_as = "input", model, lambda: earlier

    def model_ran(self, first_node: int, outputs: Callable[[], list[Value]]) -> None:
        """Records the autograd nodes of a model call. Calling `outputs` may run a replay."""
        if (end := next_node_number()) > first_node:
            self._model_bounds += first_node, end
            self._model_outputs.append(outputs)

    def find(self, tensor: Tensor) -> Value | None:
        """Returns the tensor's traced value, or None if the step was not seen to compute it."""
        found = (self._writes and self._writes.value_of(tensor)) or self._values.get(tensor)
        if callable(found):
            found = self._values[tensor] = found(tensor)
        if found is None and (not tensor.is_leaf or self._is_inside_model):
            found = self._values[tensor] = self._unfollowed(tensor)
        return found

    def value_of(self, tensor: Tensor) -> Value:
        found = self.find(tensor)
        # If the sizes differ, this is a slice of the traced tensor, and may not contain its NaN.
        if found and math.prod(found.reading.shape) == tensor.numel():
            return found
        value = Value(Reading(contents_of(tensor)), same_as=lambda: found)
        if not found:
            if tensor.requires_grad:
                self._weights[value] = id(tensor)
            value.kept = _if_small(tensor) if self.keeps_sources else None
        return value

    def _unfollowed(self, tensor: Tensor) -> Value:
        """Makes a value for a result of untraced code, finding its inputs through autograd."""
        sources: list[Callable[[], list[Value]]] = []
        waiting: list[Any] = [] if FUNCTION_MODES.missing else [tensor.grad_fn]
        for node in waiting:
            if node is None or (number := node._sequence_nr()) == _LEAF_NODE:
                continue
            passed, at = bisect.bisect_right(self._model_bounds, number), self._maker_of(number)
            # Code before the first call can overflow only in float16, which takes a cast.
            is_half = not passed and (tensor.dtype is torch.float16 or "ToCopy" in node.name())
            if passed % 2 or is_half or len(waiting) >= _MAX_UNFOLLOWED_NODES:
                self.has_other_gradients = True
            if passed % 2:
                sources.append(self._model_outputs[passed // 2])
            elif at is not None and self._results[at]:  # a view has none
                sources.append(self._results[at].copy)
            elif len(waiting) < _MAX_UNFOLLOWED_NODES:
                waiting += [earlier for earlier, _ in edges_of(node)]

        def bad_input() -> Value | None:
            values = (value for source in sources for value in source())
            return next((it for it in values if it.reading.is_harmful), None)

        return Value(Reading(contents_of(tensor)), same_as=bad_input, role="unfollowed")

    def _maker_of(self, node: int) -> int | None:
        """The index of the operation that made an autograd node."""
        at = bisect.bisect_right(self._nodes_after, node)
        return at if at < len(self._operations) and self._nodes_before[at] <= node else None

    def operation(
        self, raw_name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[Any], None] | None:
        """Starts to record an operation. Returns what to call with its result, if anything."""
        name = plain_name(raw_name)
        in_place = is_in_place(raw_name, kwargs)
        if self.is_full:
            return None
        if "empty" in name:
            return self._allocated
        if raw_name in HANDS_OUT_MEMORY:
            self._unseen.exposed(floats_in(args[:1]))
            return None
        if name in COLLECTIVES:
            return self._unseen.exchanged(name, floats_in((args, kwargs)))
        # Without gradients, a write to an untraced tensor usually updates a metric or an average.
        if in_place and not (torch.is_grad_enabled() or any(map(self._knows, floats_in(args[:1])))):
            return None
        if raw_name.startswith("__r") and name in POLES:  # `1 / x` arrives as `x.__rdiv__(1)`
            args = args[::-1]
        tensors = floats_in((args, kwargs))

        def read_operands() -> tuple[list[Value], Reading | None]:
            return [self.value_of(tensor) for tensor in tensors], read_pole(name, args)

        before = read_operands() if in_place else None
        first_node = next_node_number()

        def finish(result: object) -> None:
            results = floats_in(result)
            if not results:
                return
            arguments = (*args, *kwargs.values())
            operation = Operation.of(name, self._stack(), arguments)
            self._guards = self._guards or FlushedGuards()
            operation.flushed_eps = self._guards.follow(name, arguments, result, self._stack)
            self._operations.append(operation)
            self._nodes_before.append(first_node)
            self._nodes_after.append(next_node_number())
            made = [tensor for tensor in results if in_place or not shares_memory(tensor, tensors)]
            if made:
                operation.operands, operation.nearest_zero = before or read_operands()
            hidden = absorbed_by(name, args) if name != "clamp" else None
            for tensor, operand in zip(tensors, operation.operands, strict=False):
                if tensor is hidden:
                    self.absorbed.append(Operation(name, operation.stack, [operand]))
            self._saved.append(list(operation.operands))
            self._results.append([])
            for tensor in made:
                value = self._values[tensor] = Value(Reading(contents_of(tensor)), operation)
                if self._writes:
                    self._writes.overwritten(tensor)
                self._results[-1].append(value)
                if not tensors and self.keeps_sources:
                    value.kept = _if_small(tensor)
                if name not in POLES:  # at a pole, the derivative is the cause and not the value
                    self._saved[-1].append(value)
                if tensor.dim() == 0 and tensor.requires_grad:
                    self.last_scalar = value

        return finish

    def _knows(self, tensor: Tensor) -> bool:
        return bool(self._values.get(tensor) or (self._writes and self._writes.has(tensor)))

    def _allocated(self, result: object) -> None:
        for tensor in floats_in(result):
            self._unseen.allocated(tensor)

    def follow_inputs(self, arguments: object) -> None:
        """Follows the gradients of a call's arguments. Before the first call, no node is ours."""
        if self._model_bounds:
            self.follow_gradients(floats_in(arguments))

    def follow_gradients(self, tensors: Iterable[Tensor]) -> None:
        """Hooks the autograd nodes that were made under this trace, on the way to these tensors."""
        # With no node since the only call, as where a model returns its loss, none is ours.
        if FUNCTION_MODES.missing or self._model_bounds[1:] == [next_node_number()]:
            return
        waiting: list[Any] = [tensor.grad_fn for tensor in tensors]
        while waiting and len(self._hooked) < self._limit:
            node = waiting.pop()
            if self._is_ours(node) and node._sequence_nr() not in self._hooked:
                self._hooked.add(node._sequence_nr())
                receivers = [receiver for receiver, _ in edges_of(node)]
                # Numbers and not nodes, or the hook would keep its own graph alive.
                ours = [r._sequence_nr() if self._is_ours(r) else None for r in receivers]
                fused = _fused_weights(receivers) if self._is_inside_model else {}
                bound = (weakref.proxy(self), node._sequence_nr(), node.name(), ours, fused)
                node.register_hook(backward_hook(LiveTrace._node_ran, *bound))
                waiting += receivers

    def arriving_at(self, node: int) -> list[Value]:
        """Returns the gradients that were sent to a node which is about to run."""
        return self._arriving.get(node, [])

    def _is_ours(self, node: Any) -> bool:
        if node is None or node._sequence_nr() == _LEAF_NODE:
            return False
        passed = bisect.bisect_right(self._model_bounds, node._sequence_nr())
        return passed > 0 and passed % 2 == 0

    def _node_ran(
        self,
        number: int,
        node: str,
        receivers: list[int | None],
        fused: dict[int, weakref.ref[Tensor]],
        sent: Any,
        received: Any,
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
        if node.startswith(_OPAQUE_NODES):
            operation = Operation(node, operation.stack, operands, node=node, unseen="compiled")
        for index, (gradient, receiver) in enumerate(zip(sent, receivers, strict=False)):
            is_placeholder = index in fused and getattr(fused[index](), _FUSED, False)
            if gradient is not None and not is_placeholder:
                values = self.outgoing_gradients if receiver is None else self._arriving[receiver]
                values.append(Value(Reading(contents_of(gradient)), operation))


def _if_small(tensor: Tensor) -> Tensor | None:
    is_plain = type(tensor) is Tensor and tensor.layout is torch.strided and not tensor.is_nested
    return tensor if is_plain and tensor.untyped_storage().nbytes() <= _MAX_KEPT_BYTES else None


def _fused_weights(receivers: list[Any]) -> dict[int, weakref.ref[Tensor]]:
    weights = enumerate(getattr(receiver, "variable", None) for receiver in receivers)
    return {at: weakref.ref(it) for at, it in weights if it is not None and hasattr(it, _FUSED)}

"""Maps autograd nodes to the traced operation or the model call that made them.

Autograd numbers its nodes in order, so each maker has a range of numbers.
"""

import bisect
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.autograd_nodes import edges_of
from ..core.torch_internals import FUNCTION_MODES, next_node_number
from ..observe.measure import Reading
from .provenance import Value

_LEAF_NODE = 2**64 - 1  # the sequence number of a node that accumulates into `.grad`
_MAX_UNFOLLOWED_NODES = 64


class TracedNodes:
    def __init__(self, *, is_inside_model: bool) -> None:
        # For each operation: the next node's number before and after it, and what it computed.
        self._before: list[int] = []
        self._after: list[int] = []
        self.results: list[list[Value]] = []
        # Start and end (exclusive) of each range of node numbers that the trace does not cover: a
        # model's call or, for a trace inside a model, everything before it.
        self.model_bounds: list[int] = [0, next_node_number()] if is_inside_model else []
        self._model_outputs: list[Callable[[], list[Value]]] = [list] if is_inside_model else []

    def operation_ran(self, first_node: int, results: list[Value]) -> None:
        self._before.append(first_node)
        self._after.append(next_node_number())
        self.results.append(results)

    def model_ran(self, first_node: int, outputs: Callable[[], list[Value]]) -> None:
        if (end := next_node_number()) > first_node:
            self.model_bounds += first_node, end
            self._model_outputs.append(outputs)

    def is_traced(self, node: Any) -> bool:
        if node is None or node._sequence_nr() == _LEAF_NODE:
            return False
        passed = bisect.bisect_right(self.model_bounds, node._sequence_nr())
        return passed > 0 and passed % 2 == 0

    def operation_at(self, node: int) -> int:
        """Returns the index of the operation that made a node or, failing that, of the next one."""
        return bisect.bisect_right(self._after, node)

    def link(self, tensor: Tensor, value: Value) -> bool:
        """Walks autograd's graph from a tensor back to the nearest values that were traced.

        It sets `value.same_as` to find a bad one among those. Returns whether a gradient could
        overflow on the way.
        """
        sources: list[Callable[[], list[Value]]] = []
        may_overflow = False
        waiting: list[Any] = [] if FUNCTION_MODES.missing else [tensor.grad_fn]
        for node in waiting:
            if node is None or (number := node._sequence_nr()) == _LEAF_NODE:
                continue
            passed, at = bisect.bisect_right(self.model_bounds, number), self.operation_at(number)
            is_maker = at < len(self._before) and self._before[at] <= number
            # Code before the first call can overflow only in float16, which takes a cast.
            is_half = not passed and (tensor.dtype is torch.float16 or "ToCopy" in node.name())
            if passed % 2 or is_half or len(waiting) >= _MAX_UNFOLLOWED_NODES:
                may_overflow = True
            if passed % 2:
                sources.append(self._model_outputs[passed // 2])
            elif is_maker and self.results[at]:  # a view has none
                sources.append(self.results[at].copy)
            elif len(waiting) < _MAX_UNFOLLOWED_NODES:
                waiting += [earlier for earlier, _ in edges_of(node)]

        value.same_as = functools.partial(_bad_input, sources, value.reading)
        return may_overflow


def _bad_input(sources: list[Callable[[], list[Value]]], result: Reading) -> Value | None:
    """An input with only -inf may be a mask, and so explains no other result."""
    values = (value for source in sources for value in source() if not value.reading.is_finite)
    return next((it for it in values if it.reading.is_harmful or result.looks_like_mask), None)

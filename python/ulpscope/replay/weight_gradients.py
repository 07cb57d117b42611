"""Spares a search the gradient of a linear layer's weight, where that is sure to be finite.

It is as large as the weight, and the search only asks whether it is finite. No sum of k products
exceeds k times the largest, so the ranges of the two operands settle that for nearly every layer.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.torch_internals import current_autograd_node
from ..observe.measure import Reading, resolve, unseen
from ..observe.shards import local_values
from .blocks import GatheredBlocks, is_torchs_own
from .loss_tape import nodes_behind
from .memory_limit import Layout, is_plain
from .provenance import ByStorage

_PRODUCTS = ("MmBackward0", "AddmmBackward0")


class WeightGradients:
    """Gives zeros that take no memory for such a gradient, in a backward from `ends`."""

    def __init__(
        self, ends: list[Tensor], blocks: GatheredBlocks, check: Callable[[Tensor], None]
    ) -> None:
        """`check` is given a layer's output gradient, if that is sure to spoil its weight's."""
        self._check = check
        arrived: ByStorage[Layout] = ByStorage()  # gradients, as they reach such a product
        self._arrived = arrived
        self._nodes: set[int] = set()

        def note(gradients: tuple[Tensor | None, ...]) -> None:
            if gradients[0] is not None and is_plain(local := local_values(gradients[0])):
                arrived[local] = Layout.of(local)

        nodes = nodes_behind(ends)
        products = [(it, _weight_of(it)) for it in nodes if it.name() in _PRODUCTS]
        uses = Counter(id(weight) for _, weight in products)
        is_all_seen = all(map(is_torchs_own, nodes))
        for node, weight in products:
            if weight is not None:
                node.register_prehook(note)
                self._nodes.add(node._sequence_nr())
                # The rest of the block's backward can then use the weight's memory.
                if is_all_seen and uses[id(weight)] == 1:
                    node.register_hook(functools.partial(_free, blocks, weight))

    def result_of(self, func: Any, args: tuple[Any, ...]) -> Tensor | None:
        """Returns the zeros, or None if the operation has to be run."""
        if func is torch.ops.aten.mm.default and self._is_weight_gradient(*args):
            readings = [Reading(it) for it in args]
            resolve(readings)
            if _is_negligible(readings):
                with unseen():
                    zero: Tensor = args[0].new_zeros(())
                    return zero.expand(args[0].shape[0], args[1].shape[1])
            for operand, reading in zip(args, readings, strict=True):
                if self._arrived.get(operand) and not reading.is_finite:
                    self._check(operand)
        return None

    def _is_weight_gradient(self, left: Tensor, right: Tensor) -> bool:
        """Whether it sums over the rows of the gradient that has just arrived at a linear layer.

        The input's gradient sums over its columns, and a checkpoint's products do not take it.
        """
        node = current_autograd_node()
        if node is None or node._sequence_nr() not in self._nodes:
            return False
        if not (is_plain(left) and is_plain(right)):
            return False
        with unseen():
            views = left.t(), right, left, right.t()
        is_gradient = [self._arrived.get(view) == Layout.of(view) for view in views]
        return any(is_gradient[:2]) and not any(is_gradient[2:])


def _weight_of(product: Any) -> Tensor | None:
    """Returns the weight that a product takes, as it is or transposed."""
    node = product.next_functions[-1][0]
    if node is not None and node.name() == "TBackward0":
        node = node.next_functions[0][0]
    weight = getattr(node, "variable", None)
    if not isinstance(weight, torch.nn.Parameter) or not is_plain(local_values(weight)):
        return None
    return None if weight._backward_hooks else weight  # A hook needs the true gradient.


def _free(blocks: GatheredBlocks, weight: Tensor, *_gradients: object) -> None:
    blocks.free_early(weight)


def _is_negligible(readings: list[Reading]) -> bool:
    """Whether the product is too small to overflow, even if it is added to another gradient."""
    left = readings[0]
    if not (left.dtype.is_floating_point and all(it.numbers and it.is_finite for it in readings)):
        return False
    largest = math.prod(max(map(abs, it.numbers[:2])) for it in readings)
    limits = torch.finfo(left.dtype)
    return left.shape[1] * largest < limits.max * limits.eps / 8

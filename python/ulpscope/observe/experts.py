"""Notices the grouped matrix products with which MoE layers run their experts."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .measure import unseen

# torch's, and the stand-in that transformers uses where torch's cannot run.
_GROUPED = {"grouped_mm", "grouped_mm_fallback"}
_MAX_EXPERTS = 4096


@dataclass(frozen=True)
class GroupedProduct:
    tokens: Tensor  # [rows, inputs], sorted by expert
    weights: Tensor  # [experts, inputs, outputs]
    offsets: Tensor  # the row at which each expert ends

    @staticmethod
    def of(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> GroupedProduct | None:
        """Returns the operands, if the operation with this plain name is a grouped product."""
        if name not in _GROUPED or len(args) < 2:
            return None
        operands = (args[0], args[1], args[2] if len(args) > 2 else kwargs.get("offs"))
        with unseen():
            if [it.ndim if isinstance(it, Tensor) else None for it in operands] != [2, 3, 1]:
                return None
            tokens, weights, offsets = operands
            if type(offsets) is not Tensor or not 0 < len(offsets) <= _MAX_EXPERTS:
                return None
            # A copy, since a router may reuse its buffer. It stays on its device: no sync.
            return GroupedProduct(tokens, weights, offsets.clone())


def group_sizes(offsets: Tensor) -> list[int]:
    with unseen():
        ends = offsets.tolist()
    return [max(0, end - start) for start, end in itertools.pairwise([0, *ends])]

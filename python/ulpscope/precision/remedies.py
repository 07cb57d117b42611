"""Searches for the few lines whose rounding causes an error, and describes them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from ..observe.measure import dtype_name
from .plan import Graph
from .profile import Remedy
from .shares import Roundings
from .tape import Line, Op, Place, is_narrow

MAX_LINES = 4
_MAX_SUSPECTS = 6
_FEW_PRODUCTS = 0.25


def fewest(
    suspects: Iterable[Line],
    left_by: Callable[[list[Line]], float],
    goal: float,
    *,
    is_finite: bool,
) -> list[Line] | None:
    """The fewest of the first suspects that bring an error down to `goal`, if up to four do."""
    lines: list[Line] = []
    for suspect in list(dict.fromkeys(suspects))[:_MAX_SUSPECTS]:
        left = left_by([*lines, suspect])
        if left < math.inf or not is_finite:
            lines.append(suspect)
        if not left <= goal:
            continue
        for line in lines[:-1]:
            if left_by(fewer := [it for it in lines if it != line]) <= goal:
                lines = fewer
        return lines if len(lines) <= MAX_LINES else None
    return None


def with_neighbours(graph: Graph, sizes: dict[Line, float]) -> list[Line]:
    """The lines with large shares, and those next to the first, which may undo its gain."""
    ranked = sorted(sizes, key=lambda it: -sizes[it])
    own = [op for op in graph.ops if op.place.line in ranked[:1]]
    made = {ref.value for op in own for ref in op.results}
    read = {ref.value for op in own for ref in op.operands}
    neighbours = [
        op.place.line
        for op in graph.ops
        if op.rounds
        and not op.is_exact
        and (any(it.value in made for it in op.operands) or op.results[0].value in read)
    ]
    large, small = ([it for it in ranked if sizes[it] >= least] for least in (0.1, 0.02))
    return [*large, *neighbours, *small]


def may_promote(graph: Graph, lines: list[Line]) -> bool:
    """Whether most of the work of the step's products stays as it is with these in float32."""
    narrow = {op.whole or op for op in graph.floor}
    products = {op.whole or op for op in graph.ops if op.is_product}
    # Autograd runs two more products for each one that it differentiates.
    work = {
        op: op.results[0].numel * max(op.operands[0].shape[-1:], default=1) * (3 if op.flows else 1)
        for op in products
    }
    moved = sum(work.get(op, 0) for op in narrow if op.place.line in lines)
    return moved <= _FEW_PRODUCTS * sum(work.values())


def describe(
    graph: Graph, roundings: Roundings, shares: dict[Place, float], ops: list[Op], left: float
) -> Remedy:
    """`ops` are those of the lines that were run in float32."""
    ops = [op for op in ops if op.rounds]
    blamed = []
    # Each of the lines is needed, so the origin is the overflow or else the first to run.
    for line in dict.fromkeys(op.place.line for op in (*roundings.overflows, *ops) if op in ops):
        own = [op for op in ops if op.place.line == line]
        overflow = next((op for op in roundings.overflows if op in own), None)
        rank = lambda op: (shares.get(op.place, 0), roundings.sizes.get(op, 0))  # noqa: E731
        blamed.append(overflow or max(own, key=rank))
    first = blamed[0]
    results = {ref.value for op in ops for ref in op.results}
    cancelling = (
        op.place.line
        for op in graph.ops
        if op in roundings.cancellations and any(it.value in results for it in op.operands)
    )
    return Remedy(
        [op.place for op in blamed],
        left,
        first.name,
        "optimizer" if first in graph.after_backward else "forward",
        format_of(first),
        first in roundings.overflows,
        next(cancelling, None),
    )


def format_of(op: Op) -> str:
    op = op.whole or op
    dtypes = (ref.value.dtype for ref in (*op.results, *op.operands))
    return next((dtype_name(dtype) for dtype in dtypes if is_narrow(dtype)), "tf32")

"""Measures what a norm over all gradients hides: decisions that flip, and single bad samples."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .plan import Graph
from .run import Run
from .store import Store
from .tape import Op, Place

BAD_SAMPLE = 0.05  # the relative error of all of a sample's values, about 25 roundings of bfloat16

_MAX_WATCHED = 256  # operations of each sort
_MAX_DECISIONS = 4096  # of one operation
_MAX_ROWS, _MAX_COLUMNS, _MIN_COLUMNS = 256, 16, 4


class Count(NamedTuple):
    wrong: int
    total: int
    worst: float = 0.0

    @property
    def share(self) -> float:
        return self.wrong / max(self.total, 1)


class Watched(Run):
    """A run that keeps a small part of each decision, and of the data before it meets a weight."""

    def __init__(self, store: Store, graph: Graph, is_wide: Callable[[Op], bool]) -> None:
        super().__init__(store, is_wide)
        self.graph = graph
        self.decisions: dict[Op, Tensor] = {}
        self.rows: dict[Op, Tensor] = {}
        self.loss = 0.0  # the sum over all micro-batches

    def computed(self, op: Op, operands: list[Tensor], results: list[Tensor]) -> None:
        result = results[-1]
        if op in self.graph.after_backward or not result.numel():
            return
        if op.results[-1].value in self.graph.losses:
            self.loss += float(result.sum())
        if op.decisions and len(self.decisions) < _MAX_WATCHED:
            self.decisions[op] = _choices(op, result)
        elif op.rounds and len(self.rows) < _MAX_WATCHED and self._is_data(op, result):
            rows = result[:_MAX_ROWS].flatten(1)
            self.rows[op] = rows[:, :: max(rows.shape[1] // _MAX_COLUMNS, 1) | 1].clone()

    def _is_data(self, op: Op, result: Tensor) -> bool:
        """Behind a weight, a sample's error is as much the chosen dtype's as any line's."""
        is_batch = result.dim() > 1 and len(result) > 1 and result[0].numel() >= _MIN_COLUMNS
        is_float = result.is_floating_point()
        return is_batch and is_float and op.results[-1].value not in self.graph.from_weights


def _choices(op: Op, result: Tensor) -> Tensor:
    """One row for each choice. The order in which top-k lists its picks makes no difference."""
    rows = result.reshape(-1, 1)
    if op.name == "topk":
        dim = op.args[2] if len(op.args) > 2 else op.kwargs.get("dim", -1)
        rows = result.movedim(dim, -1).sort().values.reshape(-1, result.shape[dim])
    return rows[:: rows.numel() // _MAX_DECISIONS | 1].clone()


def flips(run: Watched, reference: Watched) -> dict[tuple[Place, str], tuple[Op, Count]]:
    """For each place that decides, its last operation and how many choices are not float32's."""
    counts: dict[tuple[Place, str], list[int]] = defaultdict(lambda: [0, 0])
    last = {}
    for op, ours in run.decisions.items():
        theirs = reference.decisions.get(op)
        if theirs is not None and theirs.shape == ours.shape:
            count = counts[op.place, op.name]
            count[0] += int((ours != theirs).any(1).sum())
            count[1] += len(ours)
            last[op.place, op.name] = op
    return {key: (last[key], Count(*count)) for key, count in counts.items()}


def flips_at(op: Op, run: Watched, reference: Watched) -> Count:
    found = flips(run, reference).get((op.place, op.name))
    return found[1] if found else Count(0, 0)


def bad_samples_at(op: Op, run: Watched, reference: Watched) -> Count:
    """A sample whose float32 values are all zero is left out, as it has no relative error."""
    if op not in run.rows or op not in reference.rows:
        return Count(0, 0)
    ours, theirs = run.rows[op].double(), reference.rows[op].double()
    lengths = torch.linalg.vector_norm(theirs, dim=1)
    errors = torch.linalg.vector_norm(ours - theirs, dim=1) / lengths
    errors = errors[(lengths > 0) & lengths.isfinite()].nan_to_num(1.0, 1.0)
    if not len(errors):
        return Count(0, 0)
    return Count(int((errors >= BAD_SAMPLE).sum()), len(errors), float(errors.max()))

"""Count sketches of a model's gradients, which stand in for them in measuring a distance.

A matrix's rows are summed, with random signs, into at most 251 rows, and its columns likewise. That
keeps squared distances in expectation. It is linear, so the sketch of a weight gradient Gᵀ·X comes
from the folded G and X, at a small part of the product's cost and memory.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator

import torch
from torch import Tensor

_BUCKETS = 251  # A prime, so that the same channel of several attention heads does not collide.
_HOST_PIECE, _DEVICE_PIECE = 1 << 19, 1 << 23  # in values


def row_spans(matrix: Tensor) -> Iterator[slice]:
    """Yields spans of rows that are small enough for their temporaries not to matter."""
    most = _HOST_PIECE if matrix.is_cpu else _DEVICE_PIECE
    rows = max(most // max(matrix.shape[1], 1), 1)
    return (slice(start, start + rows) for start in range(0, len(matrix), rows))


class Fold:
    """Sums the positions along one dimension into buckets, with random signs."""

    def __init__(self, size: int, generator: torch.Generator, device: torch.device) -> None:
        self.buckets = min(size, _BUCKETS)
        bits = torch.randint(2, (size,), generator=generator, dtype=torch.int8, device="cpu")
        self._signs = (2 * bits - 1).to(device)

    def columns(self, matrix: Tensor, first: int = 0) -> Tensor:
        """Folds a matrix whose columns are the positions from `first` on."""
        width = matrix.shape[1]
        signed = matrix * self._signs[first : first + width].float()
        whole = width - width % self.buckets
        folded = signed[:, :whole].reshape(len(matrix), -1, self.buckets).sum(1)
        folded[:, : width - whole] += signed[:, whole:]
        return folded.roll(first % self.buckets, 1)

    def rows_at(self, matrix: Tensor, positions: Tensor) -> Tensor:
        """Folds a matrix whose rows are at these positions, which may repeat."""
        folded = matrix.new_zeros(self.buckets, matrix.shape[1])
        return folded.index_add_(0, positions % self.buckets, matrix * self._signs[positions, None])


class Folds:
    """The two folds of each parameter. Sketches are comparable only if they share these."""

    def __init__(self) -> None:
        # A generator of its own, so that the run's random state is not touched.
        self._generator = torch.Generator().manual_seed(0)
        self._made: dict[Hashable, tuple[Fold, Fold]] = {}

    def of(self, key: Hashable, parameter: Tensor) -> tuple[Fold, Fold]:
        if key not in self._made:
            rows, columns = (
                Fold(size, self._generator, parameter.device) for size in _matrix_shape(parameter)
            )
            self._made[key] = rows, columns
        return self._made[key]


class Sketch:
    """The sum of the gradients that it was given, for each parameter."""

    def __init__(self, folds: Folds) -> None:
        self.folds = folds
        self._sums: dict[Hashable, Tensor] = {}

    def add_gradient(self, key: Hashable, gradient: Tensor) -> None:
        gradient = gradient.to_dense() if gradient.is_sparse else gradient
        if gradient.is_complex():
            gradient = torch.view_as_real(gradient.resolve_conj())
        if gradient.ndim < 2:
            self.add(key, gradient.to(torch.float32, copy=True))
            return
        rows, columns = self.folds.of(key, gradient)
        matrix = gradient.reshape(_matrix_shape(gradient))
        for span in row_spans(matrix):
            self.add(key, rows.columns(columns.columns(matrix[span]).T, span.start).T)

    def add(self, key: Hashable, folded: Tensor) -> None:
        self._sums[key] = self._sums[key].add_(folded) if key in self._sums else folded

    def norm(self) -> float:
        return math.hypot(*(float(it.double().norm()) for it in self._sums.values()))

    def distance(self, other: Sketch) -> float:
        """A parameter that one of them lacks, such as an expert with no tokens, counts as zero."""
        ours, theirs = self._sums, other._sums
        pairs = ((ours.get(key, 0), theirs.get(key, 0)) for key in ours.keys() | theirs.keys())
        return math.hypot(*(float(torch.as_tensor(a - b).double().norm()) for a, b in pairs))


def _matrix_shape(tensor: Tensor) -> tuple[int, int]:
    """Stacked experts become rows of one matrix, and a convolution's kernel becomes columns."""
    if tensor.ndim == 3:
        return tensor.shape[0] * tensor.shape[1], tensor.shape[2]
    return len(tensor), math.prod(tensor.shape[1:])

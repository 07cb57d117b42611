"""Measures how closely a run of the tape repeats the live step, and how closely one could.

An operation that runs in parts, or a kernel that is not deterministic, sums in another order. That
changes the last bit of a few results, and each of those changes more roundings in the next layer.
In a deep model, all roundings soon differ from the live step's, though the step is the same.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from .local import Watched
from .plan import Graph
from .store import Store
from .sums import norm
from .tape import Accumulation, Op, Value, every

_ONE_IN = 61  # A prime, so that they are not all in one column.


class Sampled(Watched):
    """Keeps the same values of each weight's gradient as were kept of the live step's."""

    def __init__(self, store: Store, graph: Graph, is_wide: Callable[[Op], bool]) -> None:
        super().__init__(store, graph, is_wide)
        self._samples: dict[Value, tuple[Accumulation, Tensor]] = {}

    def accumulated(self, accumulation: Accumulation, gradient: Tensor) -> None:
        if accumulation.live_sample is not None:
            ours = every(gradient, accumulation.sample_stride, accumulation.sample_start)
            self._samples[accumulation.after.value] = accumulation, ours.float()

    @property
    def mismatch(self) -> float:
        """The relative difference between this run's gradients and the live step's."""
        return self._distance(it.live_sample for it, _ in self._samples.values())

    def distance_to(self, other: Sampled) -> float:
        return self._distance(other._samples[key][1] for key in self._samples)

    def _distance(self, samples: Iterable[Tensor | None]) -> float:
        difference = size = 0.0
        for (it, ours), theirs in zip(self._samples.values(), samples, strict=True):
            assert theirs is not None
            both = ours.isfinite() & theirs.isfinite()
            difference += it.sample_stride * norm((ours - theirs)[both]) ** 2
            size += it.sample_stride * norm(theirs[both]) ** 2
        return math.sqrt(difference / size) if size else float(difference > 0)


class Reordered(Sampled):
    """Runs the step as it was, but moves a few of each product's results by their last bit."""

    def __init__(self, store: Store, graph: Graph) -> None:
        super().__init__(store, graph, lambda _: False)

    def computed(self, op: Op, operands: list[Tensor], results: list[Tensor]) -> None:
        result = results[0]
        if op.is_product and op.rounds and not op.is_elementwise and result.is_floating_point():
            flat = result.flatten().clone()
            flat[::_ONE_IN] *= 1 - torch.finfo(flat.dtype).eps
            results[0] = flat.view(result.shape)

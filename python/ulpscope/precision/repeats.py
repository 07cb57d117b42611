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
        if (live := accumulation.live_sample) is not None:
            ours = every(gradient, accumulation.sample_stride, accumulation.sample_start).float()
            if live.dim() > 1:
                nearest = min(live, key=lambda row: norm((row - ours).nan_to_num(0, 0, 0)))
                accumulation = accumulation._replace(live_sample=nearest)
            self._samples[accumulation.after.value] = accumulation, ours

    @property
    def mismatch(self) -> float:
        """The relative difference between this run's gradients and the live step's."""
        return self._distance(it.live_sample for it, _ in self._samples.values())

    def distance_to(self, other: Sampled) -> float:
        return self._distance(other._samples[key][1] for key in self._samples)

    def mismatches(self) -> dict[str | None, tuple[float, float]]:
        """By weight: the norms of the difference from the live gradient, and of that gradient."""
        return self._norms(it.live_sample for it, _ in self._samples.values())

    def _distance(self, samples: Iterable[Tensor | None]) -> float:
        norms = self._norms(samples).values()
        difference, size = (math.hypot(*(it[at] for it in norms)) for at in (0, 1))
        return difference / size if size else float(difference > 0)

    def _norms(self, samples: Iterable[Tensor | None]) -> dict[str | None, tuple[float, float]]:
        norms: dict[str | None, tuple[float, float]] = {}
        for (it, ours), theirs in zip(self._samples.values(), samples, strict=True):
            assert theirs is not None
            both, scale = ours.isfinite() & theirs.isfinite(), math.sqrt(it.sample_stride)
            difference, size = norms.get(it.weight.value.name, (0.0, 0.0))
            norms[it.weight.value.name] = (
                math.hypot(difference, scale * norm((ours - theirs)[both])),
                math.hypot(size, scale * norm(theirs[both])),
            )
        return norms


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

"""Samples the weights now and then, and finds what has changed them since."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..core.frames import Frame
from ..core.torch_internals import foreach_norm, version_of
from ..observe import settings
from ..observe.gradient_shares import norm_of
from ..observe.measure import are_alike, pieces_of, unseen, values_of
from ..observe.optimizers import gradient_of
from ..observe.temporaries import stacked
from ..step.context import Context

_SAMPLE = 64  # values of each parameter
_ADAMS = (torch.optim.Adam, torch.optim.AdamW)


class Snapshot:
    """Each parameter's norm and some of its values, and the optimizer's settings.

    The values stay on their device until a spike.
    """

    def __init__(self, step: int, parameters: list[Tensor], optimizer: Optimizer) -> None:
        self.step = step
        self.versions: dict[int, int | None] = {}
        self.with_gradient = {id(it) for it in parameters if gradient_of(it) is not None}
        groups: dict[tuple[torch.device, torch.dtype], list[tuple[int, Tensor]]] = defaultdict(list)
        # For each group: the id and sample size of each parameter, and all norms and samples.
        self._values: list[tuple[list[tuple[int, int]], Tensor]] = []
        with unseen(), torch.no_grad():
            self.settings = settings.of_optimizer(optimizer, 0, ())
            are_plain = are_alike(parameters)
            for parameter in parameters:
                values = parameter if are_plain else values_of(parameter)
                if values is not None and values.is_floating_point():
                    groups[values.device, values.dtype].append((id(parameter), values))
                    self.versions[id(parameter)] = version_of(parameter)
            for group in groups.values():
                keys, tensors = zip(*group, strict=True)
                samples = list(map(_sample, tensors))
                rows = list(zip(keys, map(Tensor.numel, samples), strict=True))
                self._values.append((rows, torch.cat([_norms(tensors), torch.cat(samples)])))

    def read(self) -> dict[int, tuple[float, list[float]]]:
        """Returns the norm and the values, by the parameter's id."""
        found = {}
        for rows, values in self._values:
            with unseen():
                numbers = values.tolist()
            samples = iter(numbers[len(rows) :])
            for (key, count), norm in zip(rows, numbers, strict=False):
                found[key] = norm, list(itertools.islice(samples, count))
        return found


@dataclass
class Change:
    """How a parameter has changed since a snapshot. Sizes are root mean squares."""

    label: Frame
    parameter: Tensor
    since: int
    size: float
    usual: float  # what the interval before leads one to expect
    weight_size: float
    was_written: bool  # Its version counter has moved further than those of the others.

    @property
    def ratio(self) -> float:
        return self.size / self.usual

    @property
    def relative(self) -> float:
        return self.size / max(self.weight_size, self.size / 10)


def changes_since(
    context: Context, before: Snapshot, last: Snapshot, now: Snapshot
) -> list[Change]:
    """Compares the change from `last` to `now` with that from `before` to `last`."""
    values = [it.read() for it in (before, last, now)]
    known = set(values[0]).intersection(*values[1:])
    with unseen():
        labelled = {
            id(it): (label, it) for label, it in context.models.tensors() if id(it) in known
        }
    # The steps may all go one way, or each its own.
    longer = (now.step - last.step) / max(last.step - before.step, 1)
    stretch = max(longer, math.sqrt(longer))
    earlier_writes, writes = _extra_writes(before, last), _extra_writes(last, now)
    changes = []
    for key, (label, parameter) in labelled.items():
        with unseen():
            local = values_of(parameter)
        first, second, third = (it[key] for it in values)
        if local is not None and len(first[1]) == len(second[1]) == len(third[1]):
            root = math.sqrt(local.numel())
            size, weight_size = _distance(second, third, root), second[0] / root
            # A change under a thousandth of the weight is too small to blame, however unusual.
            usual = max(_distance(first, second, root) * stretch, 1e-3 * weight_size, 1e-12)
            was_written = key in writes and key not in earlier_writes
            if 0 < size < math.inf:
                change = Change(label, parameter, last.step, size, usual, weight_size, was_written)
                changes.append(change)
    return changes


def adam_update(optimizer: Optimizer, group: dict[str, Any], parameter: Tensor) -> float | None:
    """Returns the root mean square of Adam's last update, in units of the learning rate.

    It stays under 1 while the second moment keeps up with the gradients.
    """
    state = optimizer.state.get(parameter) or {}
    tensors = [state.get(it) for it in ("exp_avg", "exp_avg_sq")]
    if not (isinstance(optimizer, _ADAMS) and all(map(torch.is_tensor, tensors))):
        return None
    with unseen():
        first, second = map(values_of, tensors)  # type: ignore[arg-type]
        count = float(state.get("step", 0))
        if first is None or second is None or first.shape != second.shape or count < 1:
            return None
        debias = [1 - float(beta) ** count for beta in group["betas"]]
        # All of it, since a few values with a tiny second moment may make the whole update.
        norms = stacked(
            (mean.float() / ((square.float() / debias[1]).sqrt() + group["eps"])).norm()
            for mean, square in zip(pieces_of(first), pieces_of(second, first), strict=True)
        )
        return math.hypot(*norms.tolist()) / float(debias[0]) / math.sqrt(first.numel())


def _norms(tensors: Sequence[Tensor]) -> Tensor:
    """Returns the norms of tensors that have one device and dtype."""
    if tensors[0].is_cpu and tensors[0].dtype is not torch.float32:
        return torch.stack(list(map(norm_of, tensors)))  # All at once would copy each in full.
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    return torch.stack(foreach_norm(list(tensors), 2, wide))


def _sample(values: Tensor) -> Tensor:
    count = values.numel()
    stride = count // _SAMPLE | 1  # It is odd, so that it does not stay in one column.
    if values.is_contiguous():
        return values.as_strided([(count + stride - 1) // stride], [stride])
    return values.take(torch.arange(0, count, stride, device=values.device))


def _distance(
    one: tuple[float, list[float]], other: tuple[float, list[float]], root: float
) -> float:
    """The norms show a change of a few rows, which the sample may miss."""
    return max(math.dist(one[1], other[1]) / math.sqrt(len(one[1])), abs(one[0] - other[0]) / root)


def _extra_writes(earlier: Snapshot, later: Snapshot) -> set[int]:
    """Returns the parameters whose versions have moved further than updates on each step would.

    An optimizer passes over those without a gradient, such as an idle expert's or a frozen layer's.
    """
    pairs = ((key, earlier.versions.get(key), it) for key, it in later.versions.items())
    counts = {key: new - old for key, old, new in pairs if old is not None and new is not None}
    updated = [count for key, count in counts.items() if key in later.with_gradient]
    steps = max(later.step - earlier.step, 1)
    usual = steps * math.ceil(statistics.median_low(updated or counts.values() or [0]) / steps)
    newly_trained = later.with_gradient - earlier.with_gradient
    return {key for key, count in counts.items() if count > usual} - newly_trained

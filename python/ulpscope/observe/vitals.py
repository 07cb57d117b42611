"""The check made on every step: loss, gradients and the last update's weights, in one sync."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..torch_internals import SCALER, foreach_norm
from .measure import all_finite, pieces_of, unseen, values_of
from .optimizers import found_inf_flags, parameters_of, scale_of


@dataclass(frozen=True)
class Vitals:
    loss: float | None
    grad_norm: float | None
    unclipped_grad_norm: float | None
    loss_scale: float | None
    gradients_finite: bool
    skipped: bool

    @property
    def loss_finite(self) -> bool:
        return self.loss is None or math.isfinite(self.loss)


UNMEASURED = Vitals(None, None, None, None, gradients_finite=True, skipped=False)


@dataclass(frozen=True)
class Clip:
    norm: Tensor  # before clipping
    scaled: bool


def norms(tensors: Iterable[Tensor]) -> list[Tensor]:
    """L2 norms of the tensors, or of their pieces, in one vector for each device and dtype."""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    with unseen():
        for tensor in tensors:
            if (values := values_of(tensor.coalesce() if tensor.is_sparse else tensor)) is not None:
                # On the host, a wider norm begins with a wider copy of the whole tensor.
                is_copied = values.is_cpu and values.element_size() < 4
                groups[values.device, values.dtype] += pieces_of(values) if is_copied else [values]
        return [
            torch.stack(foreach_norm(group, 2, torch.promote_types(dtype, torch.float32)))
            for (_, dtype), group in groups.items()
            if dtype.is_floating_point
        ]


def fetch(*groups: Sequence[Tensor]) -> list[list[float]]:
    """Each group's values, with one transfer from each device."""
    flat = [tensor for group in groups for tensor in group]
    by_device = defaultdict(list)
    values: dict[int, list[float]] = {}
    with unseen():
        for tensor in flat:
            by_device[tensor.device].append(tensor)
        for tensors in by_device.values():
            wide = (
                torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32
            )
            numbers = iter(torch.cat([t.detach().reshape(-1).to(wide) for t in tensors]).tolist())
            values.update({id(t): [next(numbers) for _ in range(t.numel())] for t in tensors})
    return [[number for tensor in group for number in values[id(tensor)]] for group in groups]


def take_vitals(
    optimizer: Optimizer,
    scaler: Any,
    losses: Sequence[Tensor],
    clips: Sequence[Clip],
    also: Sequence[Tensor],
) -> tuple[Vitals, list[float]]:
    """The step's vitals, and the values of `also`, which ride on the same sync."""
    gradients = [p.grad for p in parameters_of(optimizer) if p.grad is not None]
    flags = found_inf_flags(scaler, optimizer) if scaler else None
    clip_norms = [clip.norm for clip in clips]
    loss, sizes, clipped, scales, found, extra = fetch(
        losses,
        norms(gradients),
        clip_norms,
        [scale_of(scaler)] if scaler else [],
        flags or [],
        also,
    )
    norm = math.hypot(*sizes) if not any(map(math.isnan, sizes)) else math.nan
    if math.isinf(norm) and all_finite(gradients):
        norm = math.hypot(*map(_wide_norm, gradients))  # only the sum of squares overflowed
    finite = math.isfinite(norm) and not any(found)

    scale = scales[0] if scales else None
    inverse = 1.0 if scale is None else 1 / scale if scale else math.nan
    # The gradients may or may not still hold the scale.
    is_unknown = scaler is not None and bool(SCALER.missing)
    vitals = Vitals(
        loss=sum(loss) if loss else None,
        grad_norm=norm * (inverse if flags is None else 1) if sizes and not is_unknown else None,
        unclipped_grad_norm=clipped[0] * (inverse if clips[0].scaled else 1)
        if len(clips) == 1 and not is_unknown
        else None,
        loss_scale=scale,
        gradients_finite=finite,
        skipped=scaler is not None and (any(found) if flags is not None else not finite),
    )
    return vitals, extra


def _wide_norm(tensor: Tensor) -> float:
    with unseen():
        values = values_of(tensor)
        pieces = () if values is None else pieces_of(values)
        return math.hypot(*(float(piece.cpu().double().norm()) for piece in pieces))

"""Measures each step's loss and gradients, and the last update's weights, with one sync."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..core.torch_internals import SCALER, foreach_norm
from .clips import Clip, left_out, separate
from .measure import all_finite, are_alike, pieces_of, unseen, unseen_on, values_of
from .optimizers import checked_flags, each_once, gradients_of, is_unscaled, parameters_of, scale_of
from .shards import is_split
from .temporaries import norm_of_piece

_JOINED_VALUES = 1 << 15


class Vitals(NamedTuple):
    loss: float | None
    grad_norm: float | None
    unclipped_grad_norm: float | None
    loss_scale: float | None
    gradients_finite: bool
    skipped: bool
    is_of_all_shards: bool = False  # Otherwise `grad_norm` is that of this rank's gradients.
    # Of this rank's shards of the gradients that no clip covered. The unclipped norm lacks them.
    left_out_norm: float | None = None

    @property
    def loss_finite(self) -> bool:
        return self.loss is None or math.isfinite(self.loss)

    def as_skipped(self) -> "Vitals":
        """Returns those of a step that the script skipped, whose gradients may be gone already."""
        finite = self.gradients_finite and math.isfinite(self.unclipped_grad_norm or 0)
        # A scaler that has been updated no longer tells whether the gradients hold its scale.
        norm = self.grad_norm if self.loss_scale is None or not finite else None
        return self._replace(grad_norm=norm, gradients_finite=finite, skipped=True)


UNMEASURED = Vitals(None, None, None, None, gradients_finite=True, skipped=False)


@dataclass(frozen=True)
class UpdateAccount:
    """Holds a framework's figures for an update that it scales, clips and skips itself."""

    framework: str
    grad_norm: float | None  # before clipping, and over all shards
    loss_scale: float | None
    skipped: bool

    def applied_to(self, vitals: Vitals) -> Vitals:
        finite = vitals.gradients_finite and math.isfinite(self.grad_norm or 0) and not self.skipped
        return Vitals(vitals.loss, None, self.grad_norm, self.loss_scale, finite, self.skipped)


def norms(tensors: list[Tensor]) -> list[Tensor]:
    """Returns L2 norms that cover the tensors, in one vector for each device and dtype."""
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    with unseen(), torch.no_grad():
        if are_alike(tensors):
            groups[tensors[0].device, tensors[0].dtype] = tensors
        for tensor in () if groups else tensors:
            if (values := values_of(tensor.coalesce() if tensor.is_sparse else tensor)) is not None:
                groups[values.device, values.dtype].append(values)
        found = []
        for (device, dtype), group in groups.items():
            if dtype.is_floating_point:
                pieces = _host_pieces(group) if device.type == "cpu" else group
                if device.type == "cpu" and dtype.itemsize <= 2:
                    found.append(torch.stack(list(map(norm_of_piece, pieces))))
                else:
                    wide = torch.promote_types(dtype, torch.float32)
                    found.append(torch.stack(foreach_norm(pieces, 2, wide)))
        return found


def norm_on_device(weights: list[Tensor]) -> Tensor | None:
    """Returns the L2 norm of the weights' gradients with no sync, or None if they have none."""
    if not (parts := norms(gradients_of(weights))):
        return None
    with unseen():
        return torch.cat([it.to(parts[0].device) for it in parts]).square().sum().sqrt()


def _host_pieces(tensors: list[Tensor]) -> list[Tensor]:
    """Joins small tensors, which would each cost a call, and cuts large 16-bit ones.

    On the host, a norm in float32 begins with a float32 copy of the whole tensor.
    """
    by_shape = defaultdict(list)
    for tensor in tensors:
        by_shape[tensor.shape].append(tensor)
    pieces: list[Tensor] = []
    for shape, alike in by_shape.items():
        if shape and (count := _JOINED_VALUES // max(shape.numel(), 1) - 1) > 0:
            pieces += [torch.cat(alike[at : at + count]) for at in range(0, len(alike), count)]
        elif alike[0].element_size() > 2:
            pieces += alike
        else:
            pieces += itertools.chain(*map(pieces_of, alike))
    return pieces


def fetch(*groups: Sequence[Tensor]) -> list[list[float]]:
    """Returns each group's values, with one transfer from each device."""
    tensors = list(itertools.chain(*groups))
    by_device: dict[torch.device, list[Tensor]] = {}
    numbers: dict[torch.device, Iterator[float]] = {}
    found: list[list[float]] = []
    with unseen_on(*tensors):
        for tensor in tensors:
            values = tensor.detach() if tensor.requires_grad else tensor
            by_device.setdefault(tensor.device, []).append(values.reshape(-1))
        for device, parts in by_device.items():
            # `cat` gives the widest of the dtypes, which holds all of their values.
            numbers[device] = iter(torch.cat(parts).tolist())
        for group in groups:
            found.append([])
            for tensor in group:
                found[-1] += itertools.islice(numbers[tensor.device], tensor.numel())
    return found


def take_vitals(
    optimizer: Optimizer,
    scaler: Any,
    losses: Sequence[Tensor],
    clips: Sequence[Clip],
    also: Sequence[Tensor],
    is_untouched: bool,
) -> tuple[Vitals, list[float]]:
    """Returns the step's vitals, and the values of `also`, which are read in the same sync.

    `is_untouched` says that the gradients are as the last clip left them.
    """
    weights = each_once(parameters_of(optimizer))
    clips = separate(clips, weights)
    rest = left_out(clips, weights) if clips else []
    others = norms(gradients_of(rest)) if rest else []
    is_apart = any(it.grad is not None for it in filter(is_split, rest)) if rest else False
    if is_untouched and len(clips) == 1 and not is_apart and clips[0].covers(weights, rest):
        # The clip's own norm spares a pass over its gradients, unless it shows a fault.
        loss, (norm,), left, extra = fetch(losses, [clips[0].norm], others, also)
        if math.isfinite(whole := math.hypot(norm, *left)):
            total, clip = sum(loss) if loss else None, clips[0]
            after = math.hypot(clip.clipped(norm), *left)
            return Vitals(total, after, whole, None, True, False, clip.is_sharded), extra
    gradients = gradients_of(weights)
    was_unscaled = scaler and is_unscaled(scaler, optimizer)
    clip_norms = [clip.norm for clip in clips]
    groups = (losses, norms(gradients), clip_norms, [scale_of(scaler)] if scaler else [])
    checked = checked_flags(scaler, optimizer) if scaler else []
    loss, sizes, clipped, scales, found, left, extra = fetch(*groups, checked, others, also)
    norm = _combined(sizes)
    if math.isinf(norm) and all_finite(gradients):
        norm = math.hypot(*map(_wide_norm, gradients))  # only the sum of squares overflowed
    finite = math.isfinite(norm) and not any(found)

    scale = scales[0] if scales else None
    inverse = 1.0 if scale is None else 1 / scale if scale else math.nan
    # The gradients may or may not still hold the scale.
    is_unknown = scaler is not None and bool(SCALER.missing)
    unclipped = [
        it * inverse if clip.is_scaled else it for it, clip in zip(clipped, clips, strict=True)
    ]
    left = [it * (1 if was_unscaled else inverse) for it in left]
    unclipped += () if is_apart else left
    before = _combined(unclipped)
    is_l2 = not math.isfinite(before) or all(it.is_l2 for it in clips)
    has_unclipped = clips and is_l2 and not is_unknown
    vitals = Vitals(
        loss=sum(loss) if loss else None,
        grad_norm=norm * (1 if was_unscaled else inverse) if sizes and not is_unknown else None,
        unclipped_grad_norm=before if has_unclipped else None,
        loss_scale=scale,
        gradients_finite=finite,
        skipped=scaler is not None and (any(found) if was_unscaled else not finite),
        left_out_norm=_combined(left) if is_apart and has_unclipped else None,
    )
    return vitals, extra


def _combined(norms: list[float]) -> float:
    return math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)


def _wide_norm(tensor: Tensor) -> float:
    with unseen():
        values = values_of(tensor)
        pieces = () if values is None else pieces_of(values)
        return math.hypot(*(float(piece.cpu().double().norm()) for piece in pieces))

"""Slices and statistics of a tensor. They stay on its device, so that none costs a sync."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.log import Json
from ..link.refusal import Refusal
from ..observe.measure import unseen, values_of
from .expressions import malformed


def sliced(tensor: Tensor, node: Json) -> Tensor:
    """The values that this process holds of the tensor, cut down by the node's subscripts."""
    is_mask = tensor.dtype == torch.bool and type(tensor) is Tensor
    with unseen():
        values = tensor.detach() if is_mask else values_of(tensor)
        if values is None:
            raise Refusal("no-values", f"{path_of(node)} has no values that can be read here.")
        try:
            for subscript in node["slices"]:
                values = values[tuple(map(_index, subscript))]
        except (IndexError, ValueError) as error:
            raise Refusal("bad-slice", f"{path_of(node)} cannot be sliced so: {error}.") from None
        return values


def path_of(node: Json) -> str:
    return ".".join(node["path"])


def _index(item: object) -> Any:
    match item:
        case int():
            return item
        case "...":
            return ...
        case dict():
            return slice(item.get("start"), item.get("stop"), item.get("step"))
    raise malformed()


def statistic(node: Json, tensor: Tensor) -> Tensor:
    """Computes a statistic. All but the counts use only finite values, and are NaN without any."""
    values = sliced(tensor, node["of"])
    name = node["name"]
    with unseen(), torch.no_grad():
        # On the CPU a check costs no sync, so a finite tensor can be reduced to its min and max.
        if name in _OF_EXTREMES and values.is_cpu and values.is_floating_point() and values.numel():
            extremes = torch.stack(torch.aminmax(values))
            values = extremes if extremes.isfinite().all() else values
        # float32 would round a token id or a counter past 2^24.
        floor = torch.float32 if values.is_floating_point() else torch.float64
        values = values.to(torch.promote_types(values.dtype, floor))
        if name == "item":
            if values.numel() != 1:
                what = f"{path_of(node['of'])} has {values.numel():,} values"
                raise Refusal("not-a-number", f"{what}. Take a statistic of it, such as absmax().")
            return values.reshape(())
        if name in _COUNTS:
            return _COUNTS[name](values).count_nonzero()
        if values.numel() == 0:
            return values.new_full((), math.nan)
        if name in ("underflow", "saturation"):
            return _lost_share(name, values, node["format"], node.get("scaling"))
        if name in ("sum", "norm"):  # Without a finite value, 0 would look like a measurement.
            return _OF_FINITE[name](values).where(values.isfinite().any(), math.nan)
        if name not in _OF_FINITE:
            raise malformed()
        return _OF_FINITE[name](values)


def _filled(values: Tensor, filler: float) -> Tensor:
    return values.nan_to_num(filler, filler, filler)


def _largest(values: Tensor) -> Tensor:
    return _filled(_filled(values, -math.inf).amax(), math.nan)


def _count_finite(values: Tensor) -> Tensor:
    return values.isfinite().count_nonzero()


def _sum(values: Tensor) -> Tensor:
    return _filled(values, 0).sum(dtype=torch.float64)


def _norm(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(_filled(values, 0), dtype=torch.float64)  # type: ignore[no-any-return]


def _std(values: Tensor) -> Tensor:
    """Returns the standard deviation, with Bessel's correction as in `torch.std`."""
    count = _count_finite(values)
    return _norm(values - _sum(values) / count) / (count - 1).double().sqrt()


_OF_EXTREMES = {"min", "max", "absmax", "nan", "inf"}
_COUNTS: dict[str, Callable[[Tensor], Tensor]] = {"nan": torch.isnan, "inf": torch.isinf}
_OF_FINITE: dict[str, Callable[[Tensor], Tensor]] = {
    "max": _largest,
    "min": lambda values: -_largest(-values),
    "absmax": lambda values: _largest(values.abs()),
    "sum": _sum,
    "mean": lambda values: _sum(values) / _count_finite(values),
    "std": _std,
    "norm": _norm,
    "zeros": lambda values: (values == 0).count_nonzero().double() / _count_finite(values),
}


def _lost_share(name: str, values: Tensor, limits: Json, scaling: str | None) -> Tensor:
    """Returns the share that underflows or saturates in a format, whose limits the editor sends."""
    sizes = scaled = _filled(values, 0).abs()
    if scaling:
        amax = sizes.amax(-1, keepdim=True) if scaling == "rowwise" else sizes.amax()
        scaled = sizes * (limits["max"] / amax.double().clamp(min=1e-12)).to(sizes.dtype)
    if name == "saturation":
        past: Tensor = scaled >= limits["tie"] if limits["tieOverflows"] else scaled > limits["tie"]
        return past.count_nonzero().double() / _count_finite(values)
    non_zero = sizes > 0
    flushed: Tensor = (non_zero & (scaled <= limits["flush"])).count_nonzero()
    return flushed.double() / non_zero.count_nonzero().clamp(min=1)

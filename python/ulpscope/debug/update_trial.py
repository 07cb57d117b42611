"""Judges an update that broke a weight, by running a stand-in for its optimizer in two dtypes.

The old weights and gradients are gone by the time of the stop. So the stand-in gets small weights
of the same dtype, and gradients of every size from zero up to that step's norm.
"""

import copy
import inspect
import math
from collections import OrderedDict, defaultdict
from typing import Any

import torch
from torch import Tensor

from ..core.findings import Finding
from ..core.log import Json
from ..observe.measure import dtype_name, unseen
from ..observe.nested import floats_in
from ..observe.operations import OperationWatch
from ..observe.samples import is_narrow, sample
from ..observe.widening import Widening
from .inspection import Inspection
from .verdicts import of_update, verdict

_SIZES = 16  # of gradients, each a quarter of the one before
_STEPS = 2
_SIDE = 4


def judge_update(finding: Finding, step: Inspection) -> Json:
    broken = finding.broken_update
    optimizer, weight = (broken.optimizer(), broken.weight()) if broken else (None, None)
    is_torchs = type(optimizer).__module__.startswith("torch.optim")
    if not (broken and step.roots) or optimizer is None or weight is None:
        return of_update(finding, may_round=not is_torchs)
    norm = broken.grad_norm if broken.grad_norm and math.isfinite(broken.grad_norm) else 1.0
    largest = min(norm, torch.finfo(weight.dtype).max)
    sizes = [0.0, *(largest / 4**power for power in range(_SIZES))]

    def failing(dtype: torch.dtype, mode: OperationWatch) -> list[float] | None:
        work = lambda _: _failing_sizes(optimizer, weight, sizes, dtype, mode)  # noqa: E731
        return step.context.replayer.run(step.roots[0], work, backward=False)

    seen: set[bool] = set()  # of each operand, whether it has 16 bits
    watch = OperationWatch(lambda _, *arguments: seen.update(map(is_narrow, floats_in(arguments))))
    watch.is_on = True
    own, wide = failing(weight.dtype, watch), failing(torch.float32, Widening(torch.float32))
    if not own or wide is None:
        return of_update(finding, may_round=not is_torchs and (own is None or any(seen)))
    cause = finding.explanation.message
    tried = f"Run again on small weights, {type(optimizer).__name__} fails"
    if wide:
        message = f"{cause} {tried} in float32 too, for {_gradients(wide)}. No dtype cures it."
        return verdict("data-or-maths", message)
    outcome = f"In float32 it is finite for every gradient up to that step's norm of {norm:.3g}."
    message = f"{cause} {tried} with {dtype_name(weight.dtype)} weights, for {_gradients(own)}."
    return verdict("precision", f"{message} {outcome} {finding.fix}")


def _gradients(sizes: list[float]) -> str:
    low, high = min(sizes), max(sizes)
    return f"a gradient of {low:.2g}" if low == high else f"gradients from {low:.2g} to {high:.2g}"


def _failing_sizes(
    optimizer: Any, weight: Tensor, sizes: list[float], dtype: torch.dtype, mode: OperationWatch
) -> list[float]:
    """The sizes of gradient that make a weight NaN or infinite. `dtype` replaces narrower ones."""
    with unseen():
        values = sample(weight)
        largest = 0.0 if values is None else float(values.nan_to_num(0, 0, 0).abs().max())
    shape = [_SIDE] * min(weight.dim(), 2)
    slope = torch.linspace(-1, 1, _SIDE ** len(shape), device=weight.device).view(shape)
    kind = torch.promote_types(weight.dtype, dtype)
    weights = [torch.nn.Parameter((slope * (largest or 1)).to(kind)) for _ in sizes]
    twin = _stand_in(optimizer, weight, weights)
    with torch.no_grad(), mode:
        for _ in range(_STEPS):
            for each, size in zip(weights, sizes, strict=True):
                each.grad = (slope.flip(-1) * size).to(weight.dtype).to(kind)
            inspect.unwrap(type(optimizer).step)(twin)
    return [size for size, each in zip(sizes, weights, strict=True) if not each.isfinite().all()]


def _stand_in(optimizer: Any, weight: Tensor, weights: list[Any]) -> Any:
    """An optimizer with this weight's settings, and without the real one's hooks or state."""
    twin = object.__new__(type(optimizer))
    for name, value in vars(optimizer).items():
        if name != "step":  # A scheduler's wrapper would step the real one.
            vars(twin)[name] = OrderedDict() if name.endswith("hooks") else value
    group = next(it for it in optimizer.param_groups if any(p is weight for p in it["params"]))
    twin.param_groups, twin.state = [{**copy.copy(group), "params": weights}], defaultdict(dict)
    if isinstance(optimizer, torch.optim.Adagrad):  # It makes its state as it is built.
        twin.state = torch.optim.Adagrad(weights, fused=group.get("fused")).state
    return twin

"""Detects an update that made weights non-finite. Their norms are read at the next step's sync."""

import math
import weakref
from dataclasses import dataclass
from operator import attrgetter

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ..core import kinds
from ..core.by_identity import ByIdentity
from ..core.findings import BrokenUpdate, Explanation, Finding
from ..core.frames import Frame, Stack
from ..observe.measure import Reading, dtype_name, is_opaque, resolve
from ..observe.optimizers import parameters_of
from ..observe.samples import evidence
from ..observe.vitals import Vitals, norms
from ..step.context import Context
from ..step.step import Update

_BOUNDED = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
_DTYPE = attrgetter("dtype")


@dataclass
class _Written:
    optimizer: weakref.ref[Optimizer]
    step: int
    stack: Stack
    grad_norm: float | None


class WeightCheck:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._update: _Written | None = None
        # By optimizer: whether its last checked update was finite, with no state loaded since.
        self._is_proven: ByIdentity[bool] = ByIdentity()
        # Parameters known to be non-finite. Some are so on purpose, such as a CRF's transitions.
        self._had_nan = WeakIdKeyDictionary()
        self._bad_norms: weakref.WeakKeyDictionary[Optimizer, tuple[int, int]]
        self._bad_norms = weakref.WeakKeyDictionary()

    def before_update(self, optimizer: Optimizer) -> None:
        if self._is_proven.get(optimizer) is None:
            self._is_proven.set(optimizer, False)
            self._newly_bad(optimizer)
            self._report_opaque_tensors(optimizer)

    def _report_opaque_tensors(self, optimizer: Optimizer) -> None:
        tensors = (t for p in parameters_of(optimizer) for t in (p, p.grad) if t is not None)
        if classes := {type(t).__name__ for t in tensors if is_opaque(t)}:
            self._context.gaps.report(
                "tensor subclasses",
                f"Weights and gradients of class {', '.join(sorted(classes))} are not checked, nor "
                "counted in the gradient norm: they keep their values in a form of their own.",
            )

    def check_in_full(self, optimizer: Optimizer) -> None:
        """Makes sure that the weights are read after this optimizer's next update."""
        if self._is_proven.get(optimizer):
            self._is_proven.set(optimizer, False)

    def after_update(self, update: Update) -> None:
        optimizer, step = update.optimizer, update.step
        is_proven = self._is_proven.get(optimizer) and not step.is_audited
        if not (is_proven and _must_stay_finite(optimizer, update.vitals)):
            self._context.weight_norms = norms(parameters_of(optimizer))
            self._update = _Written(
                weakref.ref(optimizer), step.number, update.stack, update.vitals.grad_norm
            )

    def read(self, values: list[float]) -> tuple[_Written, list[Tensor]] | None:
        """Takes the weights' norms, and returns the last update with any weights that it broke."""
        update, self._update, self._context.weight_norms = self._update, None, []
        optimizer = update and update.optimizer()
        if not update or not optimizer or not values:
            return None
        counts = (sum(map(math.isnan, values)), sum(map(math.isinf, values)))
        self._is_proven.set(optimizer, counts == (0, 0))
        if counts == self._bad_norms.get(optimizer, (0, 0)):
            return None
        self._bad_norms[optimizer] = counts
        broken = self._newly_bad(optimizer)
        return (update, broken) if broken else None

    def _newly_bad(self, optimizer: Optimizer) -> list[Tensor]:
        readings = [(parameter, Reading(parameter)) for parameter in parameters_of(optimizer)]
        resolve(reading for _, reading in readings)
        broken = []
        for parameter, reading in readings:
            if reading.is_finite:
                self._had_nan.pop(parameter, None)
            elif self._had_nan.get(parameter) != reading.has_nan:
                self._had_nan[parameter] = reading.has_nan
                broken.append(parameter)
        return broken

    def finding(self, update: _Written, broken: list[Tensor]) -> Finding:
        optimizer, parameter = update.optimizer(), broken[0]
        assert optimizer is not None
        label = next((label for label, t in self._context.models.tensors() if t is parameter), None)
        state = {k: v for k, v in optimizer.state.get(parameter, {}).items() if torch.is_tensor(v)}
        tensors = {label.name if label else "parameter": parameter, **state}
        explanation = _explain(optimizer, parameter, label, len(broken) - 1)
        finding = Finding(explanation, "optimizer", update.step, update.stack, label)
        finding.op = f"{type(optimizer).__name__}.step"
        finding.evidence = evidence(**{str(name): tensor for name, tensor in tensors.items()})
        finding.broken_update = BrokenUpdate(
            update.optimizer, weakref.ref(parameter), update.grad_norm
        )
        return finding


def _must_stay_finite(optimizer: Optimizer, vitals: Vitals) -> bool:
    """Returns whether a float32 Adam or SGD step is in bounds that rule out NaN and overflow."""
    if type(optimizer) not in _BOUNDED:
        return False
    for group in optimizer.param_groups:
        rate, decay, eps = group["lr"], group["weight_decay"], group.get("eps", 1)
        first, second = group.get("betas") or (group["momentum"], 0)
        # A tensor among them could be on a device, where comparing it costs a sync.
        for setting in (rate, decay, eps, first, second):
            if not isinstance(setting, (int, float)):
                return False
        if not (0 <= rate < 10 and 0 <= decay * rate < 1 and 1e-20 <= eps < 10):
            return False
        is_float32 = set(map(_DTYPE, group["params"])) <= {torch.float32}
        if not (is_float32 and 0 <= first < 1 and 0 <= second < 1):
            return False
    norm, scale = vitals.grad_norm, vitals.loss_scale or 1
    return norm is not None and 0 <= norm < 1e12 and 1e-12 <= scale < math.inf


def _explain(optimizer: Optimizer, weight: Tensor, label: Frame | None, others: int) -> Explanation:
    group = next(g for g in optimizer.param_groups if any(p is weight for p in g["params"]))
    dtype, eps = dtype_name(weight.dtype), group.get("eps")
    more = f" and {others} more" if others else ""
    wrote = (
        f"{type(optimizer).__name__} wrote {'NaN' if Reading(weight).has_nan else 'Inf'} into "
        f"{label.name if label else 'a parameter'}{more}"
    )
    if isinstance(eps, float) and torch.tensor(eps, dtype=weight.dtype, device="cpu") == 0:
        return Explanation(
            kinds.OPTIMIZER_EPS,
            f"{wrote}: its eps of {eps:g} is zero in {dtype}, so it divided by zero (0/0 where "
            "there was no gradient).",
        )
    return Explanation(kinds.NON_FINITE_UPDATE, f"{wrote}, although the gradients were finite.")

"""Notices an update that made weights non-finite. It is read at the next step's sync."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ..gaps import Gaps
from ..observe.measure import Reading, dtype_name, is_opaque, resolve
from ..observe.models import Models
from ..observe.optimizers import parameters_of
from ..observe.source import Frame, Stack
from ..observe.vitals import Vitals, norms
from . import kinds
from .findings import Explanation, Finding


@dataclass
class Update:
    optimizer: weakref.ref[Optimizer]
    step: int
    stack: Stack
    norms: list[Tensor]


class WeightCheck:
    def __init__(self, models: Models, gaps: Gaps) -> None:
        self._models = models
        self._gaps = gaps
        self._update: Update | None = None
        self._met: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # Those whose last checked update, with the state that they have now, came out finite.
        self._proven: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        # Parameters known to be non-finite. Some are so on purpose, such as a CRF's transitions.
        self._had_nan = WeakIdKeyDictionary()
        self._bad_norms: weakref.WeakKeyDictionary[Optimizer, tuple[int, int]]
        self._bad_norms = weakref.WeakKeyDictionary()

    @property
    def pending(self) -> list[Tensor]:
        return self._update.norms if self._update else []

    def before_update(self, optimizer: Optimizer) -> None:
        if optimizer not in self._met:
            self._met.add(optimizer)
            self._newly_bad(optimizer)
            self._own_up_to_opaque_tensors(optimizer)

    def _own_up_to_opaque_tensors(self, optimizer: Optimizer) -> None:
        tensors = (t for p in parameters_of(optimizer) for t in (p, p.grad) if t is not None)
        if classes := {type(t).__name__ for t in tensors if is_opaque(t)}:
            self._gaps.report(
                "tensor subclasses",
                f"Weights and gradients of class {', '.join(sorted(classes))} are not checked, nor "
                "counted in the gradient norm: they keep their values in a form of their own.",
            )

    def lose_track(self, optimizer: Optimizer) -> None:
        """After a load, or a step that could not be checked, its next update is checked in full."""
        self._proven.discard(optimizer)

    def after_update(
        self, optimizer: Optimizer, step: int, stack: Stack, vitals: Vitals, *, audited: bool
    ) -> None:
        if optimizer in self._proven and not audited and _must_stay_finite(optimizer, vitals):
            return  # which spares a pass over all the weights
        self._update = Update(weakref.ref(optimizer), step, stack, norms(parameters_of(optimizer)))

    def read(self, values: list[float]) -> tuple[Update, list[Tensor]] | None:
        """Given the values of `pending`: the last update and the weights that it broke, if any."""
        update, self._update = self._update, None
        optimizer = update and update.optimizer()
        if not update or not optimizer or not values:
            return None
        counts = (sum(map(math.isnan, values)), sum(map(math.isinf, values)))
        if counts == (0, 0):
            self._proven.add(optimizer)
        else:
            self._proven.discard(optimizer)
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

    def finding(self, update: Update, broken: list[Tensor]) -> Finding:
        optimizer, parameter = update.optimizer(), broken[0]
        assert optimizer is not None
        label = next((label for label, t in self._models.tensors() if t is parameter), None)
        state = {k: v for k, v in optimizer.state.get(parameter, {}).items() if torch.is_tensor(v)}
        tensors = {label.name if label else "parameter": parameter, **state}
        readings = {str(name): Reading(tensor, thorough=True) for name, tensor in tensors.items()}
        return Finding(
            _explain(optimizer, parameter, label, len(broken) - 1),
            "optimizer",
            update.step,
            update.stack,
            subject=label,
            op=f"{type(optimizer).__name__}.step",
            evidence=[{"name": name, **reading.summary()} for name, reading in readings.items()],
        )


def _must_stay_finite(optimizer: Optimizer, vitals: Vitals) -> bool:
    """In float32 and within these bounds, no step of Adam or SGD can overflow or divide by zero."""

    def is_within(value: object, low: float, high: float) -> bool:
        return isinstance(value, int | float) and low <= value < high

    return (
        type(optimizer) in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
        and is_within(vitals.grad_norm, 0, 1e12)
        and is_within(vitals.loss_scale or 1, 1e-12, math.inf)
        and all(
            is_within(group["lr"], 0, 10)
            and is_within(group["weight_decay"] * group["lr"], 0, 1)
            and is_within(group.get("eps", 1), 1e-20, 10)
            and all(is_within(beta, 0, 1) for beta in group.get("betas", [group.get("momentum")]))
            and all(parameter.dtype == torch.float32 for parameter in group["params"])
            for group in optimizer.param_groups
        )
    )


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
    return Explanation(
        kinds.NON_FINITE_UPDATE,
        f"{wrote}, although the gradients were finite.",
    )

"""Float32 weights that are cast to 16 bits and back during training, as for a save or a test."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ..core.findings import Explanation, Finding
from ..core.frames import Stack
from ..observe.measure import dtype_name, unseen
from ..observe.source import script_stack
from ..step.context import Context
from ..step.listener import Listener
from ..step.step import Update
from .calls import is_plain
from .tape import is_narrow, sample
from .verdicts import STATE_DRIFT

_FIX = "Cast a copy, as in copy.deepcopy(model).half(), or use autocast."


class _Cast(NamedTuple):
    weight: weakref.ref[Tensor]
    before: Tensor
    dtype: torch.dtype
    stack: Stack


class RoundTrips(Listener):
    part = "the check of casts during training"
    starts_active = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._cast: _Cast | None = None

    def before_cast(self, model: Module) -> Callable[[], None] | None:
        """Call this before `model.to(...)` or `model.half()`, and what it returns afterwards."""
        if not self.context.optimizers.has_stepped or self._cast:
            return None
        with unseen():
            wide = (it for it in model.parameters() if it.dtype == torch.float32 and is_plain(it))
            if (weight := next(wide, None)) is None:
                return None
            before = sample(weight)

        def after() -> None:
            if is_narrow(weight.dtype):
                self._cast = _Cast(weakref.ref(weight), before, weight.dtype, script_stack())
                self.is_active = True

        return after

    def before_update(self, update: Update) -> None:
        cast, self._cast, self.is_active = self._cast, None, False
        weight = cast.weight() if cast else None
        if cast is None or weight is None or weight.dtype != torch.float32 or not update.is_sound:
            return
        with unseen():
            now = sample(weight).to(cast.before.device)
            is_rounded = torch.equal(now, cast.before.to(cast.dtype).float())
            if not is_rounded or torch.equal(now, cast.before):
                return
        label = self.context.models.label_of(weight)
        message = (
            f"A cast to {dtype_name(cast.dtype)} and back rounded {label.name} and the weights "
            "with it. Training goes on without what they lost."
        )
        explanation = Explanation(STATE_DRIFT, message, _FIX)
        step = update.step.number
        self.context.findings.report(Finding(explanation, "optimizer", step, cast.stack, label))

"""An optimizer's second moment, flushed to zero on its way into or out of a checkpoint."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..diagnose import kinds
from ..diagnose.findings import Explanation, Finding, listed
from ..diagnose.provenance import ByStorage
from ..observe.measure import Reading, dtype_name, pieces_of, to_host, unseen, values_of
from ..observe.operations import CASTS
from ..observe.source import Frame, Stack, script_stack
from .check import Call, Check, Context, Finisher, Update, evidence, is_narrow, percent

# The second moment that a step divides by, and the first moment that it divides.
_MOMENTS = {"exp_avg_sq": "exp_avg", "square_avg": "momentum_buffer"}
_MIN_SHARE = 0.01


@dataclass
class _Loss:
    label: Frame
    key: str
    reading: Reading
    counts: list[Tensor]  # flushed, and non-zero before
    stack: Stack


class FlushedState(Check):
    between_steps = CASTS

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._moments: ByStorage[tuple[Frame, str]] = ByStorage()
        self._casts: list[_Loss] = []
        self._loaded: list[tuple[Optimizer, Stack]] = []

    def state_taken(self, optimizer: Optimizer) -> None:
        for label, key, second, _ in self._moments_of(optimizer):
            self._moments[second] = (label, key)

    def operation(self, call: Call) -> Finisher | None:
        source = call.args[0]
        moment = self._moments.get(source) if isinstance(source, Tensor) else None
        return functools.partial(self._cast, source, *moment) if moment else None

    def _cast(self, source: Tensor, label: Frame, key: str, result: Any) -> None:
        if isinstance(result, Tensor) and result.dtype == source.dtype:
            self._moments[result] = (label, key)  # moved to the CPU first
        elif is_narrow(result) and (counts := _flushed(result, source)):
            self._casts.append(_Loss(label, key, Reading(result), counts, script_stack()))

    def saved(self, step: int) -> None:
        """Only now is a cast known to have been for a checkpoint."""
        casts, self._casts = self._casts, []
        self._report(casts, step, "Casting the optimizer state to {dtype} for the checkpoint")

    def state_loaded(self, optimizer: Optimizer) -> None:
        self._loaded = [*self._loaded[-7:], (optimizer, script_stack())]

    def before_update(self, update: Update) -> None:
        """A first moment without a second cannot come from training."""
        stack = next((stack for loaded, stack in self._loaded if loaded is update.optimizer), None)
        if stack is None:
            return
        self._loaded = [entry for entry in self._loaded if entry[0] is not update.optimizer]
        losses = [
            _Loss(label, key, Reading(second), counts, stack)
            for label, key, second, first in self._moments_of(update.optimizer)
            # State that is narrow in the run itself flushes there too, with or without a resume.
            if first is not None and not is_narrow(second) and (counts := _flushed(second, first))
        ]
        if not self.context.findings.of_kind(kinds.FLUSHED_OPTIMIZER_STATE):
            self._report(losses, update.step, "A narrow dtype in the loaded optimizer state")

    def step_ends(self) -> None:
        self._moments, self._casts = ByStorage(), []

    def _moments_of(self, optimizer: Optimizer) -> Iterator[tuple[Frame, str, Tensor, Any]]:
        labels = {id(tensor): label for label, tensor in self.context.models.tensors()}
        for parameter, state in optimizer.state.items():
            for key, first in _MOMENTS.items():
                if isinstance(state, dict) and isinstance(state.get(key), Tensor):
                    label = labels.get(id(parameter), Frame("a parameter"))
                    yield label, key, state[key], state.get(first)

    def _report(self, losses: list[_Loss], step: int, culprit: str) -> None:
        counts = iter(to_host([count for loss in losses for count in loss.counts]))
        measured = [(next(counts), next(counts), loss) for loss in losses]
        harmed = [
            (n, n / total, loss) for n, total, loss in measured if n and n >= _MIN_SHARE * total
        ]
        if not harmed:
            return
        (_, share, worst), *others = sorted(harmed, key=lambda entry: -entry[0])
        message = (
            f"{culprit.format(dtype=dtype_name(worst.reading.dtype))} flushed {percent(share)} of "
            f"{worst.label.name}'s {worst.key} to zero."
        )
        explanation = Explanation(kinds.FLUSHED_OPTIMIZER_STATE, message)
        finding = Finding(explanation, "checkpoint", step, worst.stack, worst.label)
        finding.evidence = evidence(**{worst.key: worst.reading})
        if others:
            names = [f"{loss.label.name} ({percent(part)})" for _, part, loss in others]
            finding.consequences = [f"It also hit {listed(names)}."]
            finding.also_concerns = [loss.label.name for _, _, loss in others]
        self.context.report(finding)


def _flushed(narrowed: Tensor, witness: Tensor) -> list[Tensor]:
    with unseen():
        now, before = values_of(narrowed), values_of(witness)
        if now is None or before is None or now.shape != before.shape:
            return []
        # Below this, the square of a gradient is zero in float32 too.
        counts = torch.zeros(2, dtype=torch.int64, device=now.device)
        for old, new in zip(pieces_of(before, like=now), pieces_of(now), strict=True):
            live = old.abs().to(now.device) > 1e-18
            counts += torch.stack([(live & (new == 0)).count_nonzero(), live.count_nonzero()])
        return list(counts)

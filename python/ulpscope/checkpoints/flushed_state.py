"""An optimizer's second moment, flushed to zero on its way into or out of a checkpoint."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..core import kinds
from ..core.findings import Explanation, Finding, listed, percent
from ..core.frames import Frame, Stack
from ..observe.measure import Reading, dtype_name, pieces_of, to_host, unseen, values_of
from ..observe.operations import CASTS, Finisher, plain_name
from ..observe.samples import evidence, is_narrow
from ..observe.source import script_stack
from ..replay.provenance import ByStorage
from ..step.context import Context
from ..step.step import Update
from .log import CheckpointLog, LogReader

# The state key of each second moment, and that of the first moment which it divides.
_MOMENTS = {"exp_avg_sq": "exp_avg", "square_avg": "momentum_buffer"}
_MIN_SHARE = 0.01


@dataclass
class _Loss:
    label: Frame
    key: str
    reading: Reading
    counts: list[Tensor]  # flushed, and non-zero before
    stack: Stack


class FlushedState(LogReader):
    part = "the FlushedState check"

    def __init__(self, context: Context, log: CheckpointLog) -> None:
        super().__init__(context, log)
        self._moments: ByStorage[tuple[Frame, str]] | None = None
        self._casts: list[_Loss] = []

    def optimizer_state_taken(self, optimizer: Optimizer) -> None:
        self._moments, self.is_active = self._moments or ByStorage(), True
        for label, key, second, _ in self._moments_of(optimizer):
            self._moments[second] = (label, key)
        if self._operation not in (hooks := self.context.step.after_update_hooks):
            hooks.append(self._operation)

    def _operation(self, name: str, args: tuple[Any, ...], _kwargs: object) -> Finisher | None:
        if self._moments is None or plain_name(name) not in CASTS:
            return None
        with unseen():
            moment = self._moments.get(args[0]) if isinstance(args[0], Tensor) else None
        return functools.partial(self._cast, args[0], *moment) if moment else None

    def _cast(self, source: Tensor, label: Frame, key: str, result: Any) -> None:
        with unseen():
            if self._moments and isinstance(result, Tensor) and result.dtype == source.dtype:
                self._moments[result] = (label, key)  # It was moved to the CPU first.
            elif is_narrow(result) and (counts := _flushed(result, source)):
                self._casts.append(_Loss(label, key, Reading(result), counts, script_stack()))

    def save_begins(self) -> None:
        """Reports the casts, which are only now known to have been for a checkpoint."""
        if self._casts:
            casts, self._casts = self._casts, []
            culprit = "Casting the optimizer state to {dtype} for the checkpoint"
            self._report(casts, self.context.optimizers.steps_done, culprit)

    def before_update(self, update: Update) -> None:
        """Looks for flushing in loaded state: second moments of zero whose first is not."""
        self._moments, self._casts, self.is_active = None, [], bool(self._log.loads_of)
        loads = self._log.loads_of.get(update.optimizer) if update.is_sound else None
        if not (loads and (loaded := loads.state_of(update.optimizer))):
            return
        losses = [
            _Loss(label, key, Reading(second), counts, loaded.stack)
            for label, key, second, first in self._moments_of(update.optimizer)
            # State that is narrow in the run itself flushes there too, with or without a resume.
            if first is not None and not is_narrow(second) and (counts := _flushed(second, first))
        ]
        if not self.context.findings.of_kind(kinds.FLUSHED_OPTIMIZER_STATE):
            self._report(losses, update.step.number, "A narrow dtype in the loaded optimizer state")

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
        self.context.findings.report(finding)


def _flushed(narrowed: Tensor, reference: Tensor) -> list[Tensor]:
    """Counts the non-zero values of `reference`: those that are zero in `narrowed`, and all."""
    with unseen():
        now, before = values_of(narrowed), values_of(reference)
        if now is None or before is None or now.shape != before.shape:
            return []
        counts = torch.zeros(2, dtype=torch.int64, device=now.device)
        for old, new in zip(pieces_of(before, like=now), pieces_of(now), strict=True):
            # Below this, the square of a gradient is zero in float32 too.
            live = old.abs().to(now.device) > 1e-18
            counts += torch.stack([(live & (new == 0)).count_nonzero(), live.count_nonzero()])
        return list(counts)

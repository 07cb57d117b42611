"""What this rank saw of DDP's averaging: the reason, or the excuse, for replicas that differ."""

from __future__ import annotations

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from ..diagnose.model_call import ModelCall
from ..observe.measure import unseen
from ..observe.models import unwrap
from ..observe.optimizers import parameters_of
from ..observe.source import Stack
from ..silent.check import Update, sample
from .layout import Layout

# A script that keeps agreeing all the same averages its gradients by hand.
_MAX_SUSPICIONS = 4


@dataclass(frozen=True)
class Lapse:
    """A step whose gradients were not all averaged."""

    step: int
    stack: Stack
    why: str
    fix: str


class Averaging:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        # The first of each since the replicas last agreed.
        self.mistake: Lapse | None = None
        self.local_step: Lapse | None = None
        # Local SGD brings its replicas together by writing to their weights between updates.
        self.is_by_hand = False
        self._suspicions = 0
        self._watched: tuple[weakref.ref[Tensor], Tensor] | None = None

    def before_update(self, update: Update) -> bool:
        """True if this step is likely to part the replicas, so that the next is worth a look."""
        self.look_for_averaging()
        wrappers = list(self._layout.wrappers)
        if self.mistake or not wrappers:
            return False
        calls = [call for call in update.trace.calls if call.had_backward]
        synced = update.trace.reduction.synced
        through = [call for call in calls if call in synced]
        wrapped = [unwrap(it) for it in wrappers if it not in self._layout.models.compiled]
        bypassing = [c for c in calls if c not in synced and any(c.module is m for m in wrapped)]
        if bypassing and not through:
            self.mistake = _lapse(
                update,
                bypassing[0],
                "The module inside DistributedDataParallel was called directly, so its gradients "
                "were not averaged.",
                "Call the DDP wrapper, not its .module, whenever the result is trained on.",
            )
        elif through and not synced[through[-1]] and any(synced[call] for call in through):
            self.mistake = _lapse(
                update,
                through[-1],
                "The last micro-batch ran under no_sync(), so its gradients were not averaged.",
                "Run the last micro-batch before each optimizer step outside no_sync().",
            )
        elif not self.local_step and _is_unsynced(through, synced, wrappers):
            self.local_step = _lapse(
                update,
                through[-1] if through else None,
                "The optimizer steps on gradients from no_sync(), and the weights are never "
                "averaged.",
                "Run the last micro-batch before each optimizer step outside no_sync().",
            )
        self._suspicions += self.mistake is not None
        return self.mistake is not None and self._suspicions <= _MAX_SUSPICIONS

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        if self.local_step and not self.is_by_hand:
            trained = (p for p in parameters_of(optimizer) if p.grad is not None)
            parameter = next(trained, None)
            with unseen():
                if parameter is not None and (values := sample(parameter)) is not None:
                    self._watched = (weakref.ref(parameter), values)

    def look_for_averaging(self) -> None:
        watched, self._watched = self._watched, None
        if watched and (parameter := watched[0]()) is not None:
            with unseen():
                now = sample(parameter)
                self.is_by_hand = now is None or not torch.equal(now.cpu(), watched[1].cpu())

    def replicas_agreed(self, step: int) -> None:
        """Before that step's update."""
        if self.mistake and self.mistake.step < step:
            self.mistake = None
        if self.local_step and self.local_step.step < step:
            self.local_step = None


def _is_unsynced(
    calls: list[ModelCall],
    synced: weakref.WeakKeyDictionary[ModelCall, bool],
    wrappers: list[torch.nn.Module],
) -> bool:
    if calls:
        return not synced[calls[-1]]
    # The calls of a compiled wrapper are not seen, but it notes whether the last one synced.
    return not all(wrapper.require_forward_param_sync for wrapper in wrappers)


def _lapse(update: Update, call: ModelCall | None, why: str, fix: str) -> Lapse:
    return Lapse(update.step, call.stack if call else update.stack, why, fix)

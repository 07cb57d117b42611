"""What this rank saw of DDP's averaging: the reason, or the excuse, for replicas that differ."""

import weakref

import torch
from torch import Tensor

from ..observe.measure import unseen
from ..observe.optimizers import parameters_of
from ..observe.samples import sample
from ..step.step import MissedAveraging, Update

# A script that keeps agreeing all the same averages its gradients by hand.
_MAX_SUSPICIONS = 4


class Averaging:
    def __init__(self) -> None:
        # The first of each since the replicas last agreed.
        self.mistake: MissedAveraging | None = None
        self.local_step: MissedAveraging | None = None
        # Local SGD brings its replicas together by writing to their weights between updates.
        self.is_by_hand = False
        self._suspicions = 0
        self._watched: tuple[weakref.ref[Tensor], Tensor] | None = None

    def before_update(self, update: Update) -> bool:
        """True if this step is likely to part the replicas, so that the next is worth a look."""
        self.look_for_averaging()
        if self.mistake:
            return False
        if (missed := update.missed_averaging) and missed.may_be_intended:
            self.local_step = self.local_step or missed
        else:
            self.mistake = missed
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

"""Tracks steps that missed gradient averaging, to explain why replicas differ."""

import weakref

import torch
from torch import Tensor

from ..observe.measure import unseen
from ..observe.optimizers import parameters_of
from ..observe.samples import sample
from ..step.step import MissedAveraging, Update

# Each missed averaging triggers an extra comparison, up to this many. If the replicas still agree
# by then, the script averages its gradients by hand.
_MAX_EXTRA_CHECKS = 4


class Averaging:
    def __init__(self) -> None:
        # The first unintended and the first intended miss since the replicas last agreed.
        self.mistake: MissedAveraging | None = None
        self.local_step: MissedAveraging | None = None
        # Local SGD brings its replicas together by writing to their weights between updates.
        self.is_by_hand = False
        self._extra_checks = 0
        self._watched: tuple[weakref.ref[Tensor], Tensor] | None = None

    def before_update(self, update: Update) -> bool:
        """Returns whether the replicas may diverge here, so the next step should compare them."""
        self.detect_manual_averaging()
        if self.mistake:
            return False
        if (missed := update.missed_averaging) and missed.may_be_intended:
            self.local_step = self.local_step or missed
        else:
            self.mistake = missed
        self._extra_checks += self.mistake is not None
        return self.mistake is not None and self._extra_checks <= _MAX_EXTRA_CHECKS

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        if self.local_step and not self.is_by_hand:
            trained = (p for p in parameters_of(optimizer) if p.grad is not None)
            parameter = next(trained, None)
            with unseen():
                if parameter is not None and (values := sample(parameter)) is not None:
                    self._watched = (weakref.ref(parameter), values)

    def detect_manual_averaging(self) -> None:
        watched, self._watched = self._watched, None
        if watched and (parameter := watched[0]()) is not None:
            with unseen():
                now = sample(parameter)
                self.is_by_hand = now is None or not torch.equal(now.cpu(), watched[1].cpu())

    def replicas_agreed(self, step: int) -> None:
        """Forgets missed averaging from before `step`, since it did no harm."""
        if self.mistake and self.mistake.step < step:
            self.mistake = None
        if self.local_step and self.local_step.step < step:
            self.local_step = None

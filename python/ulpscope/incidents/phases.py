"""Updates `Progress` as a step goes through its phases."""

import torch

from ..step.context import Context
from ..step.listener import Listener
from ..step.step import Update
from .progress import PHASES, Progress


class Phases(Listener):
    part = PHASES

    def __init__(self, context: Context, progress: Progress) -> None:
        super().__init__(context)
        self._progress = progress
        self._is_on_cpu = False

    def model_called(self) -> None:
        if ready_at := self.context.step.gradients_ready_at:
            self._progress.exchange_began(ready_at)
        self._progress.enter("forward" if torch.is_grad_enabled() else "evaluation")

    def backward_begins(self) -> None:
        self._progress.enter("backward")

    def backward_ended(self) -> None:
        if self._is_on_cpu:  # On a GPU, the host waits for the exchange at some later point.
            self._progress.exchange_ended()

    def before_update(self, update: Update) -> None:
        if ready_at := update.step.gradients_ready_at:  # Otherwise there is no exchange.
            self._progress.exchange_began(ready_at)
            groups = update.optimizer.param_groups
            self._is_on_cpu = all(it.is_cpu for group in groups for it in group["params"][:1])
        self._progress.update_begins(update.step.number)

    def after_update(self, update: Update) -> None:
        self._progress.enter("between", self.context.optimizers.steps_finished)

    def renumbered(self, step: int) -> None:
        self._progress.enter(self._progress.phase, step)

"""Moves the trainer's position along as a step goes through its phases."""

from __future__ import annotations

import torch
from torch.optim import Optimizer

from ..diagnose.findings import Finding
from ..diagnose.reduction import Reduction
from ..gaps import Gaps
from ..silent.check import Update
from ..training import Training
from .progress import PHASES, Progress
from .restores import RESTORES, Restores


class Phases:
    def __init__(
        self, training: Training, gaps: Gaps, progress: Progress, restores: Restores
    ) -> None:
        self._training = training
        self._attempt = gaps.attempt
        self._progress = progress
        self._restores = restores
        self._is_on_cpu = False

    def install(self) -> None:
        self._training.forward.on_call = self._model_called
        self._training.forward.on_backward = self._backward_begins
        self._training.forward.on_backward_end = self._backward_ended
        self._training.optimizers.before_count = self._settle
        self._training.followers[PHASES] = self

    def before_update(self, update: Update) -> list[Finding]:
        self._progress.exchange_began(Reduction.computed_at)
        self._progress.update_begins(update.step)
        groups = update.optimizer.param_groups
        self._is_on_cpu = all(it.is_cpu for group in groups for it in group["params"][:1])
        if update.vitals.skipped:  # DeepSpeed tells of no end to such a step
            self.after_update(update.optimizer)
        return []

    def after_update(self, optimizer: Optimizer) -> None:
        self._progress.enter("between", self._training.optimizers.steps_finished)

    def _model_called(self) -> None:
        self._attempt(RESTORES, self._restores.training_may_begin)
        self._progress.exchange_began(Reduction.computed_at)
        self._progress.enter("forward" if torch.is_grad_enabled() else "evaluation")

    def _backward_begins(self) -> None:
        self._settle()
        self._progress.enter("backward")

    def _backward_ended(self) -> None:
        if self._is_on_cpu:  # on a GPU, the host waits for the exchange at some later point
            self._progress.exchange_ended()

    def _settle(self) -> None:
        self._attempt(RESTORES, self._restores.training_goes_on)

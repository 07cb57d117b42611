"""Keeps what is needed of one optimizer's ordinary steps to explain a spike."""

import weakref
from collections import deque

from torch import Tensor
from torch.optim import Optimizer

from ..core import clock
from ..core.budget import StrideBudget
from ..isolation.barrier import Refused
from ..observe.learning_rates import learning_rates
from ..observe.optimizers import parameters_of
from ..step.step import Update
from .reruns import EarlierBatch
from .series import Series
from .spike import Spike
from .weights import Snapshot

STRIDE = 8  # the least number of steps between snapshots
_UP_FRONT_SECONDS, _SHARE_OF_RUN = 0.25, 0.0005
# After this many snapshots, only a model whose snapshot is quick goes on spending those seconds.
_START_UP_SNAPSHOTS, _QUICK_SECONDS = 8, 0.001
_MIN_AGE = 3  # The weights have just been fitted to a later batch, which therefore says little.


class Track:
    """It lasts as long as the parameters do, also if the script builds a new optimizer for them."""

    def __init__(self, first_parameter: Tensor, optimizer: Optimizer) -> None:
        self.first_parameter = weakref.ref(first_parameter)
        self.optimizer = weakref.ref(optimizer)
        self.loss = Series(least_rise=0.2, margin=2)
        self.gradient_norm = Series(least_rise=9, margin=4)  # It has a heavier tail.
        self.rates: deque[tuple[int, list[float]]] = deque(maxlen=64)  # by step, for each group
        # The largest weight decay of any group, with the step from which it held.
        self._decays: deque[tuple[int, float]] = deque([(0, 0.0)], maxlen=64)
        self.spikes: list[Spike] = []  # from which the run has yet to recover
        self.failed_at: int | None = None  # the step since which the loss has not been finite
        self.snapshots: deque[Snapshot] = deque(maxlen=3)
        self._batches: deque[EarlierBatch] = deque(maxlen=2)
        self._no_batch = "none had been kept yet"
        self._snapshot_budget = StrideBudget(_UP_FRONT_SECONDS, _SHARE_OF_RUN)
        self._batch_budget = StrideBudget(_UP_FRONT_SECONDS, _SHARE_OF_RUN)
        self._costs: deque[float] = deque(maxlen=_START_UP_SNAPSHOTS)  # of the latest snapshots

    def note_settings(self, step: int, optimizer: Optimizer) -> None:
        """Records the learning rates and the weight decay, which may change for a single step."""
        self.rates.append((step, learning_rates(optimizer)))
        largest = 0.0
        for group in optimizer.param_groups:
            if isinstance(decay := group.get("weight_decay"), float | int) and decay > largest:
                largest = decay
        if largest != self._decays[-1][1]:
            self._decays.append((step, largest))

    def decays_between(self, first: int, end: int) -> list[tuple[int, float]]:
        """Returns the weight decays that the updates of these steps have used, in order."""
        held = [it for it in self._decays if it[0] <= first][-1:]
        return held + [it for it in self._decays if first < it[0] < end]

    def keep(self, update: Update, loss: float) -> None:
        """Takes a snapshot of the weights and a copy of the batch, as their budgets allow."""
        step = update.step.number
        if self._snapshot_budget.takes(step):
            began = clock.timer()
            self.snapshots.append(Snapshot(step, trained_parameters(update), update.optimizer))
            self._costs.append(clock.timer() - began)
            self._snapshot_budget.spend(self._costs[-1])
            if len(self._costs) == _START_UP_SNAPSHOTS and min(self._costs) > _QUICK_SECONDS:
                self._snapshot_budget.end_start_up()
        if self._batch_budget.takes(step):
            with self._batch_budget.charged():
                self._keep_batch(update, loss)

    def start_anew(self) -> None:
        """Takes the present as usual, after a spike.

        The earlier batches may be of other data, and the earlier snapshots would show what that
        spike did to the weights as the cause of the next.
        """
        self.loss.start_anew()
        self.gradient_norm.start_anew()
        self.snapshots.clear()
        self._batches.clear()
        self._no_batch = "none had been kept since the last spike"

    def _keep_batch(self, update: Update, loss: float) -> None:
        if len(self._batches) > 1:
            self._batches.popleft()
        try:
            self._batches.append(EarlierBatch.of(update, loss))
        except Refused as reason:
            self._no_batch = str(reason)

    def batch_before(self, step: int) -> EarlierBatch:
        """Raises `Refused` if there is none."""
        for batch in reversed(self._batches):
            if batch.step <= step - _MIN_AGE:
                return batch
        raise Refused(self._no_batch)


def trained_parameters(update: Update) -> list[Tensor]:
    """Returns those of the models that got gradients, or else the optimizer's."""
    models = {id(it.module): it.module for it in update.step.trace.calls if it.had_backward}
    found = [it for model in models.values() if model is not None for it in model.parameters()]
    return list({id(it): it for it in found or parameters_of(update.optimizer)}.values())

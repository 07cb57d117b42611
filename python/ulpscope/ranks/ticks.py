"""Counts ticks: update numbers that mean the same update on every rank.

Step numbers would not do. A resume changes them, a rank may skip an update or run out of data, and
one may train a small model of its own on the side. Under DDP the all-reduces are counted, which no
rank can miss.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from ..core.frameworks import IN_USE
from ..observe.models import is_sharded
from ..step.step import Update
from .layout import Layout

_TICKS_PER_JOIN = 1 << 32


class Ticks:
    def __init__(self, layout: Layout, managers_step: Callable[[], int] | None = None) -> None:
        """An elastic job counts by its manager's step, on which the replicas agree."""
        self._layout = layout
        self._managers_step = managers_step
        self.now = -1
        # False if this optimizer shares the previous one's tick, or only this rank runs it.
        self.has_advanced = False
        self.is_private = False  # no other rank need make this update
        self.is_exact = False  # it was counted in all-reduces
        self.joins = 0  # blocks of DDP's join() that have ended
        self.reductions = 0  # since the last of those
        self._level = _reductions()
        self._step: int | None = None
        self._trace: weakref.ref[Any] | None = None
        self._stepped: list[int] = []  # the optimizers of this tick, by id
        self._is_joint: weakref.WeakKeyDictionary[Optimizer, bool] = weakref.WeakKeyDictionary()

    @property
    def name(self) -> str:
        """A name for the update in progress, which is the same on every rank."""
        return f"{self.now}-{len(self._stepped)}"

    @property
    def is_in_lockstep(self) -> bool:
        """Whether every update follows a collective of all ranks, so that none can run ahead."""
        if self._managers_step:
            return False  # a replica may be left out of any step
        return any(map(self._holds_joint_weights, self._layout.context.optimizers.built()))

    def count(self, update: Update) -> None:
        optimizer = update.optimizer
        reductions = _reductions() - self._level - self.reductions
        self.reductions += reductions
        if reductions:  # even if it holds float32 copies, and not the averaged weights themselves
            self._is_joint[optimizer] = True
        is_joint = self._holds_joint_weights(optimizer)
        self.is_private = not is_joint and any(self._is_joint.values()) and not _is_sharded(update)
        self.has_advanced = False
        if self.is_private:
            return
        has_run_again = is_joint and not (self._trace and self._trace() is update.step.trace)
        is_new = has_run_again or update.step.number != self._step or id(optimizer) in self._stepped
        self._step, self._trace = update.step.number, weakref.ref(update.step.trace)
        if reductions or is_new:
            counted = self.now + (reductions or 1)
            self.now = self._managers_step() if self._managers_step else counted
            self.has_advanced, self.is_exact, self._stepped = True, bool(reductions), []
        self._stepped.append(id(optimizer))

    def join_ended(self) -> None:
        """Resynchronises the count after DDP's join(), where ranks make unequal updates."""
        self.joins += 1
        self.now = self.joins * _TICKS_PER_JOIN - 1
        self.reductions, self._level = 0, _reductions()

    def layout_changed(self) -> None:
        self._is_joint.clear()

    def _holds_joint_weights(self, optimizer: Optimizer) -> bool:
        if (known := self._is_joint.get(optimizer)) is None:
            known = self._is_joint[optimizer] = self._layout.is_trained_by_all(optimizer)
        return known


def _reductions() -> int:
    return sum(framework.reductions for framework in IN_USE)


def _is_sharded(update: Update) -> bool:
    models = (call.module for call in update.step.trace.calls if call.had_backward)
    return any(is_sharded(model) for model in models if model is not None)

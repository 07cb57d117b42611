"""Lets findings give a step's number as it stands in the log of a trainer that counts from 1."""

import operator
import weakref
from typing import Any

from ..step.step import Step, Update
from .integration import Integration


class CountedSteps(Integration):
    trainer_name: str
    counter: str  # the path of the trainer's attribute that holds the steps finished
    is_active = False

    def follow(self, trainer: object) -> None:
        self._trainer: weakref.ref[Any] = weakref.ref(trainer)
        self.is_active = True

    def stop_following(self) -> None:
        self.is_active, self.context.findings.trainer = False, None

    def step_begins(self, step: Step) -> None:
        if (trainer := self._trainer()) is None:
            self.stop_following()
        else:
            number = operator.attrgetter(self.counter)(trainer) + 1
            self.context.findings.trainer = self.trainer_name, number - step.number

    def before_update(self, update: Update) -> None:
        # A resume may have changed either number. After a skip, the trainer may have counted it.
        if not (update.made_by and update.vitals.skipped):
            self.step_begins(update.step)

"""Lets findings give a step's number as it stands in the log of a trainer that counts from 1."""

import operator
import weakref
from collections.abc import Callable
from typing import Any

from ..core.frameworks import IN_USE
from ..core.patching import Call
from ..step.step import Step, Update
from .integration import Integration


class CountedSteps(Integration):
    trainer_name: str
    counter: str  # the path of the trainer's attribute that holds the steps finished
    starts_active = False

    @property
    def in_use(self) -> "CountedSteps":
        """This one, or its successor if a notebook has begun another run meanwhile."""
        return next((it for it in IN_USE if isinstance(it, type(self))), self)

    def then(self, work: Callable[[Any], object], part: str | None = None) -> Call:
        """The method may build an optimizer, with which a notebook begins another run."""

        def around(original: Call, owner: object, *args: Any, **kwargs: Any) -> Any:
            result, current = original(owner, *args, **kwargs), self.in_use
            current.guard.run_on_any_thread(
                part or self.part, getattr(current, work.__name__), owner
            )
            return result

        return around

    def follow(self, trainer: object) -> None:
        self._trainer: Callable[[], Any] = weakref.ref(trainer)
        self.is_active = True

    def stop_after_this_step(self) -> None:
        self._trainer = lambda: None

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

"""Decides after each step whether to record the next one."""

from ..step.context import Context
from ..step.listener import Listener
from ..step.step import Update
from .averages import Averages
from .meeting import SpreadProfiles
from .profiler import Profiler


class ProfileTrigger(Listener):
    part = Profiler.part

    def __init__(self, context: Context, profiler: Profiler, spread: SpreadProfiles) -> None:
        super().__init__(context)
        self._profiler = profiler
        self._spread = spread

    def after_update(self, update: Update) -> None:
        context, profiler = self.context, self._profiler
        if update.step.is_audited or profiler.averages.shadows:
            context.gaps.attempt(Averages.part, profiler.averages.step_ended, update.step)
        step = context.optimizers.steps_finished
        if profiler.is_active or step < context.optimizers.steps_done:
            return
        # Ranks run the same code, and every other rank waits for one that profiles.
        is_automatic = context.options.audits and context.identity.rank == 0 and not update.made_by
        is_due = is_automatic and profiler.schedule.step_ended()
        is_asked_for = profiler.requests.is_wanted or step in profiler.steps_asked_for
        if profiler.requests.is_wanted and profiler.is_spread():
            self._spread.ask(step)
        elif is_due or is_asked_for:
            profiler.start(step, is_asked_for=is_asked_for)

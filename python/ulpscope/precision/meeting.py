"""Profiles a step of a model that is spread over ranks, when that is asked for ahead of time.

No rank sees the whole of such a step live. So all of them wait before its update while one replays
it, and then they wait in their next collective while that one runs the tape.
"""

import time

import torch

from ..core.frameworks import Framework, ask
from ..replay.model_call import ModelCall
from ..step.context import Context
from ..step.listener import Listener
from ..step.step import Step, Update
from .profiler import Profiler
from .recording import reason_for
from .stopped import StoppedSteps
from .store import Abandoned

_ABSENT = "that takes every rank, and one did not come"
_LATE = "that would have come too near to the job's collective timeout. Raise the timeout"


class SpreadProfiles(Listener):
    part = Profiler.part

    def __init__(self, context: Context, profiler: Profiler, replays: StoppedSteps) -> None:
        super().__init__(context)
        self._profiler = profiler
        self._replays = replays
        self._askers: dict[int, int] = {}  # by step: the rank that has invited the others
        self._asker: int | None = None  # of the step in progress
        self._is_named = False  # by `--profile-at`, so each rank decides for itself
        self._named = set(context.options.profile_at)
        self.is_active = bool(self._named)
        context.on_invitation = self._invited

    def ask(self, step: int) -> None:
        """Asks for the step after `step`, which the other ranks may have begun already."""
        self._profiler.requests.taken()
        if self.context.meetings.invite(step + 1):
            self._invited(step + 1, self.context.identity.rank)
            self.context.log.emit("profiling", step=step + 1, state="recording")
        else:
            self._askers.pop(step + 1, None)
            self._profiler.report_failure(step + 1, _ABSENT, is_asked_for=True)

    def step_begins(self, step: Step) -> None:
        self._asker, self._is_named = self._askers.pop(step.number, None), False
        # The step may be the first to show that the model makes collectives of its own.
        if self._asker is None and step.number in self._named and _is_distributed():
            self._asker, self._is_named = 0, True
        self._named.discard(step.number)
        if self._asker is not None:
            step.keeps_inputs = True
            ask(Framework.keep_loss_code)

    def call_ended(self, call: ModelCall, output: object) -> None:
        if self._asker is not None and call.loss_tape:
            call.loss_tape.keeps_large_operands = True

    def before_update(self, update: Update) -> None:
        context, profiler, number = self.context, self._profiler, update.step.number
        asker, self._asker = self._asker, None
        if asker is None or (self._is_named and not profiler.is_spread()):
            return
        profiler.steps_asked_for.discard(number)
        with context.meetings.held("profile") as meeting:
            if asker != context.identity.rank:
                return
            if profiler.requests.is_cancelled:
                profiler.requests.is_cancelled = False
                context.log.emit("profiling", step=number, state="cancelled")
                return
            try:
                if not meeting.has_all:
                    raise Abandoned(_ABSENT)
                with context.replayer.jointly(True):
                    recording = self._replays.recording_of(update)
            except Exception as error:
                profiler.report_failure(number, reason_for(error), is_asked_for=True)
                return

        def has_time() -> bool:
            if time.monotonic() > meeting.deadline:
                raise Abandoned(_LATE)
            return True

        profiler.report_replayed(update, recording, has_time)

    def _invited(self, step: int, rank: int) -> None:
        self._askers[step], self.is_active = rank, True


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()

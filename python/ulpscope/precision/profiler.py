"""Starts a recording when a profile is asked for or due, and reports what it shows."""

from __future__ import annotations

import contextlib
import os
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from torch.nn import Module, Parameter

from ..core import clock
from ..core.console import say
from ..core.patching import Call as Original
from ..core.patching import patch
from ..core.torch_internals import FUNCTION_MODES, MODULES, VIEWS, has_compiled
from ..link.profiles import ProfileRequests
from ..observe.measure import unseen
from ..observe.models import is_spread
from ..observe.operations import Finisher
from ..observe.optimizers import parameters_of
from ..observe.uncompiled import UncompiledWatch, can_step_aside
from ..step.context import Context
from ..step.guard import Guard
from ..step.listener import Listener
from ..step.operations import Operations
from ..step.step import Step, Update
from .averages import Averages
from .backward import COMPILED
from .calls import QUERIES, Call, is_plain
from .casts import Casts
from .distributed import splits_a_layer
from .frozen import Frozen
from .lapse import Lapse
from .names import Namers, named_weights
from .profile import Json, Profile
from .reach import Reach
from .recorder import Recorder
from .recording import Recording, reason_for
from .round_trips import RoundTrips
from .schedule import Schedule
from .setup import Setup
from .store import Abandoned
from .uninitialized import Uninitialized
from .verdicts import Verdicts

_PART = "the precision profiler"
_FROZEN = "the check of frozen weights"
_PROGRESS_SECONDS = 0.5
_RECORDING_SHARE = 0.5  # of the time that an automatic profile may take
_ALL_RECORDED = 32  # automatic profiles
_MAX_CHANGES = 20
_MAX_REASONS = 8


class _Cancelled(Abandoned):
    pass


class Profiler(Listener):
    """It hears of a step only while it records one. `ProfileTrigger` starts it."""

    part = _PART

    def __init__(
        self, context: Context, guard: Guard, operations: Operations, requests: ProfileRequests
    ) -> None:
        super().__init__(context)
        self.requests = requests
        self.schedule = Schedule()
        self.steps_asked_for = set(context.options.profile_at)
        self.is_active = 0 in self.steps_asked_for
        self._guard = guard
        self._operations = operations
        self._watch = UncompiledWatch(self._operation, self._skipped_compiled)
        self._in_backward = UncompiledWatch(self._operation_in_backward, self._skipped_compiled)
        uninitialized, self._round_trips = Uninitialized(context), RoundTrips(context)
        self._setup = Setup(context, guard, uninitialized)
        self.averages = Averages(context, operations)
        # The other checks of lasting tensors, which `wiring.py` lists before this one.
        self.checks = [self._setup, uninitialized, self._round_trips, self.averages]
        self._reach, self._frozen = Reach(context.models), Frozen(context.models)
        self._lapses: list[Lapse] = []
        self._casts = Casts()
        self._namers = Namers()
        self._verdicts = Verdicts(context.findings)
        self._recording: Recording | None = None
        self._profile: Profile | None = None
        self._has_run = False
        # Where a second optimizer has a backward of its own, as in a GAN, profiles take turns.
        self._waits_for_second = self._saw_second_backward = False
        self._seconds = 0.0  # that the profile in progress has taken
        self._limit = 0.0
        self._said_at = 0.0
        self._recorded = self._next_kept = 0
        self._reasons: set[str] = set()
        self.has_split_layers = False  # by the model's own collectives, as a recording has shown
        guard.on_fork(self._watch.stop)
        if (context.options.audits or self.steps_asked_for) and not MODULES.missing:
            for name in ("to", "half", "bfloat16"):
                patch(Module, name, self._cast)

    def start(self, step: int, *, is_asked_for: bool) -> None:
        if step in self.steps_asked_for and self.is_spread():
            return  # `SpreadProfiles` replays it.
        self.steps_asked_for.discard(step)
        if is_asked_for:
            self.requests.taken()
        if reason := self.obstacle(is_asked_for=is_asked_for):
            self.report_failure(step, reason, is_asked_for)
            return
        models = self.context.models
        self._profile, self._has_run, self._seconds, self._lapses = None, False, 0.0, []
        self._recording = Recording(
            models.label, self._caught, is_asked_for=is_asked_for, inner=self._in_backward
        )
        with self._timed(), unseen():
            weights = (it for _, it in models.tensors() if isinstance(it, Parameter))
            self._recording.begin_with(self._setup.unchanged(weights), self._casts)
            self._frozen.begin()
        self._waits_for_second, self._saw_second_backward = self._saw_second_backward, False
        self._limit = self.schedule.seconds_allowed
        self.is_active = True
        self._operations.whole_step = self._watch, self._recording.note_unseen
        self._watch.start()
        if is_asked_for:
            self.context.log.emit("profiling", step=step, state="recording")

    def step_begins(self, step: Step) -> None:
        if self._recording is None:  # The first step has no update before it.
            self.is_active = False
            if step.number in self.steps_asked_for:
                self.start(step.number, is_asked_for=True)
            if self._recording:
                self._recording.note_unseen("what prepared the data before the first model call")

    def renumbered(self, step: int) -> None:
        if self._recording is None:
            self.is_active = step in self.steps_asked_for

    def backward_begins(self) -> None:
        self._saw_second_backward |= self._has_run

    def before_numbering(self) -> None:
        self._watch.stop()

    def before_update(self, update: Update) -> None:
        recording = self._recording
        if recording is None or self._has_run:
            return
        if self._waits_for_second and not update.position:
            return
        self._has_run = True
        if not (recording.is_asked_for or (update.is_sound and update.vitals.gradients_finite)):
            self._end()
            self.schedule.retry()
            return
        number, started = update.step.number, clock.timer()
        try:
            with self._timed():
                optimizers = [update.optimizer] if update.position else self._optimizers(update)
                weights = named_weights(self.context.models, optimizers)
                self._profile = recording.profile(
                    weights,
                    lambda done: self._tick(number, started, done),
                    lambda recorder: self._examine(recorder, update),
                )
        except _Cancelled:
            self.context.log.emit("profiling", step=number, state="cancelled")
            self._end()
        except Exception as error:
            self._caught(error)
            self.report_failure(number, reason_for(error), recording.is_asked_for)

    def update_judged(self, update: Update) -> None:
        if self._recording:
            self._watch.start()  # to follow what the optimizer does to lasting tensors

    def after_update(self, update: Update) -> None:
        context, recording, profile = self.context, self._recording, self._profile
        if recording is None or context.optimizers.steps_finished < context.optimizers.steps_done:
            return
        try:
            self._watch.stop()
            with self._timed(), unseen():
                changes = recording.changes(
                    self._namers.now(context.models, self._optimizers(update))
                )
                frozen, lapses = self._frozen.end(context.optimizers.built())
        finally:
            self._end()
        number, is_float32 = update.step.number, bool(profile and not profile.dtypes)
        has_news = not is_float32 or bool(changes)
        if profile and (recording.is_asked_for or (has_news and self._has_room_for(number))):
            event: Json = profile.to_json()
            event["state"] = [it.to_json() for it in (changes or [])[:_MAX_CHANGES]]
            if changes is None:
                event["unseen"].append({"what": "how lasting tensors changed"})
            event["frozen"] = frozen
            event["seconds"] = round(self._seconds, 3)
            context.log.emit("profile", step=number, asked=recording.is_asked_for, **event)
        if not recording.is_asked_for:
            self.schedule.spent(self._seconds, is_float32=not has_news)
        if update.is_sound and update.vitals.gradients_finite:
            self.schedule.follow_up(
                self._verdicts.judge(update, profile, changes or [], self._lapses + lapses)
            )

    def save_begins(self) -> None:
        if self._recording and not self._recording.is_asked_for and not self._has_run:
            self._end()
            self.schedule.retry()

    def training_ends(self, failed: bool) -> None:
        if self._recording and self._recording.is_asked_for:
            self.steps_asked_for.add(self.context.step_number)
        self._end()
        # A process without a model may only have started the workers, which speak for themselves.
        for step in sorted(self.steps_asked_for)[:1] if self.context.models.items() else ():
            self.report_failure(step, "the run had no such step", is_asked_for=True)

    def report_recorded(self, step: int) -> bool:
        """At a stop: reports the profile that this step has had already, if it has had one."""
        if self._profile:
            self.context.log.emit("profile", step=step, asked=True, **self._profile.to_json())
        return self._profile is not None

    def report_replayed(
        self, update: Update, recording: Recording, is_stopped: Callable[[], bool]
    ) -> None:
        number, started, log = update.step.number, clock.timer(), self.context.log
        self.requests.is_cancelled = False

        def tick(done: float) -> None:
            self.requests.is_cancelled |= not is_stopped()
            self._say_progress(number, started, done)

        try:
            weights = named_weights(self.context.models, self._optimizers(update))
            event = recording.profile(weights, tick).to_json()
            seconds = round(clock.timer() - started, 3)
            log.emit("profile", step=number, asked=True, replayed=True, seconds=seconds, **event)
        except _Cancelled:
            log.emit("profiling", step=number, state="cancelled")
        except Exception as error:
            self._caught(error)
            self.report_failure(number, reason_for(error), is_asked_for=True)

    def _examine(self, recorder: Recorder, update: Update) -> None:
        self._lapses = self._reach.lapses(
            recorder, update.optimizer, self.context.optimizers.built()
        )

    def _has_room_for(self, step: int) -> bool:
        """Profiles are never thinned, so a long run records one each time its length doubles."""
        if self.context.log.is_full or (self._recorded >= _ALL_RECORDED and step < self._next_kept):
            return False
        self._recorded, self._next_kept = self._recorded + 1, 2 * step
        return True

    def _optimizers(self, update: Update) -> list[Any]:
        others = (it for it in self.context.optimizers.built() if it.state)
        return list({id(it): it for it in (update.optimizer, *others)}.values())

    def is_spread(self) -> bool:
        """Whether a profile that is asked for takes a replay."""
        return self.has_split_layers or self._has_spread_weights()

    def _has_spread_weights(self) -> bool:
        with unseen():
            return any(is_spread(model) for _, model in self.context.models.items())

    def obstacle(self, *, is_asked_for: bool, is_gathered: bool = False) -> str | None:
        if FUNCTION_MODES.missing or MODULES.missing or VIEWS.missing:
            return "this version of torch lacks a private name that the profiler needs"
        with unseen():
            weights = (it for o in self.context.optimizers.built() for it in parameters_of(o))
            if not is_gathered and (self._has_spread_weights() or not all(map(is_plain, weights))):
                return "its weights are sharded, or of a tensor subclass"
        if not (can_step_aside() or is_asked_for) and has_compiled():
            return "the script uses torch.compile, which recording could make compile again"
        return None

    def _skipped_compiled(self) -> None:
        if self._recording:
            self._recording.note_unseen(COMPILED)

    def _operation(self, name: str, args: tuple[Any, ...], kwargs: Any) -> Finisher | None:
        if self._guard.is_busy and name != "backward":
            return None
        return self._record(Call(self._watch.function, name, args, kwargs))

    def _operation_in_backward(self, name: str, args: Any, kwargs: Any) -> Finisher | None:
        return self._record(Call(self._in_backward.function, name, args, kwargs))

    def _record(self, call: Call) -> Finisher | None:
        if (recording := self._recording) is None:
            return None
        if self._seconds > self._limit * _RECORDING_SHARE and not recording.is_asked_for:
            recording.close("recording it took too long")
            self._watch.stop()
            return None
        if splits_a_layer(call, recording.places, self.context.models):
            self.has_split_layers = True
            if recording.is_asked_for:
                self._leave_to_replay()
                return None
            recording.fail(Abandoned("its layers make collectives. Use --profile-at"))
        started = clock.timer()
        finish = recording.operation(call)
        if call.raw_name not in QUERIES:
            with unseen():
                self.context.gaps.attempt(_FROZEN, self._frozen.operation, call)
        self._seconds += clock.timer() - started
        if finish is None:
            return None

        def timed(result: object) -> None:
            with self._timed():
                finish(result)

        return timed

    def _leave_to_replay(self) -> None:
        """Every rank replays a step that the flags name. Another takes an invitation first."""
        number = self.context.step_number
        self._end()
        self.context.log.emit("profiling", step=number, state="cancelled")
        if number not in self.context.options.profile_at:
            self.requests.ask()

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        started = clock.timer()
        try:
            yield
        finally:
            self._seconds += clock.timer() - started

    def _tick(self, step: int, started: float, done: float) -> None:
        assert self._recording
        if self._recording.is_asked_for:
            self._say_progress(step, started, done)
        elif self._seconds + clock.timer() - started > self._limit:
            raise Abandoned("it took more time than profiles are given. Use --profile-at")

    def _say_progress(self, step: int, started: float, done: float) -> None:
        if self.requests.is_cancelled:
            raise _Cancelled
        now = clock.timer()
        if now - self._said_at >= _PROGRESS_SECONDS * (1 + (now - started) / 30):
            self._said_at = now
            self.context.log.emit("profiling", step=step, state="running", done=round(done, 3))

    def _end(self) -> None:
        self._watch.stop()
        self._frozen.cancel()
        if self._recording:
            self._recording.close()
        self._recording = self._profile = self._operations.whole_step = None
        self.is_active = False

    def _caught(self, error: Exception) -> None:
        if error is self.context.gaps.scripts_own_error:
            raise error
        is_debugging = os.environ.get("ULPSCOPE_DEBUG", "0") not in ("", "0")
        if is_debugging and not isinstance(error, Abandoned):
            say("".join(traceback.format_exception(error)))

    def report_failure(self, step: int, reason: str, is_asked_for: bool) -> None:
        """An automatic profile that fails is noted in the record, once for each reason."""
        message = f"Step {step} was not profiled, as {reason}."
        if is_asked_for:
            say(message)
        elif reason in self._reasons or len(self._reasons) >= _MAX_REASONS:
            return
        self._reasons.add(reason)
        self.context.log.emit("profiling", step=step, state="failed", message=message)

    def _cast(self, original: Original, model: Module, *args: Any, **kwargs: Any) -> Any:
        if not self._guard.is_open():
            return original(model, *args, **kwargs)
        attempt = self.context.gaps.attempt
        afters = [
            attempt(_PART, it, model) for it in (self._casts.before, self._round_trips.before_cast)
        ]
        result = original(model, *args, **kwargs)
        for after in filter(None, afters):
            attempt(_PART, after)
        return result

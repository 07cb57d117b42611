"""Watches each update for a spike, and follows it until the run recovers."""

import contextlib
import math
import statistics
import weakref
from collections import deque
from collections.abc import Callable, Sequence

from ..isolation.barrier import Refused
from ..observe.optimizers import first_parameter
from ..step.context import Context
from ..step.listener import Listener
from ..step.step import Update
from .diagnosis import PRESENT, Inquiry, loss_with
from .mechanisms import Logit
from .reports import Reports
from .reruns import Reruns, batches_of
from .saves import Save
from .spike import Diagnosis, Jump, Spike
from .track import STRIDE, Track

_EXPLAINING = "explaining spikes"
_CALM = 5  # steps whose median shows that the run has recovered
_ONE_EVENT = 32  # steps, within which later jumps belong to the same spike
_PATIENCE = 96  # steps, before a run that goes on is said not to recover
_AT_THE_END = 10  # and the same for one that ends
_STILL_FALLING = 0.8  # of the rise that was left `_ONE_EVENT` steps earlier
_NEAR = 4  # tolerances
_MAX_OPEN = 4


class Spikes(Listener):
    part = "watching for spikes"

    def __init__(
        self, context: Context, logits: Sequence[Logit], resumed_from: Callable[[], object]
    ) -> None:
        """Another listener fills `logits`. `resumed_from` gives the path of the latest resume."""
        super().__init__(context)
        self._logits = logits
        self._resumed_from = resumed_from
        self._tracks: dict[int, Track] = {}  # by the id of the optimizer's first parameter
        self._reruns = Reruns(context)
        self._saves: deque[Save] = deque(maxlen=256)
        self._reports = Reports(context, self._saves)

    def before_update(self, update: Update) -> None:
        vitals, step, track = update.vitals, update.step.number, self._track_of(update)
        if track is None:
            return
        track.note_settings(step, update.optimizer)
        loss, norm = vitals.loss, vitals.unclipped_grad_norm or vitals.grad_norm
        if vitals.left_out_norm:  # A spike may be in this rank's shards that no clip covered.
            norm = math.hypot(vitals.unclipped_grad_norm or 0, vitals.left_out_norm)
        if loss is None and update.position:
            return  # An earlier optimizer had this step's loss.
        if not (update.is_sound and vitals.loss_finite):
            track.failed_at = step if track.failed_at is None else track.failed_at
            return  # It has a finding of its own.
        jump, is_settled, track.failed_at = None, not track.spikes, None
        if norm and math.isfinite(norm) and (level := track.gradient_norm.add(norm)):
            jump = Jump("gradient norm", step, norm, level)
        if loss is not None and (level := track.loss.add(loss, is_settled=is_settled)):
            jump = Jump("loss", step, loss, level)
        if track.loss.shift:
            shift, track.loss.shift = track.loss.shift, None
            self._reports.shifted(shift, step, update.stack)
        is_due = step % STRIDE == 0 and self.context.options.audits
        is_free = (jump or is_due) and not self._is_in_spike()
        for spike in () if is_settled else list(track.spikes):
            self._follow(spike, track, update, jump)
        if jump and is_free:
            self._begin(track, update, jump)
        elif is_free:
            self.context.gaps.attempt(_EXPLAINING, track.keep, update, loss or 0.0)

    def saved(self, target: object) -> None:
        if save := Save.of(target, self.context.optimizers.steps_done):
            self._saves.append(save)

    def renumbered(self, step: int) -> None:
        self._end_all()
        if save := Save.of(self._resumed_from(), step):
            self._saves.append(save)

    def training_ends(self, failed: bool) -> None:
        self._end_all()

    def _track_of(self, update: Update) -> Track | None:
        optimizer = update.optimizer
        first = first_parameter(optimizer)
        track = self._tracks.get(id(first))
        if first is not None and (track is None or track.first_parameter() is not first):
            for key, other in list(self._tracks.items()):
                if other.first_parameter() is None:
                    self._end(self._tracks.pop(key))
            track = self._tracks[id(first)] = Track(first, optimizer)
        elif track and track.optimizer() is not optimizer:
            track.optimizer = weakref.ref(optimizer)
        return track

    def _is_in_spike(self) -> bool:
        return any(it.age < _ONE_EVENT for track in self._tracks.values() for it in track.spikes)

    def _begin(self, track: Track, update: Update, jump: Jump) -> None:
        level = jump.level if jump.signal == "loss" else track.loss.level
        calm_step = jump.step - 1
        if level:
            earlier = enumerate(track.loss.recent(_ONE_EVENT)[1:])
            high = level.usual + min(level.tolerance, 3 * level.noise)
            calm_step -= next((age for age, it in earlier if it <= high), _ONE_EVENT)
        spike = Spike(jump, level, self._diagnose(track, update, jump), update.stack, calm_step)
        spike.may_rise = _makes_own_targets(update)
        if jump.signal == "loss":
            spike.loss_jump, spike.peak = jump, jump.value
        track.spikes = [*track.spikes[1 - _MAX_OPEN :], spike]
        update.spike = jump.describe()
        self._reports.add(spike)

    def _diagnose(self, track: Track, update: Update, jump: Jump) -> Diagnosis:
        inquiry = Inquiry(self.context, self._reruns, update, track, jump)
        tracks = list(self._tracks.values())
        found = self.context.gaps.attempt(_EXPLAINING, inquiry.diagnose, tracks, self._logits)
        return found or Diagnosis("unknown", ["Its cause could not be looked for."], "")

    def _follow(self, spike: Spike, track: Track, update: Update, jump: Jump | None) -> None:
        spike.age += 1
        if spike.age == 1:  # An evaluation may look the same, but not on two steps in a row.
            is_early = (
                spike.diagnosis.cause == "unknown" and len(track.loss.values) < 2 * _ONE_EVENT
            )
            spike.may_rise = is_early or (spike.may_rise and _makes_own_targets(update))
        level, loss = spike.loss_level, update.vitals.loss
        if level and loss is not None and loss > level.limit and spike.age < _ONE_EVENT:
            spike.peak = max(spike.peak, loss)
            if not spike.is_followed_up:
                self._follow_up(spike, track, update, Jump("loss", update.step.number, loss, level))
        if spike.age < _CALM:
            return
        if _rise_left(spike, track, _CALM if spike.age < _ONE_EVENT else _ONE_EVENT // 2) <= 0:
            if spike.age >= _ONE_EVENT or not jump:
                track.spikes.remove(spike)
                self._reports.recovered(spike, update.step.number)
        elif spike.age == _ONE_EVENT:
            track.start_anew()
            if spike.has_harmed_weights is False or not spike.loss_jump:
                track.spikes.remove(spike)
                self._judge(spike, track)
        elif spike.age >= _PATIENCE and spike.age % _ONE_EVENT == 0 and not spike.is_lasting:
            left, earlier = (_rise_left(spike, track, _ONE_EVENT, it) for it in (0, _ONE_EVENT))
            if left > _STILL_FALLING * earlier:
                self._judge(spike, track)

    def _follow_up(self, spike: Spike, track: Track, update: Update, jump: Jump) -> None:
        """Tests whether the weights are at fault on the first later step with a high loss."""
        spike.is_followed_up, diagnosis = True, spike.diagnosis
        if spike.loss_jump is None:
            spike.loss_jump = jump
            if diagnosis.cause == "unknown":
                spike.diagnosis = self._diagnose(track, update, jump)
        if spike.diagnosis.cause in ("batch", "unknown"):
            self.context.gaps.attempt(
                _EXPLAINING, self._try_earlier_batch, spike, track, update, jump
            )
        self._reports.revise(spike)

    def _try_earlier_batch(self, spike: Spike, track: Track, update: Update, jump: Jump) -> None:
        with contextlib.suppress(Refused):
            batches, earlier = batches_of(update), track.batch_before(spike.jump.step)
            rerun = self._reruns.run_earlier(earlier, batches[0].call, backward=False)
            value = loss_with(earlier, rerun, len(batches))
            spike.has_harmed_weights = jump.share_of_rise(value) >= PRESENT
            gives = f"on step {jump.step} the batch of step {earlier.step} gives {value:.4g}"
            if spike.diagnosis.cause == "batch" and spike.has_harmed_weights:
                spike.aftermath = f"After it the weights are at fault too: {gives}."
            elif spike.diagnosis.cause == "batch":
                spike.aftermath = f"The batch of step {jump.step} has a high loss too."

    def _judge(self, spike: Spike, track: Track) -> None:
        """Reports a spike from which the run has not recovered."""
        if not (spike.loss_jump and spike.loss_level):
            return
        half = min(spike.age // 2, _ONE_EVENT)
        now = statistics.median(track.loss.recent(min(half, _ONE_EVENT // 2)))
        level = f"{spike.age} steps later the loss is about {now:.4g}"
        left, earlier = (_rise_left(spike, track, half, ago) for ago in (0, half))
        has_rivals = sum(bool(it.loss.values) for it in self._tracks.values()) > 1
        spike.is_lasting = False
        if (
            has_rivals or spike.may_rise or track.loss.has_wandered
        ) and not spike.diagnosis.is_direct:
            spike.outcome = f"This loss may rise by itself, so it need not come back: {level}."
        elif not _is_harm(spike):
            spike.outcome = f"The loss stays higher, as it would after a change of data: {level}."
        elif left < _STILL_FALLING * earlier and left < _NEAR * spike.loss_level.tolerance:
            spike.outcome = f"The run has nearly recovered: {level}, and falling."
        else:
            spike.outcome, spike.is_lasting = f"The run has not recovered: {level}.", True
        self._reports.revise(spike)

    def _end(self, track: Track) -> None:
        for spike in track.spikes:
            if track.failed_at is not None and spike.age < _ONE_EVENT:
                spike.outcome = f"The run has not recovered: it failed on step {track.failed_at}."
                spike.is_lasting = True
                self._reports.revise(spike)
            elif spike.age >= _AT_THE_END and _rise_left(spike, track, _CALM) > 0:
                self._judge(spike, track)
        track.spikes = []

    def _end_all(self) -> None:
        for track in self._tracks.values():
            self._end(track)
        self._tracks.clear()


def _rise_left(spike: Spike, track: Track, count: int, ago: int = 0) -> float:
    """Returns by how much the median of some latest values is too high to count as recovered."""
    series, level = track.gradient_norm, spike.jump.level
    if spike.loss_jump and spike.loss_level:
        series, level = track.loss, spike.loss_level
    values = series.recent(count + ago)[ago:] or series.recent(count)
    return statistics.median(values) - level.usual - level.tolerance


def _makes_own_targets(update: Update) -> bool:
    """Returns whether the step also ran a model of the trained class with no gradient."""
    calls = update.step.trace.calls
    trained = {type(it.module) for it in calls if it.had_backward}
    return any(type(it.module) in trained for it in calls if not it.grad_enabled)


def _is_harm(spike: Spike) -> bool:
    """Returns whether a loss that stays high is the model's doing, and not the data's."""
    first = spike.loss_jump
    if spike.diagnosis.cause in ("weights", "precision") or first is None:
        return True
    if spike.has_harmed_weights is not None:
        return spike.has_harmed_weights
    # New data raises the loss at once. Harm follows a large gradient, or goes on growing.
    return first is not spike.jump or first.share_of_rise(spike.peak) > 3

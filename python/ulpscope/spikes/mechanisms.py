"""Looks for what changed the weights before a spike."""

import math
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from ..core.findings import listed, percent
from ..core.frames import Frame
from ..step.context import Context
from ..step.step import Update
from .track import Track, trained_parameters
from .weights import Change, Snapshot, adam_update, changes_since

Logit = tuple[int, float, Frame | None]  # a step, its largest attention logit, and the layer

_RATE_JUMP = 2.0
_DECAY_JUMP = 10.0
_RATE_STEPS = 16  # A higher rate may take this many to show in the loss.
_UNUSUAL = 2.5  # times a parameter's usual change
_CERTAIN = 8.0
_CALM = 3.0  # times the usual gradient norm
_STALE = 1.05  # Adam's update, in units of the learning rate
_LARGE_LOGIT, _HARMFUL_LOGIT, _LOGIT_GROWTH = 20.0, 1e3, 4.0
_FEW_VALUES = 64  # The usual change of a smaller parameter is itself noisy.
_UNEXPLAINED_FIX = (
    "The gradients were of the usual size, so clipping is unlikely to help. Look for code that "
    "changes this parameter through .data, or that changes the optimizer's state."
)


@dataclass
class Mechanism:
    name: str
    sentence: str
    fix: str
    subject: Frame | None = None
    # It would be strange in a healthy run, so it can be blamed where nothing can be rerun.
    is_strong: bool = True
    is_direct: bool = False  # The script did it.
    began: int | None = None


class Mechanisms:
    def __init__(self, context: Context, update: Update, tracks: Iterable[Track]) -> None:
        self._context = context
        self._update = update
        self._step = update.step.number
        self._tracks = [(it, optimizer) for it in tracks if (optimizer := it.optimizer())]
        self._groups = {
            id(parameter): (track, optimizer, index)
            for track, optimizer in self._tracks
            for index, group in enumerate(optimizer.param_groups)
            for parameter in group["params"]
        }
        self.has_compared = False

    def find(self, snapshots: Sequence[Snapshot], logits: Sequence[Logit]) -> list[Mechanism]:
        """Returns what it finds, the likeliest cause first."""
        changes: list[Change] = []
        setting = None
        if len(snapshots) > 1:
            self.has_compared = True
            now = Snapshot(self._step, trained_parameters(self._update), self._update.optimizer)
            # The latest snapshot may be from after the change began.
            for before, last in zip(snapshots, list(snapshots)[1:], strict=False):
                changes += changes_since(self._context, before, last, now)
                setting = _changed_setting(before, last, now) or setting
        unusual = [it for it in changes if it.ratio >= _UNUSUAL]
        unusual.sort(key=_importance, reverse=True)
        rate, logit = self._rate_jump(unusual), grown_logits(logits)
        written = self._write(unusual)
        stale = self._stale_state(unusual)
        # A new beta or eps also makes Adam's state look stale, so the setting comes first.
        setting = setting or (self._brief_decay(unusual[0]) if unusual else None)
        set_anew = _by_setting(setting, unusual[0]) if setting and unusual else None
        found = [it for it in (written, rate, set_anew, stale, logit) if it]
        if unusual and not (written or rate or set_anew or stale):
            found.append(self._outsized(unusual[0], changes))
        return found

    def _write(self, unusual: list[Change]) -> Mechanism | None:
        written = [it for it in unusual if it.was_written or it.size > self._most_by_optimizer(it)]
        if not written:
            return None
        change = written[0]
        others = list(dict.fromkeys(it.label.name for it in written))[1:]
        also = f" The same goes for {listed(others)}." if others else ""
        return Mechanism(
            "write",
            f"The script wrote to {change.label.name}: {_describe(change)}, which its optimizer "
            f"did not do.{also}",
            "Find the code that changes this parameter outside the optimizer, such as a load, a "
            "new initialisation or pruning.",
            change.label,
            is_direct=True,
        )

    def _most_by_optimizer(self, change: Change) -> float:
        """Returns a generous bound on the change that the optimizer can have made."""
        if id(change.parameter) not in self._groups:
            # A framework may train a copy of it.
            return math.inf if change.parameter.requires_grad else 0.0
        track, optimizer, index = self._groups[id(change.parameter)]
        group = optimizer.param_groups[index]
        rates = [it[index] for step, it in track.rates if change.since <= step and index < len(it)]
        update = adam_update(optimizer, group, change.parameter)
        if update is None or update > _STALE or not rates or not all(map(math.isfinite, rates)):
            return math.inf
        decays = (it for _, it in track.decays_between(change.since, self._step))
        decay = max([abs(group["weight_decay"]), *decays])
        each = 3 * max(update, 0.5) + decay * change.weight_size
        # A 16-bit weight moves by a whole rounding step or not at all.
        rounding = 2 if change.parameter.element_size() < 4 else 1
        return float(rounding * each * statistics.fmean(rates) * (self._step - change.since))

    def _brief_decay(self, change: Change) -> tuple[str, int] | None:
        """Describes a weight decay that rose and fell again, which no snapshot may have seen."""
        if id(change.parameter) not in self._groups:
            return None
        track = self._groups[id(change.parameter)][0]
        decays = track.decays_between(change.since - 1, self._step + 1)
        if not decays:
            return None
        (step, high), old = max(decays, key=lambda it: it[1]), decays[0][1]
        if high <= _DECAY_JUMP * max(old, decays[-1][1]):
            return None
        return f'"weight_decay" went from {old:g} to {high:g} on step {step}, and back', step

    def _rate_jump(self, unusual: list[Change]) -> Mechanism | None:
        jumps = [it for track, _ in self._tracks for it in _rate_jumps(track, self._step)]
        if not jumps:
            return None
        _, step, low, high = max(jumps)
        most = f" {_named(unusual[0])} changed most: {_describe(unusual[0])}." if unusual else ""
        return Mechanism(
            "learning-rate",
            f"The learning rate rose from {low:.3g} to {high:.3g}, on step {step}.{most}",
            "Lower the learning rate, or warm up to it. Check the schedule at that step.",
            unusual[0].label if unusual else None,
            is_direct=True,
            began=step,
        )

    def _stale_state(self, unusual: list[Change]) -> Mechanism | None:
        updates = []
        for change in unusual[:32]:
            if id(change.parameter) in self._groups:
                _, optimizer, index = self._groups[id(change.parameter)]
                size = adam_update(optimizer, optimizer.param_groups[index], change.parameter)
                updates += [(size, change, optimizer)] if size else []
        for size, change, optimizer in updates:
            name, fix = change.label.name, "Lower beta2, or clip the updates as StableAdamW does."
            if (count := _updates_made(optimizer, change)) <= self._step - change.since:
                ago = "one update" if count == 1 else f"{count} updates"
                what = f"Adam's state for {name} was started anew {ago} ago"
                fix = "Keep the optimizer's state, or warm the learning rate up again."
            elif size > _STALE:
                what = f"Adam's second moment for {name} is too small for its gradients"
            else:
                continue
            last = f"Its last update was {size:.2g} times the learning rate"
            sentence = f"{what}. {last}, and {_describe(change)}."
            return Mechanism("optimizer-state", sentence, fix, change.label)
        return None

    def _outsized(self, change: Change, changes: list[Change]) -> Mechanism:
        is_alone = change.ratio >= _CERTAIN > 4 * statistics.median(it.ratio for it in changes)
        # A write through `.data` moves no version counter, and only Adam's updates have a bound.
        is_unexplained = change.ratio >= _CERTAIN and self._were_gradients_calm(change)
        how = "an outsized update" + (" or a write by the script" * (is_alone or is_unexplained))
        return Mechanism(
            "update",
            f"{_named(change)} had {how}: {_describe(change)}.",
            _UNEXPLAINED_FIX
            if is_unexplained
            else "Clip the gradients, or lower the learning rate.",
            change.label,
            is_strong=_is_certain(change),
        )

    def _were_gradients_calm(self, change: Change) -> bool:
        """Returns whether the updates in which it changed had gradients of the usual size."""
        if id(change.parameter) not in self._groups:
            return False
        norms = self._groups[id(change.parameter)][0].gradient_norm
        used = norms.recent(self._step - change.since + 1)[1:]  # not this step's
        return bool(norms.level and used and max(used) <= _CALM * norms.level.usual)


def _changed_setting(before: Snapshot, last: Snapshot, now: Snapshot) -> tuple[str, int] | None:
    """Describes a setting that was constant and is now another, and gives its earliest step.

    One that follows a schedule is passed over, and the learning rate has its own test.
    """
    for name, new in now.settings.items():
        old = last.settings.get(name, new)
        if old != new and before.settings.get(name) == old and not name.endswith("lr"):
            return f'"{name}" went from {old} to {new}, after step {last.step}', last.step + 1
    return None


def _by_setting(setting: tuple[str, int], change: Change) -> Mechanism:
    what, began = setting
    return Mechanism(
        "optimizer-setting",
        f"The setting {what}. {_named(change)} changed most: {_describe(change)}.",
        "Check the code that changes this setting of the optimizer.",
        change.label,
        is_strong=_is_certain(change),
        began=began,
    )


def grown_logits(logits: Sequence[Logit]) -> Mechanism | None:
    if len(logits) < 2:
        return None
    _, latest, layer = logits[-1]
    # Past the level that is known to do harm, a slow growth counts too.
    before = list(logits)[: len(logits) // 2 if latest >= _HARMFUL_LOGIT else -1]
    step, earlier, _ = sorted(before, key=lambda it: it[1])[len(before) // 2]
    if latest < max(_LARGE_LOGIT, _LOGIT_GROWTH * earlier):
        return None
    where = f", in {layer.name}," if layer and layer.model else ""
    return Mechanism(
        "attention-logits",
        f"The largest attention logit{where} has grown to {latest:.3g}, from {earlier:.3g} on "
        f"step {step}.",
        "Normalise the queries and keys, cap the logits, or lower the learning rate.",
        layer if where else None,
        is_strong=latest >= _HARMFUL_LOGIT,
    )


def _rate_jumps(track: Track, now: int) -> Iterator[tuple[float, int, float, float]]:
    """Yields each group's rise: its factor, its first step, and the rates before and after."""
    # This step's own rate has yet to be used.
    rows = [(step, rates) for step, rates in track.rates if step < now]
    for index in range(min((len(rates) for _, rates in rows), default=0)):
        series = [(step, rates[index]) for step, rates in rows]
        (low_at, low), *recent = series[-_RATE_STEPS - 1 :]
        for step, rate in recent:
            # A linear warm-up from step 0 also doubles, but only as the step's number does.
            if rate >= max(_RATE_JUMP, 1.5 * (step + 1) / (low_at + 1)) * low > 0:
                high = max(it for _, it in recent)
                yield high / low, step, low, high
                break
            if rate <= low:
                low_at, low = step, rate


def _is_certain(change: Change) -> bool:
    return change.ratio >= _CERTAIN and change.parameter.numel() >= _FEW_VALUES


def _importance(change: Change) -> float:
    """A bias often moves most for its size, but seldom matters most."""
    return min(change.ratio, 20) * change.relative * math.sqrt(min(change.parameter.numel(), 4096))


def _updates_made(optimizer: Optimizer, change: Change) -> int:
    state: Any = optimizer.state[change.parameter]
    return int(state["step"])


def _named(change: Change) -> str:
    return f"The parameter {change.label.name}"


def _describe(change: Change) -> str:
    size = change.size / change.weight_size if change.weight_size else math.inf
    by = f"{percent(size)} of" if size < 1 else f"{size:.3g} times" if size < 1e3 else "more than"
    usual = f"{change.ratio:.0f} times as much as usual"
    return f"since step {change.since} it has moved by {by} its own size, {usual}"

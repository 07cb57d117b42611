"""Checks that a resume trains on what was saved, by fingerprints from the time of the save."""

import io
import math
import os
from dataclasses import dataclass

from torch import Tensor
from torch.optim import Optimizer

from ..core import kinds
from ..core.budget import TimeBudget
from ..core.findings import Explanation, Finding
from ..observe.fingerprint import Fingerprint, Narrow, common_rounding, difference, fingerprints
from ..observe.optimizers import is_plain
from ..observe.shards import local_shard
from ..observe.trained import other_parameters, parameter_of, state_named, trained_weights
from ..step.context import Context
from ..step.step import Recovery, Update
from ..step.verification import Verification, some_of
from .dtypes import against_policy
from .log import CheckpointLog, Loads, LogReader
from .saved_fingerprints import Save

_TENSOR_BYTES = 4096  # the least that pays for a fingerprint, however small the tensor
_ROUNDED_FIX = "Save the weights in the dtype that they train in, beside any 16-bit export."


@dataclass
class _Doubt:
    """Weights that changed after loading, as they would if the script clamps them on every step."""

    finding: Finding
    verification: Verification
    weights: dict[str, Tensor]
    after_update: dict[str, Fingerprint] | None = None


class Verifier(LogReader):
    part = "verifying resumes"

    def __init__(self, context: Context, log: CheckpointLog) -> None:
        super().__init__(context, log)
        # A script may save on every step. The first save is always fingerprinted.
        self._budget = TimeBudget(up_front=5.0, share=0.002)
        self._is_saved = True  # There is nothing to save until an update has been made.
        self._least_bytes = 0  # that a save of the weights takes
        self._saved_bytes = 0.0  # since the last update
        self._doubt: _Doubt | None = None

    def save_begins(self) -> None:
        if self._needs_fingerprints and self._budget.has_room:
            self._keep_fingerprints()

    def optimizer_state_taken(self, optimizer: Optimizer) -> None:
        self.save_begins()

    def saved(self, target: object) -> None:
        """Fingerprints the weights whatever the budget, once the files could have held them."""
        if self._needs_fingerprints:
            self._saved_bytes, self.is_active = self._saved_bytes + _size_of(target), True
            if self._saved_bytes >= self._least_bytes:
                self._keep_fingerprints()

    @property
    def _needs_fingerprints(self) -> bool:
        """False after a load, since the loaded weights would be compared with themselves."""
        return not (self._is_saved or (self._log.loads and self._log.loads.stack))

    def _keep_fingerprints(self) -> None:
        context, self._is_saved, self.is_active = self.context, True, True
        with self._budget.charged():
            weights = trained_weights(context.models, context.optimizers)
            sizes = (local_shard(weight).numel() for weight in weights.values())
            self._least_bytes = sum(max(size, _TENSOR_BYTES) for size in sizes)
            state = state_named(weights, context.optimizers)
            save = Save(context.optimizers.steps_done, fingerprints(weights), fingerprints(state))
            self._log.saved_fingerprints.add(context.identity.rank, save)

    def before_update(self, update: Update) -> None:
        doubt, loads = self._doubt, self._log.loads
        if doubt and update.step.number != doubt.finding.step:
            if fingerprints(doubt.weights) == doubt.after_update:  # So the change is not routine.
                doubt.verification.finding = self.context.findings.report(doubt.finding)
            self.flush()
        if loads and loads.heal:
            update.recovery = Recovery("heal", loads.stack)
        elif loads and loads.stack:
            with self._log.budget.charged():
                self._check(loads, update)

    def after_update(self, update: Update) -> None:
        self._is_saved, self._saved_bytes, self.is_active = False, 0, bool(self._doubt)
        if self._doubt:
            self._doubt.after_update = fingerprints(self._doubt.weights)

    def flush(self) -> None:
        doubt, self._doubt = self._doubt, None
        if doubt:
            doubt.verification.emit(self.context.log)

    def _check(self, loads: Loads, update: Update) -> None:
        context, policy = self.context, self.context.options.checkpoint_dtype
        weights = trained_weights(context.models, context.optimizers)
        if not (loads.has_optimizer_state or any(it in loads.arrived for it in weights.values())):
            return
        # Weights that come from no file, again and again, are part of the algorithm.
        if loads.files or loads.has_optimizer_state or self._log.budget.has_room:
            update.recovery = Recovery("resume", loads.stack)
            if policy and (finding := against_policy(loads, policy, weights, update.step.number)):
                context.findings.report(finding)
            self._verify(loads, weights, update)

    def _verify(self, loads: Loads, weights: dict[str, Tensor], update: Update) -> None:
        context, findings, step = self.context, self.context.findings, update.step.number
        held, state = fingerprints(weights), state_named(weights, context.optimizers)
        arrived = {name: loads.arrived.get(weight) for name, weight in weights.items()}
        # The save is looked up by the weights as they arrived, whatever has happened to them since.
        loaded = {name: arrived[name] or held[name] for name in held}
        save = self._log.saved_fingerprints.source_of(context.identity.rank, loaded)
        if save is None and not loads.has_optimizer_state:
            return  # This is a start from pretrained weights, which scripts go on to change.
        expected = save.weights if save else {name: it for name, it in arrived.items() if it}
        source = f"saved after {save.step:,} steps" if save else "loaded"
        names, compared, rounded = _compare(held, expected)
        unloaded = [n for n, w in weights.items() if w in loads.missing and w not in loads.arrived]
        # With no save to go by, a layer that was added for this run is known by its lack of state.
        had_state = {parameter_of(name) for name in state}
        unloaded = [n for n in unloaded if (n in names if save else parameter_of(n) in had_state)]
        # Other optimizers move the weights on purpose, as a schedule-free one does in train().
        is_strict = loads.has_optimizer_state and is_plain(type(update.optimizer))
        came_whole, fix = False, None
        severity: kinds.Severity | None = None

        if unloaded:
            names, rounded = unloaded, None
            message = f"The resume left {some_of(names)} as initialised: the load had no such key."
        elif rounded:
            message = f"The resume rounded {some_of(names)} to {rounded}, from what was {source}."
            fix, severity = _ROUNDED_FIX, "warning"
        elif names:
            came_whole = all(arrived[name] == expected[name] for name in names)
            how = "changed after loading, from" if came_whole else "came back other than"
            message = f"In the resume, {some_of(names)} {how} what was {source}."
            severity = "warning" if came_whole else None
        elif save and loads.has_optimizer_state:
            names, also_compared, rounded = _compare(fingerprints(state), save.state)
            compared += also_compared
            how = f"rounded to {rounded}, from" if rounded else "other than"
            message = (
                f"In the resume, {names and some_of(names)} came back {how} what was {source}."
            )
            is_strict &= not rounded  # 16-bit moments are a common and harmless saving.
        if not names:
            _agreement(step, compared, source, has_save=save is not None).emit(context.log)
            return

        explanation = Explanation(kinds.RESUME_MISMATCH, message, fix, severity)
        finding = Finding(explanation, "checkpoint", step, loads.stack, parameter_of(names[0]))
        finding.also_concerns = other_parameters(names)
        # These report the same loss, with the line that caused it.
        known = findings.since(step, "checkpoint") or findings.of_kind(
            kinds.FLUSHED_OPTIMIZER_STATE
        )
        # At step 0 and with no optimizer state, it is fine-tuning from a 16-bit export.
        goes_on = loads.has_optimizer_state or step > 0
        is_fault = is_strict or (goes_on and rounded is not None and names[0] in weights)
        told = Verification(step, "resume", "saved", "differs", message, compared, names, rounded)
        if is_fault and came_whole and not known:
            self._doubt = _Doubt(finding, told, {name: weights[name] for name in names})
            return
        told.finding = known or (findings.report(finding) if is_fault else None)
        told.emit(context.log)


def _compare(
    held: dict[str, Fingerprint], expected: dict[str, Fingerprint]
) -> tuple[list[str], int, Narrow | None]:
    """Returns the names that differ, how many were compared, and the rounding that explains all."""
    names = [name for name, value in held.items() if expected.get(name, value) != value]
    rounded = common_rounding([difference(held[name], expected[name]) or "other" for name in names])
    return names, len(held.keys() & expected.keys()), rounded


def _agreement(step: int, compared: int, source: str, *, has_save: bool) -> Verification:
    if not compared:
        message = "No fingerprints from the save were found, and no load of the weights was seen."
        return Verification(step, "resume", "saved", "unverified", message)
    lack = "" if has_save else "No fingerprints from the save were found. "
    message = f"{lack}All {compared:,} tensors were the same as what was {source}."
    return Verification(step, "resume", "saved", "same", message, compared)


def _size_of(target: object) -> float:
    """Returns bytes, or infinity for a distributed checkpoint, which is a folder or has no path."""
    try:
        if isinstance(target, io.IOBase):
            return target.tell()
        if isinstance(target, str | bytes | os.PathLike) and os.path.isfile(target):
            return os.path.getsize(target)
    except (OSError, ValueError):
        return 0
    return math.inf

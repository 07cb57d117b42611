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
from ..observe.fingerprint import Fingerprint, compare, fingerprints
from ..observe.optimizers import is_plain
from ..observe.shards import local_shard
from ..observe.trained import blame_parameters, parameter_of, state_named, trained_weights
from ..step.context import Context
from ..step.step import BY_GRAPH, Recovery, Update
from ..step.verification import Verification, some_of
from .dtypes import against_policy
from .log import CheckpointLog, Loads, LogReader
from .saved_fingerprints import Save

_TENSOR_BYTES = 4096  # the least that a tensor counts for, since each fingerprint has a fixed cost
_ROUNDED_FIX = "Save the weights in the dtype that they train in, beside any 16-bit export."


@dataclass
class _PendingMismatch:
    """Weights that changed after loading. Reported only if the next step does not change them too.

    A script may clamp its weights before every forward pass.
    """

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
        self._pending: _PendingMismatch | None = None

    def save_begins(self) -> None:
        if self._needs_fingerprints and self._budget.has_room:
            self._keep_fingerprints()

    def optimizer_state_taken(self, optimizer: Optimizer) -> None:
        self.save_begins()

    def saved(self, target: object) -> None:
        """Fingerprints the weights, even over budget, once enough was saved to contain them."""
        if self._needs_fingerprints:
            self._saved_bytes, self.is_active = self._saved_bytes + _size_of(target), True
            if self._saved_bytes >= self._least_bytes:
                self._keep_fingerprints()

    @property
    def _needs_fingerprints(self) -> bool:
        """False after a load, since the loaded weights would be compared with themselves."""
        is_loaded = self._log.loads and self._log.loads.stack
        return self.context.log.is_open and not (self._is_saved or is_loaded)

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
        pending, loads = self._pending, self._log.loads
        if pending and update.step.number != pending.finding.step:
            # The weights did not change again, so the first change was not routine.
            if fingerprints(pending.weights) == pending.after_update:
                pending.verification.finding = self.context.findings.report(pending.finding)
            self.flush()
        if loads and loads.heal:
            update.recovery = Recovery("heal", loads.stack)
        elif loads and loads.stack and update.made_by != BY_GRAPH:
            with self._log.budget.charged():
                self._check(loads, update)

    def after_update(self, update: Update) -> None:
        self._is_saved, self._saved_bytes, self.is_active = False, 0, bool(self._pending)
        if self._pending:
            self._pending.after_update = fingerprints(self._pending.weights)

    def flush(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.verification.emit(self.context.log)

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
            return  # A start from pretrained weights, which scripts often modify.
        expected = save.weights if save else {name: it for name, it in arrived.items() if it}
        source = f"saved after {save.step:,} steps" if save else "loaded"
        names, compared, rounded = compare(held, expected)
        unloaded = [n for n, w in weights.items() if w in loads.missing and w not in loads.arrived]
        # With no save to go by, a layer that was added for this run is known by its lack of state.
        had_state = {parameter_of(name) for name in state}
        unloaded = [n for n in unloaded if (n in names if save else parameter_of(n) in had_state)]
        # Other optimizers move the weights on purpose, as a schedule-free one does in train().
        is_strict = loads.has_optimizer_state and is_plain(type(update.optimizer))
        loaded_intact, fix = False, None
        severity: kinds.Severity | None = None

        if unloaded:
            names, rounded = unloaded, None
            message = f"The resume left {some_of(names)} as initialised: the load had no such key."
        elif rounded:
            message = f"The resume rounded {some_of(names)} to {rounded}, from what was {source}."
            fix, severity = _ROUNDED_FIX, "warning"
        elif names:
            loaded_intact = all(arrived[name] == expected[name] for name in names)
            how = "changed after loading, from" if loaded_intact else "came back other than"
            message = f"In the resume, {some_of(names)} {how} what was {source}."
            severity = "warning" if loaded_intact else None
        elif save and loads.has_optimizer_state:
            names, also_compared, rounded = compare(fingerprints(state), save.state)
            compared += also_compared
            how = f"rounded to {rounded}, from" if rounded else "other than"
            what = names and some_of(names)
            message = f"In the resume, {what} came back {how} what was {source}."
            is_strict &= not rounded  # 16-bit moments are a common and harmless saving.
        if not names:
            _agreement(step, compared, source, has_save=save is not None).emit(context.log)
            return

        explanation = Explanation(kinds.RESUME_MISMATCH, message, fix, severity)
        finding = blame_parameters(names, Finding(explanation, "checkpoint", step, loads.stack))
        # An earlier finding may have reported the same loss, with the line that caused it.
        flushed = findings.of_kind(kinds.FLUSHED_OPTIMIZER_STATE)
        known = findings.since(step, "checkpoint") or flushed
        # At step 0 and with no optimizer state, it is fine-tuning from a 16-bit export.
        is_resume = loads.has_optimizer_state or step > 0
        is_fault = is_strict or (is_resume and rounded is not None and names[0] in weights)
        result = Verification(step, "resume", "saved", "differs", message, compared, names, rounded)
        if is_fault and loaded_intact and not known:
            changed = {name: weights[name] for name in names}
            self._pending = _PendingMismatch(finding, result, changed)
            return
        result.finding = known or (findings.report(finding) if is_fault else None)
        result.emit(context.log)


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

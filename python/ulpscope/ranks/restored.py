"""Checks that a resume trains on what was saved."""

from __future__ import annotations

import io
import math
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ..diagnose import kinds
from ..diagnose.findings import Explanation, Finding, Findings
from ..link.events import EventLog
from ..observe.optimizers import Optimizers, parameters_of
from ..observe.shards import local_shard
from ..pacing import TimeBudget
from ..silent.check import Update
from .drift import Recovery
from .fingerprint import Print, common_rounding, difference, fingerprints
from .layout import Layout
from .loads import Loads
from .named import other_parameters, parameter_of, state_named, weights_named
from .saves import Save, Saves
from .verification import Verification, some_of

RESUMES = "verifying resumes"

_TENSOR_BYTES = 4096  # the least that pays for a fingerprint, however small the tensor
_ROUNDED_FIX = "Save the weights in the dtype that they train in, beside any 16-bit export."
# These tell of the same loss, with the line that caused it.
_TOLD_BY = (kinds.FLUSHED_OPTIMIZER_STATE,)


@dataclass
class _Doubt:
    """Weights that changed after loading, as they would if the script clamps them on every step."""

    finding: Finding
    verification: Verification
    weights: dict[str, Tensor]
    after_update: dict[str, Print] | None = None


class Restored:
    def __init__(
        self,
        layout: Layout,
        optimizers: Optimizers,
        findings: Findings,
        log: EventLog,
        saves: Saves,
        policy: str | None,
    ) -> None:
        self._layout = layout
        self._optimizers = optimizers
        self._findings = findings
        self._log = log
        self._saves = saves
        self._policy = policy
        # A script may save, or load, on every step. The first of each is always looked at.
        self._saving = TimeBudget(up_front=5.0, share=0.002)
        self._loading = TimeBudget(up_front=5.0, share=0.002)
        self._loads: Loads | None = None
        self._is_saved = True  # there is nothing to save until an update has been made
        self._least_bytes = 0  # that a save of the weights takes
        self._saved_bytes = 0.0  # since the last update
        self._has_updated = False
        self._doubt: _Doubt | None = None

    def saving(self) -> None:
        """The script may be about to save its weights, or anything else."""
        if self._has_news and self._saving.has_room:
            self._keep_fingerprints()

    def saved(self, target: object) -> None:
        """Files that could hold the weights cost more than fingerprints, and always get them."""
        if self._has_news:
            self._saved_bytes += _size_of(target)
            if self._saved_bytes >= self._least_bytes:
                self._keep_fingerprints()

    @property
    def _has_news(self) -> bool:
        """Not once a load has changed the state, which would then vouch for itself."""
        return not (self._is_saved or (self._loads and self._loads.stack))

    def _keep_fingerprints(self) -> None:
        started = time.monotonic()
        self._is_saved = True
        weights = weights_named(self._layout.trained())
        self._least_bytes = sum(
            max(local_shard(w).numel(), _TENSOR_BYTES) for w in weights.values()
        )
        state = state_named(weights, self._optimizers)
        save = Save(self._optimizers.steps_done, fingerprints(weights), fingerprints(state))
        self._saves.add(self._findings.rank, save)
        self._saving.spend(time.monotonic() - started)

    def file_loaded(self, content: Mapping[Any, Any]) -> None:
        self._noted().file_loaded(content)

    def optimizer_loaded(self, state: Mapping[str, Any]) -> None:
        if state.get("state"):  # Accelerate loads an empty state, to move it
            self._noted().optimizer_loaded()

    def weights_loaded(self, module: Module, state: Mapping[str, Any], missing: list[str]) -> None:
        if self._has_updated:  # as opposed to a target network, or an average
            held = {id(p) for built in self._optimizers.built() for p in parameters_of(built)}
            if not any(id(parameter) in held for parameter in module.parameters()):
                return
        started = time.monotonic()
        self._noted().weights_loaded(module, state, missing, measure=self._loading.has_room)
        self._loading.spend(time.monotonic() - started)

    def updated(self) -> None:
        self._is_saved, self._saved_bytes, self._has_updated = False, 0, True
        if self._doubt:
            self._doubt.after_update = fingerprints(self._doubt.weights)

    def finish(self) -> None:
        if doubt := self._doubt:
            self._doubt = None
            doubt.verification.emit(self._log)

    def before_update(
        self, update: Update, *, healed: bool
    ) -> tuple[Recovery | None, list[Finding]]:
        """The recovery that this update follows, if any, and the new findings."""
        settled = self._settle_doubt(update)
        recovery, found = self._check_loads(update, healed=healed)
        return recovery, [*settled, *found]

    def _settle_doubt(self, update: Update) -> list[Finding]:
        doubt = self._doubt
        if doubt is None or update.step == doubt.finding.step:  # the same step's next optimizer
            return []
        self._doubt = None
        is_routine = fingerprints(doubt.weights) != doubt.after_update
        new = None if is_routine else self._report(doubt.finding)
        doubt.verification.finding = new
        doubt.verification.emit(self._log)
        return [new] if new else []

    def _check_loads(
        self, update: Update, *, healed: bool
    ) -> tuple[Recovery | None, list[Finding]]:
        loads, self._loads = self._loads, None
        if healed:
            return Recovery("heal", loads.stack if loads else ()), []
        if loads is None or not loads.stack:
            return None, []
        started = time.monotonic()
        weights = weights_named(self._layout.trained())
        if not (loads.has_optimizer_state or any(w in loads.arrived for w in weights.values())):
            return None, []
        found = [self._policy and loads.against_policy(self._policy, weights, update.step)]
        # Weights that come from no file, again and again, are part of the algorithm.
        is_recovery = loads.has_file or loads.has_optimizer_state or self._loading.has_room
        if is_recovery:
            found = [self._report(finding) for finding in found if finding]
            found.append(self._verify(loads, weights, update))
        self._loading.spend(time.monotonic() - started)
        recovery = Recovery("resume", loads.stack) if is_recovery else None
        return recovery, [finding for finding in found if isinstance(finding, Finding)]

    def _noted(self) -> Loads:
        self._loads = self._loads or Loads()
        return self._loads

    def _verify(self, loads: Loads, weights: dict[str, Tensor], update: Update) -> Finding | None:
        now, step = fingerprints(weights), update.step
        arrived = {name: loads.arrived.get(weight) for name, weight in weights.items()}
        # As they arrived, so that the save is found whatever has happened to them since.
        save = self._saves.source_of(self._findings.rank, {n: arrived[n] or now[n] for n in now})
        if save is None and not loads.has_optimizer_state:
            return None  # a start from pretrained weights, which scripts go on to change
        expected = save.weights if save else {n: it for n, it in arrived.items() if it}
        source = f"saved after {save.step:,} steps" if save else "loaded"
        names = _differing(now, expected)
        compared = len(now.keys() & expected.keys())
        rounded = common_rounding([difference(now[n], expected[n]) or "other" for n in names])
        unloaded = [n for n, w in weights.items() if w in loads.missing and w not in loads.arrived]
        # With no save to go by, a layer that was added for this run is told by its lack of state.
        had_state = {parameter_of(it) for it in state_named(weights, self._optimizers)}
        unloaded = [n for n in unloaded if (n in names if save else parameter_of(n) in had_state)]
        # Other optimizers move the weights on purpose, as a schedule-free one does in train().
        is_strict = loads.has_optimizer_state and _is_torchs(update.optimizer)

        explanation: Explanation | None = None
        came_whole = False
        if unloaded:
            names, rounded = unloaded, None
            message = f"The resume left {some_of(names)} as initialised: the load had no such key."
            explanation = Explanation(kinds.RESUME_MISMATCH, message)
        elif rounded:
            message = f"The resume rounded {some_of(names)} to {rounded}, from what was {source}."
            explanation = Explanation(kinds.RESUME_MISMATCH, message, _ROUNDED_FIX, "warning")
        elif names:
            came_whole = all(arrived[name] == expected[name] for name in names)
            how = "changed after loading, from" if came_whole else "came back other than"
            message = f"In the resume, {some_of(names)} {how} what was {source}."
            severity: kinds.Severity | None = "warning" if came_whole else None
            explanation = Explanation(kinds.RESUME_MISMATCH, message, None, severity)
        elif save and loads.has_optimizer_state:
            state = fingerprints(state_named(weights, self._optimizers))
            names, compared = (
                _differing(state, save.state),
                compared + len(state.keys() & save.state.keys()),
            )
            rounded = common_rounding(
                [difference(state[n], save.state[n]) or "other" for n in names]
            )
            if names:
                how = f"rounded to {rounded}, from" if rounded else "other than"
                message = f"In the resume, {some_of(names)} came back {how} what was {source}."
                explanation = Explanation(kinds.RESUME_MISMATCH, message)
                is_strict &= not rounded  # 16-bit moments are a common and harmless saving

        if explanation is None:
            self._tell_of_agreement(step, compared, source, has_save=save is not None)
            return None
        finding = Finding(explanation, "checkpoint", step, loads.stack, parameter_of(names[0]))
        finding.also_concerns = other_parameters(names)
        known = self._findings.since(step, "checkpoint")
        known = known or next(filter(None, map(self._findings.of_kind, _TOLD_BY)), None)
        # At step 0 and with no optimizer state, it is fine-tuning from a 16-bit export.
        goes_on = loads.has_optimizer_state or step > 0
        is_fault = is_strict or (goes_on and rounded is not None and names[0] in weights)
        told = Verification(
            step, "resume", "saved", "differs", explanation.message, compared, names, rounded
        )
        if is_fault and came_whole and not known:
            self._doubt = _Doubt(finding, told, {name: weights[name] for name in names})
            return None
        new = self._report(finding) if is_fault and not known else None
        told.finding = known or self._findings.since(step, "checkpoint")
        told.emit(self._log)
        return new

    def _tell_of_agreement(self, step: int, compared: int, source: str, *, has_save: bool) -> None:
        if compared:
            message = f"All {compared:,} tensors were the same as what was {source}."
            if not has_save:
                message = f"No fingerprints from the save were found. {message}"
            Verification(step, "resume", "saved", "same", message, compared).emit(self._log)
        else:
            message = (
                "No fingerprints from the save were found, and no load of the weights was seen."
            )
            Verification(step, "resume", "saved", "unverified", message).emit(self._log)

    def _report(self, finding: Finding) -> Finding | None:
        return finding if self._findings.report(finding) is finding else None


def _size_of(target: object) -> float:
    """In bytes. Infinite for a distributed checkpoint, which is a folder or has no path."""
    try:
        if isinstance(target, io.IOBase):
            return target.tell()
        if isinstance(target, str | bytes | os.PathLike) and os.path.isfile(target):
            return os.path.getsize(target)
    except (OSError, ValueError):
        return 0
    return math.inf


def _differing(now: dict[str, Print], expected: dict[str, Print]) -> list[str]:
    return [name for name, value in now.items() if expected.get(name, value) != value]


def _is_torchs(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith(("torch.", "transformers."))

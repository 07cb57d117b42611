"""Replays the step that failed with layers in a wider dtype, and says what that shows."""

import time
from collections import Counter
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.nn import Module

from ..core import kinds
from ..core.findings import Finding
from ..core.log import Json
from ..link.debugger import Debugger
from ..link.refusal import Refusal
from ..observe.collective_count import world_size
from ..observe.measure import Reading, all_finite, contents_of, dtype_name
from ..observe.nested import floats_in
from ..replay.kept_inputs import Argument
from ..replay.model_call import ModelCall
from ..replay.not_found import suspects
from ..replay.passes import Seeds
from ..replay.search import has_finite_gradient
from .inspection import UNKEPT_GRADIENT, Inspection
from .names import callable_children, counterparts, reference, titles
from .promotion import Precision, described
from .reruns import Reruns
from .search import smallest_cure
from .update_trial import judge_update
from .verdicts import of_loss_code, verdict

_SEARCH_SECONDS = 120
_MAX_CALLS = 8  # the most failing model calls of a step that are tried


class WhatIf:
    def __init__(
        self,
        step: Inspection,
        finding: Finding | None,
        debugger: Debugger,
        reruns: Reruns,
    ) -> None:
        self._reruns = reruns
        self._step = step
        self._vitals = step.update.vitals
        self._finding = finding
        self._debugger = debugger
        self._is_hidden = finding is not None and finding.kind is kinds.HIDDEN_OVERFLOW
        self._failing: list[ModelCall] = []
        self._is_minus_infinity_bad: dict[ModelCall, bool] = {}
        self._error: str | None = None  # of the latest trial
        self._replays = 0
        self._deadline = time.monotonic() + _SEARCH_SECONDS

    def run(self, layers: list[Module] | None, dtype: torch.dtype) -> Json:
        """Returns the verdict for `layers` in `dtype`. With None, searches for a minimal set."""
        return {
            **self._verdict(layers, dtype),
            "dtype": dtype_name(dtype),
            "replays": self._replays,
        }

    def _verdict(self, layers: list[Module] | None, dtype: torch.dtype) -> Json:
        vitals, finding = self._vitals, self._finding
        if finding and finding.verdict:
            return verdict(finding.verdict, f"{finding.explanation.message} {finding.fix}")
        if finding and finding.phase == "optimizer" and finding.kind in kinds.NON_FINITE_KINDS:
            return judge_update(finding, self._step)
        if vitals.loss_finite and vitals.gradients_finite and not self._is_hidden:
            return verdict("sound", "Nothing is NaN or infinite on this step, so nothing to cure.")
        weights = _weights_of(dict.fromkeys(call.module for call in self._step.roots))
        if not all_finite(weight for weight in weights if weight.requires_grad):
            return verdict("undecided", _WEIGHTS_NOT_FINITE)
        if unreproduced := self._reproduce():
            return unreproduced
        tops = list(dict.fromkeys(c.module for c in self._failing if c.module is not None))
        # Few layers first: a large model may have no room to run wholly in float32.
        if layers is None and (found := self._search(tops, dtype)):
            is_late = time.monotonic() > self._deadline
            return self._cured_by(found, dtype, _OUT_OF_TIME if is_late else "")
        if layers is not None and self._cures(dict.fromkeys(layers, Precision(dtype))):
            return self._cured_by(layers, dtype, "")
        error = self._error
        everything = dict.fromkeys(tops, Precision(torch.float32, casts_back=False))
        if not self._cures(everything, torch.float32 if _holds_float16(tops) else None):
            return self._fails_in_float32()

        if layers is not None:
            outcome = f"cannot run: {error}" if error else "still fails"
            names = titles(layers, self._step.models)
            tried = f"With {names} in {dtype_name(dtype)} the step {outcome}."
            return verdict("precision", f"{tried} All in float32 it is finite, so try a search.")
        message = f"The step is finite in float32, but no layers in {dtype_name(dtype)} cure it."
        advice = _STORED_TOO_NARROW if dtype == torch.float32 else "Try float32."
        return verdict("precision", f"{message} {advice}")

    def _reproduce(self) -> Json | None:
        """Finds the calls that fail again unchanged. Returns a verdict if none reliably does."""
        suspect = self._step.update.step.trace.suspect
        failure = None
        for call in sorted(self._step.roots, key=lambda call: call is not suspect):
            if len(self._failing) < _MAX_CALLS and not self._received_nan(call):
                is_finite = self._is_finite(call)
                failure = failure or call.failure
                if is_finite is False:
                    self._failing.append(call)
        if not self._failing:
            return self._unreproduced(failure)
        if self._cures({}):
            message = "It fails on some replays only. Suspect a race or the hardware."
            return verdict("not-reproducible", message)
        return None

    def _received_nan(self, call: ModelCall) -> bool:
        """Whether the call got its NaN from an earlier model, or in backward from a later one."""
        if self._vitals.loss_finite and not self._is_hidden:
            has_input_gradient = self._seeds == "small" or has_finite_gradient(call)
            return not (call.had_backward and has_input_gradient)
        return bool(self._failing) and any(it.is_harmful for it in _inputs_of(call))

    @property
    def _seeds(self) -> Seeds:
        """The gradients to start from: small ones for a skip that no loss scale would avoid."""
        return "small" if self._finding is not None and self._vitals.skipped else "own"

    def _is_finite(self, call: ModelCall, stored_as: torch.dtype | None = None) -> bool | None:
        """Replays a call, and returns whether it is finite, or None if it cannot be replayed."""
        if not self._debugger.is_stopped:
            raise Refusal("not-stopped", "The run went on before the what-if had finished.")
        self._replays += 1
        if self._is_hidden:
            outcome = self._step.context.replayer.trace(call)
            return None if outcome is None else not outcome.absorbed
        seeds = self._seeds if self._vitals.loss_finite else None
        attempt = self._step.context.replayer.attempt(call, seeds, stored_as)
        if attempt is None:
            return None
        outputs, gradients = attempt
        if self._vitals.loss_finite:
            return all(gradient.is_finite for gradient in gradients)
        # -inf is taken for a mask, unless that is all that the fault left in the output.
        is_harmless = not any(output.is_harmful for output in outputs)
        if call not in self._is_minus_infinity_bad:
            is_origin = self._is_in_model and call is self._step.update.step.trace.suspect
            self._is_minus_infinity_bad[call] = is_origin and is_harmless
        is_strict = self._is_minus_infinity_bad[call]
        return all(output.is_finite for output in outputs) if is_strict else is_harmless

    @property
    def _is_in_model(self) -> bool:
        finding = self._finding
        return bool(finding and finding.op and finding.place.model is not None)

    def _cures(
        self, chosen: Mapping[Module, Precision], stored_as: torch.dtype | None = None
    ) -> bool:
        with self._step.context.replayer.promoting(described(chosen, self._step.models)):
            failed = next((c for c in self._failing if not self._is_finite(c, stored_as)), None)
        self._error = (failed.error or failed.failure) if failed else None
        return failed is None

    def _search(self, tops: list[Module], dtype: torch.dtype) -> list[Module] | None:
        known: dict[frozenset[Module | None], bool] = {}

        def cures(layers: list[Module | None]) -> bool:
            if frozenset(layers) not in known:
                if any(known.values()) and time.monotonic() > self._deadline:
                    return False
                real = tops if None in layers else [layer for layer in layers if layer is not None]
                known[frozenset(layers)] = self._cures(dict.fromkeys(real, Precision(dtype)))
            return known[frozenset(layers)]

        def children(layer: Module | None) -> list[Module | None]:
            return [*tops] if layer is None else [*callable_children(layer)]

        place = self._finding.place if self._finding else None
        suspect = self._step.layer_at(place.to_json()) if place else None
        likely: list[Module | None] = []
        if suspect is not None:
            likely = [suspect, *counterparts(suspect, self._step.models)]
        # None stands for all of the models together.
        found = smallest_cure(None, likely, children, cures)
        return None if found is None else [layer for layer in found if layer is not None]

    def _cured_by(self, layers: list[Module], dtype: torch.dtype, caveat: str) -> Json:
        models, name = self._step.models, dtype_name(dtype)
        message = f"With {titles(layers, models)} in {name}, the step is finite.{caveat}"
        alike = dict.fromkeys(other for layer in layers for other in counterparts(layer, models))
        return {
            **verdict("precision", message),
            "layers": [reference(layer, models) for layer in layers],
            "alike": [reference(layer, models) for layer in alike if layer not in layers],
        }

    def _fails_in_float32(self) -> Json:
        if self._error:
            return verdict("undecided", f"The step cannot run in float32: {self._error}.")
        fix = f" {self._finding.explanation.message}" if self._finding else ""
        message = f"The step fails with every layer in float32 too, so no dtype cures it.{fix}"
        return verdict("data-or-maths", message)

    def _unreproduced(self, failure: str | None) -> Json:
        finding, trace = self._finding, self._step.update.step.trace
        if failure:
            why = f"The step could not be replayed, because {failure}."
        elif finding and finding.op and not self._is_in_model:
            rerun = self._reruns.judge_loss(self._step.update, finding.place)
            return of_loss_code(finding, trace, rerun)
        elif finding is None and self._vitals.skipped:
            why = "The scaled gradient overflowed before it reached a layer. That is routine."
        elif trace.dropped_calls or not self._step.roots:
            why = "The fault may lie in a model call that the probe could not keep."
        elif self._vitals.loss_finite and not all(c.has_own_gradients for c in self._step.roots):
            why = f"Backward could not be replayed as it was. {UNKEPT_GRADIENT}"
        elif self._vitals.loss_finite and _adds_up_in_float16(self._step.roots):
            why = "Each micro-batch is finite alone. Their sum may have overflowed float16."
        elif self._vitals.loss_finite and world_size() > 1:
            why = "This rank's replay is finite. Its gradients may hold another rank's NaN."
        else:
            call = trace.suspect or self._step.roots[-1]
            left = suspects(call, in_backward=self._vitals.loss_finite)
            message = f"A replay does not reproduce it, so something differs. Suspect {left}."
            return verdict("not-reproducible", message)
        return verdict("undecided", why)


_OUT_OF_TIME = " Time ran out, so fewer may do."
_STORED_TOO_NARROW = (
    "An output or a gradient does not fit the dtype that it is kept in. Keep the model in float32 "
    "under autocast, or in bfloat16."
)
_WEIGHTS_NOT_FINITE = (
    "The weights already hold NaN or Inf, so this step fails in any dtype and says nothing of the "
    "cause. Resume from an earlier checkpoint, and ask at the first fault."
)


def _inputs_of(call: ModelCall) -> list[Reading]:
    arguments = call.arguments(lambda leaf: leaf.value if isinstance(leaf, Argument) else None)
    return [Reading(contents_of(tensor)) for tensor in floats_in(arguments)]


def _weights_of(models: Iterable[Module | None]) -> list[Tensor]:
    return [weight for model in models if model is not None for weight in model.parameters()]


def _holds_float16(models: Iterable[Module | None]) -> bool:
    return any(weight.dtype == torch.float16 for weight in _weights_of(models))


def _adds_up_in_float16(calls: list[ModelCall]) -> bool:
    counts = Counter(call.module for call in calls if call.had_backward)
    return _holds_float16(model for model, count in counts.items() if count > 1)

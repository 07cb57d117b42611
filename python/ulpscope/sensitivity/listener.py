"""Answers an editor's questions on float8, from the step that is held or else from the next."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

from torch.nn import Module

from ..core import clock
from ..core.gaps import describe
from ..core.log import Json
from ..link.debugger import Debugger, Query
from ..link.refusal import Refusal
from ..observe import heap_growth
from ..observe.models import layers_of
from ..replay.model_call import ModelCall
from ..step.context import Context
from ..step.listener import Listener
from ..step.step import Step, Update
from .choice import search
from .emulation import may_convert
from .recipes import RECIPES
from .trials import Trials

# Other ranks wait meanwhile, and a job may be told to save and exit. What is left is asked again.
_SECONDS_PER_STEP = 120.0
_MAX_SKIPPED_STEPS = 20  # A scaler skips its first steps, and one now and then.


class Sensitivity(Listener):
    """It hears of a step only while a request waits."""

    part = "measuring the effect of fp8"
    starts_active = False

    def __init__(self, context: Context, debugger: Debugger) -> None:
        super().__init__(context)
        self._debugger = debugger
        self._taken: list[Query] = []
        self._skipped = 0
        debugger.trial_runner = self

    def wake(self) -> None:
        self.is_active = True

    def step_begins(self, step: Step) -> None:
        self._taken += self._debugger.take_trials()
        step.keeps_inputs |= bool(self._taken)

    def call_ended(self, call: ModelCall, output: object) -> None:
        if self._taken and call.loss_tape:
            call.loss_tape.keeps_large_operands = True

    def before_update(self, update: Update) -> None:
        is_finite = update.vitals.loss_finite and update.vitals.gradients_finite
        if self._taken and not is_finite and self._skipped < _MAX_SKIPPED_STEPS:
            self._skipped += 1
            if not (update.is_stopping or update.has_ruined_weights):
                return
        taken, self._taken, self._skipped = self._taken, [], 0
        self.answer(taken)
        # In this order, or a request that comes just now could be missed.
        self.is_active = False
        if self._debugger.has_trials:
            self.wake()

    def training_ends(self, failed: bool) -> None:
        while self._taken:
            refusal = Refusal("not-training", "The run ended before its next step. Run it again.")
            self._taken.pop().answer.set_exception(refusal)

    def answer(self, requests: list[Query]) -> None:
        for request in requests:
            is_on_cpu = any(call.device.type == "cpu" for call in self.context.step.trace.calls)
            try:
                with heap_growth.held_by(self) if is_on_cpu else contextlib.nullcontext():
                    result = self._measure(request)
                request.answer.set_result(result)
            except Refusal as refusal:
                request.answer.set_exception(refusal)
            except Exception as error:
                message = f"The effect of fp8 could not be measured ({describe(error)})."
                request.answer.set_exception(Refusal("query-failed", message))

    def _measure(self, request: Query) -> Json:
        params, layers = request.params, self._layers()
        if params["recipe"] not in RECIPES:
            raise Refusal("invalid-params", f"recipe must be one of {', '.join(RECIPES)}.")
        is_choice = request.method == "fp8Choice"
        if is_choice:
            _check_choice(params, len(layers))
        if request.is_cancelled:
            return {}
        was_stopped, started = self._debugger.is_held, clock.timer()
        limit = min(_SECONDS_PER_STEP, self._debugger.coordinator.collective_timeout() / 4)
        trials = Trials(self.context, RECIPES[params["recipe"]])
        result: Json = {"step": self.context.step.number, "loss": trials.loss}
        for _ in (_choose if is_choice else _each_alone)(trials, layers, request, result):
            is_late = clock.timer() - started > limit
            if request.is_cancelled or (not self._debugger.is_stopped if was_stopped else is_late):
                break
        seconds = round(clock.timer() - started, 3)
        return {**result, "exceededPeak": trials.has_exceeded_peak, "seconds": seconds}

    def _layers(self) -> list[tuple[Json, Module]]:
        """Lists the layers that may be converted. Requests name one by its place in this list."""
        return [
            ({"model": name, "module": path}, layer)
            for name, model in self.context.models.items()
            for path, layer in layers_of(model)
            if may_convert(layer)
        ]


def _each_alone(
    trials: Trials, layers: list[tuple[Json, Module]], request: Query, result: Json
) -> Iterator[None]:
    """Fills in the result, and yields wherever it may be sent as it is."""
    first, only = request.params["from"], request.params.get("only")
    wanted = [
        (index, name, layer)
        for index, (name, layer) in enumerate(layers)
        if index >= first and trials.multiplications[layer] and only in (None, name)
    ]
    result["layers"] = []
    for done, (index, name, layer) in enumerate(wanted):
        if done:
            result["next"], request.progress = index, done / len(wanted)
            yield
        facts = {"index": index, "multiplications": trials.multiplications[layer]}
        result["layers"].append({**name, **facts, **trials.effect_of([layer]).to_json()})
    result.pop("next", None)
    if wanted and not only:
        result["all"] = trials.effect_of(trials.multiplications).to_json()


def _choose(
    trials: Trials, layers: list[tuple[Json, Module]], request: Query, result: Json
) -> Iterator[None]:
    params = request.params
    order = [layers[index][1] for index in params["order"]]
    result["tried"] = []
    for count, effect in search(
        params["errors"], params["budget"], lambda count: trials.effect_of(order[:count])
    ):
        result["tried"].append({"count": count, **effect.to_json()})
        request.progress += (1 - request.progress) / 2
        yield


def _check_choice(params: Json, count: int) -> None:
    order, errors, budget = params["order"], params["errors"], params.get("budget", -1)
    is_valid = (
        len(order) == len(errors)
        and all(type(index) is int and 0 <= index < count for index in order)
        and all(type(it) in (int, float) and 0 <= it < math.inf for it in (*errors, budget))
    )
    if not is_valid:
        message = "order holds indices of layers, errors a number for each, and budget a number."
        raise Refusal("invalid-params", message)

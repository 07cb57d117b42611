"""Replays a step with some layers in float8, and compares it with the step in high precision."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Collection, Hashable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import Module

from ..core.log import Json
from ..isolation.barrier import Refused
from ..link.refusal import Refusal
from ..observe.measure import to_host, unseen
from ..observe.models import recipe_of
from ..replay.ambient import autocast_as
from ..replay.loss_tape import nodes_behind
from ..replay.memory_limit import NO_ROOM
from ..replay.model_call import ModelCall
from ..replay.passes import Passes
from ..step.context import Context
from .emulation import Emulation
from .recipes import Recipe
from .sketch import Folds, Sketch

_NOT_FINITE = "its loss or gradients are not finite. Check again on a finite step"
_LOSS_TOLERANCE = 0.02  # between the replay and the live step, which may have run compiled kernels


@dataclass(frozen=True)
class Effect:
    gradient_error: float  # the relative L2 distance of all gradients
    loss_change: float

    def to_json(self) -> Json:
        return {"gradientError": self.gradient_error, "lossChange": self.loss_change}


class Trials:
    """Runs the step in high precision when it is made. Raises a Refusal if that cannot be done."""

    def __init__(self, context: Context, recipe: Recipe) -> None:
        self._replayer = context.replayer
        self._recipe = recipe
        self._scale = context.optimizers.loss_scale
        self._folds = Folds()
        self.has_exceeded_peak = False
        trace = context.step.trace
        self._calls = [
            call for call in trace.calls if call.had_backward and call.module is not None
        ]
        if not self._calls:
            raise _cannot("no call of a model was seen")
        if trace.dropped_calls:
            raise _cannot("it has more model calls than the probe keeps")
        if len(self._calls) > len(trace.losses):
            raise _cannot("one loss depends on several model calls")
        live = sum(to_host([loss.tensor.reshape(()) for loss in trace.losses]))
        if not math.isfinite(live):
            raise _cannot(_NOT_FINITE)

        self.loss, self._gradients, self.multiplications = self._run(())
        self._norm = self._gradients.norm()
        if not (math.isfinite(self.loss) and math.isfinite(self._norm)):
            raise _cannot(_NOT_FINITE)
        if not self._norm:
            raise _cannot("all of its gradients are zero")
        is_same = math.isclose(self.loss, live, rel_tol=_LOSS_TOLERANCE, abs_tol=1e-6)
        if not (is_same or any(map(recipe_of, self.multiplications))):
            raise _cannot(f"its replay gives a loss of {self.loss:.4g}, and it had {live:.4g}")

    def effect_of(self, layers: Collection[Module]) -> Effect:
        loss, gradients, _ = self._run(set(layers))
        error = gradients.distance(self._gradients) / self._norm
        return Effect(math.inf if math.isnan(error) else error, loss - self.loss)

    def _run(self, converted: Collection[Module]) -> tuple[float, Sketch, Counter[Module]]:
        sketch, total = Sketch(self._folds), 0.0
        emulation = Emulation(self._recipe, converted, sketch)
        for call in self._calls:
            work = functools.partial(_forward_and_backward, call, emulation, sketch)
            with self._replayer.limiting_memory(not self.has_exceeded_peak):
                loss = self._replayer.run(call, work, backward=True)
            if loss is None and call.failure == NO_ROOM and not self.has_exceeded_peak:
                self.has_exceeded_peak = True
                return self._run(converted)
            if loss is None:
                raise _cannot(f"{call.failure} ({call.error})" if call.error else f"{call.failure}")
            total += loss
        return total / self._scale, sketch, emulation.multiplications


def _forward_and_backward(
    call: ModelCall, emulation: Emulation, sketch: Sketch, passes: Passes
) -> float:
    """Adds the call's gradients to the sketch, and returns its loss, with the loss scale."""

    def take(key: Hashable, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        with unseen():
            sketch.add_gradient(key, gradient)
            # Autograd keeps what a hook returns until backward ends, and this takes no memory.
            return None if gradient.is_sparse else gradient.new_zeros(()).expand_as(gradient)

    assert call.module is not None
    with emulation.applied_to(call.module):
        passes.forward()
        with torch.enable_grad():
            loss = _loss_of(call, passes.outputs)
        passes.outputs.clear()
        trained = emulation.trained
        hooks = [it.register_hook(functools.partial(take, key)) for it, key in trained.items()]
        try:
            with autocast_as(dict.fromkeys(call.autocast)):
                if trained and loss.requires_grad:
                    torch.autograd.grad(loss, list(trained), allow_unused=True)
        finally:
            for hook in hooks:
                hook.remove()
        return float(loss.detach())


def _loss_of(call: ModelCall, outputs: dict[int, Tensor]) -> Tensor:
    """Computes the loss afresh, since the gradient that it sends back changes with the outputs."""
    if call.loss_tape and call.loss_tape.is_complete:
        return call.loss_tape.run(outputs)
    # The model may return its own loss, which a wrapper or the script has only scaled.
    losses = {at: outputs[at] for at in call.gradients if outputs[at].ndim == 0}
    behind = nodes_behind(list(losses.values()))
    others = (call.gradients.keys() | call.unkept_gradients) - losses.keys()
    if len(losses) == 1 and all(outputs[at].grad_fn in behind for at in others):
        ((at, loss),) = losses.items()
        return loss * call.gradients[at]
    raise Refused("its loss passes through compiled code, a custom function or another model")


def _cannot(reason: str) -> Refusal:
    return Refusal("not-replayable", f"The step could not be replayed in fp8, because {reason}.")

"""Follows torchtitan, which asserts on the device that a step is finite before its update."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Module

from ..core.gaps import STEPS
from ..core.patching import Call, argument, patch
from ..observe.measure import unseen
from ..observe.models import unwrap
from .counted_steps import CountedSteps

_COUNTS = "global_loss_token_counts"  # the one tensor that a chunked loss does not cut


class Torchtitan(CountedSteps):
    part = "following torchtitan"
    trainer_name, counter = "torchtitan", "num_completed_steps"

    def install(self) -> None:
        # Its `Optim`, and the frame that makes the update, until the gradients are clipped.
        self._awaited: tuple[Any, FrameType] | None = None
        self._engine: Callable[[], Any] = lambda: None
        self._keeps_losses = False
        self._loss_code: tuple[int, Callable[[list[Tensor]], Tensor]] | None = None  # with its step
        engine, optim = "torchtitan.training_engine", "torchtitan.components.optim.optim"
        self.patch_later(engine, "TrainingEngine.__init__", self.then(self._built))
        self.patch_later(optim, "Optim.step", self._step)
        self.patch_later(optim, "GradientClipper.clip_grad_norm_", self._clip)

    def _built(self, engine: Any) -> None:
        self._engine = weakref.ref(engine)
        self.follow(engine)

    def unsharded(self, model: Module) -> contextlib.AbstractContextManager[object]:
        """Its layers find their process groups through a context that it enters around a call."""
        layout = getattr(self._engine(), "parallelism_context", None)
        activate: Callable[[], contextlib.AbstractContextManager[object]]
        activate = getattr(layout, "activate_spmd", contextlib.nullcontext)
        return activate()

    def keep_loss_code(self) -> None:
        if not self._keeps_losses and (engine := self._engine()) is not None:
            self._keeps_losses = True
            patch(type(engine.loss_fn), "__call__", self._loss)

    def loss_code(self, model: Module) -> Callable[[list[Tensor]], Tensor] | None:
        """Its loss is compiled, or is made in chunks that each have a backward of their own."""
        engine, (step, code) = self._engine(), self._loss_code or (None, None)
        is_last = engine is not None and model is unwrap(engine.model_parts[-1])
        return code if is_last and step == self.context.step.number else None

    def _loss(self, original: Call, loss: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
        def keep() -> None:
            if isinstance(output, Tensor) and output.requires_grad:
                code = functools.partial(_loss_of, loss, args, kwargs)
                self._loss_code = self.context.step.number, code

        if loss is getattr(self._engine(), "loss_fn", None):
            self.guard.run(self.part, keep)
        return original(loss, output, *args, **kwargs)

    def _step(self, original: Call, optim: Any, *args: Any, **kwargs: Any) -> Any:
        self.guard.run(self.part, self._state_loss, optim, argument(args, kwargs, 0, "loss"))
        self._awaited = optim, sys._getframe()
        try:
            result = original(optim, *args, **kwargs)
        finally:
            self._awaited, was_judged = None, self.guard.release_update(sys._getframe())
        if was_judged:
            self.guard.run(STEPS, self.steps.after_update)
        return result

    def _state_loss(self, optim: Any, loss: Tensor) -> None:
        """Takes its own loss, since it calls backward on each chunk and then on their sum.

        Each rank has its share of the loss. It is scaled so that their mean is the logged one.
        """
        self.steps.operations.stop()
        layout = optim.parallelism_context
        if optim.pp_has_last_stage or not layout.pp_enabled:
            mesh = layout.get_optional_mesh("loss")
            with unseen():
                self.context.step.stated_loss = loss.detach() * (1 if mesh is None else mesh.size())

    def _clip(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        """Checks the step here. After a failed assertion, a GPU would run nothing more."""
        norm = original(*args, **kwargs)
        awaited, self._awaited = self._awaited, None
        if awaited and self.guard.is_open() and self.guard.claim_update(awaited[1]):
            self.guard.run(STEPS, lambda: self.steps.before_update(awaited[0].optimizers))
        return norm


def _loss_of(loss: Any, args: Any, kwargs: dict[str, Any], outputs: list[Tensor]) -> Tensor:
    """Computes a chunked loss in the same chunks, but as one graph."""
    if (head := getattr(loss, "lm_head", None)) is None:
        return cast(Tensor, loss(outputs.pop(), *args, **kwargs)[0])
    (labels, *counts), output, count = args, outputs.pop(), loss.num_chunks
    total = output.new_zeros((), dtype=torch.float32)
    for index, (hidden, own) in enumerate(
        zip(output.chunk(count), labels.chunk(count), strict=True)
    ):
        inputs = {
            name: it.chunk(count)[index] if isinstance(it, Tensor) and name != _COUNTS else it
            for name, it in kwargs.items()
        }
        total = total + loss.loss_fn(head(hidden.contiguous()), own, *counts, **inputs)[0]
    return total

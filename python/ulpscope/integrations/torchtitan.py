"""Follows torchtitan, which asserts on the device that a step is finite before its update."""

import contextlib
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn import Module

from ..core.gaps import STEPS
from ..core.patching import Call, argument
from ..observe.measure import unseen
from .counted_steps import CountedSteps


class Torchtitan(CountedSteps):
    part = "following torchtitan"
    trainer_name, counter = "torchtitan", "num_completed_steps"

    def install(self) -> None:
        # Its `Optim`, and the frame that makes the update, until the gradients are clipped.
        self._awaited: tuple[Any, FrameType] | None = None
        self._engine: Callable[[], Any] = lambda: None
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
        if awaited and self.guard.is_open and self.guard.claim_update(awaited[1]):
            self.guard.run(STEPS, lambda: self.steps.before_update(awaited[0].optimizers))
        return norm

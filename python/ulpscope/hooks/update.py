"""Clipping, and the optimizer's step."""

from __future__ import annotations

import itertools
import sys
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim import optimizer as optimizers

from ..gaps import STEPS
from ..patching import Call, argument, patch
from ..training import Training
from .gate import Gate


class UpdateHooks:
    def __init__(self, training: Training, gate: Gate) -> None:
        self._training = training
        self._gate = gate
        self._update_frame: FrameType | None = None
        # For whoever has claimed the update: called when an optimizer inside it is about to step.
        self.on_inner_step: Call | None = None

    def install(self) -> None:
        optimizers.register_optimizer_step_pre_hook(self._before_step)
        optimizers.register_optimizer_step_post_hook(self._after_step)
        patch(Optimizer, "__init__", self._build)
        patch(torch.nn.utils, "clip_grad_norm_", self._clip)
        patch(torch.nn.utils, "clip_grad_value_", self._clip)

    def claim(self, caller: FrameType) -> bool:
        """Starts an update. False inside another, as when one optimizer wraps a second.

        A flag would not do: no hook tells of a step that ended in an exception.
        """
        frame = caller if self._update_frame else None
        while frame and frame is not self._update_frame:
            frame = frame.f_back
        if frame or self._gate.is_deaf:
            return False
        self._update_frame = caller
        self._gate.update_begins()
        return True

    def release(self) -> None:
        self._update_frame = self.on_inner_step = None

    def _build(self, original: Call, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self._gate.run(STEPS, self._training.optimizers.add, optimizer, just_built=True)

    def _clip(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        self._gate.run(STEPS, self._training.forward.stop_following)
        norm = original(*args, **kwargs)
        limit = argument(args, kwargs, 1, "max_norm", "clip_value")
        self._gate.run(STEPS, self._training.clipped, original.__name__, limit, norm)
        return norm

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        if not self.claim(sys._getframe(1)):
            if self.on_inner_step:
                self.on_inner_step()
            return None
        closure = argument(args, kwargs, 1, "closure")
        if not callable(closure):
            self._gate.run(STEPS, self._training.before_update, optimizer, None)
            return None
        checked = self._checked_after(closure, optimizer)
        if "closure" in kwargs:
            return args, {**kwargs, "closure": checked}
        return (args[0], checked, *args[2:]), kwargs

    def _checked_after(self, closure: Call, optimizer: Optimizer) -> Call:
        """With a closure, as in Lightning or L-BFGS, forward and backward run inside `step`."""
        calls = itertools.count()

        def checked(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            if next(calls) == 0:
                self._gate.run(STEPS, self._training.before_update, optimizer, None)
            else:
                self._gate.run(STEPS, self._training.forward.end_step)
            return loss

        return checked

    def _after_step(self, optimizer: Optimizer, _args: object, _kwargs: object) -> None:
        if not torch.compiler.is_compiling() and self._update_frame is sys._getframe(1):
            self.release()
            self._gate.run(STEPS, self._training.after_update, optimizer)

"""Follows torch's optimizers, and gradient clipping."""

import itertools
import sys
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim import optimizer as optimizers

from ..core.gaps import STEPS
from ..core.patching import Call, argument, on_undo, patch
from ..core.torch_internals import set_eval_frame
from ..observe.optimizers import each_once
from ..observe.shards import is_split
from ..observe.vitals import norm_on_device
from .integration import Integration


class TorchOptimizers(Integration):
    part = STEPS
    plain_optimizers = ("torch.",)
    _is_clipping = False
    _is_l2 = True  # the norm that `clip_grad_norm_` is taking
    _clipped_weights: list[Tensor] | None = None  # until `clip_grad_norm_` has returned

    def install(self) -> None:
        on_undo(optimizers.register_optimizer_step_pre_hook(self._before_step).remove)
        on_undo(optimizers.register_optimizer_step_post_hook(self._after_step).remove)
        patch(Optimizer, "__init__", self._build)
        patch(Optimizer, "zero_grad", self._zero_grad)
        patch(Module, "zero_grad", self._zero_grad)
        patch(torch.nn.utils, "clip_grad_norm_", self._clip_by_norm)
        patch(torch.nn.utils, "clip_grads_with_norm_", self._apply_norm)
        patch(torch.nn.utils, "clip_grad_value_", self._clip_by_value)

    @classmethod
    def hooks(cls) -> list[Call]:
        # Traced, torch's caller of the hooks would leave them out. It computes nothing itself.
        return [cls._before_step, cls._after_step, Optimizer.profile_hook_step(lambda: None)]

    def _build(self, original: Call, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        self.guard.run(STEPS, self.context.optimizers.add, optimizer, just_built=True)

    def _zero_grad(self, original: Call, owner: Any, *args: Any, **kwargs: Any) -> Any:
        if capture := self.guard.capture:
            self.guard.run_in_capture(capture.gradients_zeroed)
        if self.steps.backward.pending and not self.guard.is_in_update(sys._getframe()):
            self.guard.run(STEPS, self.steps.skips.gradients_zeroed, owner)
        # It is kept out of the function modes, through which each parameter would pass twice.
        operations = self.steps.operations
        stopped = []
        for watch in (operations.in_loss_code, operations.after_update):
            if watch.is_installed and self.guard.is_open():
                stopped += [watch] if watch.is_on else []
                watch.stop()
        try:
            return original(owner, *args, **kwargs)
        finally:
            for watch in stopped:
                watch.start()

    def _clip_by_norm(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        self.guard.run(STEPS, self.steps.operations.stop)
        self._is_clipping, self._is_l2 = True, argument(args, kwargs, 2, "norm_type") in (None, 2)
        try:
            norm = original(*args, **kwargs)
        finally:
            self._is_clipping, weights, self._clipped_weights = False, self._clipped_weights, None
        limit = argument(args, kwargs, 1, "max_norm")
        self.guard.run(STEPS, self._clipped_by_norm, limit, norm, weights)
        return norm

    def _clipped_by_norm(self, limit: object, norm: object, weights: list[Tensor] | None) -> None:
        if weights is not None:
            self.steps.norm_taken(norm, weights, is_own=True)
        self.steps.clipped("clip_grad_norm_", limit)
        if isinstance(limit, int | float) and weights is not None:
            self.steps.clipped_by_l2_norm(limit, norm)

    def _take_l2_norm(self, weights: list[Tensor], clipped_by: object) -> None:
        """Measures before a clip whose own norm is of another order, or counts a weight twice."""
        weights = each_once(weights)
        # The norm of all shards would take a collective.
        norm = None if any(map(is_split, weights)) else norm_on_device(weights)
        self.steps.norm_taken(
            clipped_by if norm is None else norm, weights, is_own=True, is_l2=norm is not None
        )

    def _clip_by_value(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        self.guard.run(STEPS, self.steps.operations.stop)
        result = original(*args, **kwargs)
        self.guard.run(
            STEPS, self.steps.clipped, original.__name__, argument(args, kwargs, 1, "clip_value")
        )
        return result

    def _apply_norm(self, original: Call, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        """Follows the second half of `clip_grad_norm_`, which some trainers call themselves."""
        if self._is_clipping:  # torch has made a list of them.
            if self._is_l2 and len(set(map(id, parameters))) == len(parameters):
                self._clipped_weights = parameters
            else:
                norm = argument(args, kwargs, 1, "total_norm")
                self.guard.run(STEPS, self._take_l2_norm, parameters, norm)
            return original(parameters, *args, **kwargs)
        weights = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        self.guard.run(STEPS, self.steps.operations.stop)
        limit = argument(args, kwargs, 0, "max_norm")
        self.guard.run(STEPS, self.steps.clipped, "clip_grads_with_norm_", limit)
        self.guard.run(
            STEPS, self.steps.norm_taken, argument(args, kwargs, 1, "total_norm"), weights
        )
        return original(weights, *args, **kwargs)

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return None
        # A compiled function that steps the optimizer calls this between two of its graphs.
        compiler = set_eval_frame(None)
        try:
            is_claimed = self.guard.claim_update(sys._getframe(1))
            return self._check_step(optimizer, args, kwargs) if is_claimed else None
        finally:
            set_eval_frame(compiler)

    def _check_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: Any) -> Any:
        if capture := self.guard.capture:
            self.guard.run_in_capture(capture.update_begins, optimizer)
        closure = argument(args, kwargs, 1, "closure")
        if not callable(closure):
            self.guard.run(STEPS, self.steps.before_update, optimizer)
            return None
        checked = self._checked_after(closure, optimizer)
        if "closure" in kwargs:
            return args, {**kwargs, "closure": checked}
        return (args[0], checked, *args[2:]), kwargs

    def _checked_after(self, closure: Call, optimizer: Optimizer) -> Call:
        """Wraps a closure, in which forward and backward run. L-BFGS calls it several times."""
        calls = itertools.count()

        def checked(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            if next(calls) == 0:
                self.guard.run(STEPS, self.steps.before_update, optimizer)
            else:
                self.guard.run(STEPS, self.steps.end)
            return loss

        return checked

    def _after_step(self, optimizer: Optimizer, _args: object, _kwargs: object) -> None:
        if torch.compiler.is_compiling():
            return
        compiler = set_eval_frame(None)
        try:
            if self.guard.release_update(sys._getframe(1)):
                self.guard.run(STEPS, self.steps.after_update)
        finally:
            set_eval_frame(compiler)

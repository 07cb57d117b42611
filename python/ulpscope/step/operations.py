"""Passes the torch functions that a step calls to the hooks that want them."""

import functools
from collections.abc import Callable
from operator import methodcaller
from typing import Any

from ..core.torch_internals import LAYERS, without_function_modes
from ..observe.nested import tensors_in
from ..observe.operations import Finisher, OperationHook, OperationWatch
from ..observe.uncompiled import UncompiledWatch
from .context import Context

MEASURING = LAYERS.part
LIVE = "tracing steps as they run"
_LOSS = "following the loss"
_MAX_AFTER_UPDATE = 20_000
# What torch spends on sending one function through a mode, which the probe's clock does not see.
_SECONDS_PER_OPERATION = 5e-6


class Operations:
    """Holds the function modes. An ordinary step has those of the loss code and after clipping."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._attempt: Callable[..., Any] = context.gaps.attempt
        self.in_model = UncompiledWatch(self._model_operation)
        self.in_loss_code = OperationWatch(self._loss_operation)
        self.after_update = UncompiledWatch(self._operation_after_update)
        # It stays on for as long as the script has not touched the gradients that it clipped.
        self.after_clip = OperationWatch(self._operation_after_clip, sees_attributes=True)
        # While a step is profiled: the mode that records it, and whom to tell what that misses.
        self.whole_step: tuple[OperationWatch, Callable[[str], None]] | None = None
        self.has_loss_code = False  # A model has returned something that can be trained on.
        self.is_call_audited = False
        self._count_after_update = 0

    def stop(self) -> None:
        self.has_loss_code = False
        for watch in (self.in_loss_code, self.in_model, self.after_clip, self.after_update):
            if watch.is_installed:
                watch.stop()

    def follow_loss_code(self) -> None:
        self.has_loss_code = True
        self.in_loss_code.start()

    def follow_until_next_step(self) -> None:
        """Follows what a script does after the update, such as an EMA or the casts for a save."""
        step = self._context.step
        # Where the model's call cannot be seen, nothing would end this in time.
        if step.after_update_hooks and step.is_over and step.trace.calls:
            self._count_after_update = 0
            self.after_update.start()

    def _model_operation(self, *call: Any) -> Finisher | None:
        step = self._context.step
        audit = self._audit(step.model_hooks, call) if self.is_call_audited else None
        if not (step.open_call and step.open_call.live):
            return audit
        follow = self._traced(step.open_call.live.operation, *call)
        return _both(follow and functools.partial(self._traced, follow), audit)

    def _traced(self, work: Callable[..., Any], *args: Any) -> Any:
        with self._context.tracing.charged():
            return self._attempt(LIVE, work, *args)

    def _loss_operation(self, *call: Any) -> Finisher | None:
        if call[0] == "backward":
            return None
        step, function = self._context.step, self.in_loss_code.function
        follow = self._attempt(_LOSS, step.trace.loss_operation, function, *call)
        audit = self._audit(step.loss_hooks, call) if step.loss_hooks else None
        return _both(follow and functools.partial(self._attempt, _LOSS, follow), audit)

    def _operation_after_clip(self, name: str, args: tuple[Any, ...], kwargs: Any) -> None:
        with without_function_modes():
            tensors = tensors_in((*args, *kwargs.values()))
            if name == "backward" or any(map(methodcaller("dim"), tensors)):
                self.after_clip.stop()

    def _operation_after_update(self, *call: Any) -> Finisher | None:
        self._count_after_update += 1
        if self._count_after_update > _MAX_AFTER_UPDATE:
            self.after_update.stop_from_hook()
        return self._audit(self._context.step.after_update_hooks, call)

    def _audit(self, hooks: list[OperationHook], call: tuple[Any, ...]) -> Finisher | None:
        budget = self._context.audits
        budget.spend(_SECONDS_PER_OPERATION)
        with budget.charged():
            finishers = [it for hook in hooks if (it := self._attempt(MEASURING, hook, *call))]

        def finish(result: object) -> None:
            with budget.charged():
                for finisher in finishers:
                    self._attempt(MEASURING, finisher, result)

        return finish if finishers else None


def _both(first: Finisher | None, second: Finisher | None) -> Finisher | None:
    if not (first and second):
        return first or second
    return lambda result: (first(result), second(result))

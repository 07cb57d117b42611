"""Finds a step's losses, from what the script scales and what it calls `backward()` on."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..core.torch_internals import next_node_number
from ..observe.nested import floats_in
from .context import Context
from .listener import Listener
from .operations import Operations
from .pending_gradients import PendingGradients
from .skips import Skips
from .step import Step


class Backward:
    def __init__(
        self,
        context: Context,
        operations: Operations,
        begin: Callable[[], Step],
        pending: PendingGradients,
        skips: Skips,
    ) -> None:
        self._context = context
        self._operations = operations
        self._begin_step = begin
        self.pending = pending
        self.skips = skips
        self._scaled: weakref.ref[Tensor] | None = None
        self._unscaled: Tensor | None = None
        self._declared: tuple[Tensor | None, int] | None = None
        self.scaler: Any = None  # the one that scaled this step's loss
        # Inside a compiled function: whom to give the ends of a pass first.
        self.on_begin: Callable[[object], None] | None = None
        self._scalings: set[int] = set()  # since the last backward, by the node that each made

    def scaled(self, loss: object, scaled: object, scaler: Any) -> None:
        """Records a call of `scaler.scale`, so that the loss is reported without the scale."""
        self.scaler = scaler
        self._scalings.add(next_node_number())
        if isinstance(loss, Tensor) and isinstance(scaled, Tensor) and loss.numel() == 1:
            self._scaled, self._unscaled = weakref.ref(scaled), loss.detach()
            self._context.step.trace.loss_scaled(loss)

    def declare_loss(self, loss: Tensor | None, divisor: int) -> None:
        """Takes the next pass's loss, if it has one, from a framework that goes on to scale it."""
        self._declared = (None if loss is None else loss.detach(), divisor)

    def begins(self, tensors: object) -> None:
        if self.on_begin:
            self.on_begin(tensors)
        self._context.listeners.tell(Listener.backward_begins)
        self._operations.stop()
        if self.pending or self.pending.have_moved:
            self.skips.backward_begins()
            self._operations.stop()
        step = self._begin_step()
        trace = step.trace
        ends = floats_in(tensors)
        trace.has_scaled_penalty |= len(self._scalings) > len(ends)
        self._scalings.clear()
        trace.backward_begins(ends)
        if step.is_audited:
            self._context.listeners.tell(Listener.backward_from, ends)
        declared, self._declared = self._declared, None
        for tensor in ends:
            if declared:
                if declared[0] is not None:
                    trace.add_loss(declared[0], declared[1])
            elif self._unscaled is not None and self._scaled and self._scaled() is tensor:
                trace.add_loss(self._unscaled, traced=tensor if self.on_begin else None)
            elif tensor.numel() == 1:
                trace.add_loss(tensor)

    def ended(self) -> None:
        step = self._context.step
        step.trace.loss_code.backward_ended()
        self.pending.backward_ended(step.trace.trained_models())
        if not step.keeps_inputs:
            step.trace.trim(keeps_newest=True)
        if step.trace.awaits_backward and not step.trace.loss_code.is_full:
            self._operations.follow_loss_code()
        self._context.listeners.tell(Listener.backward_ended)

    def step_ended(self) -> None:
        self.scaler = None
        self._scalings.clear()
        self.pending.clear()

"""Defines a step's events. `wiring.py` lists their listeners, in the order in which they run."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec

from torch import Tensor
from torch.optim import Optimizer

from ..core.frameworks import overridden
from ..core.gaps import Gaps
from ..replay.model_call import ModelCall
from .step import Step, Update

if TYPE_CHECKING:
    from .context import Context

P = ParamSpec("P")


class Listener:
    """Override the events that are needed. They are listed in the order in which they come."""

    part: str  # What the log says was turned off, if this listener raises.
    starts_active = True

    def __init__(self, context: Context) -> None:
        self.context = context
        self._is_active = self.starts_active
        self.switches: list[tuple[list[bool], int]] = []  # its places in `Listeners`

    @property
    def is_active(self) -> bool:
        """While this is false, it hears only of the occasional events."""
        return self._is_active

    @is_active.setter
    def is_active(self, is_active: bool) -> None:
        self._is_active = is_active
        for switches, at in self.switches:
            switches[at] = is_active

    def model_called(self) -> None:
        """The script has called a model, for training or not. A step may not have begun yet."""

    def step_begins(self, step: Step) -> None:
        """A step has begun. Add observers and hooks to it here."""

    def call_ended(self, call: ModelCall, output: object) -> None: ...

    def backward_begins(self) -> None: ...

    def backward_ended(self) -> None: ...

    def before_numbering(self) -> None:
        """The step is about to get its final number, which can still be changed here."""

    def before_update(self, update: Update) -> None:
        """The gradients are complete. Check the step and report findings here."""

    def update_judged(self, update: Update) -> None:
        """Every listener has judged the step. This is the one place where the trainer may pause."""

    def after_update(self, update: Update) -> None:
        """The optimizer has stepped, or has been skipped."""

    # These are occasional, and may come at any point of a step.

    def audit_is_due(self) -> None:
        """The step that is beginning is audited. Become active here, to hear `step_begins`."""

    def audit_begins(self) -> None:
        """The step that has just begun is audited."""

    def frozen_call_ended(self, call: ModelCall) -> None:
        """A call has returned floating-point tensors, none of which can get a gradient."""

    def backward_from(self, ends: list[Tensor]) -> None:
        """A backward pass of an audited step is about to start from these tensors."""

    def clipped(self, function: str, limit: object, is_scaled: bool) -> None:
        """Gradients were clipped. `is_scaled` says that they still held the loss scale."""

    def batch_dropped(self) -> None:
        """The script has left a batch whose loss or gradients are not finite. The step goes on."""

    def finite_batch_dropped(self) -> None:
        """The script has discarded finite gradients where it updates. Another rank's may be bad."""

    def gradients_discarded(self, is_overwritten: bool) -> None:
        """The script skips the coming update, or has zeroed its gradients or written them anew."""

    def unscale_failed(self, optimizer: Optimizer, scaler: Any) -> None:
        """The scaler has raised, so no update will follow."""

    def first_compiled_call(self) -> None: ...

    def renumbered(self, step: int) -> None: ...

    def first_joint_update(self) -> None:
        """This process has joined other ranks, and has got to its first update since."""

    def optimizer_state_taken(self, optimizer: Optimizer) -> None: ...

    def optimizer_loaded(self, optimizer: Optimizer) -> None: ...

    def save_begins(self) -> None: ...

    def saved(self, target: object) -> None: ...

    def cell_ends(self, failed: bool) -> None:
        """A notebook's cell that called a model has ended. Another may go on with the step."""

    def script_leaves(self, failed: bool) -> None:
        """The script is about to exit or to destroy its process group, and still has its model."""

    def training_ends(self, failed: bool) -> None: ...

    def flush(self) -> None:
        """Records what is pending, as the process leaves its group or exits. On any thread."""


_ON_EVERY_STEP = {
    *("model_called", "step_begins", "call_ended", "backward_begins", "backward_ended"),
    *("before_numbering", "before_update", "update_judged", "after_update"),
}


class Listeners:
    def __init__(self, gaps: Gaps) -> None:
        self._gaps = gaps
        # The switches are kept apart, so that a step does not touch an inactive listener at all.
        self._by_event: dict[str, tuple[list[tuple[str, Callable[..., None]]], list[bool]]]
        self._by_event = defaultdict(lambda: ([], []))

    def extend(self, listeners: Iterable[Listener]) -> None:
        for listener in listeners:
            for name in overridden(Listener, listener):
                methods, switches = self._by_event[name]
                if name in _ON_EVERY_STEP:
                    listener.switches.append((switches, len(switches)))
                methods.append((listener.part, getattr(listener, name)))
                switches.append(listener.is_active or name not in _ON_EVERY_STEP)

    def tell(
        self, event: Callable[Concatenate[Listener, P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """Calls each listener that overrides the event. One that raises is turned off."""
        stopped = self._gaps.stopped
        for part, method in itertools.compress(*self._by_event[event.__name__]):
            if part not in stopped:
                try:
                    method(*args, **kwargs)
                except Exception as error:
                    self._gaps.handle(part, error)

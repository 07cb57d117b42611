"""Describes one training step, and one optimizer's update of it."""

import weakref
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from torch import Tensor
from torch.optim import Optimizer

from ..core import kinds
from ..core.findings import Finding
from ..core.frames import Frame, Stack
from ..core.log import Json
from ..observe.audit import Audit
from ..observe.measure import Reading
from ..observe.operations import OperationHook
from ..observe.vitals import Vitals
from ..replay.model_call import ModelCall
from ..replay.replay import Observer
from ..replay.step_trace import StepTrace

# For `Update.made_by`. A CUDA graph has made its update by the time that listeners hear of it.
BY_SCRIPT, BY_GRAPH = "the script", "a CUDA graph"


class ReplayObserver(Observer, Protocol):
    def replay_begins(self) -> None:
        """The model now holds the replay's substitutes for its tensors."""


@dataclass(eq=False)
class Step:
    """Holds what is known of a step, from its first model call to its update.

    Optimizers that step on the same backward pass share one. Where the script calls a model again
    between two optimizers, as a GAN does, each has its own, with the same number.
    """

    # It is final only at the update, since a checkpoint may be loaded before that.
    number: int
    trace: StepTrace
    is_over: bool = False  # It has had an update. It is kept until the next step begins.
    is_audited: bool = False

    # Listeners set these as the step begins, to look inside it. An ordinary step has none.
    observers: list[Observer] = field(default_factory=list)
    model_hooks: list[OperationHook] = field(default_factory=list)
    loss_hooks: list[OperationHook] = field(default_factory=list)
    after_update_hooks: list[OperationHook] = field(default_factory=list)
    # These also observe the uncompiled replay that stands in for compiled code in an audit.
    replay_observers: list[ReplayObserver] = field(default_factory=list)
    needs_ranges: bool = False
    keeps_inputs: bool = False  # Whatever their size, since an editor may stop on this step.

    # Measurements.
    stated_loss: Tensor | None = None  # a trainer's own, where the losses do not add up to it
    open_call: ModelCall | None = None
    ranges: Audit | None = None
    layer_events: list[Json] = field(default_factory=list)
    block_outputs: list[tuple[Frame, Reading]] = field(default_factory=list)  # if it is sharded
    # Parameters, and the norms of their gradients on this rank before those were averaged.
    unreduced: tuple[list[weakref.ref[Tensor]], Tensor] | None = None
    gradients_ready_at: float = 0.0  # When this rank began to wait for the others' gradients.


@dataclass
class Fault:
    """A finding as it showed on one step."""

    finding: Finding
    stack: Stack  # It may differ from the stack of the step on which the finding was first made.
    is_new: bool

    @property
    def is_non_finite(self) -> bool:
        return self.finding.kind in kinds.NON_FINITE_KINDS


@dataclass(frozen=True)
class Recovery:
    """A resume from a checkpoint, or a heal from another replica."""

    kind: Literal["resume", "heal"]
    stack: Stack  # of the load, if it was seen


@dataclass(frozen=True)
class MissedAveraging:
    """A step whose gradients were not all averaged across the replicas."""

    step: int
    stack: Stack
    why: str
    fix: str
    may_be_intended: bool = False  # as in local SGD


@dataclass(eq=False)
class Update:
    """An optimizer that is about to step. The gradients are complete, and no weight has changed."""

    step: Step
    optimizer: Optimizer
    position: int  # among the step's optimizers, from 0
    scaler: Any
    vitals: Vitals
    stack: Stack
    # The framework or script that makes or skips this update in its own way, if one does.
    made_by: str | None
    weight_norms: list[float]  # after the update before, if they were measured

    # Listeners set these for those that come later in the list.
    fault: Fault | None = None  # a NaN or an infinity
    has_ruined_weights: bool = False
    recovery: Recovery | None = None
    missed_averaging: MissedAveraging | None = None
    spike: str | None = None  # describes the spike that begins on this step
    is_stopping: bool = False
    shows_fault: bool = False  # The layer ranges should be those of the model call that failed.

    @property
    def is_sound(self) -> bool:
        """Whether no NaN or infinity has made the step's other measurements meaningless."""
        return not (self.fault or self.step.trace.had_bad_loss or self.has_ruined_weights)

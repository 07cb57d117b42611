"""What a silent-fault check is told, and what it may ask for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ..diagnose.findings import Finding, Findings
from ..diagnose.live_tracing import LiveTracing
from ..diagnose.replay import Replayer
from ..diagnose.step_trace import StepTrace
from ..observe.measure import Reading, values_of
from ..observe.models import Models
from ..observe.optimizers import Optimizers
from ..observe.source import Frame, Stack, module_stack, script_stack
from ..observe.vitals import Vitals

_SAMPLE = 4096

Finisher = Callable[[Any], None]


@dataclass(frozen=True)
class Call:
    """A torch function that is about to run."""

    name: str  # as `plain_name` gives it
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def argument(self, index: int, key: str) -> Any:
        return self.args[index] if index < len(self.args) else self.kwargs.get(key)


@dataclass(frozen=True)
class Update:
    """An optimizer that is about to step, on a step whose loss is finite."""

    step: int
    optimizer: Optimizer
    scaler: Any
    vitals: Vitals
    trace: StepTrace
    stack: Stack
    audited: bool


@dataclass
class Context:
    models: Models
    optimizers: Optimizers
    replayer: Replayer
    tracing: LiveTracing
    findings: Findings
    # The step that is being judged. Forward code does not know its number yet.
    step: int = 0
    waiting: list[tuple[list[Tensor], Callable[..., None]]] = field(default_factory=list)
    reported: list[Finding] = field(default_factory=list)

    def later(self, scalars: list[Tensor], then: Callable[..., None]) -> None:
        """Calls `then` with the scalars' values before the next update. Now would cost a sync."""
        if len(self.waiting) < _SAMPLE:
            self.waiting.append((scalars, then))

    def report(self, finding: Finding) -> None:
        if self.findings.report(finding) is finding:
            self.reported.append(finding)

    def here(self) -> Stack:
        return module_stack(None, self.models.label) or script_stack()

    def label_of(self, tensor: Tensor) -> Frame:
        found = (label for label, other in self.models.tensors() if other is tensor)
        return next(found, Frame("a parameter"))


class Check:
    """Override what is needed. Apart from the update, a check hears only of audited steps."""

    # The functions to hear of: in forward and the loss code, and from an update to the next step.
    in_forward: ClassVar[frozenset[str]] = frozenset()
    between_steps: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, context: Context) -> None:
        self.context = context

    def audit_begins(self) -> None: ...

    def operation(self, call: Call) -> Finisher | None:
        """Returns what to call with the result, if anything."""
        return None

    def layer_output(self, layer: Module, output: Tensor) -> None:
        """The first floating-point output of a layer that has no children."""

    def before_update(self, update: Update) -> None: ...

    def after_update(self, update: Update) -> None: ...

    def step_ends(self) -> None:
        """Also when the step failed, and no update was announced."""


def sample(tensor: Tensor) -> Tensor | None:
    """The same evenly spread values on every call, as a copy."""
    values = values_of(tensor) if not tensor.is_sparse else None
    if values is None:
        return None
    # An odd stride, so that it does not stay in one column.
    stride = values.numel() // _SAMPLE | 1
    if values.is_contiguous():
        return values.view(-1)[::stride].clone()
    return values.take(torch.arange(0, values.numel(), stride, device=values.device))


def is_narrow(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.element_size() == 2


def evidence(**tensors: Tensor | Reading) -> list[dict[str, Any]]:
    readings = {
        name: tensor if isinstance(tensor, Reading) else Reading(tensor, thorough=True)
        for name, tensor in tensors.items()
    }
    return [{"name": name, **reading.summary()} for name, reading in readings.items()]


def percent(share: float) -> str:
    """Never 100% unless it is all."""
    return f"{min(share, 0.999) * 100:.3g}%" if share < 1 else "100%"


def place_of(stack: Stack) -> str:
    return stack[0].name if stack and stack[0].model else "the loss code"

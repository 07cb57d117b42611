"""The base class of the silent-fault checks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor
from torch.nn import Module

from ..core.findings import Explanation, Finding, Phase
from ..core.frames import Frame, Stack
from ..observe.measure import Reading
from ..observe.operations import Finisher
from ..observe.samples import evidence
from ..step.context import Context
from ..step.listener import Listener

_MAX_DEFERRED = 4096


@dataclass(frozen=True)
class FunctionCall:
    """A torch function that is about to run."""

    name: str  # as `plain_name` gives it
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def argument(self, index: int, key: str) -> Any:
        return self.args[index] if index < len(self.args) else self.kwargs.get(key)


class Check(Listener):
    """A listener for audited steps. It gets their updates only if loss and weights were finite."""

    # The torch functions to pass to `operation`: in forward and the loss code.
    in_forward: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.part = f"the {type(self).__name__} check"

    def reset(self) -> None:
        """Clears one step's measurements. It also runs before the first step."""

    def replay_begins(self) -> None:
        """Compiled code is about to be replayed uncompiled, on copies of the small buffers."""

    def operation(self, call: FunctionCall) -> Finisher | None:
        """Returns what to call with the result, if anything."""
        return None

    def layer_output(self, layer: Module, output: Tensor) -> None:
        """Takes the first floating-point output of a layer that has no children."""

    def later(self, scalars: list[Tensor], then: Callable[..., object]) -> None:
        """Calls `then` with the scalars' values at the next update, unless that step has failed."""
        if len(self.context.deferred) < _MAX_DEFERRED:
            self.context.deferred.append((self.part, scalars, then))

    def report(
        self,
        explanation: Explanation,
        phase: Phase,
        stack: Stack,
        subject: Frame | None = None,
        *,
        op: str | None = None,
        **tensors: Tensor | Reading,
    ) -> None:
        """Reports a finding on the current step, with `tensors` as its evidence."""
        step = self.context.step.number
        finding = Finding(explanation, phase, step, stack, subject, op, evidence(**tensors))
        self.context.findings.report(finding)

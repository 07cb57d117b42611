"""Holds the state that all listeners share."""

from collections.abc import Callable

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from ..core.budget import AUDITS_SHARE, StrideBudget
from ..core.findings import Findings
from ..core.frames import Stack
from ..core.gaps import Gaps
from ..core.identity import Identity
from ..link.events import EventLog
from ..observe.models import Models
from ..observe.optimizers import Optimizers, innermost
from ..observe.source import module_stack, script_stack
from ..options import Options
from ..replay.live_tracing import LiveTracing
from ..replay.replay import Replayer
from ..replay.step_trace import StepTrace
from .listener import Listeners
from .meetings import Alone, Meetings
from .step import Step

_AUDIT_UP_FRONT_SECONDS = 5.0


class Context:
    """Holds the current step, and the parts of the probe that last for the whole run."""

    def __init__(self, log: EventLog, gaps: Gaps, identity: Identity, options: Options) -> None:
        self.log = log
        self.gaps = gaps
        self.identity = identity
        self.options = options
        self.listeners = Listeners(gaps)
        self.findings = Findings(log, identity)
        self.models = Models(log)
        self.optimizers = Optimizers()
        self.replayer = Replayer(self.models, lambda: list(self.step.trace.calls))
        self.meetings: Meetings = Alone()
        # Is given a step that another rank will profile, and that rank, on any thread.
        self.on_invitation: Callable[[int, int], None] = lambda *_: None
        self.tracing = LiveTracing(self.models, at_start=options.audits)
        self.audits = StrideBudget(_AUDIT_UP_FRONT_SECONDS, AUDITS_SHARE)
        self.step = Step(0, StepTrace(self.replayer), is_over=True)
        # A graph's memory is of no use to other code, so a replay would add all of its own.
        self.has_cuda_graphs = False
        self.here_in_replay: Callable[[], Stack] | None = None
        # These are still on their device, and are read at the next update, to spare a sync.
        self.weight_norms: list[Tensor] = []
        self.deferred: list[tuple[str, list[Tensor], Callable[..., object]]] = []  # see `Check`

    @property
    def step_number(self) -> int:
        """The number of the step in progress or, between steps, of the next one."""
        return self.optimizers.steps_done if self.step.is_over else self.step.number

    def watch(self, model: Module, optimizer: Optimizer | None, name: str | None) -> None:
        self.models.add(model, name)
        if optimizer is not None:
            self.optimizers.add(innermost(optimizer))

    def here(self) -> Stack:
        if self.here_in_replay:
            return self.here_in_replay()
        return module_stack(None, self.models.label) or script_stack()

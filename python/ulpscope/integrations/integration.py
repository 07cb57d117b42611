"""What a framework's file is given, in order to attach the probe to that framework."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Concatenate, ParamSpec

from ..checkpoints.log import CheckpointLog
from ..core.frameworks import Framework
from ..core.gaps import STEPS
from ..core.imports import when_imported
from ..incidents.placement import Placement
from ..incidents.progress import Progress
from ..ranks.job import Ranks
from ..step.context import Context
from ..step.guard import Guard
from ..step.listener import Listener
from ..step.steps import Steps

P = ParamSpec("P")


@dataclass(frozen=True)
class Probe:
    context: Context
    guard: Guard
    steps: Steps
    checkpoints: CheckpointLog
    progress: Progress
    placement: Placement
    ranks: Ranks


class Integration(Framework, Listener):
    """Patches a library, answers general code's questions about it, and may listen to steps."""

    def __init__(self, probe: Probe) -> None:
        Listener.__init__(self, probe.context)
        self.probe = probe
        self.guard = probe.guard
        self.steps = probe.steps

    def when_imported(self, library: str, work: Callable[[ModuleType], object]) -> None:
        """Runs `work` once the script has imported the library. An error turns this part off."""
        when_imported(library, lambda it: self.guard.run_on_any_thread(self.part, work, it))

    def tell(
        self, event: Callable[Concatenate[Listener, P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        self.guard.run(STEPS, self.context.listeners.tell, event, *args, **kwargs)

"""Defines the base class of integrations, and the parts of the probe that they may use."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Concatenate, ParamSpec, TypeVar

from ..checkpoints.log import CheckpointLog
from ..core.frameworks import IN_USE, Framework
from ..core.gaps import STEPS
from ..core.imports import when_imported
from ..core.patching import Call, patch
from ..incidents.placement import Placement
from ..incidents.progress import Progress
from ..ranks.job import Ranks
from ..step.context import Context
from ..step.guard import Guard
from ..step.listener import Listener
from ..step.steps import Steps

P = ParamSpec("P")
T = TypeVar("T")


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

    def patch_later(self, library: str, path: str, around: Call) -> None:
        """Patches "function" or "Class.method" once the script has imported the library."""
        cls, _, name = path.rpartition(".")
        self.when_imported(library, lambda it: patch(getattr(it, cls) if cls else it, name, around))

    def then(self, work: Callable[[Any], object], part: str | None = None) -> Call:
        """Makes a patch that calls a method, and then `work` with its object, on any thread."""

        def around(original: Call, owner: object, *args: Any, **kwargs: Any) -> Any:
            result = original(owner, *args, **kwargs)
            self.guard.run_on_any_thread(part or self.part, work, owner)
            return result

        return around

    def tell(
        self, event: Callable[Concatenate[Listener, P], None], *args: P.args, **kwargs: P.kwargs
    ) -> None:
        self.guard.run(STEPS, self.context.listeners.tell, event, *args, **kwargs)


def in_use(cls: type[T]) -> T:
    """Returns the present run's integration of that class. A notebook has one run after another."""
    return next(it for it in IN_USE if isinstance(it, cls))

"""Records Monarch's supervision failures before they are handled.

The probe never handles one itself. Setting `unhandled_fault_hook` would not do: scripts replace
it, and it never gets a failure that an actor's `__supervise__` handles.
"""

import contextlib
import sys
from collections import deque
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..core import frameworks
from ..core.frameworks import Framework
from ..core.gaps import Gaps
from ..core.imports import when_imported
from ..core.patching import Call, patch
from ..core.private_names import Feature
from ..core.redact import redact
from ..link.events import EventLog

_PART = "following Monarch"
_ACTORS = "monarch._src.actor.actor_mesh"
_SUPERVISION = Feature(_PART, "Monarch's reports of failed actors are not recorded.")
_RANKS = Feature("Monarch's ranks", "An actor with no process group is taken for rank 0.")
_MAX_REPORT_CHARACTERS = 4000


def is_controller() -> bool:
    """Returns whether this is a Monarch controller or actor. Either may take no step."""
    return _ACTORS in sys.modules


def actor_rank() -> tuple[int, int] | None:
    """Returns the actor's rank and mesh size. `current_rank` would start a client."""
    with contextlib.suppress(KeyError, AttributeError):
        point = sys.modules[_ACTORS]._context.get(None).actor_instance.rank
        return int(point.rank), int(point.extent.nelements)
    return None


class Monarch(Framework):
    """Patches Monarch without waiting for torch, which a controller may never import."""

    relayed_errors = ("SupervisionError",)

    def __init__(self, log: EventLog, gaps: Gaps) -> None:
        self._log = log
        self._gaps = gaps
        self._heard: deque[tuple[str, str]] = deque(maxlen=256)

    def install(self) -> None:
        frameworks.add(self)
        # The public module imports the private one, whatever that is called by then.
        when_imported("monarch.actor", lambda _: self._gaps.attempt(_PART, self._check))
        when_imported(_ACTORS, lambda module: self._gaps.attempt(_PART, self._patch, module))

    def _check(self) -> None:
        _SUPERVISION.take(f"{_ACTORS}:_Actor")
        _RANKS.take(f"{_ACTORS}:_context")
        for feature in (_SUPERVISION, _RANKS):
            feature.check(self._gaps)

    def _patch(self, module: ModuleType) -> None:
        def hear(name: str, failure_in: Callable[..., Any]) -> None:
            def heard(dispatch: Call, *args: Any, **kwargs: Any) -> Any:
                self._gaps.attempt(_PART, lambda: self._record(failure_in(*args, **kwargs)))
                return dispatch(*args, **kwargs)

            patch(module._Actor, name, heard)

        hear("__supervise__", lambda _actor, _context, failure: failure)
        hear("_run_supervise", lambda _actor, item: item.failure)

    def _record(self, failure: Any) -> None:
        # One failure may be delivered several times, and to one owner after another.
        report, half = redact(failure.report()), _MAX_REPORT_CHARACTERS // 2
        if len(report) > 2 * half:  # it begins with the actor, and ends with the error
            report = f"{report[:half]}\n...\n{report[-half:]}"
        heard = (str(failure.mesh_name), report)
        if heard not in self._heard:
            self._heard.append(heard)
            self._log.emit("supervision", mesh=heard[0], report=heard[1])

"""Monarch's supervision failures, heard on their way to whoever handles them.

The probe takes no part in the verdict. Setting `unhandled_fault_hook` would not do: scripts replace
it, and it never hears a failure that an actor's `__supervise__` handles.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections import deque
from types import ModuleType
from typing import Any

from ..gaps import Gaps
from ..imports import when_imported
from ..link.events import EventLog

_PART = "following Monarch"
_ACTORS = "monarch._src.actor.actor_mesh"
_MAX_REPORT_CHARACTERS = 4000


def is_controller() -> bool:
    """Or an actor, which has the same library. Either may well take no step."""
    return _ACTORS in sys.modules


def actor_rank() -> tuple[int, int] | None:
    """The calling actor's rank and the size of its mesh. `current_rank` would start a client."""
    with contextlib.suppress(KeyError, AttributeError):
        point = sys.modules[_ACTORS]._context.get(None).actor_instance.rank
        return int(point.rank), int(point.extent.nelements)
    return None


class MonarchHooks:
    def __init__(self, log: EventLog, gaps: Gaps) -> None:
        self._log = log
        self._gaps = gaps
        self._heard: deque[tuple[str, str]] = deque(maxlen=256)

    def install(self) -> None:
        when_imported(
            _ACTORS,
            lambda module: self._gaps.attempt(_PART, self._patch, module),
        )

    def _patch(self, module: ModuleType) -> None:
        dispatch, dispatch_sync = module._Actor.__supervise__, module._Actor._run_supervise

        @functools.wraps(dispatch)
        def supervise(actor: Any, context: Any, failure: Any) -> Any:
            self._gaps.attempt(_PART, self._record, failure)
            return dispatch(actor, context, failure)

        @functools.wraps(dispatch_sync)
        def supervise_sync(actor: Any, item: Any) -> Any:
            self._gaps.attempt(_PART, lambda: self._record(item.failure))
            return dispatch_sync(actor, item)

        module._Actor.__supervise__, module._Actor._run_supervise = supervise, supervise_sync

    def _record(self, failure: Any) -> None:
        # One failure may be delivered several times, and to one owner after another.
        report, half = failure.report(), _MAX_REPORT_CHARACTERS // 2
        if len(report) > 2 * half:  # it begins with the actor, and ends with the error
            report = f"{report[:half]}\n...\n{report[-half:]}"
        heard = (str(failure.mesh_name), report)
        if heard not in self._heard:
            self._heard.append(heard)
            self._log.emit("supervision", mesh=heard[0], report=heard[1])

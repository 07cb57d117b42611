"""Holds the trainer, or ends it, when an editor or `--on-fault` asks."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from .console import say
from .faults import Fault
from .link.debugger import Debugger, TensorRequest
from .observe.source import Stack
from .options import FAULT_EXIT_CODE, Options


class Stop:
    """What is to happen before this update."""

    def __init__(self, debugger: Debugger, options: Options, fault: Fault | None) -> None:
        self._debugger = debugger
        self._pause_timeout = options.pause_timeout
        self._fault = fault
        self._on_fault = options.on_fault if fault and fault.is_new else "continue"
        self._at_breakpoint = bool(
            fault and fault.is_non_finite and debugger.would_stop_for(fault.finding.id)
        )
        self.is_for_fault = self._at_breakpoint or self._on_fault == "pause"
        self.holds = self.is_for_fault or debugger.pause_requested

    def carry_out(self, step: int, here: Stack, serve: Callable[[TensorRequest], None]) -> None:
        if self.holds:
            fault = self._fault if self.is_for_fault else None
            patience = self._pause_timeout if self._on_fault == "pause" else 0
            if patience and not self._at_breakpoint:
                say(f"Paused for up to {min(patience, _hold_limit()):g} s. Attach an editor.")
            self._debugger.hold(
                "fault" if fault else "pause",
                step=step,
                frames=[frame.to_json() for frame in (fault.stack if fault else here)],
                finding=fault.finding.id if fault else None,
                serve=serve,
                patience=patience,
                limit=_hold_limit(),
            )
        if self._on_fault == "exit":
            say(f"Ending the job with code {FAULT_EXIT_CODE}, as on-fault is exit.")
            raise SystemExit(FAULT_EXIT_CODE)


def _hold_limit() -> float:
    """Seconds. The other ranks wait in their next collective, and fail when it times out."""
    distributed = torch.distributed
    if not (distributed.is_available() and distributed.is_initialized()):
        return math.inf
    if distributed.get_world_size() == 1:
        return math.inf
    group: Any = distributed.group.WORLD
    try:
        backends = [group._get_backend(device) for device in group._device_types]
        timeout: float = min(backend.options._timeout.total_seconds() for backend in backends)
    except (AttributeError, RuntimeError, ValueError):
        timeout = 600.0  # the shortest of torch's defaults
    return 0.8 * timeout

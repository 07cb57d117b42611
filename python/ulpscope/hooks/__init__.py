"""Every place where the probe attaches to torch and the libraries around it.

The hooks are global and nothing is set on the user's objects, so a model that is pickled or copied
carries no trace of the probe.
"""

from __future__ import annotations

from ..training import Training
from .deepspeed import DeepSpeedHooks
from .forward import ForwardHooks
from .gate import Gate
from .state import StateHooks
from .update import UpdateHooks

__all__ = ["Gate", "install"]


def install(training: Training, gate: Gate) -> None:
    gate.on_fork(training.forward.stop_following)
    ForwardHooks(training, gate).install()
    updates = UpdateHooks(training, gate)
    updates.install()
    StateHooks(training, gate).install()
    DeepSpeedHooks(training, gate, updates).install()

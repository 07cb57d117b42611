"""Every place where the probe attaches to torch and the libraries around it.

The hooks are global and nothing is set on the user's objects, so a model that is pickled or copied
carries no trace of the probe.
"""

from __future__ import annotations

from ..torch_internals import FEATURES
from ..training import Training
from .deepspeed import DeepSpeedHooks
from .forward import ForwardHooks
from .gate import Gate
from .scaler import ScalerHooks
from .update import UpdateHooks

__all__ = ["Gate", "install"]


def install(training: Training, gate: Gate) -> None:
    """All but `files` and `state`, whose listeners the session has yet to build."""
    for feature in FEATURES:
        feature.check(gate.gaps)
    gate.on_fork(training.forward.stop_following)
    ForwardHooks(training, gate).install()
    updates = UpdateHooks(training, gate)
    updates.install()
    ScalerHooks(training, gate, updates).install()
    DeepSpeedHooks(training, gate, updates).install()

"""Identifies this process among the other attempts and replicas of its rank."""

import contextlib
import hashlib
import os
import sys
import time
from pathlib import Path

from ..core.clock import now
from ..core.log import Json
from ..core.redact import redact
from ..link.events import EventLog
from ..link.folder import torchrun_agent

# File systems round their times, and a write takes a while to reach a server.
_MIN_SKEW_SECONDS = 2.5


def boot() -> Json | None:
    """Identifies the machine's boot. Processes of one boot share a monotonic clock."""
    try:
        identity = Path("/proc/sys/kernel/random/boot_id").read_bytes()
    except OSError:  # only Linux has one
        return None
    return {
        "id": hashlib.sha256(identity).hexdigest()[:16],
        "time": round(now() - time.monotonic(), 3),
    }


def launch(script: str) -> Json:
    """Describes how this process was started, so a reader can tell a restart from a new job."""
    command = hashlib.sha256(ascii(redact(repr(sys.argv))).encode())
    with contextlib.suppress(OSError):
        if os.path.isfile(script):  # Reading a pipe would take the script away from Python.
            command.update(Path(script).read_bytes())
    requeues = os.environ.get("SLURM_RESTART_COUNT", "")
    return {
        "command": command.hexdigest()[:16],
        "agent": torchrun_agent(),
        "slurmJob": os.environ.get("SLURM_JOB_ID"),
        "requeues": int(requeues) if requeues.isdecimal() else None,
    }


class Placement:
    def __init__(self, log: EventLog) -> None:
        self._log = log
        self.replica: str | None = None
        restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT", "")
        self._restarts = int(restarts) if restarts.isdecimal() else None
        self._clock_offset: float | None = None

    def record(self, clock_offset: float, replica: str | None) -> None:
        """Records what is known as the record opens."""
        is_skewed = abs(clock_offset) > _MIN_SKEW_SECONDS
        self._clock_offset = round(clock_offset, 3) if is_skewed else None
        if replica or self._restarts is not None or is_skewed:
            self.join(self.replica or replica)

    def join(self, replica: str | None) -> None:
        """Records which replica this process belongs to."""
        self.replica = replica
        fields = {"restarts": self._restarts, "clockOffset": self._clock_offset}
        self._log.emit("placement", replica=replica, **fields)

import contextlib
import hashlib
import json
import os
import re
import secrets
import socket
import sys
import time
from pathlib import Path

from .rpc import PROTOCOL_VERSION

RECORD_SUFFIX = ".ulpscope.jsonl"
ENDPOINT_SUFFIX = ".endpoint.json"
PEERS = "peers"  # the subfolder in which live ranks leave each other notes


class RunFolder:
    """Names one process's files in a folder that other ranks and restarts may share."""

    def __init__(self, path: str | os.PathLike[str] | None, script: str, rank: int) -> None:
        self._is_default = path is None
        # Absolute, since the script may change directory.
        self.path = Path(os.path.abspath(path or Path(".ulpscope", "runs", _run_name(script))))
        self._rank = rank
        self.process = f"rank{rank}-{secrets.token_hex(4)}"
        self.record = self.path / f"{self.process}{RECORD_SUFFIX}"
        self._endpoint = self.path / f"{self.process}{ENDPOINT_SUFFIX}"

    @property
    def fingerprints(self) -> Path:
        """Default folders share theirs, since a resume gets a new one."""
        is_default = self.path.parts[-3:-1] == (".ulpscope", "runs")
        return (self.path.parent.parent if is_default else self.path) / "fingerprints"

    def create(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if self._is_default:
            (self.path.parent.parent / ".gitignore").write_text("*\n")

    def publish(self, url: str, token: str, remote_url: str | None = None) -> None:
        endpoint = {
            "protocol": PROTOCOL_VERSION,
            "url": url,
            **({"remoteUrl": remote_url} if remote_url else {}),
            "token": token,
            "process": self.process,
            "rank": self._rank,
            "host": socket.gethostname(),
            "pid": os.getpid(),
        }
        # Private from its first byte, and whole by the time it has its name.
        draft = self._endpoint.with_suffix(".tmp")
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            json.dump(endpoint, file)
        draft.replace(self._endpoint)

    def withdraw(self) -> None:
        with contextlib.suppress(OSError):
            self._endpoint.unlink()


def torchrun_agent() -> str | None:
    """Returns an id that is the same for all the workers that one torchrun ever starts."""
    # The path is <log dir>/<run>/attempt_<n>/<local rank>/error.json, with a random <run>.
    error_file = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    if error_file.name == "error.json" and len(error_file.parents) > 2:
        return hashlib.sha256(os.fsencode(error_file.parents[2])).hexdigest()[:8]
    return None


def _run_name(script: str) -> str:
    stem = Path(script).name.removesuffix(".py")
    if agent := torchrun_agent():
        return f"torchrun-{stem}-{agent}"
    return _agreed(f"{time.strftime('%Y%m%d-%H%M%S')}-{stem}-{secrets.token_hex(2)}")


def _agreed(name: str) -> str:
    """Ranks that are in a process group already take the name that the first of them offers."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        with contextlib.suppress(AttributeError, RuntimeError, UnicodeError):
            store = distributed.distributed_c10d._get_default_store()
            offered: str = store.compare_set("ulpscope/run", "", name).decode()
            return offered if re.fullmatch(r"\w[\w.-]*", offered) else name
    return name

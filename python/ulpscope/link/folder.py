"""The run folder: its name, and the names of each process's files in it."""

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

from ..core.identity import scheduled_job
from .rpc import PROTOCOL_VERSION

RECORD_SUFFIX = ".ulpscope.jsonl"
ENDPOINT_SUFFIX = ".endpoint.json"
PEERS = "peers"  # the subfolder through which running ranks exchange small files


class RunFolder:
    """Names one process's files in a folder that other ranks and restarts may share."""

    def __init__(self, path: str | os.PathLike[str] | None, script: str, rank: int) -> None:
        self._is_default = path is None
        # Absolute, since the script may change directory.
        self.path = Path(os.path.abspath(path or Path(".ulpscope", "runs", _run_name(script))))
        self._token = secrets.token_hex(4)
        self.name_files(rank)

    def name_files(self, rank: int) -> None:
        """Names this process and its files after its rank. Call it before the record is opened."""
        self._rank = rank
        self.process = f"rank{rank}-{self._token}"
        self.record = self.path / f"{self.process}{RECORD_SUFFIX}"
        self._endpoint = self.path / f"{self.process}{ENDPOINT_SUFFIX}"

    @property
    def fingerprints(self) -> Path:
        """The folder of fingerprints. Default run folders share it, as a resume gets a new one."""
        is_default = self.path.parts[-3:-1] == (".ulpscope", "runs")
        return (self.path.parent.parent if is_default else self.path) / "fingerprints"

    def create(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        if self._is_default:
            (self.path.parent.parent / ".gitignore").write_text("*\n")

    def publish(self, url: str, token: str, remote_url: str | None) -> None:
        """Writes the endpoint file, which tells editors how to connect."""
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
        # Created private, since it has the token. The rename means that no reader sees half of it.
        temporary = self._endpoint.with_suffix(".tmp")
        with open(os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            json.dump(endpoint, file)
        temporary.replace(self._endpoint)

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
    stem = Path(script).name.removesuffix(".py").removesuffix(".sh")
    if job := scheduled_job():  # Unlike torchrun's agent, it is the same on every host.
        return re.sub(r"[^\w.-]", "-", f"job-{stem}-{job}")
    if agent := torchrun_agent():
        return f"torchrun-{stem}-{agent}"
    return _shared_name(f"{time.strftime('%Y%m%d-%H%M%S')}-{stem}-{secrets.token_hex(2)}")


def _shared_name(name: str) -> str:
    """Returns the name that the first rank proposed, or `name` if there is no process group."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        with contextlib.suppress(AttributeError, RuntimeError, UnicodeError):
            store = distributed.distributed_c10d._get_default_store()
            proposed: str = store.compare_set("ulpscope/run", "", name).decode()
            return proposed if re.fullmatch(r"\w[\w.-]*", proposed) else name
    return name

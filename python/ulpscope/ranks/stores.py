"""Key-value stores that the ranks share: a folder, or torch's TCPStore.

No call waits for another rank, and none raises. A write that fails is dropped, and `get` returns
None for an absent key. Each member must `arrive` at a barrier at most once.
"""

import contextlib
import datetime
import json
import os
import shutil
import threading
from pathlib import Path
from typing import Any

import torch


class FolderStore:
    def __init__(self, path: Path, *, spans_hosts: bool = False) -> None:
        self.path = path
        self._spans_hosts = spans_hosts

    def put(self, key: str, value: Any) -> None:
        # Written under a temporary name, so that no reader sees a partial value.
        draft = self.path / f".{os.getpid()}-{threading.get_ident()}-{id(self)}"
        with contextlib.suppress(OSError):
            self.path.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps(value))
            draft.replace(self.path / key)

    def get(self, key: str) -> Any:
        self._refresh(key)
        path = f"{self.path}{os.sep}{key}"
        if not os.access(path, os.F_OK):  # as on nearly every poll, which this makes cheaper
            return None
        try:
            with open(path, "rb") as file:
                return json.load(file)
        except (OSError, ValueError):
            return None

    def remove(self, key: str) -> None:
        with contextlib.suppress(OSError):
            (self.path / key).unlink()

    def keys(self, folder: str) -> list[str]:
        self._refresh(folder)
        try:
            return os.listdir(self.path / folder)
        except OSError:
            return []

    def arrive(self, barrier: str, member: str) -> None:
        with contextlib.suppress(OSError):
            (self.path / barrier).mkdir(parents=True, exist_ok=True)
            (self.path / barrier / member).touch()

    def arrivals(self, barrier: str) -> int:
        return len(self.keys(barrier))

    def discard_barrier(self, barrier: str) -> None:
        shutil.rmtree(self.path / barrier, ignore_errors=True)

    def discard(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        with contextlib.suppress(OSError):
            self.path.parent.rmdir()

    def _refresh(self, key: str) -> None:
        """Opens the key's folder, which makes NFS forget that the key was absent.

        Otherwise it would miss another host's new file for 30 to 60 seconds.
        """
        if self._spans_hosts:
            with contextlib.suppress(OSError):
                os.close(os.open((self.path / key).parent, os.O_RDONLY))


class TcpStore:
    """Has its own connection, so that it neither blocks torch's nor keeps a server alive."""

    _ABSENT = b"\0"

    def __init__(self, host: str, port: int, prefix: str) -> None:
        self._prefix = prefix
        timeout = datetime.timedelta(seconds=10)
        self._store: Any = torch.distributed.TCPStore(  # type: ignore[attr-defined]
            host, port, is_master=False, timeout=timeout
        )

    def close(self) -> None:
        self._store = None

    def put(self, key: str, value: Any) -> None:
        self._call("set", key, json.dumps(value))

    def get(self, key: str) -> Any:
        # The store's own `get` waits for the key. This gives the expected value if there is none.
        found = self._call("compare_set", key, self._ABSENT, self._ABSENT)
        try:
            return json.loads(found)
        except (TypeError, ValueError):
            return None

    def remove(self, key: str) -> None:
        self._call("delete_key", key)

    def arrive(self, barrier: str, member: str) -> None:
        self.take_number(barrier)

    def take_number(self, barrier: str) -> int:
        """Increments a counter and returns its new value, or 0 if the store is gone."""
        return self._call("add", barrier, 1) or 0

    def arrivals(self, barrier: str) -> int:
        return self.get(barrier) or 0

    def discard_barrier(self, barrier: str) -> None:
        self.remove(barrier)

    def _call(self, method: str, key: str, *args: object) -> Any:
        store = self._store
        try:
            return store and getattr(store, method)(f"{self._prefix}/{key}", *args)
        except RuntimeError:  # its server has gone, and torch would log every further attempt
            self.close()
            return None


Store = FolderStore | TcpStore

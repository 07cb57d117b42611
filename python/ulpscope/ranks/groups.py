"""The processes that train together, and how they meet without a collective."""

import contextlib
import hashlib
import json
import os
import secrets
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..link.folder import PEERS, RunFolder
from .stores import FolderStore, Store, TcpStore
from .ticks import Ticks

_PATIENCE_SECONDS = 10.0
_KEPT_BARRIERS = 64
_ABANDONED_SECONDS = 3600.0  # after which a board that no one has written to is removed
_DEFAULT_TIMEOUT = 600.0  # the shortest of torch's defaults
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_SILENT_SECONDS = 10.0  # after which a replica counts as gone


@dataclass(frozen=True, order=True)
class Member:
    title: str  # as in "rank 3"
    key: str


class PeerGroup:
    store: Store
    me: Member
    rank: int

    def __init__(self, ticks: Ticks) -> None:
        self.ticks = ticks
        self._arrived_at: deque[str] = deque()
        self._arriving = threading.Lock()
        self._misses = 0

    @property
    def size(self) -> int:
        raise NotImplementedError

    @property
    def poll_seconds(self) -> float:
        """Longer in a large job, so that the board gets a bounded number of requests a second."""
        return max(0.1, self.size / 1000)

    def watched(self) -> int:
        """How many of them run under the probe."""
        return self.size

    def timeout(self) -> float:
        """Seconds after which the first collective gives up."""
        return _shortest_timeout()

    def out_of_data(self) -> int:
        """How many of them wait at the end of DDP's join(), and so come to no update."""
        return 0

    def poll(self) -> None: ...

    def leave(self) -> None: ...

    def arrive(self, barrier: str) -> None:
        with self._arriving:  # the store would count two threads' signatures as two ranks'
            if barrier not in self._arrived_at:
                self._arrived_at.append(barrier)
                self.store.arrive(barrier, self.me.key)
                if len(self._arrived_at) > _KEPT_BARRIERS:
                    self.store.discard_barrier(self._arrived_at.popleft())

    def wait_at(
        self, barrier: str, unless: Callable[[], object] = bool, patience: float = _PATIENCE_SECONDS
    ) -> bool:
        """Signs, and waits a bounded time for the others to, or for `unless`. True if all came."""
        self.arrive(barrier)
        # Ranks that train on their own do not come, and soon cost next to nothing.
        seconds = (patience + 2 * self.poll_seconds) / 4 ** min(self._misses, 5)
        seconds, started = min(seconds, self.timeout() / 8), time.monotonic()
        expected = self.watched()
        while self.store.arrivals(barrier) + self.out_of_data() < expected:
            if unless():
                return False
            if (waited := time.monotonic() - started) > seconds:
                self._misses += 1
                return False
            # It oversleeps by a small part of a wait that the next collective would have had.
            time.sleep(min(max(waited / 8, self.poll_seconds / 500), self.poll_seconds / 4))
        self._misses = 0
        return True


class WorldGroup(PeerGroup):
    """The ranks of torch's default process group."""

    def __init__(self, folder: RunFolder, generation: int, ticks: Ticks) -> None:
        super().__init__(ticks)
        self.rank = torch.distributed.get_rank()
        self._size: int = torch.distributed.get_world_size()
        self.me = self.member(self.rank)
        server = _tcp_store(default_store())
        # The first rank to come decides for all. torchrun may keep its store over a restart.
        key = f"ulpscope/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{generation}"
        uses_folder = server is None or (_is_one_host(server) and os.access(folder.path, os.W_OK))
        offer = {"id": secrets.token_hex(6), "folder": str(folder.path) if uses_folder else None}
        terms = json.loads(default_store().compare_set(key, "", json.dumps(offer)))
        self.id = f"ulpscope-{terms['id']}"
        if terms["folder"]:
            self.store = FolderStore(Path(terms["folder"], PEERS, terms["id"]))
        else:
            self.store = TcpStore(server.host, server.port, self.id)
        self.store.arrive("joined", self.me.key)
        if terms == offer:
            _remove_abandoned(folder.path / PEERS)

    @staticmethod
    def member(rank: int) -> Member:
        return Member(f"rank {rank}", str(rank))

    @property
    def size(self) -> int:
        return self._size

    def watched(self) -> int:
        return self.store.arrivals("joined")

    def out_of_data(self) -> int:
        return self.store.arrivals(f"out-of-data-{self.ticks.joins}")

    def ran_out_of_data(self) -> None:
        """This rank has no more data, and is about to wait for those that have."""
        self.arrive(f"out-of-data-{self.ticks.joins}")
        self.arrive(f"out-of-data-at-{self.ticks.now}")

    def join_ended(self) -> bool:
        """True if the ranks had made different numbers of updates."""
        was_uneven = self.store.arrivals(f"out-of-data-at-{self.ticks.now}") < self.watched()
        self.ticks.join_ended()
        return was_uneven

    def poll(self) -> None:
        if isinstance(self.store, TcpStore) and _rank_0_serves() and self.store.get("closing"):
            self.arrive("left")
            self.store.close()

    def leave(self) -> None:
        store = self.store
        self.arrive("left")
        if isinstance(store, TcpStore):
            # torch logs a stack trace for a request to a store that has gone.
            if self.rank == 0 and _rank_0_serves():
                store.put("closing", True)
                self.wait_at("left", patience=3 * self.poll_seconds)
            store.close()
        elif isinstance(store, FolderStore) and store.arrivals("left") >= self.watched():
            store.discard()


class ElasticGroup(PeerGroup):
    """The processes of an elastic job. Replicas come and go, and share only the run folder."""

    store: FolderStore

    def __init__(
        self, folder: RunFolder, job: str, replica: str, rank: int, ticks: Ticks, timeout: float
    ) -> None:
        super().__init__(ticks)
        self.store = FolderStore(
            folder.path / PEERS / hashlib.sha256(job.encode()).hexdigest()[:12]
        )
        self.me = Member(f"replica {replica}", folder.process)
        self.rank = rank
        self._timeout = timeout
        self._beat = 0
        self._polled_at = 0.0
        # By key: its last note, and when that changed by our clock, since theirs may be skewed.
        self._seen: dict[str, tuple[Any, float]] = {}
        self._alive: dict[Member, int] = {}  # each with its rank in its replica
        self.store.arrive("members", self.me.key)

    @property
    def size(self) -> int:
        return len(self._alive) + 1

    def counterparts(self) -> list[Member]:
        """Those that hold the same part of the model."""
        return sorted(member for member, rank in self._alive.items() if rank == self.rank)

    def timeout(self) -> float:
        return min(self._timeout, super().timeout())

    def poll(self) -> None:
        now = time.monotonic()
        if now - self._polled_at < min(self.size / 20, _SILENT_SECONDS / 3):
            return
        self._polled_at = now
        self._beat += 1
        self.store.put(f"members/{self.me.key}", [self.me.title, self.rank, self._beat])
        alive = {}
        for key in self.store.keys("members"):
            note = self.store.get(f"members/{key}") if key != self.me.key else None
            if note:
                # A note that a dead process left never changes, so it never counts.
                before, changed_at = self._seen.get(key, (note, -_SILENT_SECONDS))
                self._seen[key] = (note, changed_at := changed_at if note == before else now)
                if now - changed_at < _SILENT_SECONDS:
                    alive[Member(note[0], key)] = note[1]
        self._alive = alive

    def leave(self) -> None:
        self.store.remove(f"members/{self.me.key}")
        if not self.store.keys("members"):
            self.store.discard()


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def _remove_abandoned(peers: Path) -> None:
    """A job that is killed leaves its board behind."""
    with contextlib.suppress(OSError):
        for store in peers.glob("[0-9a-f]" * 12):
            if time.time() - store.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(store, ignore_errors=True)


def _tcp_store(store: Any) -> Any:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return store if isinstance(store, torch.distributed.TCPStore) else None  # type: ignore[attr-defined]


def _is_one_host(server: Any) -> bool:
    if local := os.environ.get("LOCAL_WORLD_SIZE"):
        return local == str(torch.distributed.get_world_size())
    return server.host in _LOOPBACK


def _rank_0_serves() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"


def _shortest_timeout() -> float:
    def of(group: Any) -> float:
        try:
            backends = [group._get_backend(device) for device in group._device_types]
            return float(min(backend.options._timeout.total_seconds() for backend in backends))
        except (AttributeError, RuntimeError, ValueError):
            return _DEFAULT_TIMEOUT

    try:
        groups: list[Any] = list(torch.distributed.distributed_c10d._world.pg_map)
    except AttributeError:
        groups = [torch.distributed.group.WORLD]
    return min((of(group) for group in groups if group.size() > 1), default=_DEFAULT_TIMEOUT)

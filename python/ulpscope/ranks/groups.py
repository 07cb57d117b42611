"""Peer groups: the processes that train together, with barriers that need no collective."""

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

STOP_SHARE = 0.8  # of the shortest collective timeout, after which a stop ends

_BARRIER_SECONDS = 10.0
_KEPT_BARRIERS = 64
_ABANDONED_SECONDS = 3600.0  # without a write, after which a store's folder is removed
_DEFAULT_TIMEOUT = 600.0  # the shortest of torch's defaults
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_SILENT_SECONDS = 10.0  # after which a replica counts as gone


@dataclass(frozen=True, order=True)
class Member:
    title: str  # as in "rank 3"
    key: str


def rank_member(rank: int) -> Member:
    return Member(f"rank {rank}", str(rank))


class PeerGroup:
    store: Store
    me: Member
    rank: int
    size: int

    def __init__(self, ticks: Ticks) -> None:
        self.ticks = ticks
        self._arrived_at: deque[str] = deque()
        self._arriving = threading.Lock()
        self._misses = 0
        # Work for a rank that waits at a barrier. It returns whether there was any.
        self.meanwhile: Callable[[], bool] = bool

    @property
    def poll_seconds(self) -> float:
        """The polling interval. It grows with the job, to bound the store's request rate."""
        return max(0.1, self.size / 1000)

    def watched(self) -> int:
        """Returns how many members run under the probe."""
        return self.size

    def timeout(self) -> float:
        """Returns the shortest timeout of any collective, in seconds."""
        return _shortest_timeout()

    def out_of_data(self) -> int:
        """Returns how many members wait at the end of DDP's join(), and so reach no update."""
        return 0

    def poll(self) -> None: ...

    def leave(self) -> None: ...

    def arrive(self, barrier: str) -> None:
        with self._arriving:  # the store would count two threads' arrivals as two ranks
            if barrier not in self._arrived_at:
                self._arrived_at.append(barrier)
                self.store.arrive(barrier, self.me.key)
                if len(self._arrived_at) > _KEPT_BARRIERS:
                    self.store.discard_barrier(self._arrived_at.popleft())

    def forget_misses(self) -> None:
        self._misses = 0

    def wait_at(
        self, barrier: str, unless: Callable[[], object] = bool, timeout: float = _BARRIER_SECONDS
    ) -> bool:
        """Waits at a barrier, and returns whether all arrived. `unless` can end the wait early."""
        self.arrive(barrier)
        # Each miss shortens the timeout, since ranks that train independently never arrive.
        seconds = (timeout + 2 * self.poll_seconds) / 4 ** min(self._misses, 5)
        seconds, started = min(seconds, self.timeout() / 8), time.monotonic()
        expected = self.watched()
        while self.store.arrivals(barrier) + self.out_of_data() < expected:
            if unless():
                return False
            if self.meanwhile():
                started = time.monotonic()
            if (waited := time.monotonic() - started) > seconds:
                self._misses += 1
                return False
            # Backs off in proportion to the wait, which the next collective would have had anyway.
            time.sleep(min(max(waited / 8, self.poll_seconds / 500), self.poll_seconds / 4))
        self._misses = 0
        return True


class WorldGroup(PeerGroup):
    """The ranks of torch's default process group."""

    def __init__(self, folder: RunFolder, generation: int, ticks: Ticks) -> None:
        super().__init__(ticks)
        self.rank = torch.distributed.get_rank()
        self.size = torch.distributed.get_world_size()
        self.me = rank_member(self.rank)
        server = _tcp_store(default_store())
        self.is_one_host = server is not None and _is_one_host(server)
        self._attempts = f"ulpscope/{self.size}/{generation}"
        self._attempt = self._claim_attempt()
        # The first rank to arrive picks the store.
        key = f"{self._attempts}/{self._attempt}/store"
        uses_folder = server is None or (self.is_one_host and os.access(folder.path, os.W_OK))
        offer = {"id": secrets.token_hex(6), "folder": str(folder.path) if uses_folder else None}
        agreed = json.loads(default_store().compare_set(key, "", json.dumps(offer)))
        self.id = f"ulpscope-{agreed['id']}"
        if agreed["folder"]:
            self.store = FolderStore(Path(agreed["folder"], PEERS, agreed["id"]))
        else:
            self.store = TcpStore(server.host, server.port, self.id)
        self.store.arrive("joined", self.me.key)
        if agreed == offer:
            _remove_abandoned(folder.path / PEERS)

    def _claim_attempt(self) -> int:
        """Joins the latest attempt, or begins the next if an earlier process had this rank in it.

        torchrun keeps its store over a restart, and each of its agents counts restarts for itself.
        """
        store, attempt = default_store(), 0
        while self._has_begun(attempt + 1):
            attempt += 1
        while store.add(f"{self._attempts}/{attempt}/rank-{self.rank}", 1) > 1:
            attempt += 1
        store.add(f"{self._attempts}/{attempt}/ranks", 1)
        return attempt

    def _has_begun(self, attempt: int) -> bool:
        return bool(default_store().add(f"{self._attempts}/{attempt}/ranks", 0))

    def is_stale(self) -> bool:
        """Whether this rank took the place of one that died before it joined the last attempt."""
        return self._has_begun(self._attempt + 1)

    def watched(self) -> int:
        return self.store.arrivals("joined")

    def out_of_data(self) -> int:
        return self.store.arrivals(f"out-of-data-{self.ticks.joins}")

    def ran_out_of_data(self) -> None:
        """Announces that this rank has no more data, and is about to wait in DDP's join()."""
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
                self.wait_at("left", timeout=3 * self.poll_seconds)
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
        job_id = hashlib.sha256(job.encode()).hexdigest()[:12]
        self.store = FolderStore(folder.path / PEERS / job_id, spans_hosts=True)
        self.me = Member(f"replica {replica}", folder.process)
        self.rank = rank
        self._timeout = timeout
        self.size = 1
        self._beat = 0
        self._polled_at = 0.0
        # By member: its last heartbeat, and when that changed. Our clock, as theirs may be skewed.
        self._seen: dict[str, tuple[Any, float]] = {}
        self._alive: dict[Member, int] = {}  # each with its rank in its replica
        self.store.arrive("members", self.me.key)

    def replicas(self) -> list[Member]:
        """Returns this member and the live ones that hold the same part of the model."""
        return sorted([self.me, *(it for it, rank in self._alive.items() if rank == self.rank)])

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
            value = self.store.get(f"members/{key}") if key != self.me.key else None
            if value:
                # A heartbeat that a dead process left never changes, so it never counts as alive.
                before, changed_at = self._seen.get(key, (value, -_SILENT_SECONDS))
                self._seen[key] = (value, changed_at := changed_at if value == before else now)
                if now - changed_at < _SILENT_SECONDS:
                    alive[Member(value[0], key)] = value[1]
        self._alive, self.size = alive, len(alive) + 1

    def leave(self) -> None:
        self.store.remove(f"members/{self.me.key}")
        if not self.store.keys("members"):
            self.store.discard()


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def _remove_abandoned(peers: Path) -> None:
    """Removes the stores that killed jobs left behind."""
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

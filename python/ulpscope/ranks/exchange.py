"""Exchanges fingerprints between replicas, off the training thread.

Up to three reference replicas publish theirs, and every replica compares its own with those. Two
good references outvote a bad one, and the cost per rank does not grow with the job.
"""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from ..observe.fingerprint import Fingerprint
from .groups import Member
from .stores import Store

REFERENCES = 3

_KEPT_BYTES = 4 << 20
_KEPT_AT_LEAST, _KEPT_AT_MOST = 8, 512
_WAIT_SECONDS = 60.0
_LAST_TICK = 1 << 62


@dataclass
class Fingerprints:
    """One replica's tensors before one update."""

    owner: Member
    # How many collectives its group has made. Replicas that disagree are not at the same point.
    collectives: int | None
    has_recovered: bool
    weights: dict[str, Fingerprint]
    state: dict[str, Fingerprint] | None  # the optimizer's, if it was fingerprinted


@dataclass
class Comparison:
    tick: int
    step: int
    own: Fingerprints
    peers: list[Fingerprints] = field(default_factory=list)
    taken_at: float = field(default_factory=time.monotonic)


class Exchange:
    def __init__(
        self, store: Store, name: str, me: Member, members: Callable[[], list[Member]]
    ) -> None:
        """`members` are the first of the replicas, in an order on which all of them agree."""
        self._store = store
        self._name = name
        self._me = me
        self.members = members
        self.always_publishes = False  # for elastic jobs, where any replica may become a reference
        self._lock = threading.Lock()
        self._unsent: deque[Comparison] = deque(maxlen=_KEPT_AT_MOST)
        self._waiting: deque[Comparison] = deque(maxlen=_KEPT_AT_MOST)
        self._published: deque[str] = deque()
        self.settled: deque[Comparison] = deque(maxlen=2 * _KEPT_AT_MOST)

    @property
    def is_busy(self) -> bool:
        return bool(self._unsent or self._waiting)

    def offer(self, comparison: Comparison) -> None:
        self._unsent.append(comparison)

    def close(self) -> None:
        """Tells the peers not to wait for any later comparison."""
        self.poll()
        if self._published:
            self._store.put(self._key(self._me, "head"), _LAST_TICK)

    def poll(self, *, give_up: bool = False) -> None:
        if not self.is_busy:
            return
        with self._lock:
            references = self.members()[:REFERENCES]
            while self._unsent:
                if self.always_publishes or self._me in references:
                    self._publish(self._unsent[0])
                self._waiting.append(self._unsent.popleft())
            others = [member for member in references if member != self._me]
            heads = [self._store.get(self._key(member, "head")) for member in others]
            while self._waiting:
                oldest = self._waiting[0]
                have_passed = others and all(h is not None and h >= oldest.tick for h in heads)
                is_overdue = time.monotonic() - oldest.taken_at > _WAIT_SECONDS
                if not (have_passed or give_up or is_overdue):
                    break
                found = (self._read(member, oldest.tick) for member in others)
                oldest.peers = [p for p in found if p and p.collectives == oldest.own.collectives]
                self.settled.append(self._waiting.popleft())

    def _publish(self, comparison: Comparison) -> None:
        own, key = comparison.own, self._key(self._me, comparison.tick)
        self._store.put(key, [own.collectives, own.has_recovered, own.weights, own.state])
        self._store.put(self._key(self._me, "head"), comparison.tick)
        self._published.append(key)
        size = 1 + 128 * (len(own.weights) + len(own.state or ()))
        while len(self._published) > min(max(_KEPT_BYTES // size, _KEPT_AT_LEAST), _KEPT_AT_MOST):
            self._store.remove(self._published.popleft())

    def _read(self, member: Member, tick: int) -> Fingerprints | None:
        value: Any = self._store.get(self._key(member, tick))
        return Fingerprints(member, *value) if value else None

    def _key(self, member: Member, suffix: object) -> str:
        return f"prints-{self._name}-{member.key}-{suffix}"

"""Checks that replicas hold the same weights: after every recovery, and now and then between."""

import time
import zlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..core import clock, frameworks
from ..core.budget import StrideBudget
from ..core.frames import Stack
from ..core.frameworks import Framework
from ..observe.fingerprint import fingerprints
from ..observe.trained import state_named, trained_weights
from ..step.context import Context
from ..step.listener import Listener
from ..step.step import Recovery, Update
from .averaging import Averaging
from .drift import Drift, Unverified
from .exchange import REFERENCES, Comparison, Exchange, Fingerprints
from .groups import ElasticGroup, PeerGroup, WorldGroup, rank_member
from .layout import Layout

_UP_FRONT_SECONDS = 2.0
_SHARE_OF_RUN = 0.002
_MIN_STRIDE, _MAX_STRIDE = 16, 1024
# Publishing and comparing happen on another thread, but under the same interpreter lock.
_SECONDS_PER_EXCHANGE = 0.001


class Replicas(Listener):
    part = "comparing replicas"
    starts_active = False  # until a group is joined

    def __init__(self, context: Context, layout: Layout) -> None:
        super().__init__(context)
        self.group: PeerGroup | None = None
        self._layout = layout
        self._averaging = Averaging()
        self._budget = StrideBudget(_UP_FRONT_SECONDS, _SHARE_OF_RUN)
        self._ticks = (-1, -1)  # of the update before, and of this one
        self._replica_sets: dict[str, tuple[Exchange, Drift]] = {}
        self._recovery: Recovery | None = None  # until its first update
        self._is_asked = False
        self._checked_tick = -1
        self._site: Stack = ()
        self.differ_by_design = False

    def check_next_update(self) -> None:
        self._is_asked = True

    def before_update(self, update: Update) -> None:
        self._recovery = update.recovery or self._recovery
        if (group := self.group) is None or group.ticks.is_private:
            return
        self._site = update.stack
        self._ticks = (self._ticks[1], group.ticks.now)
        stride = self._budget.stride_at(group.ticks.now)
        if self._budget.is_spent:
            stride = min(max(stride, _MIN_STRIDE), _MAX_STRIDE)
        is_due = self._is_asked or self._recovery or self._has_crossed(stride)
        has_lapsed = isinstance(group, WorldGroup) and self._averaging.before_update(update)
        if is_due and not update.has_ruined_weights and group.ticks.now != self._checked_tick:
            self._check(update.step.number, group)
        self._is_asked |= has_lapsed
        self._conclude()

    def after_update(self, update: Update) -> None:
        self._averaging.after_update(update.optimizer)

    def poll(self) -> None:
        for exchange, _ in list(self._replica_sets.values()):
            exchange.poll()

    def finish(self, seconds: float) -> None:
        """Ends the comparisons, waiting up to `seconds` for the peers' last fingerprints."""
        deadline = time.monotonic() + seconds
        for exchange, _ in self._replica_sets.values():
            exchange.close()
        for exchange, _ in self._replica_sets.values():
            while exchange.is_busy and len(exchange.members()) > 1 and time.monotonic() < deadline:
                time.sleep(0.01)
                exchange.poll()
            exchange.poll(give_up=True)
        self._averaging.detect_manual_averaging()
        self._conclude()
        for _, drift in self._replica_sets.values():
            drift.finish()
        self._replica_sets, self._checked_tick = {}, -1

    def _check(self, step: int, group: PeerGroup) -> None:
        self._budget.begin(group.ticks.now)
        started = clock.timer()
        recovery, self._recovery = self._recovery, None
        optimizers = self.context.optimizers
        is_stateless = not any(optimizer.state for optimizer in optimizers.built())
        with_state = recovery or self._is_asked or is_stateless or self._has_crossed(_MAX_STRIDE)
        self._is_asked, self._checked_tick = False, group.ticks.now
        replica_sets = self._find_replica_sets(group)
        if self.differ_by_design or (replica_sets and self._trains_locally(group)):
            replica_sets = []
        for exchange, drift, weights, collectives in replica_sets:
            state = state_named(weights, optimizers) if with_state else {}
            prints = fingerprints({**weights, **state})
            own = Fingerprints(
                group.me,
                collectives,
                bool(recovery or drift.unverified),
                {name: prints[name] for name in weights if name in prints},
                {name: prints[name] for name in state if name in prints} if with_state else None,
            )
            if recovery:
                drift.unverified = Unverified(recovery, step, own)
            exchange.offer(Comparison(group.ticks.now, step, own))
        self._budget.spend(clock.timer() - started + _SECONDS_PER_EXCHANGE)

    def _has_crossed(self, stride: int) -> bool:
        """Returns whether this update has passed a multiple of the stride. Ticks may jump."""
        return self._ticks[0] // stride != self._ticks[1] // stride

    def _trains_locally(self, group: PeerGroup) -> bool:
        return isinstance(group, WorldGroup) and (
            self._averaging.is_by_hand or bool(frameworks.ask(Framework.keeps_gradients_local))
        )

    def _find_replica_sets(
        self, group: PeerGroup
    ) -> list[tuple[Exchange, Drift, dict[str, Tensor], int | None]]:
        replicated_sets = [] if isinstance(group, ElasticGroup) else self._layout.replicated()
        if not (replicated_sets or isinstance(group, ElasticGroup)):
            return []
        trained = trained_weights(self.context.models, self.context.optimizers)
        if isinstance(group, ElasticGroup):
            exchange, drift = self._replica_set(group, "fleet", group.replicas)
            exchange.always_publishes = True
            return [(exchange, drift, trained, None)]
        replica_sets = []
        for replicated in replicated_sets:
            name = f"{zlib.crc32(repr(replicated.ranks).encode()):08x}"
            references = [rank_member(rank) for rank in replicated.ranks[:REFERENCES]]
            if weights := {n: it for n, it in trained.items() if id(it) in replicated.parameters}:
                replica_set = self._replica_set(group, name, references.copy)
                # The process group's own count is a fallback, since gloo counts sends too.
                ticks = group.ticks
                count = ticks.reductions if ticks.is_exact else _collectives_made(replicated.group)
                replica_sets.append((*replica_set, weights, count))
        return replica_sets

    def _replica_set(
        self, group: PeerGroup, name: str, members: Callable[[], Any]
    ) -> tuple[Exchange, Drift]:
        if name not in self._replica_sets:
            drift = Drift(self._averaging, self.context)
            self._replica_sets[name] = (Exchange(group.store, name, group.me, members), drift)
        return self._replica_sets[name]

    def _conclude(self) -> None:
        for exchange, drift in self._replica_sets.values():
            while exchange.settled:
                drift.judge(exchange.settled.popleft(), exchange.members(), self._site)


def _collectives_made(group: Any) -> int | None:
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):  # only gloo, NCCL and a few others count them
        return None

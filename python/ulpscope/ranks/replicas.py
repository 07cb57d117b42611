"""Checks that replicas hold the same weights: after every recovery, and now and then between."""

import functools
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
from .drift import Drift
from .exchange import WITNESSES, Comparison, Exchange, Fingerprints
from .groups import ElasticGroup, PeerGroup, WorldGroup
from .layout import Layout

_UP_FRONT_SECONDS = 2.0
_SHARE_OF_RUN = 0.002
_MIN_STRIDE, _MAX_STRIDE = 16, 1024
# Publishing and comparing happen on another thread, but under the same interpreter lock.
_SECONDS_PER_EXCHANGE = 0.001


class Replicas(Listener):
    part = "comparing replicas"
    is_active = False  # until a group is joined

    def __init__(self, context: Context, layout: Layout) -> None:
        super().__init__(context)
        self.group: PeerGroup | None = None
        self._layout = layout
        self._optimizers = context.optimizers
        self._averaging = Averaging()
        self._new_drift = functools.partial(Drift, self._averaging, context.findings, context.log)
        self._budget = StrideBudget(_UP_FRONT_SECONDS, _SHARE_OF_RUN)
        self._ticks = (-1, -1)  # of the update before, and of this one
        self._circles: dict[str, tuple[Exchange, Drift]] = {}
        self._recovery: Recovery | None = None  # until its first update
        self._is_asked = False
        self._checked_tick = -1
        self._site: Stack = ()
        self.differ_by_design = False

    def check_next_update(self) -> None:
        self._is_asked = True

    def before_update(self, update: Update) -> None:
        self._recovery = update.recovery or self._recovery
        if (peer_group := self.group) is None or peer_group.ticks.is_private:
            return
        self._site = update.stack
        self._ticks = (self._ticks[1], peer_group.ticks.now)
        stride = self._budget.stride_at(peer_group.ticks.now)
        if self._budget.is_spent:
            stride = min(max(stride, _MIN_STRIDE), _MAX_STRIDE)
        is_due = self._is_asked or self._recovery or self._has_crossed(stride)
        has_lapsed = isinstance(peer_group, WorldGroup) and self._averaging.before_update(update)
        if is_due and not update.has_ruined_weights and peer_group.ticks.now != self._checked_tick:
            self._check(update.step.number, peer_group)
        self._is_asked |= has_lapsed
        self._conclude()

    def after_update(self, update: Update) -> None:
        self._averaging.after_update(update.optimizer)

    def poll(self) -> None:
        for exchange, _ in list(self._circles.values()):
            exchange.poll()

    def finish(self, seconds: float) -> None:
        """The team is breaking up. Waits that long for the peers' last fingerprints."""
        deadline = time.monotonic() + seconds
        for exchange, _ in self._circles.values():
            exchange.close()
        for exchange, _ in self._circles.values():
            while exchange.is_busy and len(exchange.members()) > 1 and time.monotonic() < deadline:
                time.sleep(0.01)
                exchange.poll()
            exchange.poll(give_up=True)
        self._averaging.look_for_averaging()
        self._conclude()
        for _, drift in self._circles.values():
            drift.finish()
        self._circles, self._checked_tick = {}, -1

    def _check(self, step: int, peer_group: PeerGroup) -> None:
        self._budget.begin(peer_group.ticks.now)
        started = clock.timer()
        recovery, self._recovery = self._recovery, None
        is_stateless = not any(optimizer.state for optimizer in self._optimizers.built())
        with_state = bool(
            recovery or self._is_asked or is_stateless or self._has_crossed(_MAX_STRIDE)
        )
        self._is_asked, self._checked_tick = False, peer_group.ticks.now
        circles = self._find_circles(peer_group)
        if self.differ_by_design or (
            isinstance(peer_group, WorldGroup) and self._is_local(circles)
        ):
            circles = []
        for exchange, drift, weights, collectives in circles:
            state = state_named(weights, self._optimizers) if with_state else {}
            prints = fingerprints({**weights, **state})
            own = Fingerprints(
                peer_group.me,
                collectives,
                recovery is not None or drift.awaits_verdict,
                {name: prints[name] for name in weights if name in prints},
                {name: prints[name] for name in state if name in prints} if with_state else None,
            )
            if recovery:
                drift.recovered(recovery, step, own)
            exchange.offer(Comparison(peer_group.ticks.now, step, own))
        self._budget.spend(clock.timer() - started + _SECONDS_PER_EXCHANGE)

    def _has_crossed(self, stride: int) -> bool:
        """Returns whether this update has passed a multiple of the stride. Ticks may jump."""
        return self._ticks[0] // stride != self._ticks[1] // stride

    def _is_local(self, circles: list[Any]) -> bool:
        return bool(circles) and (
            self._averaging.is_by_hand or bool(frameworks.ask(Framework.keeps_gradients_local))
        )

    def _find_circles(
        self, peer_group: PeerGroup
    ) -> list[tuple[Exchange, Drift, dict[str, Tensor], int | None]]:
        trained = trained_weights(self.context.models, self._optimizers)
        if isinstance(peer_group, ElasticGroup):
            exchange, drift = self._circle(
                peer_group, "fleet", lambda: sorted([peer_group.me, *peer_group.counterparts()])
            )
            exchange.always_publishes = True
            return [(exchange, drift, trained, None)]
        circles = []
        for replicated in self._layout.replicated():
            name = f"{zlib.crc32(repr(replicated.ranks).encode()):08x}"
            witnesses = [WorldGroup.member(rank) for rank in replicated.ranks[:WITNESSES]]
            if weights := {n: it for n, it in trained.items() if id(it) in replicated.parameters}:
                circle = self._circle(peer_group, name, witnesses.copy)
                # The group's own count is second best, since gloo takes a send for a collective.
                ticks, group = peer_group.ticks, replicated.group
                collectives = ticks.reductions if ticks.is_exact else _collectives_made(group)
                circles.append((*circle, weights, collectives))
        return circles

    def _circle(
        self, peer_group: PeerGroup, name: str, members: Callable[[], Any]
    ) -> tuple[Exchange, Drift]:
        if name not in self._circles:
            self._circles[name] = (
                Exchange(peer_group.store, name, peer_group.me, members),
                self._new_drift(),
            )
        return self._circles[name]

    def _conclude(self) -> None:
        for exchange, drift in self._circles.values():
            while exchange.settled:
                drift.judge(exchange.settled.popleft(), exchange.members(), self._site)


def _collectives_made(group: Any) -> int | None:
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):  # only gloo, NCCL and a few others count them
        return None

"""Checks that replicas hold the same weights: after every recovery, and now and then between."""

from __future__ import annotations

import functools
import time
import zlib
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..diagnose.findings import Finding, Findings
from ..link.events import EventLog
from ..observe.optimizers import Optimizers
from ..observe.source import Stack
from ..silent.check import Update
from .averaging import Averaging
from .drift import Drift, Recovery
from .exchange import WITNESSES, Comparison, Exchange, Prints
from .fingerprint import fingerprints
from .layout import Layout
from .named import state_named, weights_named
from .team import Fleet, Team, World

_UP_FRONT_SECONDS = 2.0
_SHARE_OF_RUN = 0.002
_MIN_STRIDE, _MAX_STRIDE = 16, 1024
# Publishing and comparing happen on another thread, but under the same interpreter lock.
_SECONDS_PER_EXCHANGE = 0.001


class Schedule:
    """Every update at first, and then the first one past each multiple of 2^n ticks.

    Each rank picks n by its own clock. Whichever they pick, they meet on the larger stride.
    """

    def __init__(self) -> None:
        self._allowance = _UP_FRONT_SECONDS
        self._stride = 1
        self._last: tuple[int, float] | None = None
        self._ticks = (-1, -1)  # of the update before, and of this one

    def move_to(self, tick: int) -> None:
        self._ticks = (self._ticks[1], tick)

    @property
    def is_due(self) -> bool:
        return self._has_crossed(self._stride)

    @property
    def is_state_due(self) -> bool:
        return self._has_crossed(_MAX_STRIDE)

    def _has_crossed(self, stride: int) -> bool:
        before, now = self._ticks
        return before // stride != now // stride

    def spend(self, tick: int, seconds: float) -> None:
        now, last = time.monotonic(), self._last
        self._last = (tick, now)
        self._allowance -= seconds
        if self._allowance < 0 and last and tick > last[0]:
            step_seconds = (now - last[1]) / (tick - last[0])
            needed = int(seconds / (_SHARE_OF_RUN * step_seconds))
            self._stride = min(max(1 << needed.bit_length(), _MIN_STRIDE), _MAX_STRIDE)


class Replicas:
    def __init__(
        self, layout: Layout, optimizers: Optimizers, findings: Findings, log: EventLog
    ) -> None:
        self._layout = layout
        self._optimizers = optimizers
        self._averaging = Averaging(layout)
        self._new_drift = functools.partial(Drift, self._averaging, findings, log)
        self._schedule = Schedule()
        self._circles: dict[str, tuple[Exchange, Drift]] = {}
        self._recovery: Recovery | None = None  # until its first update
        self._is_asked = False
        self._checked_tick = -1
        self._site: Stack = ()
        self.differ_by_design = False

    def recovered(self, recovery: Recovery) -> None:
        self._recovery = recovery

    def check_next_update(self) -> None:
        self._is_asked = True

    def before_update(self, update: Update, team: Team, *, is_sound: bool) -> list[Finding]:
        self._site = update.stack
        self._schedule.move_to(team.ticks.now)
        is_due = self._is_asked or self._recovery or self._schedule.is_due
        has_lapsed = isinstance(team, World) and self._averaging.before_update(update)
        if is_due and is_sound and team.ticks.now != self._checked_tick:
            self._check(update.step, team)
        self._is_asked |= has_lapsed
        return self._conclude()

    def after_update(self, optimizer: Optimizer) -> None:
        self._averaging.after_update(optimizer)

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

    def _check(self, step: int, team: Team) -> None:
        started = time.perf_counter()
        recovery, self._recovery = self._recovery, None
        is_stateless = not any(optimizer.state for optimizer in self._optimizers.built())
        with_state = bool(recovery or self._is_asked or is_stateless or self._schedule.is_state_due)
        self._is_asked, self._checked_tick = False, team.ticks.now
        circles = self._find_circles(team)
        if self.differ_by_design or (isinstance(team, World) and self._is_local(circles)):
            circles = []
        for exchange, drift, weights, collectives in circles:
            state = state_named(weights, self._optimizers) if with_state else {}
            prints = fingerprints({**weights, **state})
            own = Prints(
                team.me,
                collectives,
                recovery is not None or drift.awaits_verdict,
                {name: prints[name] for name in weights if name in prints},
                {name: prints[name] for name in state if name in prints} if with_state else None,
            )
            if recovery:
                drift.recovered(recovery, step, own)
            exchange.offer(Comparison(team.ticks.now, step, own))
        self._schedule.spend(team.ticks.now, time.perf_counter() - started + _SECONDS_PER_EXCHANGE)

    def _is_local(self, circles: list[Any]) -> bool:
        return bool(circles) and (
            self._averaging.is_by_hand or self._layout.keeps_gradients_local()
        )

    def _find_circles(
        self, team: Team
    ) -> list[tuple[Exchange, Drift, dict[str, Tensor], int | None]]:
        if isinstance(team, Fleet):
            exchange, drift = self._circle(
                team, "fleet", lambda: sorted([team.me, *team.counterparts()])
            )
            exchange.always_publishes = True
            return [(exchange, drift, weights_named(self._layout.trained()), None)]
        circles = []
        for replicated in self._layout.replicated():
            name = f"{zlib.crc32(repr(replicated.ranks).encode()):08x}"
            witnesses = [World.member(rank) for rank in replicated.ranks[:WITNESSES]]
            trained = (it for it in self._layout.trained() if id(it[1]) in replicated.parameters)
            if weights := weights_named(trained):
                circle = self._circle(team, name, witnesses.copy)
                # The group's own count is second best, since gloo takes a send for a collective.
                ticks, group = team.ticks, replicated.group
                collectives = ticks.reductions if ticks.is_exact else _collectives_made(group)
                circles.append((*circle, weights, collectives))
        return circles

    def _circle(self, team: Team, name: str, members: Callable[[], Any]) -> tuple[Exchange, Drift]:
        if name not in self._circles:
            self._circles[name] = (Exchange(team.board, name, team.me, members), self._new_drift())
        return self._circles[name]

    def _conclude(self) -> list[Finding]:
        found = []
        for exchange, drift in self._circles.values():
            while exchange.settled:
                found += drift.judge(exchange.settled.popleft(), exchange.members(), self._site)
        return found


def _collectives_made(group: Any) -> int | None:
    try:
        return int(group._get_sequence_number_for_group())
    except (AttributeError, RuntimeError):  # only gloo, NCCL and a few others count them
        return None

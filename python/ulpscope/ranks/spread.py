"""Tells the rank where a NaN began from the ranks that a collective carried it to."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from typing import Literal

from ..diagnose import kinds
from ..diagnose.findings import Explanation, Finding, Phase
from ..gaps import Gaps
from ..observe.source import Stack
from ..observe.vitals import Vitals
from . import unsharded
from .blocks import Blocks
from .layout import Layout
from .team import Team, World, default_store

# Once the weights are ruined every step fails, and there is nothing more to tell each other.
_MAX_FAILURES_IN_A_ROW = 32
_LENDING_SECONDS = 30.0
_SKIP_PATIENCE_SECONDS = 2.0  # the ranks have only just left the same all-reduce
_KEPT_NOTES = 64


class Spread:
    def __init__(
        self,
        team: Team,
        layout: Layout,
        blocks: Blocks,
        gaps: Gaps,
        expect_stop: Callable[[str], None],
    ) -> None:
        self._team = team
        self._layout = layout
        self._gaps = gaps
        self._expect_stop = expect_stop
        self.blocks = blocks
        self._occasion: str | None = None  # names this update on the board, if it has failed
        self._failures_in_a_row = 0
        self._has_failed = False
        self._notes: deque[str] = deque()

    def step_failed(self, *, is_routine: bool, wants_replay: bool) -> None:
        """A scaler's skip looks routine here even if another rank's loss is NaN, so they ask."""
        if self._team.ticks.is_private:
            return
        self._has_failed = True
        self._failures_in_a_row += 1
        if self._failures_in_a_row > _MAX_FAILURES_IN_A_ROW:
            return
        team = self._team
        self._occasion = occasion = team.ticks.name
        if not is_routine:
            self._put("alarm", True)
        if wants_replay:
            self._put("replay", True)
        team.sign(f"failed-{occasion}")
        if is_routine and self._layout.is_data_parallel:
            team.meet(f"failed-{occasion}", patience=_SKIP_PATIENCE_SECONDS)
        if team.board.get(f"alarm-{occasion}"):
            self._expect_stop(occasion)
            self._gaps.attempt("replaying a sharded model", self._lend_shards)

    def echo(
        self, own: Finding, vitals: Vitals, stack: Stack, *, has_seen_it: bool
    ) -> Finding | None:
        """What to report in place of this rank's own account, if the fault began elsewhere.

        `has_seen_it` says that this rank held bad values before its gradients were reduced.
        """
        board, occasion = self._team.board, self._occasion
        if occasion is None or self._is_sure(own):
            return None
        if has_seen_it:
            self._tell("lead", own)
        self._team.meet(f"diagnosed-{occasion}", unless=lambda: board.get(f"origin-{occasion}"))
        origin = board.get(f"origin-{occasion}")
        if not has_seen_it:
            origin = origin or board.get(f"lead-{occasion}")
        # Replicas each have their own batch, so two may fail on one step for reasons of their own.
        is_independent = has_seen_it and self._layout.is_data_parallel
        if not origin or (is_independent and origin["step"] >= own.step):
            return None
        explanation = Explanation(kinds.FROM_ANOTHER_RANK, origin["message"])
        phase: Phase = "backward" if vitals.loss_finite else "forward"
        return Finding(explanation, phase, own.step, stack, from_rank=origin["rank"])

    def diagnosed(self, finding: Finding | None, *, ruined: bool) -> None:
        """With `ruined`, that earlier finding has spoilt weights that others may have gathered."""
        if self._occasion is not None:
            if finding and (ruined or self._is_sure(finding)):
                self._tell("origin", finding)
            self._team.sign(f"diagnosed-{self._occasion}")

    def update_ends(self) -> None:
        if self._has_failed:
            unsharded.give_back()
        elif not self._team.ticks.is_private:
            self._failures_in_a_row = 0
        self._has_failed, self._occasion = False, None
        self.blocks.step_ends()

    def _is_sure(self, finding: Finding) -> bool:
        """Weights may be another rank's shard, and a pipeline stage's input another's output."""
        if finding.kind is kinds.NON_FINITE_INPUT:
            return self._layout.is_data_parallel
        doubtful = (kinds.NON_FINITE, kinds.NON_FINITE_WEIGHT, kinds.FROM_ANOTHER_RANK)
        return finding.kind not in doubtful

    def _tell(self, strength: Literal["origin", "lead"], finding: Finding) -> None:
        rank, message = finding.from_rank, finding.explanation.message
        if rank is None:
            rank = self._team.rank
            message = f"It began on {self._team.me.title}, at step {finding.step}. {message}"
        self._put(strength, {"rank": rank, "step": finding.step, "message": message})

    def _lend_shards(self) -> None:
        team, occasion = self._team, self._occasion
        if not isinstance(team, World) or team.watched() < team.size:
            return
        if not (shards := self._layout.shards()).can_be_lent:
            return
        if team.meet(f"failed-{occasion}") and team.board.get(f"replay-{occasion}"):
            seconds = min(_LENDING_SECONDS, team.timeout() / 8)
            started = time.monotonic()
            try:
                shards.lend(default_store(), f"{team.id}/{occasion}", seconds)
            except RuntimeError:
                # A rank had stopped waiting just as the last one came. Anything else is a defect.
                if time.monotonic() - started < seconds:
                    raise

    def _put(self, name: str, note: object) -> None:
        self._notes.append(f"{name}-{self._occasion}")
        self._team.board.put(self._notes[-1], note)
        if len(self._notes) > _KEPT_NOTES:
            self._team.board.remove(self._notes.popleft())

"""Tells the rank where a NaN began from the ranks that a collective carried it to."""

import time
from collections import deque
from collections.abc import Callable
from typing import Literal

from ..core import kinds
from ..core.findings import Explanation, Finding, Phase
from ..core.frameworks import IN_USE
from ..core.gaps import Gaps
from ..step.step import Update
from .groups import PeerGroup, WorldGroup, default_store
from .layout import Layout

# Once the weights are ruined every step fails, and there is nothing more to tell each other.
_MAX_FAILURES_IN_A_ROW = 32
_GATHER_SECONDS = 30.0
_SKIP_PATIENCE_SECONDS = 2.0  # the ranks have only just left the same all-reduce
_KEPT_NOTES = 64


class Spread:
    def __init__(
        self,
        peer_group: PeerGroup,
        layout: Layout,
        gaps: Gaps,
        process: str,
        expect_stop: Callable[[str], None],
    ) -> None:
        self._group = peer_group
        self._layout = layout
        self._gaps = gaps
        self._process = process
        self._expect_stop = expect_stop
        self._occasion: str | None = None  # names this update on the board, if it has failed
        self._failures_in_a_row = 0
        self._has_failed = False
        self._notes: deque[str] = deque()

    def step_failed(self, *, is_routine: bool, wants_replay: bool) -> None:
        """A scaler's skip looks routine here even if another rank's loss is NaN, so they ask."""
        if self._group.ticks.is_private:
            return
        self._has_failed = True
        self._failures_in_a_row += 1
        if self._failures_in_a_row > _MAX_FAILURES_IN_A_ROW:
            return
        peer_group = self._group
        self._occasion = occasion = peer_group.ticks.name
        if not is_routine:
            self._put("alarm", True)
        if wants_replay:
            self._put("replay", True)
        peer_group.arrive(f"failed-{occasion}")
        if is_routine and self._layout.is_data_parallel:
            peer_group.wait_at(f"failed-{occasion}", patience=_SKIP_PATIENCE_SECONDS)
        if peer_group.store.get(f"alarm-{occasion}"):
            self._expect_stop(occasion)
            self._gaps.attempt("replaying a sharded model", self._gather_weights)

    def echo(self, own: Finding, update: Update, *, has_seen_it: bool) -> Finding | None:
        """What to report in place of this rank's own account, if the fault began elsewhere.

        `has_seen_it` says that this rank held bad values before its gradients were reduced.
        """
        store, occasion = self._group.store, self._occasion
        if occasion is None or self._is_sure(own):
            return None
        if has_seen_it:
            self._tell("lead", own)
        self._group.wait_at(f"diagnosed-{occasion}", unless=lambda: store.get(f"origin-{occasion}"))
        origin = store.get(f"origin-{occasion}")
        if not has_seen_it:
            origin = origin or store.get(f"lead-{occasion}")
        # Replicas each have their own batch, so two may fail on one step for reasons of their own.
        is_independent = has_seen_it and self._layout.is_data_parallel
        if not origin or (is_independent and origin["step"] >= own.step):
            return None
        explanation = Explanation(kinds.FROM_ANOTHER_RANK, origin["message"])
        phase: Phase = "backward" if update.vitals.loss_finite else "forward"
        return Finding(
            explanation,
            phase,
            own.step,
            update.stack,
            from_rank=origin["rank"],
            from_finding=origin["finding"],
        )

    def diagnosed(self, finding: Finding | None, *, ruined: bool) -> None:
        """With `ruined`, that earlier finding has spoilt weights that others may have gathered."""
        if self._occasion is not None:
            if finding and (ruined or self._is_sure(finding)):
                self._tell("origin", finding)
            self._group.arrive(f"diagnosed-{self._occasion}")

    def update_ends(self) -> None:
        if not (self._has_failed or self._group.ticks.is_private):
            self._failures_in_a_row = 0
        self._has_failed, self._occasion = False, None

    def _is_sure(self, finding: Finding) -> bool:
        """Weights may be another rank's shard, and a pipeline stage's input another's output."""
        if finding.kind is kinds.NON_FINITE_INPUT:
            return self._layout.is_data_parallel
        doubtful = (kinds.NON_FINITE, kinds.NON_FINITE_WEIGHT, kinds.FROM_ANOTHER_RANK)
        return finding.kind not in doubtful

    def _tell(self, strength: Literal["origin", "lead"], finding: Finding) -> None:
        rank, message = finding.from_rank, finding.explanation.message
        source = finding.from_finding or {"process": self._process, "id": finding.id}
        if rank is None:
            rank = self._group.rank
            message = f"It began on {self._group.me.title}, at step {finding.step}. {message}"
        self._put(
            strength,
            {
                "rank": rank,
                "step": finding.step,
                "message": message,
                "finding": source if source["id"] >= 0 else None,
            },
        )

    def _gather_weights(self) -> None:
        peer_group, occasion = self._group, self._occasion
        if not isinstance(peer_group, WorldGroup) or peer_group.watched() < peer_group.size:
            return
        if not (framework := next((it for it in IN_USE if it.can_gather()), None)):
            return
        if peer_group.wait_at(f"failed-{occasion}") and peer_group.store.get(f"replay-{occasion}"):
            seconds = min(_GATHER_SECONDS, peer_group.timeout() / 8)
            started = time.monotonic()
            try:
                framework.gather(default_store(), f"{peer_group.id}/{occasion}", seconds)
            except RuntimeError:
                # A rank had stopped waiting just as the last one came. Anything else is a defect.
                if time.monotonic() - started < seconds:
                    raise

    def _put(self, name: str, note: object) -> None:
        self._notes.append(f"{name}-{self._occasion}")
        self._group.store.put(self._notes[-1], note)
        if len(self._notes) > _KEPT_NOTES:
            self._group.store.remove(self._notes.popleft())

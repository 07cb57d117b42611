"""Distinguishes the rank where a NaN began from the ranks that got it through a collective."""

import time
from collections import deque
from collections.abc import Callable
from typing import Literal

from ..core import kinds
from ..core.findings import Explanation, Finding, Phase
from ..core.frameworks import IN_USE
from ..step.step import Update
from .groups import PeerGroup, WorldGroup, default_store
from .layout import Layout

# Once the weights are non-finite every step fails, so the ranks stop exchanging diagnoses.
_MAX_FAILURES_IN_A_ROW = 32
_GATHER_SECONDS = 30.0
_SKIP_WAIT_SECONDS = 2.0  # the ranks have only just left the same all-reduce
_KEPT_KEYS = 64


class Spread:
    def __init__(
        self, group: PeerGroup, layout: Layout, process: str, expect_stop: Callable[[str], None]
    ) -> None:
        self._group = group
        self._layout = layout
        self._process = process
        self._expect_stop = expect_stop
        self._update_name: str | None = None  # this update's name in the store, if it has failed
        self._failures_in_a_row = 0
        self._has_failed = False
        self._keys: deque[str] = deque()

    def step_failed(self, *, is_routine: bool, wants_replay: bool) -> None:
        """Announces a failed step to the other ranks.

        A skip that looks routine waits for them, since another rank's loss may be NaN.
        """
        if self._group.ticks.is_private:
            return
        self._has_failed = True
        self._failures_in_a_row += 1
        if self._failures_in_a_row > _MAX_FAILURES_IN_A_ROW:
            return
        self._update_name = name = self._group.ticks.name
        if not is_routine:
            self._put("alarm", True)
        if wants_replay:
            self._put("replay", True)
        self._group.arrive(f"failed-{name}")
        if is_routine and self._layout.is_data_parallel:
            self._group.wait_at(f"failed-{name}", timeout=_SKIP_WAIT_SECONDS)
        if self._group.store.get(f"alarm-{name}"):
            self._expect_stop(name)
            self._layout.context.gaps.attempt("replaying a sharded model", self._gather_weights)

    def remote_finding(self, own: Finding, update: Update, *, is_local: bool) -> Finding | None:
        """Returns the finding to report instead of `own`, if the fault began on another rank.

        `is_local` says that this rank held bad values before its gradients were reduced.
        """
        store, name = self._group.store, self._update_name
        if name is None or self._is_sure(own):
            return None
        if is_local:
            self._publish("lead", own)
        self._group.wait_at(f"diagnosed-{name}", unless=lambda: store.get(f"origin-{name}"))
        origin = store.get(f"origin-{name}")
        if not is_local:
            origin = origin or store.get(f"lead-{name}")
        # Replicas each have their own batch, so two may fail on one step for reasons of their own.
        is_independent = is_local and self._layout.is_data_parallel
        if not origin or (is_independent and origin["step"] >= own.step):
            return None
        explanation = Explanation(kinds.FROM_ANOTHER_RANK, origin["message"])
        phase: Phase = "backward" if update.vitals.loss_finite else "forward"
        finding = Finding(explanation, phase, own.step, update.stack)
        finding.from_rank, finding.from_finding = origin["rank"], origin["finding"]
        return finding

    def diagnosed(self, finding: Finding | None, *, ruined: bool) -> None:
        """Publishes this rank's diagnosis, if it is sure to be the origin.

        `ruined` says that the finding broke weights, which other ranks may have gathered since.
        """
        if self._update_name is not None:
            if finding and (ruined or self._is_sure(finding)):
                self._publish("origin", finding)
            self._group.arrive(f"diagnosed-{self._update_name}")

    def update_ends(self) -> None:
        if not (self._has_failed or self._group.ticks.is_private):
            self._failures_in_a_row = 0
        self._has_failed, self._update_name = False, None

    def _is_sure(self, finding: Finding) -> bool:
        """Returns whether the fault must have begun on this rank.

        A bad weight may be another rank's shard, and a stage's input another stage's output.
        """
        if finding.kind is kinds.NON_FINITE_INPUT:
            return self._layout.is_data_parallel
        doubtful = (kinds.NON_FINITE, kinds.NON_FINITE_WEIGHT, kinds.FROM_ANOTHER_RANK)
        return finding.kind not in doubtful

    def _publish(self, strength: Literal["origin", "lead"], finding: Finding) -> None:
        rank, message = finding.from_rank, finding.explanation.message
        source = finding.from_finding or {"process": self._process, "id": finding.id}
        if rank is None:
            rank = self._group.rank
            message = f"It began on {self._group.me.title}, at step {finding.step}. {message}"
        source_ref = source if source["id"] >= 0 else None
        value = {"rank": rank, "step": finding.step, "message": message, "finding": source_ref}
        self._put(strength, value)

    def _gather_weights(self) -> None:
        group, name = self._group, self._update_name
        if not isinstance(group, WorldGroup) or group.watched() < group.size:
            return
        if not (framework := next((it for it in IN_USE if it.can_gather()), None)):
            return
        if group.wait_at(f"failed-{name}") and group.store.get(f"replay-{name}"):
            seconds = min(_GATHER_SECONDS, group.timeout() / 8)
            started = time.monotonic()
            try:
                framework.gather(default_store(), f"{group.id}/{name}", seconds)
            except RuntimeError:
                # A rank had stopped waiting just as the last one came. Anything else is a defect.
                if time.monotonic() - started < seconds:
                    raise

    def _put(self, name: str, value: object) -> None:
        self._keys.append(f"{name}-{self._update_name}")
        self._group.store.put(self._keys[-1], value)
        if len(self._keys) > _KEPT_KEYS:
            self._group.store.remove(self._keys.popleft())

"""Distinguishes the rank where a NaN began from the ranks that got it through a collective."""

import functools
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Literal

from ..core import kinds
from ..core.findings import Explanation, Finding
from ..core.frames import Stack
from .groups import PeerGroup
from .joint_replays import JointReplays
from .layout import Layout
from .revisits import Revisits

# Once the weights are non-finite every step fails, so the ranks stop exchanging diagnoses.
_MAX_FAILURES_IN_A_ROW = 32
_SKIP_WAIT_SECONDS = 2.0  # the ranks have only just left the same all-reduce
_KEPT_KEYS = 64


class Spread:
    def __init__(
        self,
        group: PeerGroup,
        layout: Layout,
        process: str,
        expect_stop: Callable[[str], None],
        joint: JointReplays | None,
    ) -> None:
        self._joint = joint
        self.allows_joint_replays = self.began_elsewhere = self._is_abandoned = False
        self._group = group
        self._layout = layout
        self._process = process
        self._expect_stop = expect_stop
        self._update_name: str | None = None  # this update's name in the store, if it has failed
        self._failures_in_a_row = 0
        self._abandoned = 0  # batches since the last update
        self._has_failed = False
        self._keys: deque[str] = deque()
        self.revisits = Revisits(group)

    @property
    def splits_model(self) -> bool:
        """Whether this rank may hold only a part of the model."""
        return self._layout.is_sharded or not self._layout.is_data_parallel

    @functools.cached_property
    def splits_gradients(self) -> bool:
        """Whether each rank has only a part of the gradients, and none can run an update ahead."""
        is_in_lockstep = self._layout.is_sharded or self._group.ticks.is_in_lockstep
        return self._joint is not None and self.splits_model and is_in_lockstep

    def collective_timeout(self) -> float:
        return self._group.timeout()

    def has_origin(self) -> bool:
        """Whether some rank has published where this step's fault began."""
        return bool(self._group.store.get(f"origin-{self._update_name}"))

    def has_bad_loss(self) -> bool:
        """Whether some rank has said that its loss on this step is not finite."""
        return bool(self._group.store.get(f"bad-loss-{self._update_name}"))

    def step_failed(self, *, is_routine: bool, loss_finite: bool | None) -> None:
        """Announces a failed step to the other ranks.

        A skip that looks routine waits for them, since another rank's loss may be NaN.
        """
        if self._group.ticks.is_private:
            return
        self._has_failed = True
        self._start_clock()
        self._failures_in_a_row += 1
        if self._failures_in_a_row > _MAX_FAILURES_IN_A_ROW:
            return
        self._update_name = name = self._group.ticks.name
        if not is_routine:
            self._put("alarm", True)
        if loss_finite is False:
            self._put("bad-loss", True)
        self._group.arrive(f"failed-{name}")
        # A search for a bad gradient that is another rank's doing would gather every block twice.
        may_be_spared = bool(loss_finite) and self._layout.is_sharded
        if may_be_spared or (is_routine and self._layout.is_data_parallel):
            self._group.wait_at(f"failed-{name}", timeout=_SKIP_WAIT_SECONDS)
        if self._group.store.get(f"alarm-{name}"):
            self._expect_stop(name)
            self.allows_joint_replays = True
            self.began_elsewhere = may_be_spared and self.has_bad_loss()

    def step_abandoned(self, *, loss_finite: bool) -> None:
        """The script has left a failed batch. Other ranks may be blocked in its collectives."""
        self._abandoned += 1
        self._start_clock()
        self._update_name = self._name_of_batch(self._abandoned)
        self.allows_joint_replays = self._is_abandoned = True
        if not loss_finite:
            self._put("bad-loss", True)
        if self._joint:
            self._put("alarm", True)
            self._group.arrive(f"left-{self._update_name}")

    def has_another_abandoned(self) -> bool:
        """Returns whether the batch that the script has left, finite here, failed on another rank.

        If so, `step_abandoned` must follow, since the fault may have begun on this one.
        """
        name = self._name_of_batch(self._abandoned + 1)
        self._group.wait_at(f"left-{name}", timeout=_SKIP_WAIT_SECONDS)
        has_failed = bool(self._group.store.get(f"alarm-{name}"))
        self._abandoned += not has_failed
        return has_failed

    def ask_to_revisit(self) -> bool:
        """If some ranks have not seen this step fail, calls all to search it at the next update."""
        group, name = self._group, self._update_name
        if name is None or not self.splits_gradients or group.watched() < group.size:
            return False
        if group.store.arrivals(f"failed-{name}") >= group.size:
            return False
        self.revisits.ask()
        return True

    def take_revisit(self) -> bool:
        return self.revisits.take_due()

    def step_revisited(self) -> bool:
        """Begins the search of the step before. Returns whether all ranks have come to it."""
        self._start_clock()
        self._update_name = f"revisited-{self._group.ticks.now}"
        self.allows_joint_replays = self._group.wait_at(self._update_name)
        return self.allows_joint_replays

    def revisit_ends(self) -> None:
        """Waits until every rank has this step's weights and calls again."""
        self._group.wait_at(f"diagnosed-{self._update_name}")
        self._update_name = None

    def await_partners(self) -> bool:
        """Waits for the ranks that share a replay's collectives. False if there are none."""
        if self._joint is None or not self.allows_joint_replays:
            return False
        if self._joint.partners and self._has_left_alone():
            return False
        # In a sharded model, a partner's replay may be the first that this rank hears of it.
        awaits_all = self._layout.is_sharded and not self._is_abandoned
        if awaits_all or self._joint.partners:
            self._share("searched", True, with_all=awaits_all)
        return bool(self._joint.partners)

    def elect(self, claim: tuple[int, int] | None) -> bool | None:
        """Returns whether this rank's claim is the lowest, or None if no partner has one."""
        shared = self._share("claim", list(claim or ()), with_all=False)
        claims = [(it, rank) for rank, it in shared.items() if it]
        return min(claims)[1] == self._group.rank if claims else None

    def remote_finding(self, own: Finding, stack: Stack, *, is_local: bool) -> Finding | None:
        """Returns the finding to report instead of `own`, if the fault began on another rank.

        `is_local` says that this rank held bad values before its gradients were reduced.
        """
        store, name = self._group.store, self._update_name
        if name is None or self._is_sure(own):
            return None
        if is_local:
            self._publish("lead", own)
        keys = ["origin", "lead"] if self._is_abandoned and not own.may_be_received else ["origin"]
        is_doubtful = own.may_be_received or bool(self._joint and self._joint.partners)
        if not (self._is_abandoned and is_local) or (is_doubtful and not self._has_left_alone()):
            is_known = lambda: any(store.get(f"{key}-{name}") for key in keys)  # noqa: E731
            self._group.wait_at(f"diagnosed-{name}", unless=is_known)
        origin = store.get(f"origin-{name}")
        if not is_local:
            origin = origin or store.get(f"lead-{name}")
        # Replicas each have their own batch, so two may fail on one step for reasons of their own.
        is_partners = bool(origin and self._joint and origin["rank"] in self._joint.partners)
        is_separate = self._layout.is_data_parallel and not (is_partners or own.may_be_received)
        is_independent = is_local and is_separate
        if not origin or (is_independent and origin["step"] >= own.step):
            return None
        explanation = Explanation(kinds.FROM_ANOTHER_RANK, origin["message"])
        finding = Finding(explanation, own.phase, own.step, stack)
        finding.from_rank, finding.from_finding = origin["rank"], origin["finding"]
        if is_local and own.may_be_received:  # It could be a second cause, and must not be lost.
            finding.details = {"ownMessage": own.explanation.message}
        return finding

    def diagnosed(self, finding: Finding | None, *, ruined: bool, is_last: bool = False) -> None:
        """Publishes this rank's diagnosis, if it is sure to be the origin.

        `ruined` says that the finding broke weights, which other ranks may have gathered since.
        `is_last` says that the process may now exit, at which a launcher ends the other ranks. So
        it waits for them, if they have all left this step too.
        """
        if self._update_name is not None:
            if finding and (ruined or self._is_sure(finding)):
                self._publish("origin", finding)
            if self._joint and self.allows_joint_replays:
                self._offer("searched", True)
                self._offer("claim", [])
            group = self._group
            group.arrive(f"diagnosed-{self._update_name}")
            if is_last and group.store.arrivals(f"left-{self._update_name}") >= group.watched():
                group.wait_at(f"diagnosed-{self._update_name}")
        if self._is_abandoned:
            self._update_name = None
        self.allows_joint_replays = self.began_elsewhere = self._is_abandoned = False

    def update_ends(self) -> None:
        if not (self._has_failed or self._group.ticks.is_private):
            self._failures_in_a_row = 0
        self._has_failed, self._update_name, self._abandoned = False, None, 0

    def _has_left_alone(self) -> bool:
        """Whether no other rank has left this batch, so that there is no diagnosis to wait for."""
        if not self._is_abandoned:
            return False
        group, barrier = self._group, f"left-{self._update_name}"
        group.wait_at(barrier, lambda: group.store.arrivals(barrier) > 1, _SKIP_WAIT_SECONDS)
        return group.store.arrivals(barrier) <= 1

    def _name_of_batch(self, number: int) -> str:
        return f"abandoned-{self._joint and self._joint.version}-{number}"

    def _start_clock(self) -> None:
        """Keeps a slow step, such as one that compiles, from using up the time for its replays."""
        if self._joint:
            self._joint.running_at = time.monotonic()

    def _is_sure(self, finding: Finding) -> bool:
        """Returns whether the fault must have begun on this rank.

        A bad weight may be another rank's shard, and a stage's input another stage's output.
        """
        if finding.may_be_received:
            return False
        if finding.kind is kinds.NON_FINITE_INPUT:
            return self._layout.is_data_parallel
        doubtful = (kinds.NON_FINITE, kinds.NON_FINITE_WEIGHT, kinds.FROM_ANOTHER_RANK)
        return finding.kind not in doubtful

    def _publish(self, strength: Literal["origin", "lead"], finding: Finding) -> None:
        rank, message = finding.from_rank, finding.explanation.message
        source = finding.from_finding or {"process": self._process, "id": finding.id}
        if rank is None:
            rank = self._group.rank
            # Without an origin, the bad gradient in this rank's shard may be any rank's doing.
            is_unsure = finding.kind is kinds.NON_FINITE and strength == "origin"
            verb = "was first seen" if is_unsure or finding.may_be_received else "began"
            message = f"It {verb} on {self._group.me.title}, at step {finding.step}. {message}"
        source_ref = source if source["id"] >= 0 else None
        value = {"rank": rank, "step": finding.step, "message": message, "finding": source_ref}
        self._put(strength, value)

    def _offer(self, stage: str, value: object) -> None:
        """Publishes this rank's value for a stage of the diagnosis, unless it has done so."""
        if f"{stage}-{self._group.rank}-{self._update_name}" not in self._keys:
            self._put(f"{stage}-{self._group.rank}", value)
            self._group.arrive(f"{stage}-{self._update_name}")

    def _share(self, stage: str, value: object, *, with_all: bool) -> dict[int, Any]:
        """Publishes a value, and returns those of the partners that publish theirs in time."""
        assert self._joint is not None
        group, name, partners = self._group, self._update_name, self._joint.partners

        def read() -> dict[int, Any]:
            return {rank: group.store.get(f"{stage}-{rank}-{name}") for rank in partners}

        self._offer(stage, value)
        group.wait_at(
            f"{stage}-{name}", unless=lambda: not with_all and None not in read().values()
        )
        return read()

    def _put(self, name: str, value: object) -> None:
        self._keys.append(f"{name}-{self._update_name}")
        self._group.store.put(self._keys[-1], value)
        if len(self._keys) > _KEPT_KEYS:
            self._group.store.remove(self._keys.popleft())

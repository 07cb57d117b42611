"""Records torchft's quorums, failed commits and heals.

Its structured logs name no members and no heal, so this listens to the manager itself.
"""

import os
from collections.abc import Callable
from typing import Any

from ..core.gaps import describe
from ..core.patching import Call
from ..core.private_names import Feature
from .integration import Integration

_QUORUMS = Feature("torchft's quorums", "Changes of torchft's quorum are not recorded.")


class _QuorumClient:
    """Wraps the manager's client, whose own methods are native and cannot be replaced."""

    def __init__(self, client: Any, on_quorum: Callable[[Any], None]) -> None:
        self._client = client
        self._on_quorum = on_quorum

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def _quorum(self, *args: Any, **kwargs: Any) -> Any:
        quorum = self._client._quorum(*args, **kwargs)
        self._on_quorum(quorum)
        return quorum


class Torchft(Integration):
    part = "following torchft"
    waits_in = ("torchft",)

    def install(self) -> None:
        self._log, self._placement = self.context.log, self.probe.placement
        self._replicas = self.probe.ranks.replicas
        self._quorum_id: int | None = None
        self._donor: str | None = None
        self._failed_commits = 0
        manager = "torchft.manager"
        self.patch_later(manager, "Manager.__init__", self.then(self._join))
        self.patch_later(manager, "Manager.should_commit", self._vote)
        self.patch_later(manager, "Manager._apply_pending_state_dict", self.then(self._healed))
        for trainer in ("LocalSGD", "DiLoCo"):
            self.patch_later("torchft.local_sgd", f"{trainer}.__init__", self._build_local)

    def _run(self, work: Call, *args: Any) -> None:
        self.guard.run_on_any_thread(self.part, work, *args)

    def _build_local(self, original: Call, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._replicas.differ_by_design = True

    def _join(self, manager: Any) -> None:
        # With no name of the user's, a replica has only an id that is new at each start.
        name = manager._replica_id or self._placement.replica or manager._logger._replica_id
        self._placement.join(name)
        _QUORUMS.expect(manager._client, "_quorum")
        if _QUORUMS.check(self.context.gaps):
            manager._client = _QuorumClient(manager._client, lambda q: self._run(self._quorum, q))
        timeout = min(manager._timeout, manager._quorum_timeout).total_seconds()
        job = os.environ.get("TORCHFT_LIGHTHOUSE", "")
        self.probe.ranks.join_elastic(job, name, manager.current_step, timeout)

    def _quorum(self, quorum: Any) -> None:
        members = [wire_id.rsplit(":", 1)[0] for wire_id in quorum.replica_ids]
        if quorum.heal and quorum.recover_src_replica_rank is not None:
            self._donor = members[quorum.recover_src_replica_rank]
        if quorum.quorum_id != self._quorum_id:
            self._quorum_id = quorum.quorum_id
            if self._is_worth_recording():
                fields = {"quorum": quorum.quorum_id, "step": quorum.max_step, "members": members}
                self._log.emit("quorum", **fields)
            self._replicas.check_next_update()

    def _healed(self, manager: Any) -> None:
        if not manager.errored():
            self.probe.checkpoints.healed(manager.current_step(), "torchft", self._donor)

    def _vote(self, original: Call, manager: Any, *args: Any, **kwargs: Any) -> Any:
        commits = original(manager, *args, **kwargs)
        if commits:
            self._failed_commits = 0
        else:
            self._run(self._commit_failed, manager)
        return commits

    def _commit_failed(self, manager: Any) -> None:
        self._failed_commits += 1
        if self._is_worth_recording():
            errored = manager.errored()
            error = describe(errored.original_exception) if errored else None
            self._log.emit("commitFailed", step=manager.current_step(), error=error)

    def _is_worth_recording(self) -> bool:
        """Limits the events, since a job that is short of replicas fails on every try."""
        return self._failed_commits < 16 or self._failed_commits.bit_count() == 1

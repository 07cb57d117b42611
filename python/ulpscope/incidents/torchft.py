"""torchft's quorums, failed commits and heals.

Its structured logs name no members and no heal, so this listens to the manager itself.
"""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol

from ..gaps import describe
from ..hooks.gate import Gate
from ..imports import when_imported
from ..link.events import EventLog
from ..patching import Call, patch
from ..private_names import Feature
from .placement import Placement
from .restores import Restores

_PART = "following torchft"
_QUORUMS = Feature("torchft's quorums", "Changes of torchft's quorum are not recorded.")


class Replicas(Protocol):
    """Whoever compares the replicas' weights."""

    def member_of(self, replica: str, step: Callable[[], int], timeout: float) -> None: ...
    def quorum_changed(self) -> None: ...
    def healed(self) -> None: ...
    def local_steps(self) -> None: ...


class _QuorumClient:
    """The manager's client, whose own methods are native and cannot be replaced."""

    def __init__(self, client: Any, on_quorum: Callable[[Any], None]) -> None:
        self._client = client
        self._on_quorum = on_quorum

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client, name)

    def _quorum(self, *args: Any, **kwargs: Any) -> Any:
        quorum = self._client._quorum(*args, **kwargs)
        self._on_quorum(quorum)
        return quorum


class TorchftHooks:
    def __init__(
        self,
        log: EventLog,
        gate: Gate,
        placement: Placement,
        restores: Restores,
        replicas: Replicas,
    ) -> None:
        self._log = log
        self._gate = gate
        self._placement = placement
        self._restores = restores
        self._replicas = replicas
        self._quorum_id: int | None = None
        self._donor: str | None = None
        self._failed_commits = 0

    def install(self) -> None:
        when_imported("torchft.manager", lambda module: self._run(self._patch_manager, module))
        when_imported("torchft.local_sgd", lambda module: self._run(self._patch_local, module))

    def _run(self, work: Call, *args: Any) -> None:
        self._gate.run_on_any_thread(_PART, work, *args)

    def _patch_manager(self, module: ModuleType) -> None:
        patch(module.Manager, "__init__", self._build)
        patch(module.Manager, "should_commit", self._vote)
        patch(module.Manager, "_apply_pending_state_dict", self._heal)

    def _patch_local(self, module: ModuleType) -> None:
        for trainer in (module.LocalSGD, module.DiLoCo):
            patch(trainer, "__init__", self._build_local)

    def _build(self, original: Call, manager: Any, *args: Any, **kwargs: Any) -> None:
        original(manager, *args, **kwargs)
        self._run(self._join, manager)

    def _build_local(self, original: Call, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        self._run(self._replicas.local_steps)

    def _join(self, manager: Any) -> None:
        # With no name of the user's, a replica has only an id that is new at each start.
        name = manager._replica_id or self._placement.replica or manager._logger._replica_id
        self._placement.join(name)
        _QUORUMS.expect(manager._client, "_quorum")
        if _QUORUMS.check(self._gate.gaps):
            manager._client = _QuorumClient(manager._client, lambda q: self._run(self._quorum, q))
        timeout = min(manager._timeout, manager._quorum_timeout).total_seconds()
        self._replicas.member_of(name, manager.current_step, timeout)

    def _quorum(self, quorum: Any) -> None:
        members = [wire_id.rsplit(":", 1)[0] for wire_id in quorum.replica_ids]
        if quorum.heal and quorum.recover_src_replica_rank is not None:
            self._donor = members[quorum.recover_src_replica_rank]
        if quorum.quorum_id != self._quorum_id:
            self._quorum_id = quorum.quorum_id
            if self._is_worth_recording():
                fields = {"quorum": quorum.quorum_id, "step": quorum.max_step, "members": members}
                self._log.emit("quorum", **fields)
            self._replicas.quorum_changed()

    def _heal(self, original: Call, manager: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(manager, *args, **kwargs)
        self._run(self._healed, manager)
        return result

    def _healed(self, manager: Any) -> None:
        if not manager.errored():
            self._restores.healed(manager.current_step(), self._donor)
            self._replicas.healed()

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
        """A job that is short of replicas fails to commit, and forms a new quorum, on every try."""
        return self._failed_commits < 16 or self._failed_commits.bit_count() == 1

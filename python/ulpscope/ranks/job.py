"""This process's part in a job: it joins the other ranks, and hears every update for them."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..diagnose.findings import Finding
from ..diagnose.reduction import spans_job
from ..hooks.gate import Gate
from ..link.company import Company
from ..link.debugger import Debugger
from ..link.events import EventLog
from ..link.folder import RunFolder
from ..options import Options
from ..patching import Call, patch
from ..silent.check import Update
from ..training import Training
from .behind import Behind
from .blocks import Blocks
from .board import StoreBoard
from .holds import Holds
from .internals import JOINS, check_process_groups
from .layout import Layout
from .mirror import Collector, Sender
from .replicas import Replicas
from .restored import RESUMES, Restored
from .spread import Spread
from .team import Fleet, Team, World
from .ticks import ManagedTicks, Ticks

_RANKS = "talking to the other ranks"
_REPLICAS = "comparing replicas"
_LAST_WAIT_SECONDS = 5.0
_UNEVEN = (
    "Some ranks made more updates than others inside join(). It evens out the weights but not the "
    "optimizer's state, so the replicas drift from here on, and are no longer compared."
)


class Job:
    def __init__(
        self,
        training: Training,
        gate: Gate,
        log: EventLog,
        debugger: Debugger,
        folder: RunFolder,
        options: Options,
        layout: Layout,
        restored: Restored,
    ) -> None:
        self._training = training
        self._gate = gate
        self._attempt = gate.gaps.attempt
        self._log = log
        self._debugger = debugger
        self._folder = folder
        self._pauses_on_fault = options.on_fault == "pause"
        optimizers, findings = training.optimizers, training.findings
        self._layout = layout
        self._blocks = Blocks(training.models, gate.gaps)
        self._replicas = Replicas(self._layout, optimizers, findings, log)
        self._restored = restored

        self._team: Team | None = None
        self._holds: Holds | None = None
        self._mirror: Sender | Collector | None = None
        self._courier: tuple[threading.Thread, threading.Event] | None = None
        self._generation = 0  # of torch's default process group
        self._has_healed = False
        self._is_described = False

    def install(self) -> None:
        self._training.followers[_RANKS] = self
        self._training.on_update = lambda update: self._attempt(_RANKS, self._count, update)
        if torch.distributed.is_available():
            self._attempt(_RANKS, self._follow_process_groups)

    def _follow_process_groups(self) -> None:
        patch(DistributedDataParallel, "__init__", self._wrap)
        patch(torch.distributed.algorithms.join.Join, "__exit__", self._end_join)
        # Both init_process_group and destroy_process_group call it, however they were imported.
        patch(torch.distributed.distributed_c10d, "_update_default_pg", self._set_group)
        if torch.distributed.is_initialized():
            self._layout.find_wrappers()
            self._join_world()

    def finish(self, *, failed: bool) -> None:
        self._gate.run_on_any_thread(RESUMES, self._restored.finish)
        self._gate.run_on_any_thread(_RANKS, self._leave, failed)

    # torchft's hooks call these, from any thread.

    def member_of(self, replica: str, step: Callable[[], int], timeout: float) -> None:
        self._leave(failed=False)
        ticks = ManagedTicks(self._layout, self._training.optimizers, step)
        self._join(Fleet(self._folder, replica, self._training.findings.rank, ticks, timeout))

    def quorum_changed(self) -> None:
        self._replicas.check_next_update()

    def healed(self) -> None:
        self._has_healed = True

    def local_steps(self) -> None:
        self._replicas.differ_by_design = True

    # Every update

    def _count(self, update: Update) -> None:
        if self._team and self._holds:
            self._team.ticks.count(update)
            self._holds.update_begins(update.step)

    def before_update(self, update: Update) -> list[Finding]:
        healed, self._has_healed = self._has_healed, False
        restored = self._attempt(RESUMES, self._restored.before_update, update, healed=healed)
        recovery, found = restored or (None, [])
        if (team := self._team) is None:
            return found
        if not self._is_described:
            self._describe(team)
        if recovery:
            self._replicas.recovered(recovery)
        if team.ticks.is_private:
            return found
        is_sound = not self._training.faults.has_ruined_weights
        compare = self._replicas.before_update
        return found + (self._attempt(_REPLICAS, compare, update, team, is_sound=is_sound) or [])

    def after_update(self, optimizer: Optimizer) -> None:
        self._attempt(RESUMES, self._restored.updated)
        if spread := self._training.faults.spread:
            spread.update_ends()
            self._attempt(_REPLICAS, self._replicas.after_update, optimizer)

    def _may_stop_alone(self) -> bool:
        """Every rank sees a NaN coming, but no other cause."""
        debugger = self._debugger
        is_asked = self._pauses_on_fault or debugger.pause_requested
        return is_asked or any(it.on != "nonFinite" for it in debugger.breakpoints)

    def _describe(self, team: Team) -> None:
        self._is_described = True
        blocks = self._layout.sharded_blocks()
        self._blocks.watch(blocks)
        sharers = self._layout.gradient_sharers()
        self._log.emit(
            "layout",
            rank=team.rank,
            worldSize=team.size if isinstance(team, World) else None,
            sharded=bool(blocks or sharers),
            shards=sharers and {"first": sharers[0], "count": len(sharers)},
        )

    # Joining and leaving

    def _join_world(self) -> None:
        self._generation += 1
        distributed = torch.distributed
        is_real = distributed.get_world_size() > 1 and distributed.get_backend() != "fake"
        if is_real:
            check_process_groups(self._gate.gaps)
        if is_real and self._team is None:
            ticks = Ticks(self._layout, self._training.optimizers)
            world = World(self._folder, self._generation, ticks)
            if isinstance(board := world.board, StoreBoard) and self._generation == 1:
                parts = (world, board, self._folder)
                self._mirror = Sender(*parts, self._log) if world.rank else Collector(*parts)
            self._training.findings.rank = world.rank
            self._join(world)

    def _join(self, team: Team) -> None:
        self._team, self._is_described = team, False
        holds = Holds(team, Behind(self._log), self._may_stop_alone)
        self._debugger.company = self._holds = holds
        self._training.faults.spread = Spread(
            team, self._layout, self._blocks, self._gate.gaps, holds.expect_stop
        )
        pollers = [team, holds, self._replicas, *filter(None, [self._mirror])]
        over = threading.Event()

        def run() -> None:
            while not over.wait(team.poll_seconds):
                for poller in pollers:
                    self._attempt(f"{_RANKS} ({type(poller).__name__.lower()})", poller.poll)

        thread = threading.Thread(target=run, name="ulpscope ranks", daemon=True)
        # Or a stop in debugpy would suspend this thread too.
        vars(thread).update(pydev_do_not_trace=True, is_pydev_daemon_thread=True)
        self._courier = (thread, over)
        thread.start()

    def _leave(self, failed: bool) -> None:
        team, self._team = self._team, None
        if team is None or self._holds is None or self._courier is None:
            return
        thread, over = self._courier
        over.set()
        thread.join(_LAST_WAIT_SECONDS)
        self._holds.leave()
        self._debugger.company, self._training.faults.spread = Company(), None
        self._attempt(_REPLICAS, self._replicas.finish, 0 if failed else _LAST_WAIT_SECONDS)
        self._training.findings.flush()
        mirror, self._mirror = self._mirror, None
        if mirror:
            mirror.finish(self._training.steps_done, failed=failed)
        team.leave()

    # Hooks

    def _set_group(self, original: Call, group: Any) -> None:
        if isinstance(self._team, World):
            self.finish(failed=sys.exc_info()[1] is not None)
        original(group)
        if group is not None:
            self._gate.run_on_any_thread(_RANKS, self._join_world)

    def _wrap(self, original: Call, wrapper: Module, *args: Any, **kwargs: Any) -> None:
        original(wrapper, *args, **kwargs)
        self._gate.run_on_any_thread(_REPLICAS, self._layout.wrappers.add, wrapper)
        if self._team:
            self._team.ticks.layout_changed()

    def _end_join(self, original: Call, join: Any, *error: object) -> Any:
        JOINS.expect(join, "_throw_on_early_termination", "_enable", "_process_group")
        if not JOINS.check(self._gate.gaps):
            self._replicas.differ_by_design = True
            return original(join, *error)
        # In these cases no rank goes on alone, so they have all made the same updates.
        if join._throw_on_early_termination or not join._enable:
            return original(join, *error)
        self._gate.run(_RANKS, self._ran_out_of_data, join)
        result = original(join, *error)
        if error[0] is None:
            self._gate.run(_RANKS, self._join_ended, join)
        return result

    def _ran_out_of_data(self, join: Any) -> None:
        if isinstance(self._team, World) and spans_job(join._process_group):
            self._team.ran_out_of_data()

    def _join_ended(self, join: Any) -> None:
        if not isinstance(self._team, World):
            return
        may_be_uneven = not spans_job(join._process_group) or self._team.join_ended()
        if may_be_uneven and any(it.state for it in self._training.optimizers.built()):
            self._replicas.differ_by_design = True
            self._gate.gaps.report("replicas after join()", _UNEVEN)

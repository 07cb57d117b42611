"""Joins this process to its job's peer group, and runs the thread that polls the store."""

import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from ..link.coordinator import StopCoordinator
from ..link.debugger import Debugger
from ..link.folder import RunFolder
from ..step.context import Context
from ..step.listener import Listener
from ..step.meetings import Alone
from ..step.step import Step, Update
from .group_stops import GroupStops
from .groups import ElasticGroup, PeerGroup, WorldGroup
from .internals import check_process_groups
from .joint_replays import JOINT_REPLAYS, JointReplays
from .lagging import LaggingRank
from .layout import Layout, spans_job
from .meetings import RankMeetings
from .mirror import Collector, Sender
from .replicas import Replicas
from .spread import Spread
from .stores import TcpStore
from .ticks import Ticks

RANKS = "talking to the other ranks"
_LAST_WAIT_SECONDS = 5.0
_UNEVEN = (
    "Some ranks made more updates than others inside join(). It evens out the weights but not the "
    "optimizer's state, so the replicas drift from here on, and are no longer compared."
)


class WeightVersion(Listener):
    """Tells joint replays which update the weights have had. It listens after any stop."""

    part = RANKS
    starts_active = False

    def follow(self, joint: JointReplays | None, ticks: Ticks) -> None:
        self._joint, self._ticks, self.is_active = joint, ticks, joint is not None

    def model_called(self) -> None:
        if self._joint:
            self._joint.running_at = time.monotonic()

    def update_judged(self, update: Update) -> None:
        if self._joint and not self._ticks.is_private:
            self._joint.version = None

    def after_update(self, update: Update) -> None:
        if self._joint and not self._ticks.is_private:
            self._joint.version = self._ticks.name
            self._joint.partners.clear()
            self.model_called()


class Ranks(Listener):
    part = RANKS
    starts_active = False  # until a group is joined

    def __init__(self, context: Context, debugger: Debugger, folder: RunFolder) -> None:
        super().__init__(context)
        self._debugger = debugger
        self._folder = folder
        self._layout = Layout(context)
        self.replicas = Replicas(context, self._layout)
        self.group: PeerGroup | None = None
        self.spread: Spread | None = None
        self._joint: JointReplays | None = None
        self.weight_version = WeightVersion(context)
        self._stops: GroupStops | None = None
        self._mirror: Sender | Collector | None = None
        self._poller: tuple[threading.Thread, threading.Event] | None = None
        self._generation = 0  # of torch's default process group
        self._is_described = False

    def step_begins(self, step: Step) -> None:
        if self._stops:
            self._stops.step_begins()

    def before_update(self, update: Update) -> None:
        group = self.group
        # By its first update, a rank has had a collective with the others, so all have joined.
        if not self._is_described and isinstance(group, WorldGroup) and group.is_stale():
            self._leave(failed=True)
            self._join_world(group.ticks)
        if self.group and self._stops:
            self.group.ticks.count(update)
            self._stops.update_begins(update.step.number)
            if not self._is_described:
                self._describe(self.group)

    def after_update(self, update: Update) -> None:
        if self.spread:
            self.spread.update_ends()

    def join_world(self) -> None:
        """Joins the ranks of torch's default process group, which has just been made."""
        self._generation += 1
        if torch.distributed.get_world_size() == 1 or torch.distributed.get_backend() == "fake":
            return
        check_process_groups(self.context.gaps)
        if self.group is None:
            self._join_world(Ticks(self._layout))

    def _join_world(self, ticks: Ticks) -> None:
        world = WorldGroup(self._folder, self._generation, ticks)
        if isinstance(store := world.store, TcpStore) and self._generation == 1:
            parts = (world, store, self._folder)
            self._mirror = Sender(*parts, self.context.log) if world.rank else Collector(*parts)
        self.context.identity.rank, self.context.identity.world_size = world.rank, world.size
        self._join(world)

    def join_elastic(self, job: str, replica: str, step: Callable[[], int], timeout: float) -> None:
        """Joins a job whose replicas come and go, and agree on the number that `step` returns."""
        self._leave(failed=False)
        ticks, rank = Ticks(self._layout, step), self.context.identity.rank
        self._join(ElasticGroup(self._folder, job, replica, rank, ticks, timeout))

    def ran_out_of_data(self, process_group: Any) -> None:
        if isinstance(self.group, WorldGroup) and spans_job(process_group):
            self.group.ran_out_of_data()

    def join_ended(self, process_group: Any) -> None:
        if not isinstance(self.group, WorldGroup):
            return
        may_be_uneven = not spans_job(process_group) or self.group.join_ended()
        if may_be_uneven and any(it.state for it in self.context.optimizers.built()):
            self.replicas.differ_by_design = True
            self.context.gaps.report("replicas after join()", _UNEVEN)

    def finish(self, failed: bool) -> None:
        self.context.listeners.tell(Listener.flush)
        self._leave(failed)

    def _may_stop_alone(self) -> bool:
        """Returns whether this rank may stop for a cause that the others cannot see coming."""
        debugger = self._debugger
        is_asked = self.context.options.on_fault == "pause" or debugger.pause_requested
        return is_asked or any(it.on != "nonFinite" for it in debugger.breakpoints)

    def _describe(self, group: PeerGroup) -> None:
        self._is_described = True
        self.context.listeners.tell(Listener.first_joint_update)
        sharers = self._layout.gradient_sharers()
        self.context.log.emit(
            "layout",
            rank=group.rank,
            worldSize=group.size if isinstance(group, WorldGroup) else None,
            sharded=bool(self._layout.is_sharded or sharers),
            shards=sharers and {"first": sharers[0], "count": len(sharers)},
        )

    def _join(self, group: PeerGroup) -> None:
        gaps = self.context.gaps
        joint = JointReplays(group, self.context) if isinstance(group, WorldGroup) else None
        self.context.replayer.peers = self._joint = joint
        self.weight_version.follow(joint, group.ticks)
        meetings = None
        if joint and isinstance(group, WorldGroup):
            group.meanwhile = lambda: bool(gaps.attempt(JOINT_REPLAYS, joint.serve))
            meetings = RankMeetings(group, joint, self.context.on_invitation)
            self.context.meetings = meetings
        stops = GroupStops(group, LaggingRank(self.context.log), self._may_stop_alone, joint)
        self.group = self.replicas.group = group
        self._debugger.coordinator = self._stops = stops
        self.spread = Spread(group, self._layout, self._folder.process, stops.expect_stop, joint)
        self.is_active = self.replicas.is_active = True
        self._is_described = False
        optional = [self._mirror, joint, meetings, joint and self.spread.revisits]
        pollers = [group, stops, self.replicas, *filter(None, optional)]
        over = threading.Event()

        def run() -> None:
            while not over.wait(group.poll_seconds):
                for poller in pollers:
                    gaps.attempt(f"{RANKS} ({type(poller).__name__})", poller.poll)

        thread = threading.Thread(target=run, name="ulpscope ranks", daemon=True)
        # Without these, a stop in debugpy would suspend this thread too.
        vars(thread).update(pydev_do_not_trace=True, is_pydev_daemon_thread=True)
        self._poller = (thread, over)
        thread.start()

    def _leave(self, failed: bool) -> None:
        group, stops, context = self.group, self._stops, self.context
        if group is None or stops is None or self._poller is None:
            return
        self.is_active = self.replicas.is_active = False
        self.group = self.replicas.group = self._stops = self.spread = None
        thread, over = self._poller
        over.set()
        thread.join(_LAST_WAIT_SECONDS)
        if self._joint:
            self._joint.leave()
        context.replayer.peers = self._joint = None
        context.meetings = Alone()
        self.weight_version.follow(None, group.ticks)
        stops.leave()
        self._debugger.coordinator = StopCoordinator()
        seconds = 0 if failed else _LAST_WAIT_SECONDS
        context.gaps.attempt(Replicas.part, self.replicas.finish, seconds)
        context.findings.flush()
        mirror, self._mirror = self._mirror, None
        if mirror:
            mirror.finish(context.optimizers.steps_done, failed=failed)
        group.leave()

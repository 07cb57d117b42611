"""Lets a rank replay a model whose weights or collectives span other ranks.

The first rank that needs the others opens a session, by a key in the store. A session is a series
of rounds. In each, every rank posts what it needs: a block's shards, a collective, or nothing.
Shards are sent at once. A collective is made once all of its ranks have posted it, and an idle one
among them starts the same replay to get there. The session ends on a round with no request.

A rank takes part on its training thread if that is in the probe's hands. Otherwise a helper thread
does, which can only send shards. So a rank that is blocked in a collective still serves its own.
"""

import contextlib
import functools
import mmap
import threading
import time
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..core.log import Json
from ..core.sharding import Block, ShardedWeight
from ..isolation.barrier import Refused
from ..observe.measure import unseen
from ..replay.blocks import Receiver, sharding_of
from ..replay.peers import GAVE_WAY, TALKS, Job
from ..step.context import Context
from .channel import Channel, has_room_for_sockets
from .groups import STOP_SHARE, WorldGroup

JOINT_REPLAYS = "replaying with the other ranks"

_KEY = "joint-replay"
_PATIENCE_SECONDS = 10.0  # for a rank's training thread to take over from its helper
_PAUSE_SECONDS = 0.005  # between rounds in which nothing can be done
# Of the job's shortest collective timeout: for one message, and for all of a step's replays.
_ROUND_SHARE, _STEP_SHARE = 1 / 8, 1 / 2
_LATE = "that would have come too near to the job's collective timeout"


class JointReplays:
    def __init__(self, group: WorldGroup, context: Context) -> None:
        self._group = group
        self._context = context
        # Names the last update that the weights have had. None while they are being written.
        self.version: str | None = ""
        self.partners: set[int] = set()  # ranks linked to this one by a replay's collectives
        self._lock = threading.Lock()  # held by the thread that makes the rounds
        self._is_taken = False  # by the training thread, which holds the lock or waits for it
        self._helper: threading.Thread | None = None
        self._is_leaving = False
        self._number = 0  # of the last session that this rank joined or missed
        self._channel: Channel | None = None
        self._deadline = 0.0
        # When the training thread last ran the script. Since then it may have been blocked in a
        # collective, or have held up the job with replays.
        self.running_at = time.monotonic()
        self.is_stopped = False
        self._job: Job | None = None  # the replay that this rank is in
        self._blocks: list[Block] = []  # as that replay found them, before it changed the layers
        self._served: list[Block] = []  # the same for a session in which this rank has no replay
        self._done: dict[str, bool] = {}  # this session's replays, and whether each met NaN or Inf

    # The methods of `ReplayPeers`

    @contextlib.contextmanager
    def replaying(self, job: Job, blocks: list[Block]) -> Iterator[None]:
        self._job, self._blocks = job, blocks
        try:
            yield
        finally:
            self._job, self._blocks = None, []
            if self._is_taken:
                self._done[job.to_text()] = False

    def fetch(self, block: Block, weights: list[ShardedWeight], receive: Receiver) -> None:
        key, numbers = _key_of(block, self._blocks), {it: at for at, it in enumerate(block.weights)}
        request = {"block": key, "weights": [numbers[it] for it in weights], "ranks": block.holders}
        with self._session() as channel:
            posts = self._round(request)
            lacking = None
            for position, rank in enumerate(block.holders):
                if rank == self._group.rank:
                    continue
                if not channel.receive(rank, torch.bool).item():
                    lacking = rank
                    continue
                for weight in weights:
                    receive(
                        weight, position, functools.partial(channel.receive, rank, weight.dtype)
                    )
            channel.flush()
        if lacking is not None:
            if posts[lacking]["version"] != self.version:
                raise Refused(f"rank {lacking} has already made the update")
            raise Refused(f"rank {lacking} could not send this step's weights")

    def exchange(self, name: str, ranks: list[int], outgoing: list[Tensor]) -> list[Tensor]:
        if self._job is None or self._job.call is None:
            raise Refused(TALKS)
        request, me = (
            {"collective": name, "ranks": ranks, "job": self._job.to_text()},
            self._group.rank,
        )
        with self._session() as channel:
            reason = self._await_partners(request)
            if reason is None:
                pairs = list(zip(ranks, outgoing, strict=True))
                for rank, tensor in pairs:
                    if rank != me:
                        channel.send(rank, tensor)
                parts = [
                    it if rank == me else channel.receive(rank, it.dtype) for rank, it in pairs
                ]
                channel.flush()
                return parts
        raise Refused(reason)

    def finish(self, job: Job) -> bool:
        posts = self._idle() if self._is_taken else []
        return any(post["done"].get(job.to_text()) for post in posts)

    # Serving other ranks

    @property
    def is_open(self) -> bool:
        return self._channel is not None

    def serve(self) -> bool:
        """Takes part in another rank's session on the training thread, if one has been opened."""
        if self._is_taken or threading.current_thread() is self._helper:
            return False
        if self._job or not (self.is_open or self._is_called()):
            return False
        self._take()
        self._idle()
        return True

    def poll(self) -> None:
        is_helping = self._helper is not None and self._helper.is_alive()
        if not (self._is_taken or is_helping) and self._is_called():
            work = (JOINT_REPLAYS, self._help)
            self._helper = threading.Thread(
                target=self._context.gaps.attempt, args=work, name="ulpscope shards", daemon=True
            )
            # Without these, a stop in debugpy would suspend this thread too.
            vars(self._helper).update(pydev_do_not_trace=True, is_pydev_daemon_thread=True)
            self._helper.start()

    def leave(self) -> None:
        self._is_leaving = True
        if self._helper:
            self._helper.join(_PATIENCE_SECONDS)

    def _help(self) -> None:
        with self._lock, contextlib.suppress(Refused):
            if not self._is_taken and self._is_called():
                self._join()
            while self.is_open and not self._is_taken:
                with self._closed_on_error() as channel:
                    if self._is_leaving:
                        raise Refused("the job is ending")
                    posts = self._round({"done": {}, "is_helper": True})
                    channel.flush()
                if _are_idle(posts):
                    self._close()

    def _idle(self) -> list[Json]:
        """Makes rounds until the session ends, and follows the replays that need this rank."""
        try:
            if not self.is_open and self._is_called():
                self._join()
            while self.is_open:
                with self._closed_on_error() as channel:
                    posts = self._round({"done": self._done})
                    channel.flush()
                if _are_idle(posts):
                    return posts
                if job := min(self._jobs_needing_this_rank(posts), default=None):
                    self._done[job] = self._context.replayer.follow(Job.from_text(job))
        except Refused:
            pass  # The rank that asked says why.
        finally:
            self._close()
            self._is_taken = False
            self._lock.release()
        return []

    def _jobs_needing_this_rank(self, posts: list[Json]) -> Iterator[str]:
        for post in posts:
            is_needed = "collective" in post and self._group.rank in post["ranks"]
            if is_needed and post["version"] == self.version and post["job"] not in self._done:
                yield post["job"]

    # Sessions

    def _is_called(self) -> bool:
        return not self._is_leaving and (self._group.store.get(_KEY) or 0) > self._number

    def _take(self) -> None:
        """Takes the rounds over from the helper thread, which stops after its current one."""
        if not self._is_taken:
            self._is_taken = True
            self._lock.acquire()

    @contextlib.contextmanager
    def _session(self) -> Iterator[Channel]:
        self._take()
        if not self.is_open:
            self._join()
        with self._closed_on_error() as channel:
            yield channel

    def _join(self) -> None:
        """Joins the session that another rank has opened, or else opens the next."""
        group, store = self._group, self._group.store
        if group.watched() < group.size:
            raise Refused("that takes every rank, and some run without the probe")
        self._number = number = max(store.get(_KEY) or 0, self._number + 1)
        store.put(_KEY, number)
        missed, absent = f"{_KEY}-missed", "that takes every rank, and one did not come"

        def is_missed() -> bool:
            return bool(store.get(missed) == number)

        def refusal(reason: str) -> Refused:
            store.put(missed, number)
            return Refused(reason)

        timeout, share = group.timeout(), STOP_SHARE if self.is_stopped else _STEP_SHARE
        self._deadline = self.running_at + timeout * share
        if time.monotonic() > self._deadline:
            raise refusal(_LATE)
        if not has_room_for_sockets(group.size):
            raise refusal("that takes a socket for each rank, and `ulimit -n` is too low")
        if is_missed() or not group.wait_at(f"{_KEY}-{number}", unless=is_missed):
            raise refusal(absent)
        try:
            name, seconds = f"{group.id}/{_KEY}/{number}", timeout * _ROUND_SHARE
            # A round that has begun in time gets a little longer.
            self._channel = Channel(name, group, seconds, self._deadline + seconds / 2)
        except RuntimeError:  # A rank had stopped waiting just as the last one came.
            raise Refused(absent) from None

    @contextlib.contextmanager
    def _closed_on_error(self) -> Iterator[Channel]:
        """Ends the session on any error, since messages may have been left half sent."""
        assert self._channel is not None
        try:
            with unseen():
                yield self._channel
        except BaseException as error:
            self._close()
            if isinstance(error, RuntimeError) and "gloo" in str(error).lower():
                silent = "another rank stopped answering during the replay"
                raise Refused(_LATE if time.monotonic() > self._deadline else silent) from None
            raise

    def _close(self) -> None:
        channel, self._channel, self._done = self._channel, None, {}
        if channel:
            channel.close()
        self._served = []

    # Rounds

    def _round(self, request: Json) -> list[Json]:
        """Posts a request, starts to send the shards that others want, and returns all posts."""
        assert self._channel is not None
        is_late = time.monotonic() > self._deadline
        posts: list[Json] = self._channel.share(
            {**request, "version": self.version, "late": is_late}
        )
        if any(post["late"] for post in posts):
            raise Refused(_LATE)
        me, copies = self._group.rank, {}
        for rank, post in enumerate(posts):
            if "block" in post and rank != me and me in post["ranks"]:
                key = post["block"], tuple(post["weights"]), post["version"]
                if key not in copies:
                    copies[key] = self._copy_shards(*key)
                shards = copies[key]
                for tensor in (torch.tensor([shards is not None], device="cpu"), *(shards or ())):
                    self._channel.send(rank, tensor)
        self._link_partners(posts)
        return posts

    def _copy_shards(
        self, key: str, numbers: tuple[int, ...], version: str | None
    ) -> list[Tensor] | None:
        """Returns these shards of a block on the host, if they are still those of that version."""
        blocks = self._served = (
            self._blocks or self._served or sharding_of(self._context.models).blocks
        )
        block = next(iter(blocks[int(key.partition("/")[0]) :]), None)
        if block is None or _key_of(block, blocks) != key:
            return None
        if version is None or version != self.version:
            return None
        is_helper = threading.current_thread() is self._helper
        if is_helper and self._context.has_cuda_graphs:  # A copy would spoil a capture under way.
            return None
        weights = [block.weights[at] for at in numbers]
        with _side_stream(block.device, is_helper):
            # Only a helper needs copies, since the training thread may go on to an update.
            to_host = _mapped_copy if is_helper else lambda shard, dtype: shard.to("cpu", dtype)
            shards = [to_host(it.shard.detach(), it.dtype) for it in weights]
        return shards if version == self.version else None

    def _await_partners(self, request: Json) -> str | None:
        """Makes rounds until all ranks of a collective have posted it. Returns why not, if so."""
        assert self._channel is not None
        job, stalled_at = request["job"], time.monotonic()
        patience = min(_PATIENCE_SECONDS, self._group.timeout() * _ROUND_SHARE)
        while True:
            posts = self._round(request)
            self._channel.flush()
            own = posts[self._group.rank]
            absent = {rank: posts[rank] for rank in request["ranks"] if posts[rank] != own}
            if not absent:
                return None
            for rank, post in absent.items():
                if post["version"] != own["version"]:
                    return f"rank {rank} has gone on to another step"
                if job in post.get("done", ()):
                    return f"the replay on rank {rank} ended before the {request['collective']}"
                if post.get("job", job) < job:
                    return GAVE_WAY
                if (post.get("job"), post.get("ranks")) == (job, request["ranks"]):
                    return f"the replay on rank {rank} made another collective"
            if _is_progress(posts):
                stalled_at = time.monotonic()
            elif time.monotonic() - stalled_at > patience:
                return f"it needs rank {min(absent)}, which is busy with the step"
            elif any(post.get("is_helper") for post in absent.values()):
                time.sleep(_PAUSE_SECONDS)

    def _link_partners(self, posts: list[Json]) -> None:
        for post in posts:
            ranks = post["ranks"] if "collective" in post else ()
            if self._group.rank in ranks or not self.partners.isdisjoint(ranks):
                self.partners.update(ranks)


def _are_idle(posts: list[Json]) -> bool:
    return all("done" in post for post in posts)


def _is_progress(posts: list[Json]) -> bool:
    """Whether any rank's request is met in this round."""
    requests = (post for post in posts if "done" not in post)
    return any("block" in it or all(posts[rank] == it for rank in it["ranks"]) for it in requests)


def _key_of(block: Block, blocks: list[Block]) -> str:
    layout = [(tuple(it.shape), it.dtype, it.lengths, it.owners[0][1]) for it in block.weights]
    return f"{blocks.index(block)}/{zlib.crc32(repr(layout).encode())}"


def _mapped_copy(shard: Tensor, dtype: torch.dtype) -> Tensor:
    """Copies to pages of its own, since glibc keeps what a thread has freed even through a trim."""
    if not shard.numel():
        return shard.to("cpu", dtype)
    pages = mmap.mmap(-1, shard.numel() * dtype.itemsize, access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=torch.uint8).view(dtype).view(shard.shape).copy_(shard)


def _side_stream(device: torch.device, is_wanted: bool) -> Any:
    """The training stream of a rank that is blocked in a collective would run no copy."""
    if device.type == "cpu" or not is_wanted:
        return contextlib.nullcontext()
    backend = torch.get_device_module(device)
    backend.set_device(device)  # A new thread starts on device 0, and would make a context there.
    return backend.stream(_own_stream(device))


@functools.cache
def _own_stream(device: torch.device) -> Any:
    """torch hands out 32 streams in turn, so one for each block would soon be NCCL's own."""
    return torch.get_device_module(device).Stream(device)

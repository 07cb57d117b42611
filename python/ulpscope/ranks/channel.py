"""Sends messages between ranks, over a gloo group that exists only for a joint replay.

No training group is used, and every wait is bounded, so a rank that does not come costs time and
nothing else. Gloo ends the process if sizes differ, so each message starts with a header of fixed
size. That holds the message's own size, and the message too if it is short.
"""

import contextlib
import datetime
import json
import os
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..replay.spill import bytes_of
from .groups import WorldGroup, default_store

_SIZE_BYTES, _SHORT_BYTES = 8, 1016  # the two parts of a header
_SPARE_FILES = 64
_CONNECT_SECONDS = 10.0  # All ranks have just met at a barrier.


def has_room_for_sockets(count: int) -> bool:
    """Whether the process can open that many more files, and leave some for the job."""
    try:
        limit, used = os.sysconf("SC_OPEN_MAX"), len(os.listdir("/dev/fd"))
    except (AttributeError, ValueError, OSError):
        return True
    return limit < 0 or used + count + _SPARE_FILES <= limit


@contextlib.contextmanager
def _starting_batch_threads() -> Iterator[None]:
    """Gives threads that start in this block Linux's policy of not preempting others as they wake.

    Otherwise gloo's thread may take the core from a sender, and spin on the lock that it holds.
    """
    system: Any = os
    with contextlib.ExitStack() as undo:
        with contextlib.suppress(AttributeError, OSError):
            if system.sched_getscheduler(0) == system.SCHED_OTHER:
                priority = system.sched_param(0)
                system.sched_setscheduler(0, system.SCHED_BATCH, priority)
                undo.callback(system.sched_setscheduler, 0, system.SCHED_OTHER, priority)
        yield


class Channel:
    """Every method raises RuntimeError if a rank is late or gone. The channel is then useless."""

    def __init__(self, name: str, world: WorldGroup, seconds: float, deadline: float) -> None:
        """No wait is longer than `seconds`, or lasts past `deadline`, which is a monotonic time."""
        distributed: Any = torch.distributed
        rank, size, gloo = world.rank, world.size, distributed.ProcessGroupGloo
        self._rank, self._size = rank, size
        self._seconds, self._deadline = seconds, deadline
        connecting = datetime.timedelta(seconds=min(seconds, _CONNECT_SECONDS + size / 10))
        store = distributed.PrefixStore(name, default_store())
        with _starting_batch_threads():
            if world.is_one_host:  # Nothing then listens on an address that other hosts can reach.
                options = gloo._Options()
                options._devices = [gloo.create_device(hostname="127.0.0.1")]
                options._timeout = connecting
                self._group = gloo(store, rank, size, options)
            else:
                self._group = gloo(store, rank, size, connecting)
        self._sending: list[Any] = []

    def close(self) -> None:
        """Closes the connections now, so that no rank waits out its timeout for this one."""
        self._sending.clear()
        self._group = None

    def send(self, rank: int, tensor: Tensor) -> None:
        """Starts to send a tensor's bytes. The tensor must not change before `flush`."""
        data = tensor.cpu().resolve_conj().resolve_neg().contiguous()
        size, header = data.nbytes, bytearray(_SIZE_BYTES + _SHORT_BYTES)
        header[:_SIZE_BYTES] = size.to_bytes(_SIZE_BYTES, "little")
        parts = [torch.frombuffer(header, dtype=torch.uint8)]
        if size > _SHORT_BYTES:
            parts.append(bytes_of(data))
        elif size:
            parts[0][_SIZE_BYTES : _SIZE_BYTES + size].copy_(bytes_of(data))
        self._sending += [self._group.send([part], rank, 0) for part in parts]

    def receive(self, rank: int, dtype: torch.dtype, into: Tensor | None = None) -> Tensor:
        """Returns a flat tensor, or `into` if the bytes could go straight there."""
        header = bytearray(_SIZE_BYTES + _SHORT_BYTES)
        data = self._fill(torch.frombuffer(header, dtype=torch.uint8), rank)
        size = int.from_bytes(header[:_SIZE_BYTES], "little")
        if not size:
            return torch.empty(0, dtype=dtype, device="cpu")
        if size <= _SHORT_BYTES:
            return data[_SIZE_BYTES : _SIZE_BYTES + size].clone().view(dtype)
        is_host = into is not None and into.is_cpu and into.is_contiguous()
        if into is not None and is_host and (into.dtype, into.nbytes) == (dtype, size):
            self._fill(bytes_of(into), rank)
            return into
        return self._fill(torch.empty(size, dtype=torch.uint8, device="cpu"), rank).view(dtype)

    def flush(self) -> None:
        while self._sending:
            self._sending.pop(0).wait(self._timeout())

    def share(self, value: Any) -> list[Any]:
        """Returns every rank's value. They go by way of rank 0, which sends equal ones once."""
        if self._rank:
            self._send_json([0], value)
            distinct, indices = self._receive_json(0)
        else:
            values = [value, *map(self._receive_json, range(1, self._size))]
            seen: dict[str, int] = {}
            indices = [seen.setdefault(json.dumps(it), len(seen)) for it in values]
            distinct = list(map(json.loads, seen))
            self._send_json(list(range(1, self._size)), [distinct, indices])
        self.flush()
        return [distinct[index] for index in indices]

    def _send_json(self, ranks: list[int], value: Any) -> None:
        data = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        for rank in ranks:
            self.send(rank, data)

    def _receive_json(self, rank: int) -> Any:
        return json.loads(bytes(self.receive(rank, torch.uint8).tolist()))

    def _fill(self, tensor: Tensor, rank: int) -> Tensor:
        self._group.recv([tensor], rank, 0).wait(self._timeout())
        return tensor

    def _timeout(self) -> datetime.timedelta:
        left = min(self._seconds, self._deadline - time.monotonic())
        return datetime.timedelta(seconds=max(left, 0.001))  # To gloo, zero means its default.

"""Lets an editor reach every rank of a job through one rank's address.

`/ranks` lists the other processes in the run folder. `/<process>` is proxied to that process's
socket if it is on this machine, and is otherwise served from its record.
"""

from __future__ import annotations

import asyncio
import contextlib
import importlib.util
import json
import logging
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..core.log import Json
from .folder import ENDPOINT_SUFFIX, RECORD_SUFFIX
from .refusal import Refusal
from .rpc import PROTOCOL_VERSION, notice, refusal_of, reply

if TYPE_CHECKING or not importlib.util.find_spec("ulpscope._vendor"):
    from websockets.asyncio.client import connect
    from websockets.asyncio.server import ServerConnection
    from websockets.exceptions import WebSocketException
else:
    from .._vendor.websockets.asyncio.client import connect
    from .._vendor.websockets.exceptions import WebSocketException

# Outside the logging tree: at DEBUG, websockets would log the token with the handshake.
SILENT = logging.Logger("ulpscope", logging.CRITICAL + 1)

_PROCESS = re.compile(r"rank\d+-[0-9a-f]+")
_LOOPBACK_URL = re.compile(r"ws://127\.0\.0\.1:\d+")
_POLL_SECONDS = 0.25
_BATCH_BYTES = 1 << 20
_ELSEWHERE = (
    "That rank is on another host or has ended, so only its events can be had here. To see its "
    "tensors, attach to its own address."
)


async def relay(editor: ServerConnection, folder: Path, own: str) -> bool:
    """Serves the connection until it closes. Returns False at once if it is for this process."""
    process = (editor.request.path if editor.request else "").rpartition("/")[2]
    if process == own or not (process == "ranks" or _PROCESS.fullmatch(process)):
        return False
    with contextlib.suppress(WebSocketException, OSError):
        if process == "ranks":
            request = _parse(await editor.recv())
            await editor.send(reply(request.get("id"), ranks=_others(folder, own)))
        elif not await _proxy(editor, folder, process):
            await _serve_record(editor, folder, process)
    return True


def _others(folder: Path, own: str) -> list[Json]:
    names = sorted(
        path.name.removesuffix(RECORD_SUFFIX) for path in folder.glob(f"*{RECORD_SUFFIX}")
    )
    return [
        {"process": name, "isLive": (folder / f"{name}{ENDPOINT_SUFFIX}").exists()}
        for name in names
        if name != own and _PROCESS.fullmatch(name)
    ]


async def _proxy(editor: ServerConnection, folder: Path, process: str) -> bool:
    """Forwards messages both ways. Returns False unless the process listens on this machine."""
    try:
        endpoint = json.loads((folder / f"{process}{ENDPOINT_SUFFIX}").read_bytes())
        if endpoint["host"] != socket.gethostname() or not _LOOPBACK_URL.fullmatch(endpoint["url"]):
            return False
    except (OSError, ValueError, KeyError, TypeError):
        return False
    try:
        rank = await connect(
            endpoint["url"],
            additional_headers={"Authorization": f"Bearer {endpoint.get('token')}"},
            proxy=None,
            compression=None,
            max_size=None,
            logger=SILENT,
        )
    except (WebSocketException, OSError, asyncio.TimeoutError):
        return False  # it was killed, and left its endpoint file behind

    async def forward(source: Any, target: Any) -> None:
        async for message in source:
            await target.send(message)

    async with rank:
        await _until_either_ends(forward(editor, rank), forward(rank, editor))
    return True


async def _serve_record(editor: ServerConnection, folder: Path, process: str) -> None:
    path = folder / f"{process}{RECORD_SUFFIX}"
    subscribed: asyncio.Future[int] = asyncio.get_running_loop().create_future()

    async def answer() -> None:
        async for message in editor:
            request = _parse(message)
            number, method, params = map(request.get, ("id", "method", "params"))
            if method == "hello":
                await editor.send(reply(number, protocol=PROTOCOL_VERSION, process=process))
            elif method == "subscribe" and not subscribed.done():
                await editor.send(reply(number, next=_next_seq(path)))
                start = params.get("from") if isinstance(params, dict) else 0
                subscribed.set_result(start if isinstance(start, int) else 0)
            elif method in ("setBreakpoints", "ready", "pause", "continue"):
                await editor.send(reply(number))  # it joins the stops of the attached ranks
            else:
                await editor.send(refusal_of(number, Refusal("other-host", _ELSEWHERE)))

    async def stream() -> None:
        start = await subscribed
        for events in _follow(path):
            if wanted := [event for event in events if event["seq"] >= start]:
                start = wanted[-1]["seq"] + 1
                await editor.send(notice("events", events=wanted))
            if events and events[-1].get("type") == "end":
                await asyncio.sleep(4 * _POLL_SECONDS)  # for the requests that follow subscribing
                return
            # Yield between batches too, so that this rank's own editors are not kept waiting.
            await asyncio.sleep(0 if events else _POLL_SECONDS)

    if path.exists():
        await _until_either_ends(answer(), stream())


def _follow(path: Path) -> Iterator[list[Json]]:
    """Yields a record's new events in batches, forever. A batch is empty if there are none."""
    first_line, position = b"", 0
    while True:
        with open(path, "rb") as file:
            if first_line != (first_line := file.readline()):  # It was thinned, so start again.
                position = 0
            file.seek(position)
            lines = [line for line in file.readlines(_BATCH_BYTES) if line.endswith(b"\n")]
        position += sum(map(len, lines))
        yield _events(lines)


def _next_seq(path: Path) -> int:
    with open(path, "rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - _BATCH_BYTES, 0))
        events = _events([line for line in file if line.endswith(b"\n")])
    return int(events[-1]["seq"]) + 1 if events else 0


def _events(lines: list[bytes]) -> list[Json]:
    return [event for event in map(_parse, lines) if isinstance(event.get("seq"), int)]


def _parse(text: str | bytes) -> Json:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(text), dict):
            return parsed
    return {}


async def _until_either_ends(*work: Any) -> None:
    tasks = [asyncio.create_task(each) for each in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

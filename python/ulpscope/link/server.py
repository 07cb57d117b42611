"""The WebSocket server, on a thread of its own so that no editor can slow the trainer."""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import importlib.util
import secrets
import socket
import ssl
import threading
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING

from ..core.console import say
from .debugger import Debugger
from .events import EventLog
from .listen import Listen
from .relay import SILENT, relay
from .rpc import Connection

# The probe inside the extension carries its own websockets.
if TYPE_CHECKING or not importlib.util.find_spec("ulpscope._vendor"):
    from websockets.asyncio.server import ServerConnection, serve
    from websockets.exceptions import ConnectionClosed
    from websockets.http11 import Request, Response
else:
    from .._vendor.websockets.asyncio.server import serve
    from .._vendor.websockets.exceptions import ConnectionClosed

_MAX_MESSAGE_BYTES = 64 << 10
_PING_SECONDS = 10  # an editor that froze is dropped within twice this
_SHUTDOWN_SECONDS = 2  # at exit, for the last events to reach the editors


class Server:
    def __init__(
        self, log: EventLog, debugger: Debugger, process: str, listen: Listen | None = None
    ) -> None:
        self._log = log
        self._debugger = debugger
        self._process = process
        self.folder: Path | None = None  # if set, the other ranks in this folder are relayed
        self._connections: set[Connection] = set()
        self._relays = 0
        loopback = socket.create_server(("127.0.0.1", 0))
        self._sockets: dict[socket.socket, ssl.SSLContext | None] = {loopback: None}
        self.url = f"ws://127.0.0.1:{loopback.getsockname()[1]}"
        self.token = secrets.token_urlsafe(32)
        self.remote_url = self._open_remote(listen) if listen else None
        # Not asyncio.run, which would tie us to an event loop policy that the script may set.
        self._loop = asyncio.SelectorEventLoop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="ulpscope", daemon=True)
        # Otherwise a stop in debugpy would suspend this thread too.
        vars(self._thread).update(pydev_do_not_trace=True, is_pydev_daemon_thread=True)
        self._thread.start()

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(_SHUTDOWN_SECONDS)
        if not self._thread.is_alive():
            self._loop.close()

    def _open_remote(self, listen: Listen) -> str | None:
        try:
            tls, fingerprint = listen.tls(), listen.fingerprint()
            remote, url = listen.bind()
        except (OSError, ValueError) as error:
            say(f"Cannot listen on {listen.address}: {error}. Editors on this host can attach.")
            return None
        self._sockets[remote] = tls
        self.token += f".{fingerprint}" if fingerprint else ""
        exposed = "" if tls else " Without --tls-cert, the token and tensors travel unencrypted."
        say(f"Listening at {url}. The token is in the run's endpoint file.{exposed}")
        return url

    def _run(self) -> None:
        self._loop.run_until_complete(self._serve())

    async def _serve(self) -> None:
        async with contextlib.AsyncExitStack() as servers:
            for bound, tls in self._sockets.items():
                server = serve(
                    self._handle,
                    sock=bound,
                    ssl=tls,
                    process_request=self._authorize,
                    max_size=_MAX_MESSAGE_BYTES,
                    compression=None,
                    ping_interval=_PING_SECONDS,
                    ping_timeout=_PING_SECONDS,
                    close_timeout=1,
                    server_header="ulpscope",
                    logger=SILENT,
                )
                await servers.enter_async_context(server)
            await self._closing.wait()
            await asyncio.gather(*(connection.drain() for connection in self._connections))
            # Wait for relayed ranks, which end a moment later and would otherwise look lost.
            until = self._loop.time() + _SHUTDOWN_SECONDS * 0.75
            while self._relays and self._loop.time() < until:
                await asyncio.sleep(0.05)

    def _authorize(self, peer: ServerConnection, request: Request) -> Response | None:
        if "Origin" in request.headers:
            return peer.respond(HTTPStatus.FORBIDDEN, "Web pages may not attach to a trainer.\n")
        offered = "".join(request.headers.get_all("Authorization")).encode(errors="replace")
        if not hmac.compare_digest(offered, f"Bearer {self.token}".encode()):
            advice = "Wrong or missing token. It is in the .endpoint.json file in the run folder.\n"
            return peer.respond(HTTPStatus.UNAUTHORIZED, advice)
        return None

    async def _handle(self, peer: ServerConnection) -> None:
        self._relays += 1
        try:
            if self.folder and await relay(peer, self.folder, self._process):
                return
        finally:
            self._relays -= 1
        connection = Connection(peer.send, self._log, self._debugger, self._process)
        self._connections.add(connection)
        try:
            with contextlib.suppress(ConnectionClosed):
                async for message in peer:
                    await connection.receive(message)
        finally:
            self._connections.discard(connection)
            connection.close()

"""JSON-RPC for one connection. docs/protocol.md is the contract."""

import asyncio
import json
import signal
import struct
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from ..core.log import Json
from ..core.redact import redact, redact_fields
from .breakpoints import specs_in
from .debugger import Debugger, Query
from .events import EventLog, encode
from .refusal import Refusal

PROTOCOL_VERSION = 1

_FRAME_BYTES = 1 << 20
_BATCH_SECONDS = 0.05  # events are gathered this long, so a fast trainer rarely yields the GIL
_PROGRESS_SECONDS = 0.25
_MAX_TASKS = 64
_MAX_GRACE_SECONDS = 60
_MAX_RANGE_BYTES = 8 << 20

# The training thread answers these, and only at a stop.
_QUERIES: dict[str, dict[str, type]] = {
    "stop": {},
    "calls": {"root": int},
    "locals": {"at": dict},
    "evaluate": {"expression": dict, "at": dict},
    "tensor": {"expression": dict, "at": dict, "name": str},
    "source": {"file": str},
    "whatIf": {"dtype": str},
    "profileStop": {},
    "act": {"action": str},
    "reproduction": {"at": dict, "withBatch": bool},
}
# It answers these at a stop, or else at its next update.
_TRIALS: dict[str, dict[str, type]] = {
    "fp8Effects": {"recipe": str, "from": int},
    "fp8Choice": {"recipe": str, "order": list, "errors": list},
}
_PARAMETERS: dict[str, dict[str, type]] = {
    **_QUERIES,
    **_TRIALS,
    "hello": {"protocol": int},
    "subscribe": {"from": int},
    "setBreakpoints": {"breakpoints": list},
    "ready": {},
    "pause": {},
    "continue": {},
    "step": {},
    "leave": {},
    "profile": {},
    "cancelProfile": {},
    "cancel": {"interrupt": bool},
    "tensors": {"model": str, "module": str},
    "state": {},
    "stateBytes": {"tensor": str, "offset": int, "length": int},
}
_RPC_CODES = {
    "parse-error": -32700,
    "invalid-request": -32600,
    "unknown-method": -32601,
    "invalid-params": -32602,
}
_OTHER_RPC_CODE = -32000


class Connection:
    def __init__(
        self,
        send: Callable[[str | bytes], Awaitable[None]],
        log: EventLog,
        debugger: Debugger,
        process: str,
    ) -> None:
        self._send = send
        self._log = log
        self._debugger = debugger
        self._process = process
        self._has_hello = False
        self._grace = 0.0
        self._cursor: int | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    async def receive(self, message: str | bytes) -> None:
        request_id = None
        try:
            request = _parse(message)
            request_id = request["id"]
            await self._answer(request_id, request["method"], request.get("params") or {})
        except Refusal as refusal:
            await self._send(refusal_of(request_id, refusal))

    async def drain(self) -> None:
        """Returns once this editor has been sent every event so far."""
        while self._cursor is not None and self._cursor < self._log.next:
            await asyncio.sleep(_BATCH_SECONDS / 2)

    def close(self) -> None:
        self._cursor = None
        for task in self._tasks:
            task.cancel()
        self._debugger.disconnect(self, self._grace)

    async def _answer(self, request_id: int, method: str, params: Json) -> None:
        _check(method, params)
        if method == "hello":
            _check_version(params["protocol"])
            self._has_hello = True
            await self._send(reply(request_id, protocol=PROTOCOL_VERSION, process=self._process))
        elif not self._has_hello:
            raise Refusal("hello-first", "Send hello, with the protocol version, first.")
        elif method == "subscribe":
            if self._cursor is not None:
                raise Refusal("already-subscribed", "This connection has subscribed already.")
            self._cursor = max(params["from"], 0)
            await self._send(reply(request_id, next=self._log.next))
            self._start(self._stream_events())
        elif method in ("tensors", "state", "stateBytes", *_QUERIES, *_TRIALS):
            if len(self._tasks) >= _MAX_TASKS:
                raise Refusal("busy", "Too many requests are waiting. Let some of them finish.")
            self._start(self._send_data(request_id, method, params))
        else:
            self._control(method, params)
            await self._send(reply(request_id))

    def _control(self, method: str, params: Json) -> None:
        if method == "setBreakpoints":
            session, grace = params.get("session", ""), params.get("graceSeconds", 0)
            if type(session) is not str or type(grace) not in (int, float) or not grace >= 0:
                raise Refusal("invalid-params", "session is text, and graceSeconds 0 or more.")
            self._debugger.set_breakpoints(self, specs_in(params), session)
            self._grace = min(grace, _MAX_GRACE_SECONDS)
        elif method == "step":
            self._debugger.step(self)
        elif method == "leave":
            self._debugger.disconnect(self)
        elif method == "cancel":
            self._log.emit("cancel")
            if params["interrupt"]:  # On Windows, no other process can send this one a Ctrl+C.
                signal.raise_signal(signal.SIGINT)
        elif method == "pause":
            self._debugger.pause(self)
        elif method == "profile":
            self._debugger.profiles.ask()
        elif method == "cancelProfile":
            self._debugger.profiles.cancel()
        elif method == "ready":
            self._debugger.ready()
        else:
            self._debugger.resume()

    async def _stream_events(self) -> None:
        statuses: list[Json] = []
        while self._cursor is not None:
            if statuses != (statuses := self._debugger.statuses(self)):
                await self._send(notice("bound", breakpoints=statuses))
            lines, stop = self._log.since(self._cursor)
            batch: list[str] = []
            size = 0
            for line in lines:
                batch.append(line)
                size += len(line)
                if size >= _FRAME_BYTES:
                    await self._notify(batch)
                    batch, size = [], 0
            if batch:
                await self._notify(batch)
            self._cursor = stop
            await asyncio.sleep(_BATCH_SECONDS)

    async def _send_data(self, request_id: int, method: str, params: Json) -> None:
        try:
            data, more = await self._ask_trainer(method, params)
        except Refusal as refusal:
            await self._send(refusal_of(request_id, refusal))
            return
        if data is None:
            await self._send(reply(request_id, **more))
            return
        for start in range(0, len(data), _FRAME_BYTES):
            await self._send(struct.pack("<I", request_id) + data[start : start + _FRAME_BYTES])
        await self._send(reply(request_id, bytes=len(data), **more))

    async def _ask_trainer(self, method: str, params: Json) -> tuple[bytes | None, Json]:
        if method in _QUERIES:
            found = await asyncio.wrap_future(self._debugger.ask(self, method, params))
            return (found, {}) if isinstance(found, bytes) else (None, found)
        if method in _TRIALS:
            return None, await self._try(Query(method, params))
        is_range = method == "stateBytes"
        if is_range and (params["offset"] < 0 or not 0 <= params["length"] <= _MAX_RANGE_BYTES):
            raise Refusal("invalid-params", f"A range is 0 to {_MAX_RANGE_BYTES} bytes long.")
        data, facts = await asyncio.wrap_future(self._debugger.request(Query(method, params)))
        return data, facts

    async def _try(self, request: Query) -> Json:
        """Waits for the answer, and reports the trainer's progress meanwhile."""
        self._debugger.request_trials(request)
        answer, reported = asyncio.wrap_future(request.answer), 0.0
        try:
            while not (await asyncio.wait([answer], timeout=_PROGRESS_SECONDS))[0]:
                if reported != (reported := request.progress):
                    await self._send(notice("progress", done=reported))
            return dict(answer.result())
        finally:
            request.is_cancelled = True
            answer.cancel()

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)

    def _forget(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()  # The editor left mid-send. asyncio would log an unread exception.

    async def _notify(self, lines: list[str]) -> None:
        events = ",".join(lines)
        await self._send(f'{{"jsonrpc":"2.0","method":"events","params":{{"events":[{events}]}}}}')


def notice(method: str, **params: Any) -> str:
    return encode({"jsonrpc": "2.0", "method": method, "params": params})


def reply(request_id: object, **result: Any) -> str:
    return encode({"jsonrpc": "2.0", "id": request_id, "result": redact_fields(result)})


def refusal_of(request_id: object, refusal: Refusal) -> str:
    code = _RPC_CODES.get(refusal.code, _OTHER_RPC_CODE)
    error = {"code": code, "message": redact(str(refusal)), "data": {"code": refusal.code}}
    return json.dumps({"jsonrpc": "2.0", "id": request_id, "error": error})


def _parse(message: str | bytes) -> Json:
    try:
        request = json.loads(message)
    except (ValueError, RecursionError):
        raise Refusal("parse-error", "The message is not JSON.") from None
    if not (
        isinstance(request, dict)
        and type(request.get("id")) is int
        and 0 <= request["id"] < 2**32
        and isinstance(request.get("method"), str)
    ):
        raise Refusal("invalid-request", "A request needs a method, and a whole number as its id.")
    return request


def _check(method: str, params: object) -> None:
    if method not in _PARAMETERS:
        raise Refusal("unknown-method", f"This probe has no method {method!r}. Update the probe.")
    for name, kind in _PARAMETERS[method].items():
        if not isinstance(params, dict) or type(params.get(name)) is not kind:
            raise Refusal("invalid-params", f"{method} needs {name}, of type {kind.__name__}.")


def _check_version(version: int) -> None:
    versions = f"The editor speaks protocol {version} and the probe protocol {PROTOCOL_VERSION}."
    if version < PROTOCOL_VERSION:
        raise Refusal("protocol-too-old", f"{versions} Update the Ulpscope extension.")
    if version > PROTOCOL_VERSION:
        raise Refusal("protocol-too-new", f"{versions} Update the trainer's ulpscope package.")

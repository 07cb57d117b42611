"""Posts errors and incidents to a webhook, from a thread of its own."""

import contextlib
import hashlib
import html
import os
import queue
import socket
import threading
import time
from collections.abc import Callable

from ..core.console import say
from ..core.identity import Identity
from ..core.log import Json
from ..link.folder import RunFolder
from ..link.webhook import post
from .notices import Notice, notice_of

_MAX_WAITING = 32
_MAX_NOTICES = 200  # from one process
_MAX_TEXT_CHARACTERS = 3000
_EXIT_SECONDS = 3.0
_IN_ORDER_SECONDS = 1.0  # of those, in which notices still go one after another
_REPEAT_SECONDS = 300  # before the job's processes post the same notice again


class Notifier:
    def __init__(
        self,
        url: str,
        folder: RunFolder,
        identity: Identity,
        script: str,
        parent: str | None,
        is_launcher: Callable[[], bool],
    ) -> None:
        self._url = url
        self._folder = folder
        self._identity = identity
        self._script = script
        self._parent = parent
        self._is_launcher = is_launcher
        self._seen: set[str] = set()
        self._warned: set[str] = set()
        # Unlike `Queue`, this may be used from a signal handler.
        self._waiting: queue.SimpleQueue[Notice | None] = queue.SimpleQueue()
        self._exiting = threading.Event()
        self._thread = self._start_thread()

    def hear(self, type: str, event: Json) -> None:
        """Queues the event's notice, if it has one. It never blocks."""
        notice = notice_of(type, event, is_launcher=self._is_launcher())
        if notice is None or notice.key in self._seen:
            return
        if len(self._seen) >= _MAX_NOTICES or self._waiting.qsize() >= _MAX_WAITING:
            self._warn("Some notifications were not sent, as there are too many. See the record.")
            return
        self._seen.add(notice.key)
        self._waiting.put(notice)

    def close(self) -> None:
        self._exiting.set()
        self._waiting.put(None)
        deadline = time.monotonic() + _EXIT_SECONDS
        self._thread.join(_IN_ORDER_SECONDS)
        threads = [self._thread]
        # Early releases of Python 3.12 start no thread at exit.
        with contextlib.suppress(RuntimeError):
            for _ in range(self._waiting.qsize() - 1):  # So one slow answer holds up no other.
                self._waiting.put(None)
                threads.append(self._start_thread())
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))
        if any(thread.is_alive() for thread in threads):
            self._warn(f"A notification may be lost: the server took over {_EXIT_SECONDS:g} s.")

    def _start_thread(self) -> threading.Thread:
        thread = threading.Thread(target=self._run, name="ulpscope notify", daemon=True)
        thread.start()
        return thread

    def _run(self) -> None:
        while notice := self._waiting.get():
            if notice.also_claims:
                self._claim(notice.also_claims)
            if not self._claim(notice.key):
                continue
            if problem := post(self._url, self._body(notice), self._exiting):
                self._warn(f"A notification was not sent ({problem}). Check the URL of --notify.")

    def _claim(self, key: str) -> bool:
        """Returns False if another process of the job has just taken on this notice."""
        job = self._parent or (self._folder.process if self._identity.world_size == 1 else "")
        name = hashlib.sha256(ascii((job, key)).encode()).hexdigest()[:16]
        marker = self._folder.path / "notified" / name
        try:
            marker.parent.mkdir(exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                if time.time() - marker.stat().st_mtime > _REPEAT_SECONDS:
                    marker.unlink()
            marker.touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def _body(self, notice: Notice) -> Json:
        rank, host, run = self._identity.rank, socket.gethostname(), str(self._folder.path)
        who = f", rank {rank}" if self._identity.world_size > 1 else ""
        text = notice.text[:_MAX_TEXT_CHARACTERS]
        text = f"Ulpscope: {os.path.basename(self._script)} on {host}{who}\n{text}\nRun: {run}"
        # Slack reads <, > and & as markup, such as <!channel>.
        fields = {"text": html.escape(text, quote=False), "run": run, "host": host, "rank": rank}
        return {**fields, **notice.details}

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            say(message)

"""The probe's life in one process: its files, its socket, and its hooks once torch is there."""

from __future__ import annotations

import atexit
import os
import platform
import socket
import sys
from typing import TYPE_CHECKING, Any, ClassVar

from .console import say
from .gaps import Gaps, describe
from .imports import when_imported
from .link.debugger import Debugger
from .link.events import RECORD_FORMAT, EventLog
from .link.folder import RunFolder
from .link.record import Record
from .options import Options
from .version import __version__

if TYPE_CHECKING:
    import torch

    from .hooks import Gate
    from .link.server import Server
    from .training import Training


class Session:
    _shared: ClassVar[Session | None] = None

    @classmethod
    def shared(cls, options: Options, script: str | None = None) -> Session:
        if cls._shared is None or cls._shared._pid != os.getpid():
            cls._shared = cls(options, script or os.path.abspath(sys.argv[0]))
        return cls._shared

    def __init__(self, options: Options, script: str) -> None:
        self._pid = os.getpid()
        self._options = options
        self._waits = options.wait
        self._ending: dict[str, Any] = {}
        self._training: Training | None = None
        self._gate: Gate | None = None

        self._rank, world_size = _rank_and_world_size()
        self._folder = RunFolder(options.dir, script, self._rank)
        self._log = EventLog(Record(self._folder))
        self._gaps = Gaps(self._log)
        self._debugger = Debugger(self._log)
        self._log.emit(
            "start",
            format=RECORD_FORMAT,
            process=self._folder.process,
            rank=self._rank,
            worldSize=world_size,
            host=socket.gethostname(),
            pid=self._pid,
            script=script,
            cwd=os.getcwd(),
            versions={"ulpscope": __version__, "python": platform.python_version()},
        )
        self._server = self._gaps.attempt("the editor's socket", self._listen)
        atexit.register(self._close)
        when_imported("torch", lambda _: self._gaps.attempt("everything", self._install))

        say(f"Recording this run in {self._folder.path}")

    def wait_if_asked(self) -> None:
        """Only once, and only for an editor that could come."""
        waits, self._waits = self._waits, False
        if waits and self._server:
            say("Waiting for an editor to attach.")
            self._debugger.hold("entry", step=0, frames=[])

    def watch(
        self, model: torch.nn.Module, optimizer: torch.optim.Optimizer | None, name: str | None
    ) -> None:
        if self._training:
            self._gaps.attempt("watch()", self._training.watch, model, optimizer, name)

    def script_ended(self, error: BaseException | None) -> None:
        if isinstance(error, SystemExit):
            code = error.code or 0
            self._ending = {"exitCode": code if isinstance(code, int) else 1}
        elif error is None:
            self._ending = {"exitCode": 0}
        else:
            interrupted = isinstance(error, KeyboardInterrupt)
            self._ending = {"exitCode": 130 if interrupted else 1, "error": describe(error)}

    def _listen(self) -> Server:
        from .link.server import Server

        server = Server(self._log, self._debugger, self._folder.process)
        self._folder.publish(server.url, server.token)
        return server

    def _install(self) -> None:
        from .hooks import Gate, install
        from .training import Training

        self._training = Training(self._log, self._gaps, self._debugger, self._options, self._rank)
        self._gate = Gate(self._gaps)
        install(self._training, self._gate)

    def _close(self) -> None:
        if os.getpid() != self._pid:  # a forked child inherits exit handlers
            return
        steps = 0
        if self._training and self._gate:
            failed = bool(self._ending.get("exitCode")) or hasattr(sys, "last_value")
            self._gate.run("the last check", self._training.finish, failed=failed)
            steps = self._training.steps_done
        if steps == 0 and not self._ending.get("exitCode"):
            self._gaps.report(
                "steps",
                "No optimizer step was seen, so no training was watched. If the script starts its "
                "own workers, call ulpscope.watch(model) in each, or use torchrun. If it compiles "
                "the optimizer's step, compile only the model.",
            )
        self._log.emit("end", steps=steps, **self._ending)
        self._debugger.close()
        if self._server:
            self._server.close()
        self._folder.withdraw()


def _rank_and_world_size() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(size)) if rank.isdecimal() and size.isdecimal() else (0, 1)

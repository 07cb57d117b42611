"""The probe's life in one process: its files, its socket, and its hooks once torch is there."""

from __future__ import annotations

import atexit
import os
import platform
import re
import socket
import sys
from typing import TYPE_CHECKING, ClassVar

from .console import say
from .gaps import EVERYTHING, NO_STEPS, STEPS, Gaps
from .imports import when_imported
from .incidents.dumps import Dumps
from .incidents.endings import Endings
from .incidents.monarch import MonarchHooks, actor_rank, is_controller
from .incidents.placement import Placement, boot, launch
from .incidents.progress import Progress
from .incidents.signals import Signals
from .incidents.watchdog import Watchdog
from .link.allowance import Allowance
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
    from .ranks.job import Job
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
        self._training: Training | None = None
        self._gate: Gate | None = None
        self._job: Job | None = None
        self.is_launcher = False  # its workers do the training

        self._rank, world_size = _rank_and_world_size(options.worker_index or 0)
        self._folder = RunFolder(options.dir, script, self._rank)
        self._record = Record(self._folder, Allowance.of(self._rank, world_size))
        self._log = EventLog(self._record)
        self._gaps = Gaps(self._log)
        self._debugger = Debugger(self._log)
        self._log.emit(
            "start",
            format=RECORD_FORMAT,
            process=self._folder.process,
            rank=self._rank,
            worldSize=world_size,
            host=socket.gethostname(),
            boot=boot(),
            pid=self._pid,
            parent=options.parent,
            launch=launch(script),
            script=script,
            cwd=os.getcwd(),
            versions={"ulpscope": __version__, "python": platform.python_version()},
        )
        self.placement = Placement(self._log, self._record.clock_offset)
        self._progress = Progress(self._log, self._record.pulse)
        self.endings = Endings(self._log, self._gaps, self._progress)
        is_first = self._rank == 0 and options.parent is None
        self._watchdog = Watchdog(self._log, self._gaps, self._progress, self._record, is_first)
        self._server = self._gaps.attempt("the editor's socket", self._listen)
        atexit.register(self.close)
        self._watch_for_failures()
        when_imported("torch", lambda _: self._gaps.attempt(EVERYTHING, self._install))

        if options.parent is None:
            say(f"Recording this run in {self._folder.path}")

    @property
    def folder(self) -> RunFolder:
        return self._folder

    def wait_if_asked(self) -> None:
        """Only once, and only for an editor that could come."""
        waits, self._waits = self._waits, False
        if waits and self._server:
            say("Waiting for an editor to attach.")
            self._debugger.hold("entry", step=0, frames=[], patience=self._options.entry_patience)

    def watch(
        self, model: torch.nn.Module, optimizer: torch.optim.Optimizer | None, name: str | None
    ) -> None:
        if self._training:
            self._gaps.attempt("watch()", self._training.watch, model, optimizer, name)

    def script_ended(self, error: BaseException | None) -> None:
        self.endings.script_ended(error)

    def _listen(self) -> Server:
        from .link.server import Server

        server = Server(self._log, self._debugger, self._folder.process, self._options.remote)
        server.folder = self._folder.path
        self._folder.publish(server.url, server.token, server.remote_url)
        return server

    def _install(self) -> None:
        version = str(sys.modules["torch"].__version__)
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < (2, 6):
            message = f"Nothing is watched: this is torch {version}, and the probe needs 2.6."
            self._gaps.turn_off(EVERYTHING, message)
            return

        from .hooks import Gate, install
        from .training import Training

        self._training = Training(self._log, self._gaps, self._debugger, self._options, self._rank)
        self._gate = Gate(self._gaps)
        install(self._training, self._gate)
        self._gaps.attempt(
            "saves, resumes and other ranks", self._follow, self._training, self._gate
        )

    def _follow(self, training: Training, gate: Gate) -> None:
        from .hooks.files import FileHooks
        from .hooks.state import StateHooks
        from .incidents.ledger import Ledger
        from .incidents.phases import Phases
        from .incidents.restores import Restores
        from .incidents.torchft import TorchftHooks
        from .ranks.job import Job
        from .ranks.layout import Layout
        from .ranks.restored import Restored
        from .ranks.saves import Saves

        log, folder, options, optimizers = (
            self._log,
            self._folder,
            self._options,
            training.optimizers,
        )
        layout, saves = (
            Layout(training.models, optimizers),
            Saves(folder.fingerprints, folder.process),
        )
        restored = Restored(
            layout, optimizers, training.findings, log, saves, options.checkpoint_dtype
        )
        restores = Restores(log, Ledger(folder.path), optimizers, self._progress)
        FileHooks(training, gate, self._progress, restores, restored).install()
        StateHooks(training, gate, restores, restored).install()
        self._job = Job(training, gate, log, self._debugger, folder, options, layout, restored)
        self._job.install()
        Phases(training, self._gaps, self._progress, restores).install()
        TorchftHooks(log, gate, self.placement, restores, self._job).install()

    def _watch_for_failures(self) -> None:
        attempt, dumps = self._gaps.attempt, Dumps()
        self._progress.beat()
        attempt("the watchdog", self._watchdog.start)
        attempt("noting crashes", dumps.install, self._record.pulse.descriptor)
        attempt("noting signals", Signals(self._log, self._gaps, self._progress, dumps).install)
        attempt("following Monarch", MonarchHooks(self._log, self._gaps).install)
        attempt("noting exits", self.endings.install, before_sudden_exit=self._end_record)

    def close(self) -> None:
        # A forked child inherits exit handlers, and a worker is closed before they run.
        if os.getpid() != self._pid or self.endings.is_over:
            return
        has_failed = self.endings.has_failed
        if self._training and self._gate:
            failed = has_failed or hasattr(sys, "last_value")
            self._gate.run("the last check", self._training.finish, failed=failed)
        if self._job:
            self._job.finish(failed=has_failed)
        has_stepped = self._training and self._training.optimizers.has_stepped
        is_explained = has_failed or self._gaps.has(EVERYTHING) or self._gaps.is_off(STEPS)
        if not (has_stepped or is_explained or self.is_launcher or is_controller()):
            self._gaps.report(
                NO_STEPS,
                "No optimizer step was seen, so no training was watched. If the script compiles "
                "the optimizer's step, compile only the model. If a shell or a cluster starts its "
                "workers, start each with python -m ulpscope.",
                unwatched=True,
            )
        self._end_record()
        self._debugger.close()
        if self._server:
            self._server.close()

    def _end_record(self) -> None:
        if self.endings.is_over:
            return
        self.endings.is_over = True
        self._watchdog.stop()
        self._record.thinner.stop()
        self._progress.finish()
        steps = self._training.steps_done if self._training else 0
        self._log.emit("end", steps=steps, **self.endings.fields)
        self._record.flush()
        if self._record.is_behind:  # or the run would be taken for a killed one
            self._progress.exit_code = self.endings.fields.get("exitCode", 0)
            self._progress.beat()
            self._record.pulse.flush()
        else:
            self._record.pulse.remove()
        self._folder.withdraw()


def _rank_and_world_size(otherwise: int) -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    rank, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and size.isdecimal():
        return int(rank), int(size)
    return actor_rank() or (otherwise, 1)

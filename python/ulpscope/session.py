"""Starts and closes the probe in one process: its files, its socket, and its hooks into torch."""

from __future__ import annotations

import atexit
import os
import platform
import re
import socket
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

from .core.clock import now
from .core.console import say
from .core.gaps import EVERYTHING, NO_STEPS, STEPS, Gaps
from .core.imports import when_imported
from .core.redact import KNOWN
from .incidents.dumps import Dumps
from .incidents.endings import Endings
from .incidents.placement import Placement, boot, launch
from .incidents.progress import Progress
from .incidents.signals import Signals
from .incidents.watchdog import Watchdog
from .integrations.launchers import read_identity, read_replica
from .integrations.monarch import Monarch, is_controller
from .link.debugger import Debugger
from .link.events import EventLog
from .link.folder import RunFolder
from .link.quota import Quota
from .link.record import Record
from .options import Options
from .version import __version__

if TYPE_CHECKING:
    import torch

    from .incidents.notifier import Notifier
    from .integrations.integration import Probe
    from .link.server import Server

_NOTIFYING = "notifications"


class Session:
    _shared: ClassVar[Session | None] = None

    @classmethod
    def current(cls) -> Session | None:
        return cls._shared if cls._shared and cls._shared._pid == os.getpid() else None

    @classmethod
    def shared(cls, options: Options, script: str | None = None) -> Session:
        """Returns this process's session, with its record open. The first call starts it."""
        session = cls.current()
        is_new = session is None
        cls._shared = session = session or cls(options, script)
        session.open(options.worker_index)
        if is_new:
            session._attach_to_torch()
        return session

    @classmethod
    def deferred(
        cls, options: Options, on_training: Callable[[], object], script: str | None = None
    ) -> Session:
        """Starts only the hooks. The first backward or update calls `on_training`, to open it."""
        cls._shared = session = cls(options, script)
        session._on_training = on_training
        session._attach_to_torch()
        return session

    def __init__(self, options: Options, script: str | None) -> None:
        self._pid = os.getpid()
        self._began = now()
        self._options = options
        self._script = script
        self._waits = options.wait
        self._on_training: Callable[[], object] | None = None
        self._probe: Probe | None = None  # set once torch is imported
        self._server: Server | None = None
        self._notifier: Notifier | None = None
        self.is_notebook = False  # its process outlives it
        self.is_launcher = False  # its workers do the training

        self._identity = read_identity()
        self.folder = RunFolder(options.dir, script or sys.argv[0], self._identity.rank)
        self._record = Record(self.folder)
        self._log = EventLog(self._record)
        self._gaps = Gaps(self._log)
        self._debugger = Debugger(self._log)
        self._placement = Placement(self._log)
        self._progress = Progress(self._log, self._record.heartbeat)
        self.endings = Endings(self._gaps, self._progress)
        atexit.register(self.close)

    @property
    def probe(self) -> Probe | None:
        return self._probe

    def open(self, worker_index: int | None = None) -> None:
        """Opens the record and the socket, and starts watching for failures, unless it has."""
        if self._log.is_open:
            return
        options, identity = self._options, self._identity
        vars(identity).update(vars(read_identity(worker_index)))
        script = self._script or os.path.abspath(sys.argv[0])
        self.folder.name_files(identity.rank)
        if options.notify:
            self._gaps.attempt(_NOTIFYING, self._start_notifier, options.notify, script)
        self._log.open(
            Quota.of(identity.rank, identity.world_size),
            time=round(self._began, 3),
            process=self.folder.process,
            rank=identity.rank,
            worldSize=identity.world_size,
            host=socket.gethostname(),
            boot=boot(),
            pid=self._pid,
            parent=options.parent,
            launch=launch(script),
            script=script,
            cwd=os.getcwd(),
            versions={"ulpscope": __version__, "python": platform.python_version()},
        )
        self._placement.record(self._record.clock_offset, read_replica())
        is_first = identity.rank == 0 and options.parent is None
        self._watchdog = Watchdog(self._log, self._gaps, self._progress, self._record, is_first)
        self._server = self._gaps.attempt("the editor's socket", self._listen)
        self._watch_for_failures()
        if options.parent is None:
            say(f"Recording this run in {self.folder.path}")

    def wait_if_asked(self) -> None:
        """Waits for an editor if `wait` is set, but only once, and only if the socket is open."""
        waits, self._waits = self._waits, False
        if waits and self._server:
            say("Waiting for an editor to attach.")
            timeout = self._options.attach_timeout
            self._debugger.wait_at_stop("entry", step=0, frames=[], attach_timeout=timeout)

    def watch(
        self, model: torch.nn.Module, optimizer: torch.optim.Optimizer | None, name: str | None
    ) -> None:
        if self._probe:
            self._gaps.attempt("watch()", self._probe.context.watch, model, optimizer, name)

    def _start_notifier(self, url: str, script: str) -> None:
        from .incidents.notifier import Notifier

        KNOWN.add(url)
        self._notifier = notifier = Notifier(
            url, self.folder, self._identity, script, self._options.parent, lambda: self.is_launcher
        )
        self._log.on_event = lambda *event: self._gaps.attempt(_NOTIFYING, notifier.hear, *event)

    def _listen(self) -> Server:
        from .link.server import Server

        server = Server(self._log, self._debugger, self.folder.process, self._options.remote)
        server.folder = self.folder.path
        self.folder.publish(server.url, server.token, server.remote_url)
        return server

    def _attach_to_torch(self) -> None:
        when_imported("torch", lambda _: self._gaps.attempt(EVERYTHING, self._install))

    def _install(self) -> None:
        version = str(sys.modules["torch"].__version__)
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < (2, 6):
            message = f"Nothing is watched: this is torch {version}, and the probe needs 2.6."
            self._gaps.turn_off(EVERYTHING, message)
            return

        from .step.context import Context
        from .step.first_step import FirstStep
        from .wiring import attach

        context = Context(self._log, self._gaps, self._identity, self._options)
        self._probe = attach(context, self._debugger, self.folder, self._progress, self._placement)
        if self._on_training:
            context.listeners.extend([FirstStep(context, self._on_training)])

    def _watch_for_failures(self) -> None:
        attempt, dumps = self._gaps.attempt, Dumps()
        self._progress.beat()
        attempt("the watchdog", self._watchdog.start)
        if self.is_notebook:  # Handlers for the whole process could not be removed again.
            return
        attempt("noting crashes", dumps.install, self._record.heartbeat.descriptor)
        attempt("noting signals", Signals(self._gaps, self._progress, dumps).install)
        attempt("following Monarch", Monarch(self._log, self._gaps).install)
        attempt("noting exits", self.endings.install, before_sudden_exit=self._end_record)

    def script_exits(self, status: object, *, has_unwound: bool) -> None:
        """Checks the last step at a `sys.exit`, since by `close` the model may have been freed.

        Before the stack has unwound, this may be a signal handler while the device hangs. Then it
        acts only if the script has come as far as to read the loss or to take the norm.
        """
        if (probe := self._probe) and os.getpid() == self._pid:
            trace = probe.context.step.trace
            if has_unwound or trace.read_loss or trace.has_norm:
                failed = status != 0 if isinstance(status, int) else status is not None
                probe.guard.run(STEPS, probe.steps.script_leaves, failed=failed)

    def close(self) -> None:
        # A forked child inherits exit handlers, and a worker is closed before they run.
        if os.getpid() != self._pid or self.endings.is_over or not self._log.is_open:
            return
        has_failed = self.endings.has_failed
        if probe := self._probe:
            failed = has_failed or hasattr(sys, "last_value")
            probe.guard.run("the last check", probe.steps.finish, failed=failed)
            probe.guard.run_on_any_thread(probe.ranks.part, probe.ranks.finish, has_failed)
        has_stepped = probe and probe.context.optimizers.has_stepped
        is_explained = has_failed or self._gaps.has(EVERYTHING) or self._gaps.is_off(STEPS)
        # A cell that failed before its first update has had its finding.
        is_explained |= bool(self.is_notebook and probe and probe.context.findings.faults())
        if not (has_stepped or is_explained or self.is_launcher or is_controller()):
            self._gaps.report(
                NO_STEPS,
                "No optimizer step was seen, so no training was watched. If the script starts the "
                "trainer as another process, use python -m ulpscope --exec COMMAND.",
                unwatched=True,
            )
        self._end_record()
        self._debugger.close()
        if self._server:
            self._server.close()

    def detach(self) -> None:
        """Ends the run in a process that goes on, and may begin another."""
        self.endings.script_ended(None)
        self.close()
        atexit.unregister(self.close)
        if self._probe:
            self._probe.guard.detach()
        if self.is_notebook and self._log.is_open and self._watchdog.has_stopped():
            self._record.close()
        Session._shared = self._probe = None

    def _end_record(self) -> None:
        if self.endings.is_over:
            return
        self.endings.is_over = True
        self._watchdog.stop()
        self._record.thinner.stop()
        self._progress.finish()
        steps = self._probe.context.optimizers.steps_done if self._probe else 0
        self._log.emit("end", steps=steps, **self.endings.fields)
        self._record.flush()
        if self._record.is_behind:  # Without an `end` on disk, the run would look killed.
            self._progress.exit_code = self.endings.fields.get("exitCode", 0)
            self._progress.beat()
            self._record.heartbeat.flush()
        else:
            self._record.heartbeat.remove()
        self.folder.withdraw()
        if self._notifier:
            self._notifier.close()

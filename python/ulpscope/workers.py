"""Follows a script into the workers that it forks, spawns or launches.

A child's probe starts only once the child joins a process group or uses an optimizer, so data
loader workers and other helpers leave no record.
"""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from .core.console import say
from .core.gaps import describe
from .core.identity import given_rank
from .core.imports import when_imported
from .core.patching import Call, patch
from .environment import WATCH, claim_rank
from .link.folder import PEERS
from .options import FAULT_EXIT_CODE, Options
from .session import Session

# A spawned child has not yet been given its parent's sys.path when this runs.
_CHILD_SETUP = """
import sys
sys.path.insert(0, root)
try:
    from ulpscope.workers import Options, Workers
    if not Workers.followed:
        Workers(Options(**options), script, is_parent=False).follow()
except Exception as error:
    print(f"[ulpscope] This worker is not watched: {error!r}", file=sys.stderr)
finally:
    sys.path.remove(root)
"""


class Workers:
    followed: ClassVar[Workers | None] = None

    def __init__(self, options: Options, script: str | None, *, is_parent: bool) -> None:
        """`options` are those for the workers, so they name the parent's folder and process."""
        self._options = options
        self._script = script
        self._started_in = os.getpid() if is_parent else None
        self._session: Session | None = None
        self._index: int | None = None
        self._inherited_rank = given_rank()
        self._has_children = False
        self._deferred_in: int | None = None

    @property
    def _markers(self) -> Path:
        return Path(self._options.dir or "", PEERS, f"workers-of-{self._options.parent}")

    @property
    def _is_deferred(self) -> bool:
        return self._deferred_in == os.getpid()

    def follow(self) -> None:
        Workers.followed = self
        _around("multiprocessing.spawn", None, "get_preparation_data", self._prepare)
        _around("multiprocessing.process", "BaseProcess", "_bootstrap", self._bootstrap)
        _around("multiprocessing.process", "BaseProcess", "start", self._start)
        _around("subprocess", "Popen", "__init__", self._launch)
        when_imported("torch", self._patch_torch)

    def defer(self, session: Session) -> None:
        """Takes on this process itself, whose session waits to be opened by `wake`."""
        self._deferred_in = os.getpid()
        self._options = dataclasses.replace(self._options, dir=str(session.folder.path))
        atexit.register(self._detect_launcher)

    def _detect_launcher(self) -> None:
        if self._is_deferred and self._session:
            self._session.is_launcher = "started" in self._take_markers()

    def wake(self) -> Session | None:
        """Starts this process's probe. Returns None in the parent, or if it was started before."""
        if self._started_in == os.getpid():
            return None
        self._started_in = os.getpid()
        try:
            options = dataclasses.replace(self._options, worker_index=self._index)
            self._session = Session.shared(options, self._script)
        except Exception as error:
            say(f"This worker is not watched, after {describe(error)}.")
            return None
        self.mark("started")
        if WATCH in os.environ:
            claim_rank()
        if self._is_deferred:  # It has a record now, and so is the parent of its own workers.
            self._options = dataclasses.replace(self._options, parent=self._session.folder.process)
        self._session.wait_if_asked()
        return self._session

    @contextlib.contextmanager
    def supervised_by(self, parent: Session) -> Iterator[None]:
        """Wraps the parent's script, to pass on a worker's fault exit and detect a launcher."""
        try:
            yield
        except Exception as error:
            # The other workers then fail too, and the parent raises for whichever it sees first.
            if self._options.on_fault == "exit" and (self._markers / "exited").exists():
                raise SystemExit(FAULT_EXIT_CODE) from error
            raise
        finally:
            if self._started_in == os.getpid() and self._session is None:
                cannot_mark = self._has_children and not os.access(parent.folder.path, os.W_OK)
                parent.is_launcher = "started" in self._take_markers() or cannot_mark

    def _take_markers(self) -> set[str]:
        markers = set()
        with contextlib.suppress(OSError):
            for marker in self._markers.iterdir():
                markers.add(marker.name)
                marker.unlink()
            self._markers.rmdir()
            self._markers.parent.rmdir()
        return markers

    def mark(self, name: str) -> None:
        """Leaves a marker file for the parent, which reads it when its script ends."""
        if self._options.parent is None:
            return
        with contextlib.suppress(OSError):
            self._markers.mkdir(parents=True, exist_ok=True)
            (self._markers / name).touch()

    # In the parent

    def _start(self, original: Call, process: Any) -> None:
        self._has_children = True
        original(process)

    def _prepare(self, original: Call, *args: Any) -> Any:
        names = {
            "root": str(Path(__file__).parents[1]),
            "options": dataclasses.asdict(self._options),
            "script": self._script,
        }
        return {**original(*args), "ulpscope": _RunsWhenUnpickled(names)}

    def _launch(self, original: Call, popen: Any, *args: Any, **kwargs: Any) -> None:
        """Adds the probe to a rank that Lightning or torchrun starts, recognised by LOCAL_RANK."""
        command, environment = args[0] if args else kwargs.get("args"), kwargs.get("env") or {}
        is_rank = environment.get("LOCAL_RANK") not in (None, os.environ.get("LOCAL_RANK"))
        is_followed = WATCH in os.environ  # The child then starts its own probe.
        if is_rank and not is_followed and (watched := _under_probe(command, self._options)):
            kwargs.pop("args", None)
            args = (watched, *args[1:])
            self.mark("started")
        original(popen, *args, **kwargs)

    # In the child

    def _bootstrap(self, original: Call, process: Any, *args: Any, **kw: Any) -> Any:
        self._index, self._session = _index_of(process), None
        self._inherited_rank = given_rank()
        run = process.run

        def run_and_close() -> None:  # a forked child runs no exit handlers
            try:
                run()
            except BaseException as error:
                self._ended(error)
                raise
            self._ended(None)

        process.run = run_and_close
        return original(process, *args, **kw)

    def _ended(self, error: BaseException | None) -> None:
        if self._session:
            if isinstance(error, SystemExit) and error.code == FAULT_EXIT_CODE:
                self.mark("exited")
            self._session.endings.script_ended(error)
            self._session.close()

    def _patch_torch(self, torch: ModuleType) -> None:
        """Patches torch. Errors are caught, since this runs inside the script's `import torch`."""

        def may_train() -> bool:
            if self._started_in == os.getpid():
                return False
            # torch has helpers of its own that join a group, such as a checkpoint's writer.
            is_scripts = self._is_deferred or bool(script_stack())
            return is_scripts and not torch.utils.data.get_worker_info()

        def optimizes() -> Session | None:
            if not may_train():
                return None
            if self._is_deferred:
                self.wake()
                return None  # Its hooks were there before.
            # The child of a rank has inherited its number, and would look like a restart of it.
            in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
            is_helper = self._inherited_rank is not None and given_rank() == self._inherited_rank
            return None if in_group or is_helper else self.wake()

        def build(original: Call, *args: Any, **kwargs: Any) -> None:
            # If the probe has just started, call the method afresh so that its patch runs too.
            (torch.optim.Optimizer.__init__ if optimizes() else original)(*args, **kwargs)

        def clear(original: Call, *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            optimizes()

        def join(original: Call, group: object) -> None:
            original(group)
            if group is not None and may_train():
                self.wake()

        try:
            from .observe.source import script_stack

            patch(torch.optim.Optimizer, "__init__", build)
            patch(torch.optim.Optimizer, "zero_grad", clear)  # for an optimizer from the parent
            if torch.distributed.is_available():
                patch(torch.distributed.distributed_c10d, "_update_default_pg", join)
        except Exception as error:
            say(f"Workers that this script starts may not be watched, after {describe(error)}.")


@dataclasses.dataclass
class _RunsWhenUnpickled:
    """Runs `_CHILD_SETUP` in a spawned child, without changing the child's environment."""

    names: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_CHILD_SETUP, self.names)


def _around(module: str, owner: str | None, name: str, around: Call) -> None:
    def replace(library: ModuleType) -> None:
        target = getattr(library, owner) if owner else library
        if hasattr(target, name):
            patch(target, name, around)
        else:
            say(f"Workers that this script starts are not watched: {module} lacks {name}.")

    when_imported(module, replace)


def _index_of(process: Any) -> int:
    try:
        if getattr(process._target, "__module__", "") == "torch.multiprocessing.spawn":
            return int(process._args[1])
        return int(process._identity[-1]) - 1 if process._identity else 0
    except AttributeError as error:
        say(f"Outside a process group this worker counts as rank 0, after {describe(error)}.")
        return 0


def _under_probe(command: object, options: Options) -> list[str] | None:
    """Adds the probe to a command. Returns None unless it runs a program in this Python."""
    if not isinstance(command, list | tuple) or list(command[:1]) != [sys.executable]:
        return None
    words = [os.fsdecode(word) for word in command[1:]]
    flags = words[:1] if words[:1] == ["-u"] else []
    target = words[len(flags) :]
    if not target or target[:2] == ["-m", "ulpscope"]:
        return None
    if target[0].startswith("-") and target[0] != "-m":
        return None
    return [sys.executable, *flags, "-m", "ulpscope", *options.as_flags(), *target]

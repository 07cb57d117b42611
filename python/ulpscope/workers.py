"""Follows a script into the workers that it forks, spawns or launches.

A child sleeps until it shows that it trains, by joining a process group or by using an optimizer.
So data loaders' workers and other helpers leave no record.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

from .core.console import say
from .core.gaps import describe
from .core.imports import when_imported
from .core.patching import patch
from .link.folder import PEERS
from .options import FAULT_EXIT_CODE, Options
from .session import Session

# A spawned child has not yet been given its parent's sys.path when this runs.
_ARM = """
import sys
sys.path.insert(0, root)
try:
    from ulpscope.workers import Options, Workers
    Workers(Options(**options), script, is_parent=False).follow()
except Exception as error:
    print(f"[ulpscope] This worker is not watched: {error!r}", file=sys.stderr)
finally:
    sys.path.remove(root)
"""


class Workers:
    followed: ClassVar[Workers | None] = None

    def __init__(self, options: Options, script: str, *, is_parent: bool) -> None:
        """The options are the workers' own, with the parent's folder and id."""
        self._options = options
        self._script = script
        self._awake_in = os.getpid() if is_parent else None
        self._session: Session | None = None
        self._index: int | None = None
        self._has_children = False
        self._notes = Path(options.dir or "", PEERS, f"workers-of-{options.parent}")

    def follow(self) -> None:
        Workers.followed = self
        _around("multiprocessing.spawn", None, "get_preparation_data", self._prepare)
        _around("multiprocessing.process", "BaseProcess", "_bootstrap", self._bootstrap)
        _around("multiprocessing.process", "BaseProcess", "start", self._start)
        _around("subprocess", "Popen", "__init__", self._launch)
        when_imported("torch", self._try_to_listen)

    def wake(self) -> Session | None:
        """Starts this process's probe. None if it is the parent, or has one already."""
        if self._awake_in == os.getpid():
            return None
        self._awake_in = os.getpid()
        try:
            options = dataclasses.replace(self._options, worker_index=self._index)
            self._session = Session.shared(options, self._script)
        except Exception as error:
            say(f"This worker is not watched, after {describe(error)}.")
            return None
        self._note("started")
        self._session.wait_if_asked()
        return self._session

    @contextlib.contextmanager
    def minded_by(self, parent: Session) -> Iterator[None]:
        """Around the parent's script."""
        try:
            yield
        except Exception as error:
            # The other workers then fail too, and the parent raises for whichever it hears first.
            if self._options.on_fault == "exit" and (self._notes / "exited").exists():
                raise SystemExit(FAULT_EXIT_CODE) from error
            raise
        finally:
            if self._awake_in == os.getpid() and self._session is None:
                is_mute = self._has_children and not os.access(parent.folder.path, os.W_OK)
                parent.is_launcher = "started" in self._take_notes() or is_mute

    def _take_notes(self) -> set[str]:
        notes = set()
        with contextlib.suppress(OSError):
            for note in self._notes.iterdir():
                notes.add(note.name)
                note.unlink()
            self._notes.rmdir()
            self._notes.parent.rmdir()
        return notes

    def _note(self, name: str) -> None:
        with contextlib.suppress(OSError):
            self._notes.mkdir(parents=True, exist_ok=True)
            (self._notes / name).touch()

    # In the parent

    def _start(self, original: Callable[..., Any], process: Any) -> None:
        self._has_children = True
        original(process)

    def _prepare(self, original: Callable[..., Any], *args: Any) -> Any:
        names = {
            "root": str(Path(__file__).parents[1]),
            "options": dataclasses.asdict(self._options),
            "script": self._script,
        }
        return {**original(*args), "ulpscope": _RunsWhenUnpickled(_ARM, names)}

    def _launch(self, original: Callable[..., Any], popen: Any, *args: Any, **kwargs: Any) -> None:
        """Lightning, torchrun and the like start each rank as a new Python, with LOCAL_RANK set."""
        command, environment = args[0] if args else kwargs.get("args"), kwargs.get("env") or {}
        is_rank = environment.get("LOCAL_RANK") not in (None, os.environ.get("LOCAL_RANK"))
        if is_rank and (watched := _under_probe(command, self._options)):
            kwargs.pop("args", None)
            args = (watched, *args[1:])
            self._note("started")
        original(popen, *args, **kwargs)

    # In the child

    def _bootstrap(self, original: Callable[..., Any], process: Any, *args: Any, **kw: Any) -> Any:
        self._index, self._session = _index_of(process), None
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
                self._note("exited")
            self._session.script_ended(error)
            self._session.close()

    def _try_to_listen(self, torch: ModuleType) -> None:
        """This runs inside the script's own `import torch`."""
        try:
            self._listen_to_torch(torch)
        except Exception as error:
            say(f"Workers that this script starts may not be watched, after {describe(error)}.")

    def _listen_to_torch(self, torch: ModuleType) -> None:
        from .observe.source import script_stack

        def may_train() -> bool:
            is_asleep = self._awake_in != os.getpid()
            # torch has helpers of its own that join a group, such as a checkpoint's writer.
            return is_asleep and bool(script_stack()) and not torch.utils.data.get_worker_info()

        def optimizes() -> Session | None:
            if not may_train():
                return None
            # The child of a rank has inherited its number, and would pass for a restart of it.
            in_group = torch.distributed.is_available() and torch.distributed.is_initialized()
            return None if in_group or "RANK" in os.environ else self.wake()

        def build(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            # From the top again, so that the new probe hears of it.
            (torch.optim.Optimizer.__init__ if optimizes() else original)(*args, **kwargs)

        def clear(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            optimizes()

        def join(original: Callable[..., Any], group: object) -> None:
            original(group)
            if group is not None and may_train():
                self.wake()

        patch(torch.optim.Optimizer, "__init__", build)
        patch(torch.optim.Optimizer, "zero_grad", clear)  # one inherited from the parent
        if torch.distributed.is_available():
            patch(torch.distributed.distributed_c10d, "_update_default_pg", join)


@dataclasses.dataclass
class _RunsWhenUnpickled:
    """Rides with what multiprocessing sends its child, which leaves the environment alone."""

    code: str
    names: dict[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (self.code, self.names)


def _around(module: str, owner: str | None, name: str, around: Callable[..., Any]) -> None:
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
    """The same command with the probe in it, if it runs a script or a module in this Python."""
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

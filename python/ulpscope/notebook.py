"""`%load_ext ulpscope`: watches a notebook, and begins a new run for each new model."""

from __future__ import annotations

import dataclasses
import os
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

from .core import frameworks
from .core.console import say
from .core.gaps import describe
from .core.imports import when_imported
from .core.patching import Call, patch, undo_all
from .environment import inherited_options
from .options import Options
from .session import Session
from .workers import Workers

if TYPE_CHECKING:
    from torch.optim import Optimizer

    from .integrations.ipython import IPython

_MAX_RUNS_PER_CELL = 64


class Notebook:
    loaded: ClassVar[Notebook | None] = None

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._pid = os.getpid()
        self._options = dataclasses.replace(inherited_options() or Options(), parent=None)
        self._cells: IPython | None = None
        self._run = 0
        self._runs_left = _MAX_RUNS_PER_CELL

    def load(self) -> None:
        Notebook.loaded = self
        self._shell.events.register("post_run_cell", self._cell_ended)
        when_imported("torch", self._start)

    def unload(self) -> None:
        Notebook.loaded = None
        self._shell.events.unregister("post_run_cell", self._cell_ended)
        _detach()

    def _start(self, torch: ModuleType) -> None:
        """Catches errors, since this may run inside a cell's `import torch`."""
        try:
            from torch.utils.weak import WeakIdKeyDictionary

            self._run_of = WeakIdKeyDictionary()  # by parameter: the latest run that trained it
            self._begin_run()
        except Exception as error:
            say(f"This notebook is not watched, after {describe(error)}.")

    def _begin_run(self) -> Workers:
        """Replaces the probe by a fresh one, whose record opens when something trains."""
        import torch

        from .integrations.ipython import IPython

        _detach()
        self._run += 1
        script = self._path()
        workers = Workers(self._options, script, is_parent=False)
        workers.follow()
        session = Session.deferred(self._options, workers.wake, script)
        session.is_notebook = True
        workers.defer(session)
        self._cells = None
        if probe := session.probe:
            self._cells = IPython(probe, self._shell, session.folder.path, self._note_trained)
            probe.context.listeners.extend([self._cells])
            frameworks.add(self._cells)
            patch(torch.optim.Optimizer, "__init__", self._build_optimizer)
        return workers

    def _path(self) -> str:
        """Returns the notebook's path, if VS Code or Jupyter's server has given its name."""
        name = self._shell.user_ns.get("__vsc_ipynb_file__") or os.environ.get("JPY_SESSION_NAME")
        return os.path.abspath(Path(name).name if name else "notebook")

    def _note_trained(self, optimizer: Optimizer) -> None:
        for parameter in _parameters(optimizer):
            # An earlier model trains again, so the new optimizers belong to an inner loop.
            if self._run_of.get(parameter, self._run) != self._run:
                self._runs_left = 0
            self._run_of[parameter] = self._run

    def _build_optimizer(self, original: Call, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        earlier = self._cells
        if earlier is None or os.getpid() != self._pid or not earlier.guard.is_open:
            return
        try:
            is_new = all(self._run_of.get(it) != self._run for it in _parameters(optimizer))
            has_trained = earlier.context.optimizers.has_stepped or earlier.has_failed
            if is_new and has_trained and self._runs_left:
                self._runs_left -= 1
                earlier.guard.run(earlier.part, earlier.cell_ended)
                workers = self._begin_run()
                if self._cells:
                    self._cells.take_over(earlier, optimizer)
                workers.wake()
        except Exception as error:
            say(f"This model may not be watched, after {describe(error)}. Restart the kernel.")

    def _cell_ended(self, result: object) -> None:
        self._runs_left = _MAX_RUNS_PER_CELL
        if self._cells:
            failed = getattr(result, "error_in_exec", None) is not None
            self._cells.guard.run(self._cells.part, self._cells.cell_ended, failed=failed)


def _parameters(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _detach() -> None:
    """Ends this process's run, and takes the probe out of torch."""
    if session := Session.current():
        session.detach()
    Workers.followed = None
    undo_all()
    frameworks.clear()

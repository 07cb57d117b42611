"""`%load_ext ulpscope`: watches a notebook, and begins a new run for each new model."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import weakref
from collections.abc import Callable, Iterable, Iterator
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
    from torch import Tensor
    from torch.nn import Module
    from torch.optim import Optimizer

    from .integrations.ipython import IPython
    from .integrations.new_models import BegunStep

_MAX_RUNS_PER_CELL = 64


class Notebook:
    loaded: ClassVar[Notebook | None] = None

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._pid = os.getpid()
        self._options = dataclasses.replace(inherited_options() or Options(), parent=None)
        self._cells: IPython | None = None
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._run = self._cell = 0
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

            # By parameter: the latest run that trained it, and the cell in which that began to.
            self._trained_in = WeakIdKeyDictionary()
            self._begin_run()
        except Exception as error:
            say(f"This notebook is not watched, after {describe(error)}.")

    def _begin_run(self) -> Workers:
        """Replaces the probe by a fresh one, whose record opens when something trains."""
        import torch

        from .integrations.ipython import IPython
        from .integrations.new_models import NewModels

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
            models = NewModels(
                probe, lambda it: self._are_new(_trainable(it)), self._new_model_trains
            )
            self._cells = IPython(models, self._shell, session.folder.path, self._note_trained)
            probe.context.listeners.extend([self._cells, models])
            frameworks.add(self._cells)
            patch(torch.optim.Optimizer, "__init__", self._build_optimizer)
        return workers

    def _path(self) -> str:
        """Returns the notebook's path, if VS Code or Jupyter's server has given its name."""
        name = self._shell.user_ns.get("__vsc_ipynb_file__") or os.environ.get("JPY_SESSION_NAME")
        return os.path.abspath(Path(name).name if name else "notebook")

    def _note_trained(self, optimizer: Optimizer) -> None:
        for parameter in _parameters(optimizer):
            run, cell = self._trained_in.get(parameter, (self._run, self._cell))
            # An earlier model trains again, so the new models belong to an inner loop.
            if run != self._run and cell == self._cell:
                self._runs_left = 0
            self._trained_in[parameter] = self._run, self._cell

    def _are_new(self, weights: Iterable[Tensor]) -> bool:
        """Returns whether these weights may begin a run: neither this run nor cell trained any."""
        known = filter(None, map(self._trained_in.get, weights))
        is_new = not any(run == self._run or cell == self._cell for run, cell in known)
        return is_new and self._runs_left > 0

    def _build_optimizer(self, original: Call, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        earlier = self._cells
        if earlier is None or os.getpid() != self._pid or not earlier.guard.is_open():
            return
        with _saying_errors():
            self._optimizers.add(optimizer)
            if earlier.models.has_trained and self._are_new(weights := _parameters(optimizer)):
                earlier.guard.run(earlier.part, earlier.cell_ended)
                if cells := self._replace_run(earlier, weights):
                    cells.context.optimizers.add(optimizer, just_built=True)

    def _new_model_trains(self, models: list[Module], give_up: Callable[[], BegunStep]) -> None:
        if (earlier := self._cells) is None:
            return
        with _saying_errors():
            begun, weights = give_up(), _trainable(models)
            earlier.cell_ended()
            ids = set(map(id, weights))
            own = [it for it in self._optimizers if not ids.isdisjoint(map(id, _parameters(it)))]
            if cells := self._replace_run(earlier, weights):
                for optimizer in own:
                    cells.context.optimizers.add(optimizer)
                cells.guard.run(cells.models.part, cells.models.take_step, begun, own)

    def _replace_run(self, earlier: IPython, weights: list[Tensor]) -> IPython | None:
        self._runs_left -= 1
        workers = self._begin_run()
        if self._cells:
            self._cells.take_over(earlier, weights)
        workers.wake()
        return self._cells

    def _cell_ended(self, result: object) -> None:
        if self._cells:  # This may begin another run.
            self._cells.guard.run(self._cells.models.part, self._cells.models.cell_ended)
        if self._cells:
            failed = getattr(result, "error_in_exec", None) is not None
            self._cells.guard.run(self._cells.part, self._cells.cell_ended, failed=failed)
            self._cells.models.cell_begins()
        self._runs_left = _MAX_RUNS_PER_CELL
        self._cell += 1


@contextlib.contextmanager
def _saying_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        say(f"This model may not be watched, after {describe(error)}. Restart the kernel.")


def _trainable(models: list[Module]) -> list[Tensor]:
    return [it for model in models for it in model.parameters() if it.requires_grad]


def _parameters(optimizer: Optimizer) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _detach() -> None:
    """Ends this process's run, and takes the probe out of torch."""
    if session := Session.current():
        session.detach()
    Workers.followed = None
    undo_all()
    frameworks.clear()

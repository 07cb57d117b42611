"""IPython's cells, and which models a notebook has trained."""

import contextlib
import linecache
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch.optim import Optimizer

from ..core.frameworks import Cell
from ..core.redact import redact
from ..observe.optimizers import parameters_of
from ..step.listener import Listener
from ..step.step import Update
from .integration import Integration, Probe


class IPython(Integration):
    part = "following the notebook"

    def __init__(
        self, probe: Probe, shell: Any, folder: Path, on_first_update: Callable[[Optimizer], None]
    ) -> None:
        super().__init__(probe)
        self._shell = shell
        self._folder = folder
        self._on_first_update = on_first_update
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._first_step_of_cell = 0
        self._has_called_a_model = False  # in this cell

    @property
    def has_failed(self) -> bool:
        """Whether this run has had an error, which it may have before its first update."""
        return any(it.severity == "error" for it in self.context.findings.faults())

    def cell_of(self, file: str) -> Cell | None:
        """Also copies the cell into the run's folder, since its own file does not exist."""
        named = self._shell.compile.format_code_name(file)
        if not named:
            return None
        copy = self._folder / "cells" / f"{named[1]}.py"
        with contextlib.suppress(OSError):
            copy.parent.mkdir(exist_ok=True)
            copy.write_text(redact("".join(linecache.getlines(file))), encoding="utf-8")
        return Cell(" ".join(named), str(copy))

    def model_called(self) -> None:
        self._has_called_a_model = True

    def before_update(self, update: Update) -> None:
        if update.optimizer not in self._stepped:
            self._stepped.add(update.optimizer)
            self._on_first_update(update.optimizer)

    def cell_ended(self, *, failed: bool = False) -> None:
        """Prints this cell's faults, new or not, and excuses the wait for the next cell."""
        self.steps.operations.stop()
        has_called, self._has_called_a_model = self._has_called_a_model, False
        if has_called and self.context.log.is_open:
            self.context.listeners.tell(Listener.cell_ends, failed)
        self.probe.progress.is_outside_training = True
        self.context.findings.flush()
        self.context.findings.print_recurring(self._first_step_of_cell)
        told = (it.last_step + 1 for it in self.context.findings.faults())  # It may be unfinished.
        self._first_step_of_cell = max([self.context.optimizers.steps_done, *told])

    def take_over(self, earlier: "IPython", optimizer: Optimizer) -> None:
        """Takes from the previous run what it saw of this run's model before its optimizer."""
        self.context.models.take_definitions(earlier.context.models)
        self.context.optimizers.add(optimizer, just_built=True)
        loads, trained = earlier.probe.checkpoints.loads, parameters_of(optimizer)
        if loads and any(parameter in loads.dtypes for parameter in trained):
            self.probe.checkpoints.take_loads(loads)

"""IPython's cells, and the findings that appear under them."""

import contextlib
import linecache
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..core.by_identity import ByIdentity
from ..core.findings import Finding
from ..core.frames import Frame
from ..core.frameworks import Cell
from ..core.redact import redact
from ..core.torch_internals import FUNCTION_MODES, function_modes
from ..observe.operations import OperationWatch
from ..replay.explain import finding_for
from ..replay.model_call import ModelCall
from ..replay.search import Search
from ..step.listener import Listener
from ..step.step import Update
from .integration import Integration
from .new_models import NewModels


class IPython(Integration):
    part = "following the notebook"

    def __init__(
        self,
        models: NewModels,
        shell: Any,
        folder: Path,
        on_first_update: Callable[[Optimizer], None],
    ) -> None:
        super().__init__(models.probe)
        self.models = models
        self._shell = shell
        self._folder = folder
        self._on_first_update = on_first_update
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._first_step_of_cell = 0
        self._last_called: Frame | None = None  # in this cell
        self._failed: ByIdentity[bool] = ByIdentity()  # by module
        self._known: list[Finding] = []  # at the last failure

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

    def call_ended(self, call: ModelCall, output: object) -> None:
        if call.label is not self._last_called:
            self._last_called = call.label
            self.models.turn_taken(call)

    def before_update(self, update: Update) -> None:
        self.models.updates += not update.position
        if update.optimizer not in self._stepped:
            self._stepped.add(update.optimizer)
            self._on_first_update(update.optimizer)
            _remove_muted_modes()
        if update.fault and not (update.vitals.loss_finite and update.vitals.gradients_finite):
            self._report_for_this_model()

    def batch_dropped(self) -> None:
        self._report_for_this_model()

    def _report_for_this_model(self) -> None:
        """Gives a model's first fault a finding of its own, if another's has taken it in."""
        findings, trace = self.context.findings, self.context.step.trace
        calls = [it for it in trace.calls if it.grad_enabled and it.module is not None]
        known, self._known = self._known, findings.faults()
        is_first = bool(calls) and not self._failed.get(calls[-1].module)
        for call in calls:
            self._failed.set(call.module, True)
        if not (is_first and known and (found := Search(trace).origin())):
            return
        finding, model = finding_for(found, self.context.step.number), calls[-1].label.model
        is_told = any(it.cause == finding.cause for it in self._known if it not in known)
        if not is_told and finding.place.model in (None, model):
            finding.key = finding.cause, model
            finding.consequences = [f"This is the first fault of {model}."]
            self._known.append(findings.report(finding))

    def cell_ended(self, *, failed: bool = False) -> None:
        """Prints this cell's faults, new or not, and excuses the wait for the next cell."""
        self.steps.operations.stop()
        _remove_muted_modes()
        called, self._last_called = self._last_called, None
        if called and self.context.log.is_open:
            self.context.listeners.tell(Listener.cell_ends, failed)
        self.probe.progress.is_outside_training = True
        self.context.findings.flush()
        self.context.findings.print_recurring(self._first_step_of_cell)
        told = (it.last_step + 1 for it in self.context.findings.faults())  # It may be unfinished.
        self._first_step_of_cell = max([self.context.optimizers.steps_done, *told])

    def take_over(self, earlier: "IPython", trained: list[Tensor]) -> None:
        """Takes from the previous run what it saw of the model with these weights."""
        self.context.models.take_definitions(earlier.context.models)
        self._last_called = Frame("")  # So the end of this cell checks a step that is taken over.
        loads = earlier.probe.checkpoints.loads
        if loads and any(parameter in loads.dtypes for parameter in trained):
            self.probe.checkpoints.take_loads(loads)


def _remove_muted_modes() -> None:
    """A run that ends inside `backward` cannot remove its mode, which torch then puts back."""
    for mode in [] if FUNCTION_MODES.missing else function_modes():
        if isinstance(mode, OperationWatch) and not mode.is_on:
            mode.stop()

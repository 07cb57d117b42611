"""Continues the step numbers from a loaded checkpoint, or from a peer that sent its state."""

import os

from torch.optim import Optimizer

from ..core.log import Json
from ..observe.optimizers import Optimizers, train_any
from ..step.listener import Listener
from . import counters
from .log import File, Loads, LogReader, WeightLoad


class Numbering(LogReader):
    part = "numbering steps after a resume"

    def model_called(self) -> None:
        """Numbers early, so that a process which fails in its first step has the right number."""
        if self._log.loads and not self.context.optimizers.has_stepped:
            self._renumber(self._log.loads, is_final=False)

    def before_numbering(self) -> None:
        self.is_active = False
        if self._log.loads:
            self._renumber(self._log.loads, is_final=True)

    save_begins = model_called
    backward_begins = before_numbering

    def _renumber(self, loads: Loads, *, is_final: bool) -> None:
        context, optimizers = self.context, self.context.optimizers
        restore = restore_of(loads, optimizers)
        if restore is None or restore == loads.restore:
            return
        if restore["step"] is None and not is_final:
            return
        loads.restore = restore
        before = {"from": optimizers.steps_done if optimizers.has_stepped else None}
        context.log.emit("restore", **restore, **before, loadedAt=round(loads.time, 3))
        if (step := restore["step"]) is not None:
            optimizers.go_on_from(step)
            context.step.number = step
            context.audits.refill()
            context.listeners.tell(Listener.renumbered, step)


def restore_of(loads: Loads, optimizers: Optimizers) -> Json | None:
    """Returns the fields of a `restore` event, or None if the loads were no resume."""
    updates = max((it.updates for it in loads.optimizers if it.updates is not None), default=None)
    if loads.heal:
        # With local steps between its commits, a framework counts fewer than the optimizer.
        return {**loads.heal, "step": max(loads.heal["step"], updates or 0)}
    is_first = not optimizers.has_stepped
    # A reference model may have an optimizer too, but that one gets no state.
    resumed = [it for it in optimizers.built() if loads.state_of(it)]
    trained = _last_load_for(resumed, loads) or _last_load_for(optimizers.built(), loads)
    optimizer_file = next((it.file for it in reversed(loads.optimizers) if it.file), None)
    files = [file for file in (trained and trained.file, optimizer_file) if file]
    if not files and is_first and not loads.weights:
        # The values were copied into the parameters by hand, or loaded in place.
        saved = [file for file in loads.files if file.saved_at is not None]
        files = sorted(saved, key=lambda file: file.saved_at or 0)[-1:]
    if not files and not (is_first and (trained or updates)):
        return None
    first = files[0] if files else File(None)
    if optimizer_file and optimizer_file.path:
        # An optimizer may train copies of the weights, whose own file has the step.
        folder = os.path.dirname(optimizer_file.path)
        files += [f for f in loads.files if f.is_exact and os.path.dirname(f.path or "") == folder]
    has_scaler = any(file.loss_scale is not None for file in loads.files)
    step, basis = _step_of(files, bool(optimizer_file), updates, has_scaler)
    if step is None and not is_first:
        return None
    place = {"file": first.stack[0].file, "line": first.stack[0].line} if first.stack else {}
    return {"source": "file", "step": step, "basis": basis, "path": first.path, **place}


def _last_load_for(optimizers: list[Optimizer], loads: Loads) -> WeightLoad | None:
    modules = ((load, load.module()) for load in reversed(loads.weights))
    return next(
        (load for load, it in modules if it is not None and train_any(optimizers, it)), None
    )


def _step_of(
    files: list[File], has_optimizer_file: bool, updates: int | None, has_scaler: bool
) -> tuple[int | None, str | None]:
    """Returns the step from which training goes on, and what that number is based on."""
    for file in files:
        if file.saved_at is not None:
            return file.saved_at, "saved"
    # Someone else's checkpoint, of which only the weights were taken, starts a new training.
    if not has_optimizer_file and any(file.has_optimizer_state for file in files):
        return None, None
    counted = [file for file in files if file.stated_step is not None]
    has_optimizer = has_optimizer_file or updates is not None
    if counted and counted[0].is_exact:
        return (counted[0].stated_step, "counter") if has_optimizer else (None, None)
    named = (counters.step_in_name(file.path) for file in files if file.path and has_optimizer)
    stated = counted[0].stated_step if counted else next((s for s in named if s is not None), None)
    if updates is not None:
        step = counters.reconcile(stated or 0, updates, may_have_skipped=has_scaler)
        return step, "optimizer" if step == updates else "counter"
    return stated, None if stated is None else "counter" if counted else "name"

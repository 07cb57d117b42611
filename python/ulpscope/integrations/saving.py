"""Provides the base class for integrations that follow saves and loads."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, Literal

from ..checkpoints.log import LOG
from ..core.patching import Call, argument
from ..incidents.progress import PHASES
from ..step.listener import Listener
from .integration import Integration

_EVENTS = "checkpoint events"


class Saving(Integration):
    def save_file(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        """Wraps a function that is called as `torch.save` is."""
        target = argument(args, kwargs, 1, "f", "filename")
        step, is_scripts = self.begin_save(), not is_called_by_torch()
        with self.checkpoint_phase() if is_scripts else contextlib.nullcontext():
            result = original(*args, **kwargs)
            self.announce("save", target)
            if is_scripts:
                self.end_save(target, step)
        return result

    def begin_save(self) -> int:
        """Returns the step from which a resume would go on."""
        self.tell(Listener.save_begins)
        return self.probe.progress.step

    def end_save(self, target: object, step: int) -> None:
        if not self.context.log.is_open:  # It may be converting a checkpoint of some later step.
            return
        self.guard.run_on_any_thread(LOG, self.probe.checkpoints.saved_steps.add, target, step)
        self.tell(Listener.saved, target)

    def announce(self, action: Literal["save", "load"], target: object) -> None:
        self.guard.run_on_any_thread(_EVENTS, self.probe.checkpoints.events.emit, action, target)

    @contextlib.contextmanager
    def checkpoint_phase(self) -> Iterator[None]:
        """Enters the checkpoint phase. An exception keeps it, to show where the process failed."""
        progress = self.probe.progress
        before = progress.phase
        self.guard.run(PHASES, progress.enter, "checkpoint")
        yield
        self.guard.run(PHASES, progress.enter, before)


def is_called_by_torch() -> bool:
    """Returns whether torch made this call, as it does for checkpoint shards and pickles."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("ulpscope."):
        frame = frame.f_back
    return bool(frame.f_globals.get("__name__", "").startswith("torch."))

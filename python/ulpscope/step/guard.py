"""Runs the probe's code from hooks and patches, and keeps its errors from the trainer."""

import os
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any

import torch

from ..core.gaps import STEPS, Gaps
from ..core.patching import Call
from ..core.torch_internals import COMPILER, is_jit_tracing, set_eval_frame
from ..observe.operations import is_capturing_graph
from .capture import GRAPHS, Capture

# An error in what runs under this name turns that part of the probe off.
CALLS = "following the model"


class Guard:
    """Keeps the probe from entering itself, and from running on other threads or in a trace."""

    def __init__(self, gaps: Gaps) -> None:
        self._gaps, self._stopped = gaps, gaps.stopped
        self._thread = get_ident()
        self._is_detached = False
        self.is_busy = False  # Hooks do nothing meanwhile, since a replay calls modules too.
        self.capture: Capture | None = None  # while the script captures a CUDA graph
        self._update_frame: FrameType | None = None
        self._on_inner_step: Callable[[], None] | None = None
        # The public way to stay uncompiled takes a second to import, and longer on each call.
        if COMPILER.missing:
            self.run = torch.compiler.disable(self.run)  # type: ignore[method-assign]

    def is_open(self) -> bool:
        if self.is_busy or self._is_detached or get_ident() != self._thread:
            return False
        return not (STEPS in self._stopped or is_jit_tracing() or is_capturing_graph())

    def run(self, part: str, work: Call, *args: Any, **kwargs: Any) -> None:
        """Runs the probe's code uncompiled and hidden from its own hooks. It never raises."""
        if part in self._stopped or not self.is_open():
            return
        compiler = set_eval_frame(None)
        self.is_busy = True
        try:
            work(*args, **kwargs)
        except Exception as error:
            self._gaps.handle(part, error)
        finally:
            self.is_busy = False
            set_eval_frame(compiler)

    def run_in_capture(self, work: Call, *args: Any) -> None:
        """Runs code that is fit for a CUDA graph's capture, during which `run` does nothing."""
        if get_ident() == self._thread:
            self._gaps.attempt(GRAPHS, work, *args)

    def run_on_any_thread(self, part: str, work: Call, *args: Any) -> None:
        if not self._is_detached:
            self._gaps.attempt(part, work, *args)

    def is_in_update(self, caller: FrameType) -> bool:
        """Returns whether the frame that claimed an update is still on the stack.

        The stack decides and not a flag, since no hook tells of a step that ended in an exception.
        """
        frame = caller if self._update_frame else None
        while frame and frame is not self._update_frame:
            frame = frame.f_back
        return frame is not None

    def claim_update(
        self, caller: FrameType, on_inner_step: Callable[[], None] | None = None
    ) -> bool:
        """Starts an update. Returns False inside another, as when one optimizer wraps a second.

        `on_inner_step` is called whenever an optimizer is about to step inside this update.
        """
        is_inner = self.is_in_update(caller)
        if is_inner and self._on_inner_step:
            self._on_inner_step()
        if is_inner or self.is_busy:
            return False
        self._update_frame, self._on_inner_step = caller, on_inner_step
        self._thread = get_ident()
        if not self.capture and is_capturing_graph():
            message = (
                f"Step {self._gaps.step()} is being captured in a CUDA graph, with its update. No "
                "step that replays the graph is watched or counted."
            )
            self._gaps.report("steps in a CUDA graph", message, unwatched=True)
        return True

    def release_update(self, caller: FrameType) -> bool:
        """Ends the update. Returns False if it was another frame that claimed it."""
        if caller is not self._update_frame:
            return False
        self._update_frame = self._on_inner_step = None
        return True

    def detach(self) -> None:
        """Makes every hook do nothing from now on, for those that cannot be removed."""
        self._is_detached = True

    def on_fork(self, then: Callable[[], None]) -> None:
        """Leaves a forked child, such as a data loader's worker, unwatched."""

        def in_child() -> None:
            self.detach()
            then()

        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=in_child)

"""The one way from the trainer's code into the probe's."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..gaps import STEPS, Gaps
from ..observe.operations import is_being_recorded, is_capturing_graph
from ..patching import Call
from ..torch_internals import COMPILER, set_eval_frame

# Parts of the probe that an error turns off.
CALLS = "following the model"
STATE = "watching saves and resumes"

_CAPTURED_CALL = (
    "A model's call is being captured in a CUDA graph. On steps that replay it, the loss and the "
    "layers are not watched and no origin can be found. Gradients are checked at each update "
    "outside the graph."
)


class Gate:
    def __init__(self, gaps: Gaps) -> None:
        self.gaps = gaps
        self._thread = threading.get_ident()
        self._forked = False
        self.is_deaf = False
        # The public way to stay uncompiled takes a second to import, and longer on each call.
        self._attempt = torch.compiler.disable(gaps.attempt) if COMPILER.missing else gaps.attempt

    @property
    def is_open(self) -> bool:
        is_trainer = threading.get_ident() == self._thread and not self._forked
        return is_trainer and not (self.is_deaf or self.gaps.is_off(STEPS) or is_being_recorded())

    def run(self, part: str, work: Call, *args: Any, **kwargs: Any) -> None:
        """Runs the probe's code: uncompiled, unheard by its own hooks, and never raising."""
        if not self.is_open:
            if part == CALLS and is_capturing_graph():
                self.gaps.report("CUDA graphs", _CAPTURED_CALL)
            return
        compiler = set_eval_frame(None)
        self.is_deaf = True  # a replay calls modules
        try:
            self._attempt(part, work, *args, **kwargs)
        finally:
            self.is_deaf = False
            set_eval_frame(compiler)

    def update_begins(self) -> None:
        self._thread = threading.get_ident()
        if is_capturing_graph():
            message = (
                f"Step {self.gaps.step()} is being captured in a CUDA graph, with its update. No "
                "step that replays the graph is watched or counted."
            )
            self.gaps.report("steps in a CUDA graph", message, unwatched=True)

    def run_on_any_thread(self, part: str, work: Call, *args: Any) -> None:
        if not self._forked:
            self.gaps.attempt(part, work, *args)

    @contextlib.contextmanager
    def deaf(self) -> Iterator[None]:
        self.is_deaf = True
        try:
            yield
        finally:
            self.is_deaf = False

    def on_fork(self, detach: Callable[[], None]) -> None:
        """A forked child, such as a data loader's worker, is not watched."""

        def in_child() -> None:
            self._forked = True
            detach()

        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=in_child)

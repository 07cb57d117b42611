"""The one way from the trainer's code into the probe's."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ..gaps import Gaps
from ..observe.operations import is_being_recorded
from ..torch_internals import COMPILER, set_eval_frame

Call = Callable[..., Any]

# Parts of the probe that an error turns off. Without the first, the others have no use.
STEPS = "the checks on each step"
CALLS = "following the model"
STATE = "watching saves and resumes"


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
            return
        compiler = set_eval_frame(None)
        self.is_deaf = True  # a replay calls modules
        try:
            self._attempt(part, work, *args, **kwargs)
        finally:
            self.is_deaf = False
            set_eval_frame(compiler)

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

    def follow_this_thread(self) -> None:
        self._thread = threading.get_ident()

    def on_fork(self, detach: Callable[[], None]) -> None:
        """A forked child, such as a data loader's worker, is not watched."""

        def in_child() -> None:
            self._forked = True
            detach()

        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=in_child)


def patch(owner: object, name: str, around: Call) -> None:
    """Replaces a function by `around(original, ...)`, except while torch.compile traces it."""
    original = getattr(owner, name)

    @functools.wraps(original, updated=())
    def patched(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        return around(original, *args, **kwargs)

    setattr(owner, name, patched)


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], index: int, *names: str) -> Any:
    return args[index] if index < len(args) else next(filter(None, map(kwargs.get, names)), None)

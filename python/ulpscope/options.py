from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Literal, get_args

OnFault = Literal["continue", "pause", "exit"]

DEFAULT_PAUSE_TIMEOUT = 600.0  # seconds
FAULT_EXIT_CODE = 3


@dataclass(frozen=True)
class Options:
    dir: str | os.PathLike[str] | None = None
    wait: bool = False
    on_fault: OnFault = "continue"
    pause_timeout: float = DEFAULT_PAUSE_TIMEOUT
    audits: bool = True

    def __post_init__(self) -> None:
        if self.on_fault not in get_args(OnFault):
            choices = ", ".join(get_args(OnFault))
            raise ValueError(f"on_fault is {self.on_fault!r}; choose one of {choices}.")
        if not self.pause_timeout >= 0:
            raise ValueError(f"The pause timeout is {self.pause_timeout}; give 0 or more seconds.")

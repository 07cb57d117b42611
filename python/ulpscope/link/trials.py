"""An editor's request to try float8 on a step, passed from the socket's thread to the trainer's."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Protocol

from ..core.log import Json


@dataclass
class TrialRequest:
    method: str
    params: Json
    answer: Future[Json] = field(default_factory=Future)
    progress: float = 0.0  # from 0 to 1
    is_cancelled: bool = False  # Its editor has gone, so work on it may end.


class TrialRunner(Protocol):
    def wake(self) -> None:
        """A request has come. It is called on the socket's thread."""

    def answer(self, requests: list[TrialRequest]) -> None: ...

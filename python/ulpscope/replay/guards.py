"""Tracks an epsilon that float16 rounds to zero, up to the division or log it should protect."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..core.frames import Stack
from .provenance import POLES, ByStorage, FlushedGuard

_GUARDS = {"add", "clamp", "clamp_min"}


def is_zero_in_float16(eps: object) -> bool:
    return isinstance(eps, float) and 0 < eps <= 2.0**-25  # half its smallest value


class FlushedGuards:
    def __init__(self) -> None:
        self._guarded: ByStorage[FlushedGuard] | None = None

    def follow(
        self, name: str, args: Sequence[object], result: object, stack: Callable[[], Stack]
    ) -> FlushedGuard | None:
        """Records an operation. For one of POLES, returns the flushed epsilon in its operand."""
        if name in _GUARDS and (eps := next(filter(is_zero_in_float16, args), None)):
            assert isinstance(eps, float)
            self._mark(result, FlushedGuard(eps, stack()))
        if self._guarded is None or POLES.get(name, len(args)) >= len(args):
            return None
        operand = args[POLES[name]]
        guard = self._guarded.get(operand) if isinstance(operand, Tensor) else None
        if guard and name == "sqrt":
            self._mark(result, guard)
        return guard

    def _mark(self, result: object, guard: FlushedGuard) -> None:
        if isinstance(result, Tensor) and result.dtype == torch.float16:
            self._guarded = self._guarded or ByStorage()
            self._guarded[result] = guard

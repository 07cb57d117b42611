"""What a call depends on beside its arguments: random number generators and autocast."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterator

import torch


class RandomState:
    def __init__(self, device: torch.device) -> None:
        self._restorers: list[Callable[[], object]] = [
            functools.partial(torch.set_rng_state, torch.get_rng_state()),
            functools.partial(random.setstate, random.getstate()),
        ]
        if device.type not in ("cpu", "meta"):
            backend = torch.get_device_module(device)
            state = backend.get_rng_state(device)
            self._restorers.append(functools.partial(backend.set_rng_state, state, device))
        if numpy_random := sys.modules.get("numpy.random"):
            state = numpy_random.get_state(legacy=False)
            self._restorers.append(functools.partial(numpy_random.set_state, state))

    def restore(self) -> None:
        for restore in self._restorers:
            restore()


AutocastState = dict[str, torch.dtype | None]  # by device type; None where it is off


def autocast_state(device: torch.device) -> AutocastState:
    kinds = [kind for kind in {"cpu", device.type} if torch.amp.is_autocast_available(kind)]
    return {k: torch.get_autocast_dtype(k) if torch.is_autocast_enabled(k) else None for k in kinds}


@contextlib.contextmanager
def autocast_as(state: AutocastState) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind, dtype in state.items():
            # Uncached: the trainer may be in an autocast block, whose cache this would fill.
            stack.enter_context(torch.autocast(kind, dtype, dtype is not None, cache_enabled=False))
        yield

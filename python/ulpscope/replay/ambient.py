"""What a call depends on beside its arguments: random number generators and autocast."""

import contextlib
import functools
import random
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

CPU = torch.device("cpu")


def accelerators(used: Iterable[torch.device]) -> list[torch.device]:
    """Lists every accelerator of the types in use, since a model may be spread or offloaded."""
    kinds = {device.type for device in used} - {"cpu", "meta"}
    if torch.cuda.is_initialized():
        kinds.add("cuda")
    return [device for kind in sorted(kinds) for device in _devices_of(kind)]


@functools.cache
def _devices_of(kind: str) -> list[torch.device]:
    count = torch.get_device_module(kind).device_count()
    return [torch.device(kind, index) for index in range(count)]


class RandomState:
    """A snapshot of the global random generators. Taking it does not sync with a device."""

    def __init__(self, devices: list[torch.device]) -> None:
        self._torch = {CPU: torch.get_rng_state()}
        self._torch.update({d: torch.get_device_module(d).get_rng_state(d) for d in devices})
        self._python = random.getstate()
        numpy_random = sys.modules.get("numpy.random")
        self._numpy = numpy_random and numpy_random.get_state(legacy=False)

    def has_drawn_since(self) -> bool:
        """Whether any of torch's generators has moved on from this snapshot."""
        now = RandomState([device for device in self._torch if device != CPU])._torch
        return not all(torch.equal(state, now[device]) for device, state in self._torch.items())

    def restore_torch(self, devices: Iterable[torch.device]) -> None:
        for device in devices:
            if device == CPU:
                torch.set_rng_state(self._torch[device])
            else:
                torch.get_device_module(device).set_rng_state(self._torch[device], device)

    def restore_if_global(self, generator: Any) -> None:
        """Restores `generator` if it is the one behind `random.random` or `numpy.random.rand`."""
        if generator is random.random.__self__:  # type: ignore[attr-defined]
            random.setstate(self._python)
        elif self._numpy and generator is sys.modules["numpy.random"].rand.__self__:
            generator.set_state(self._numpy)


AutocastState = dict[str, torch.dtype | None]  # by device type; None where it is off


def autocast_state(devices: list[torch.device]) -> AutocastState:
    kinds = filter(torch.amp.is_autocast_available, {"cpu", *(device.type for device in devices)})
    return {k: torch.get_autocast_dtype(k) if torch.is_autocast_enabled(k) else None for k in kinds}


@contextlib.contextmanager
def autocast_as(state: AutocastState) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind, dtype in state.items():
            # Uncached: the trainer may be in an autocast block, whose cache this would fill.
            stack.enter_context(torch.autocast(kind, dtype, dtype is not None, cache_enabled=False))
        yield

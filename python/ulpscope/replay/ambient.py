"""What a call depends on beside its arguments: random number generators and autocast."""

import contextlib
import ctypes
import functools
import random
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import torch

CPU = torch.device("cpu")


def accelerators(*used: torch.device) -> list[torch.device]:
    """Lists every accelerator of the types in use, since a model may be spread or offloaded."""
    return _accelerators(torch.cuda.is_initialized(), frozenset(used))


@functools.cache
def _accelerators(has_cuda: bool, used: frozenset[torch.device]) -> list[torch.device]:
    kinds = {it.type for it in used} - {"cpu", "meta"} | ({"cuda"} if has_cuda else set())
    counts = {kind: torch.get_device_module(kind).device_count() for kind in sorted(kinds)}
    return [torch.device(kind, index) for kind, count in counts.items() for index in range(count)]


class _NumpyState:
    """Reads NumPy's global generator, but only if it has changed, since a read takes 80 µs."""

    _objects: tuple[object, ...] = ()
    _views: tuple[Any, ...] = ()
    _memory = b""
    _state: object = None

    def read(self, library: ModuleType) -> object:
        owner = library.rand.__self__
        objects = owner, getattr(library, "get_bit_generator", object)()  # NumPy 1.24 has it.
        if type(objects[1]) is not library.MT19937:
            return owner.get_state(legacy=False)
        if objects != self._objects:  # These two hold all of the state in their own structs.
            self._objects, self._memory = objects, b""
            self._views = tuple(map(_view_of, objects))
        if (memory := b"".join(self._views)) != self._memory:
            self._memory, self._state = memory, owner.get_state(legacy=False)
        return self._state


def _view_of(value: object) -> Any:
    """Returns a live view of an object's struct, without the reference count at its head."""
    head = object.__basicsize__
    return (ctypes.c_char * (type(value).__basicsize__ - head)).from_address(id(value) + head)


class _PythonState:
    """Reads the `random` module's generator, but only if it has changed. A read makes 625 ints."""

    def __init__(self) -> None:
        self._generator: Any = random.getstate.__self__  # type: ignore[attr-defined]
        self._view = _view_of(self._generator)
        self._seen: object = None
        self._state: tuple[Any, ...] = ()

    def read(self) -> tuple[Any, ...]:
        # The spare value of `gauss` is the only state outside the struct.
        if (seen := (self._view.raw, self._generator.gauss_next)) != self._seen:
            self._seen, self._state = seen, self._generator.getstate()
        return self._state


_NUMPY, _PYTHON = _NumpyState(), _PythonState()


class RandomState:
    """A snapshot of the global random generators. Taking it does not sync with a device."""

    def __init__(self, devices: list[torch.device]) -> None:
        self._torch = {CPU: torch.default_generator.get_state()}
        for device in devices:
            self._torch[device] = torch.get_device_module(device).get_rng_state(device)
        self._python = _PYTHON.read()
        numpy_random = sys.modules.get("numpy.random")
        self._numpy = numpy_random and _NUMPY.read(numpy_random)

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
    state: AutocastState = {}
    for kind in _autocast_kinds(*devices):
        state[kind] = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    return state


@functools.cache
def _autocast_kinds(*devices: torch.device) -> list[str]:
    return list(filter(torch.amp.is_autocast_available, {"cpu", *(it.type for it in devices)}))


@contextlib.contextmanager
def autocast_as(state: AutocastState) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind, dtype in state.items():
            # Uncached: the trainer may be in an autocast block, whose cache this would fill.
            stack.enter_context(torch.autocast(kind, dtype, dtype is not None, cache_enabled=False))
        yield

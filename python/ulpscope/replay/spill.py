"""Moves a replay's tensors to a temporary file while there is no memory for them."""

import ctypes
import functools
import hashlib
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from io import FileIO

import torch
from torch import Tensor

from ..observe.measure import unseen

_CHUNK_BYTES = 2 << 20  # of a tensor on a device, where each chunk costs a sync
_ANY_MEMORY = ctypes.c_char * sys.maxsize  # ctypes would make a new class for each length.


@dataclass(frozen=True)
class Extent:
    start: int
    size: int


def bytes_of(tensor: Tensor) -> Tensor:
    """A flat view of the memory from a dense tensor's first value to its last."""
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    width = tensor.element_size()
    with unseen():
        flat = torch.empty(0, dtype=torch.uint8, device=tensor.device)
        size = (reach + 1) * width if tensor.numel() else 0
        return flat.set_(
            tensor.untyped_storage(), int(tensor.storage_offset()) * width, [size], [1]
        )


def whole_bytes_of(tensor: Tensor) -> Tensor:
    """A flat view of all of a tensor's storage."""
    with unseen():
        return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def digest_of(tensor: Tensor) -> bytes:
    digest = hashlib.sha256()
    _copy_out(bytes_of(tensor), digest.update)
    return digest.digest()


class SpillFile:
    """A temporary file for tensors. It has no name, so it is gone even if the process is killed."""

    def __init__(self) -> None:
        self._file: FileIO | None = None
        self.size = 0

    def can_spare(self, size: int) -> bool:
        """Whether the file could grow by `size`, and still leave the job half of the free space."""
        return self.size + size <= shutil.disk_usage(tempfile.gettempdir()).free - size

    def write(self, data: Tensor, over: Extent | None = None) -> Extent:
        """Writes `data`, a flat byte view from `bytes_of`, and returns where it is in the file.

        It is appended, unless `over` gives an extent of the same size that is no longer needed.
        """
        # Unbuffered, so that a full disk shows now, and leaves nothing for a later call to write.
        file = self._file = self._file or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        extent = over or Extent(self.size, len(data))
        file.seek(extent.start)
        _copy_out(data, functools.partial(_in_full, file.write))
        self.size = max(self.size, extent.start + extent.size)
        return extent

    def read(self, extent: Extent, into: Tensor) -> None:
        assert self._file is not None
        self._file.seek(extent.start)
        read_into = functools.partial(_in_full, self._file.readinto)
        with unseen():
            if into.is_cpu:
                read_into(_memory_of(into))
                return
            for part, staged in _staged_chunks(into):
                read_into(_memory_of(staged))
                part.copy_(staged)

    def close(self) -> None:
        if self._file:
            self._file.close()


def _in_full(transfer: Callable[[memoryview], int | None], memory: memoryview) -> None:
    """Repeats a read or a write, of which the system may do only a part."""
    while memory:
        if not (count := transfer(memory)):
            raise OSError("the temporary file ended early")
        memory = memory[count:]


def _copy_out(data: Tensor, consume: Callable[[memoryview], object]) -> None:
    """Passes the bytes to `consume`, which must not keep them."""
    with unseen():
        if data.is_cpu:
            consume(_memory_of(data))
            return
        for part, staged in _staged_chunks(data):
            consume(_memory_of(staged.copy_(part)))


def _memory_of(data: Tensor) -> memoryview:
    """Returns a flat byte tensor's own memory. `numpy()` would forbid resizing its storage."""
    size = data.numel()
    if size and int(data.storage_offset()) + size > data.untyped_storage().nbytes():
        raise RuntimeError("a tensor's memory was freed while the probe still needed it")
    return memoryview(_ANY_MEMORY.from_address(data.data_ptr()))[:size]


def _staged_chunks(data: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields each chunk of a tensor on a device, with a reused host buffer of its size."""
    staged = torch.empty(min(_CHUNK_BYTES, len(data)), dtype=torch.uint8, device="cpu")
    for part in data.split(_CHUNK_BYTES):
        yield part, staged[: len(part)]

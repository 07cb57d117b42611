"""Moves a replay's tensors to a temporary file while there is no memory for them."""

import hashlib
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

import torch
from torch import Tensor

from ..observe.measure import unseen

# On the host the buffer stays in the cache. On a device each chunk costs a sync.
_HOST_CHUNK_BYTES, _DEVICE_CHUNK_BYTES = 256 << 10, 2 << 20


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
    with unseen():
        for part, staged, buffer in _chunks(bytes_of(tensor)):
            staged.copy_(part)
            digest.update(buffer)
    return digest.digest()


class SpillFile:
    """A temporary file for tensors. It has no name, so it is gone even if the process is killed."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._size = 0

    def can_spare(self, size: int) -> bool:
        """Whether the file could grow by `size`, and still leave the job half of the free space."""
        return self._size + size <= shutil.disk_usage(tempfile.gettempdir()).free - size

    def write(self, data: Tensor) -> Extent:
        """Appends `data`, a flat byte view from `bytes_of`, and returns where it is in the file."""
        file = self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        extent = Extent(self._size, len(data))
        file.seek(extent.start)
        with unseen():
            for part, staged, buffer in _chunks(data):
                staged.copy_(part)
                file.write(buffer)
        file.flush()  # so that a full disk shows now, while the data is still in memory
        self._size += extent.size
        return extent

    def read(self, extent: Extent, into: Tensor) -> None:
        assert self._file is not None
        self._file.seek(extent.start)
        with unseen():
            for part, staged, buffer in _chunks(into):
                self._file.readinto(buffer)  # type: ignore[attr-defined]
                part.copy_(staged)

    def close(self) -> None:
        if self._file:
            self._file.close()


def _chunks(data: Tensor) -> Iterator[tuple[Tensor, Tensor, memoryview]]:
    """Yields each chunk of `data` with a reused CPU buffer, both as a tensor and as bytes."""
    size = _HOST_CHUNK_BYTES if data.is_cpu else _DEVICE_CHUNK_BYTES
    buffer = bytearray(min(size, max(len(data), 1)))
    staged = torch.frombuffer(buffer, dtype=torch.uint8)
    for part in data.split(size):
        yield part, staged[: len(part)], memoryview(buffer)[: len(part)]

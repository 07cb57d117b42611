"""Holds a profile's tensors, in memory while there is room and otherwise in temporary files."""

from __future__ import annotations

import contextlib
import copy
import math
import shutil
import sys
import tempfile
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator

import torch
from torch import Tensor

from ..observe.memory import release_host_memory, usage
from ..replay.spill import Extent, SpillFile, bytes_of

# Over training's own peak: where tensors begin to go to a file, and where a profile ends. The rest
# of 5% is for what kernels allocate for themselves.
_TARGET, _ALLOWANCE = 0.005, 0.03
_SMALL = 16 << 10  # bytes; a smaller tensor is not worth a write
_UNCHECKED = 512 << 10  # bytes that may be allocated between two looks at the memory in use
_RECORDING_BYTES = 1 << 20  # of small leaves, which stay in memory while the step runs
_DISK_SHARE = 0.5  # of the free space, which the job's checkpoints may need too


class Abandoned(Exception):
    """The profile cannot be made. The message completes "The step was not profiled, as ..."."""


class NoRoom(Abandoned):
    def __init__(self, lacking: int, needer: str = "it") -> None:
        self.lacking = lacking
        super().__init__(
            f"{needer} would have needed {math.ceil(lacking / 2**20):,} MiB more memory than "
            "training itself has used. Profile a run with a smaller batch"
        )


class _File(SpillFile):
    """It is closed when the last tensor in it has been dropped."""

    def __init__(self) -> None:
        super().__init__()
        # By size. To write over old pages is many times faster than to have the system find more.
        self.unused: dict[int, list[Extent]] = defaultdict(list)

    def __del__(self) -> None:
        self.close()


class _Space:
    """An extent of a file, which may be written over once no tensor refers to it."""

    __slots__ = ("extent", "file")

    def __init__(self, file: _File, extent: Extent) -> None:
        self.file, self.extent = file, extent

    def __del__(self) -> None:
        self.file.unused[self.extent.size].append(self.extent)


class Held:
    """A flat tensor, which is not written to while it is held."""

    __slots__ = ("__weakref__", "device", "dtype", "extent", "size", "space", "tensor")

    def __init__(self, flat: Tensor) -> None:
        self.tensor: Tensor | None = flat
        self.size, self.dtype, self.device = flat.numel(), flat.dtype, flat.device
        self.space: _Space | None = None
        self.extent = Extent(0, 0)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize

    def part(self, start: int, stop: int) -> Held:
        part, width = copy.copy(self), self.dtype.itemsize
        part.size = stop - start
        part.tensor = None if self.tensor is None else self.tensor[start:stop]
        part.extent = Extent(self.extent.start + start * width, part.bytes)
        return part

    def read_as(self, dtype: torch.dtype, device: torch.device) -> Held:
        """The same bytes, as values of another dtype on another device."""
        other = copy.copy(self)
        other.size, other.dtype, other.device = self.bytes // dtype.itemsize, dtype, device
        if self.tensor is not None:
            other.tensor = (self.tensor.view(dtype) if self.size else self.tensor).to(device, dtype)
        return other

    def get(self) -> Tensor:
        if self.tensor is not None:
            return self.tensor
        assert self.space is not None
        flat = torch.empty(self.size, dtype=self.dtype, device=self.device)
        self.space.file.read(self.extent, bytes_of(flat))
        return flat


class Store:
    # By device: the peak that the last profile left behind, and training's own peak before it.
    # Otherwise each profile would raise the limit of the next.
    _raised: dict[torch.device, tuple[int, int]] = {}  # noqa: RUF012

    def __init__(self) -> None:
        self._file = _File()
        self._files = weakref.WeakSet([self._file])
        self._disk_bytes: float | None = None
        self._resident: deque[weakref.ref[Held]] = deque()  # oldest first
        self._peaks: dict[torch.device, int] = {}
        self._mapped: dict[torch.device, int] = {}
        self._unchecked = 0
        self._recorded_bytes = 0
        self.written_bytes = 0

    def snapshot(self, flat: Tensor) -> Held:
        """Copies a live tensor, without adding to the memory that the step needs."""
        held = Held(flat)
        self.detach(held)
        return held

    def detach(self, held: Held) -> None:
        """Replaces a reference to a live tensor with a copy."""
        if held.tensor is None:
            return
        fits = held.bytes < _SMALL and self._recorded_bytes < _RECORDING_BYTES
        if fits or held.bytes <= 64:
            self._recorded_bytes += held.bytes
            held.tensor = held.tensor.clone()
        else:
            self._write(held)

    def keep(self, flat: Tensor) -> Held:
        """Holds a tensor that the profile made, in memory until `make_room` needs the space."""
        held = Held(flat)
        if held.bytes >= _SMALL:
            self._resident.append(weakref.ref(held))
        return held

    def keep_for_later_run(self, flat: Tensor) -> Held:
        """As `keep`, but on the host it goes to the file at once, as it would before that run.

        Meanwhile it would fill the heap, and each temporary would then need fresh pages.
        """
        held = self.keep(flat)
        if flat.is_cpu and held.bytes >= _SMALL:
            with contextlib.suppress(Abandoned):  # Memory may have the room that the disk lacks.
                self._write(held)
        return held

    def start_file(self) -> None:
        """Starts another file, so that what is written next can be freed apart from the rest."""
        self._file = _File()
        self._files.add(self._file)

    def make_room(self, device: torch.device, size: int) -> None:
        """Spills tensors until `size` more bytes fit under the limit."""
        self._unchecked += size
        if self._unchecked < _UNCHECKED:
            return
        self._unchecked = 0
        if self._lacks(device, size) <= 0:
            return
        if not self._resident and self._lacks(device, size, _ALLOWANCE) <= 0:
            return
        self._release(device)
        # Freeing more than is needed makes this slow path rare.
        while (lacking := self._lacks(device, 2 * size)) > 0 and self._spill(device, 2 * lacking):
            self._release(device)
        if (lacking := self._lacks(device, size, _ALLOWANCE)) > 0:
            raise NoRoom(lacking)

    def room(self, device: torch.device) -> int:
        """The bytes that a profile may add to what is in use now."""
        self._release(device)
        return -self._lacks(device, 0, _ALLOWANCE) if usage(device) else sys.maxsize

    def close(self) -> None:
        for file in list(self._files):
            file.close()
        for device, peak in self._peaks.items():
            self._release(device)
            if used := usage(device):
                self._raised[device] = (used.peak, peak)

    @staticmethod
    def _release(device: torch.device) -> None:
        if device.type == "cpu":
            release_host_memory()

    def _lacks(self, device: torch.device, size: int, allowance: float | None = None) -> int:
        if (used := usage(device)) is None:
            return 0
        if device not in self._peaks:
            left, own = self._raised.get(device, (0, 0))
            self._peaks[device] = own if used.peak <= left else used.peak
            self._mapped[device] = used.mapped
        # The code of float32 kernels comes into memory too, and no spill makes room for it.
        now = used.now - max(used.mapped - self._mapped[device], 0)
        limit = self._peaks[device] * (1 + (_TARGET if allowance is None else allowance))
        return now + size - int(limit)

    def _spill(self, device: torch.device, wanted: int) -> bool:
        """False if nothing was left to move."""
        freed = 0
        for held in self._oldest(device):
            self._write(held)
            freed += held.bytes
            if freed >= wanted:
                break
        return freed > 0

    def _oldest(self, device: torch.device) -> Iterator[Held]:
        for _ in range(len(self._resident)):
            reference = self._resident.popleft()
            if (held := reference()) is not None and held.tensor is not None:
                if held.device == device:
                    yield held
                else:
                    self._resident.append(reference)

    def _write(self, held: Held) -> None:
        assert held.tensor is not None
        unused = self._file.unused[held.bytes]
        over = unused.pop() if unused else None
        try:
            if self._disk_bytes is None:
                self._disk_bytes = _DISK_SHARE * shutil.disk_usage(tempfile.gettempdir()).free
            if not over and held.bytes + sum(file.size for file in self._files) > self._disk_bytes:
                raise OSError
            held.extent = self._file.write(bytes_of(held.tensor), over)
        except OSError:
            raise Abandoned("the temporary folder has too little room. Set TMPDIR") from None
        self.written_bytes += held.bytes
        held.space, held.tensor = _Space(self._file, held.extent), None

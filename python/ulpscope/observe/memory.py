"""How much memory this process uses on a device, and the most that it has used."""

import contextlib
import ctypes
import functools
import re
from dataclasses import dataclass

import torch

_RESIDENT = re.compile(rb"VmHWM:\s*(\d+) kB\s+VmRSS:\s*(\d+)(?:[^F]*File:\s*(\d+))?")


@dataclass(frozen=True)
class Usage:
    now: int  # bytes
    peak: int
    mapped: int = 0  # of `now`: pages of files, such as a library's code


def usage(device: torch.device) -> Usage | None:
    """Returns the usage of torch's allocator, or the host's resident memory. None if unknown."""
    if device.type == "cpu":
        return _resident()
    backend = torch.get_device_module(device)
    if not hasattr(backend, "max_memory_allocated"):
        return None
    return Usage(backend.memory_allocated(device), backend.max_memory_allocated(device))


def _resident() -> Usage | None:
    try:
        with open("/proc/self/status", "rb", buffering=0) as file:
            found = _RESIDENT.search(file.read(4096))
    except OSError:
        return None
    return (
        Usage(int(found[2]) << 10, int(found[1]) << 10, int(found[3] or 0) << 10) if found else None
    )


def release_host_memory() -> None:
    """Hands freed memory back to the system. glibc keeps it, and it then counts as resident."""
    call_glibc("malloc_trim", 0)


def call_glibc(function: str, *args: int) -> None:
    """Does nothing with another C library."""
    with contextlib.suppress(OSError, AttributeError, TypeError):
        getattr(_c_library(), function)(*args)


@functools.cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)


class Heap:
    """Keeps the probe's small allocations from raising the peak of a trainer on the CPU.

    They land between its large tensors, whose freed memory then stays resident but is not reused.
    """

    limit: int | None = None  # resident bytes above which an audit hands back free pages
    _bytes_read = 0
    _level = 0  # resident bytes after the first micro-batch of the step

    def audit_begins(self, *, is_start_up: bool) -> None:
        """Sets the limit to the peak so far, once that is the peak of ordinary steps.

        Pages that are handed back must be faulted in again, which costs more than the audit.
        """
        self.limit = used.peak if not is_start_up and (used := _resident()) else 0

    def micro_batch_ended(self, *, is_first: bool) -> None:
        """Frees pages if what is kept of each micro-batch has made the heap grow by 1%."""
        if used := _resident():
            if is_first:
                self._level = used.now
            elif used.now > self._level + used.peak // 100:
                release_host_memory()

    def tensor_read(self, size: int) -> None:
        self._bytes_read += size
        if self.limit is not None and self._bytes_read >= 16 << 20:
            self._bytes_read = 0
            if (used := _resident()) and used.now > self.limit:
                release_host_memory()


HEAP = Heap()

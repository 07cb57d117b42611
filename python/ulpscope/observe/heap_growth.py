"""Keeps a check or a profile from leaving a CPU trainer with a larger heap.

glibc seldom shrinks its heap, and training then spreads its tensors over all of it. So a heap that
has grown for a moment raises the peak of every later step, even if its free pages were handed back.
Here what does not fit in the heap is mapped on its own, and unmapped when it is freed.
"""

import contextlib
import os
import weakref
from collections.abc import Iterator

from .memory import call_glibc, release_host_memory

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# glibc raises its threshold to the size of each block that is freed, up to the second of these, and
# keeps the one for trimming at twice that. Neither can be read back, so both are left where glibc
# itself would end up. That treats a step that repeats in the same way.
_LOW, _LARGEST = 128 << 10, 32 << 20

_holders: weakref.WeakSet[object] = weakref.WeakSet()


def hold(holder: object) -> None:
    """Stops the heap's growth until `let_go` has been called for each holder."""
    _holders.add(holder)
    _set_threshold(_LOW)


def let_go(holder: object) -> None:
    if holder in _holders:
        _holders.discard(holder)
        if not _holders:
            _set_threshold(_LARGEST)
            release_host_memory()  # The optimizer's temporaries come on top of what is resident.


@contextlib.contextmanager
def held_by(holder: object) -> Iterator[None]:
    hold(holder)
    try:
        yield
    finally:
        let_go(holder)


def _set_threshold(size: int) -> None:
    """Does nothing without glibc, or where the user has chosen a threshold."""
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    if not ("MALLOC_MMAP_THRESHOLD_" in os.environ or "mmap_threshold" in tunables):
        call_glibc("mallopt", _M_MMAP_THRESHOLD, size)
        if not ("MALLOC_TRIM_THRESHOLD_" in os.environ or "trim_threshold" in tunables):
            call_glibc("mallopt", _M_TRIM_THRESHOLD, 2 * size)

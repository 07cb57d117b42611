"""The time on events."""

from __future__ import annotations

from time import monotonic, time

_EPOCH = time() - monotonic()


def now() -> float:
    """Unix seconds that never jump, whatever is done to the system's clock after the start."""
    return _EPOCH + monotonic()

"""The two clocks: one for the time on events, and one for the probe's time budgets."""

from collections.abc import Callable
from time import monotonic, perf_counter, time

_EPOCH = time() - monotonic()

# Seconds from any starting point. Tests replace it, so that they do not depend on the machine.
timer: Callable[[], float] = perf_counter


def now() -> float:
    """Returns Unix seconds that never jump, even if the system's clock is set later."""
    return _EPOCH + monotonic()

"""Ignores warnings while the probe runs a step again."""

import contextlib
import warnings
from collections.abc import Iterator


@contextlib.contextmanager
def ignoring_warnings() -> Iterator[None]:
    """After `catch_warnings`, each warning that the script has had once would be shown again."""
    filters = warnings.filters
    warnings.filters = [("ignore", None, Warning, None, 0), *filters]
    try:
        yield
    finally:
        warnings.filters = filters

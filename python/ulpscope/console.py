from __future__ import annotations

import contextlib
import sys


def say(text: str) -> None:
    """Writes to the job's log. A closed or full stderr is no reason to stop training."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        sys.stderr.write("".join(f"[ulpscope] {line}\n" for line in text.splitlines()))
        sys.stderr.flush()

"""Prints the probe's messages to the job's stderr."""

import contextlib
import re
import sys

from .redact import redact

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")  # all but the newline


def say(text: str) -> None:
    """Writes to the job's log, without secrets and with control characters escaped.

    A closed or full stderr is no reason to stop training.
    """
    with contextlib.suppress(OSError, ValueError, AttributeError):
        printable = _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", redact(text))
        lines = printable.removesuffix("\n").split("\n")
        sys.stderr.write("".join(f"[ulpscope] {line}\n" for line in lines))
        sys.stderr.flush()

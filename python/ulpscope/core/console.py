import contextlib
import re
import sys

from .redact import redact

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def say(text: str) -> None:
    """Writes to the job's log, without secrets and with control characters escaped.

    A closed or full stderr is no reason to stop training.
    """
    with contextlib.suppress(OSError, ValueError, AttributeError):
        lines = redact(text).removesuffix("\n").split("\n")
        sys.stderr.write("".join(f"[ulpscope] {_printable(line)}\n" for line in lines))
        sys.stderr.flush()


def _printable(line: str) -> str:
    return _CONTROL.sub(lambda found: f"\\x{ord(found[0]):02x}", line)

"""The environment variables through which a process learns that it should be watched."""

import os
import shlex

from .core.identity import given_rank
from .flags import parse_options
from .options import Options

WATCH = "ULPSCOPE_WATCH"
_WATCHED_RANK = "ULPSCOPE_WATCHED_RANK"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")


def export(options: Options) -> None:
    """Has every Python process that starts below this one watched with these options."""
    os.environ[WATCH] = shlex.join(options.as_flags())
    os.environ.pop(_WATCHED_RANK, None)
    paths = (_STARTUP, os.environ.get("PYTHONPATH"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def inherited_options() -> Options | None:
    """Reads ULPSCOPE_WATCH, which is a folder or flags. Raises ValueError if it is neither."""
    value = os.environ.get(WATCH, "").strip()
    if not value:
        return None
    try:
        options = parse_options(shlex.split(value)) if value[0] == "-" else Options(dir=value)
    except ValueError as error:
        raise ValueError(f"{WATCH} has a bad flag: {error}") from None
    if not os.path.isabs(options.dir or ""):
        raise ValueError(
            f"{WATCH} names no run folder. Set it to an absolute path, or to flags that include "
            "--dir and an absolute path."
        )
    return options


def claim_rank() -> None:
    """Marks this process's rank as watched. Its helpers inherit it, and would pass for it."""
    if given_rank() is not None:
        os.environ[_WATCHED_RANK] = f"{os.getpid()} {_rank()}"


def is_helper_of_a_rank() -> bool:
    pid, _, rank = os.environ.get(_WATCHED_RANK, "").partition(" ")
    return rank == _rank() and pid != str(os.getpid())  # A rank may restart itself with exec.


def _rank() -> str:
    names = ("LOCAL_RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID")
    return ",".join([given_rank() or "", *(os.environ.get(name, "") for name in names)])

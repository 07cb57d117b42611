"""The options of the command line and of `watch`."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, get_args
from urllib.parse import urlsplit

if TYPE_CHECKING:
    from .link.listen import Listen

OnFault = Literal["continue", "pause", "exit"]

DEFAULT_PAUSE_TIMEOUT = 600.0  # seconds
FAULT_EXIT_CODE = 3
_WORKER_ATTACH_SECONDS = 15.0  # seconds; an editor looks for new ranks every one or two
CHECKPOINT_DTYPES = ("float64", "float32", "bfloat16", "float16", "float8_e4m3fn", "float8_e5m2")


@dataclass(frozen=True)
class Options:
    dir: str | os.PathLike[str] | None = None
    wait: bool = False
    on_fault: OnFault = "continue"
    pause_timeout: float = DEFAULT_PAUSE_TIMEOUT
    audits: bool = True
    checkpoint_dtype: str | None = None
    listen: str | None = None
    # Absolute, since a worker may start in another directory.
    tls_cert: str | None = None
    tls_key: str | None = None
    notify: str | None = field(default=None, repr=False)  # a secret
    # In a worker: the probe of the process that started it, and its place among its siblings.
    parent: str | None = None
    worker_index: int | None = None
    profile_at: Sequence[int] = ()

    def __post_init__(self) -> None:
        if self.on_fault not in get_args(OnFault):
            choices = ", ".join(get_args(OnFault))
            raise ValueError(f"on_fault is {self.on_fault!r}; choose one of {choices}.")
        if self.checkpoint_dtype not in (None, *CHECKPOINT_DTYPES):
            choices = ", ".join(CHECKPOINT_DTYPES)
            raise ValueError(
                f"The checkpoint dtype is {self.checkpoint_dtype!r}; choose one of {choices}."
            )
        if not self.pause_timeout >= 0:
            raise ValueError(f"The pause timeout is {self.pause_timeout}; give 0 or more seconds.")
        if not all(type(step) is int and step >= 0 for step in self.profile_at):
            raise ValueError("A step to profile is a whole number, from 0.")
        if (self.tls_cert or self.tls_key) and not self.listen:
            raise ValueError("TLS is for a socket beyond loopback. Also say where to listen.")
        if self.notify is not None and not _is_web_address(self.notify):
            raise ValueError(
                "The URL to notify must begin with https:// or http://, name a host, and have no "
                "spaces and no user name."
            )
        if remote := self.remote:
            remote.check()

    @property
    def remote(self) -> Listen | None:
        if self.listen is None:
            return None
        from .link.listen import Listen

        return Listen(self.listen, self.tls_cert, self.tls_key)

    @property
    def attach_timeout(self) -> float:
        """Seconds that `wait` waits for an editor. A worker's is short: the editor may be gone."""
        return _WORKER_ATTACH_SECONDS if self.parent else math.inf

    def as_flags(self) -> list[str]:
        """For `python -m ulpscope`."""
        valued = {
            "--dir": self.dir and os.fspath(self.dir),
            "--on-fault": self.on_fault,
            "--pause-timeout": str(self.pause_timeout),
            "--checkpoint-dtype": self.checkpoint_dtype,
            "--listen": self.listen,
            "--tls-cert": self.tls_cert,
            "--tls-key": self.tls_key,
            "--notify": self.notify,
            "--parent": self.parent,
        }
        flags = [f"{flag}={value}" for flag, value in valued.items() if value]
        flags += [f"--profile-at={step}" for step in self.profile_at]
        return flags + ["--wait"] * self.wait + ["--no-audits"] * (not self.audits)


def _is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_host = bool(parts.hostname) and parts.port != 0 and parts.username is None
    except ValueError:
        return False
    return has_host and parts.scheme in ("http", "https") and url.split() == [url]

"""The probe that Ulpscope runs inside a PyTorch trainer.

`watch` and `on_finding` are the public API. `python -m ulpscope train.py` needs neither.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from .options import DEFAULT_PAUSE_TIMEOUT, OnFault, Options
from .version import __version__

if TYPE_CHECKING:
    import torch

__all__ = ["__version__", "on_finding", "watch"]

F = TypeVar("F", bound=Callable[[dict[str, Any]], object])


def on_finding(callback: F) -> F:
    """Call `callback` once with each finding of this process, as a dict. Usable as a decorator.

    The dict has `kind`, `severity`, `message`, `fix`, `step`, `rank` and `phase`, and where they
    apply `module`, `op`, `file` and `line`. Training waits for the callback, and goes on if it
    raises. This does not start the probe: without one, the callback is never called.
    """
    from .core import callbacks

    if not callable(callback):
        raise TypeError(f"on_finding() needs a function, not {type(callback).__name__}.")
    callbacks.add(callback)
    return callback


def watch(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    name: str | None = None,
    dir: str | os.PathLike[str] | None = None,
    wait: bool = False,
    on_fault: OnFault = "continue",
    pause_timeout: float = DEFAULT_PAUSE_TIMEOUT,
    audits: bool = True,
    profile_at: Iterable[int] = (),
    checkpoint_dtype: torch.dtype | str | None = None,
    listen: str | None = None,
    tls_cert: str | os.PathLike[str] | None = None,
    tls_key: str | os.PathLike[str] | None = None,
    notify: str | None = None,
) -> None:
    """Watch the training of `model`, from now until the process exits.

    Call it once for each model. The first call starts the probe, and its options hold for the
    process; under `python -m ulpscope`, the command line's do. Scalers, and optimizers that are
    not given, are found when they step.

    Args:
        name: What to call the model. The default is its class name.
        dir: The run's folder. The default is a new one under `.ulpscope/runs`.
        wait: Block until an editor has attached.
        on_fault: What an error finding does when no editor is attached.
        pause_timeout: Seconds for which `on_fault="pause"` waits for an editor.
        audits: Look inside some steps, for layer ranges and silent faults.
        profile_at: Steps of which to record a precision profile, counted from 0.
        checkpoint_dtype: The dtype in which weights must be saved, checked when they are loaded.
        listen: "HOST" or "HOST:PORT" on which to listen beside loopback.
        tls_cert: A PEM certificate, to encrypt that socket.
        tls_key: Its key, unless that is in the same file.
        notify: The URL of a webhook, such as Slack's, to which errors and incidents are posted.
    """
    import torch

    from .session import Session
    from .workers import Workers

    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"watch() needs a torch.nn.Module first, not {type(model).__name__}.")
    if optimizer is not None and not hasattr(optimizer, "param_groups"):
        raise TypeError(f"watch() needs an optimizer second, not {type(optimizer).__name__}.")
    policy = None if checkpoint_dtype is None else str(checkpoint_dtype).removeprefix("torch.")
    cert, key = (os.path.abspath(path) if path else None for path in (tls_cert, tls_key))
    options = Options(
        dir,
        wait,
        on_fault,
        pause_timeout,
        audits,
        policy,
        listen,
        cert,
        key,
        notify,
        profile_at=tuple(profile_at),
    )
    woken = Workers.followed.wake() if Workers.followed else None
    session = woken or Session.shared(options)
    session.watch(model, optimizer, name)
    session.wait_if_asked()


def load_ipython_extension(shell: object) -> None:
    """Watch what a notebook trains from now on. IPython calls this for `%load_ext ulpscope`."""
    from .notebook import Notebook

    Notebook(shell).load()


def unload_ipython_extension(_shell: object) -> None:
    """End the run, and take the probe out of torch. IPython calls this for `%unload_ext`."""
    from .notebook import Notebook

    if Notebook.loaded:
        Notebook.loaded.unload()

"""Runs the command of `--exec`, and passes on its signals, its open files and how it ends."""

import contextlib
import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from collections import deque
from typing import NoReturn

from .core.console import say

_NAMES = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "ALRM", "XCPU", "URG", "ABRT", "BREAK")
_FORWARDED = [getattr(signal, f"SIG{name}") for name in _NAMES if hasattr(signal, f"SIG{name}")]
_POLL_SECONDS = 0.05


class Command:
    def __init__(self, words: list[str]) -> None:
        """Forks, so call it before any thread is started."""
        self._words = words
        self._monitor = _GroupMonitor() if hasattr(os, "fork") else None

    def run(self) -> int:
        """Returns the command's exit code, or the negated number of the signal that killed it."""
        received: deque[int] = deque()
        for number in _FORWARDED:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, lambda number, _: received.append(number))
        try:
            child = _start(self._words)
        except OSError as error:
            advice = "Check its #! line and its permissions, or put its interpreter before it."
            say(f"Cannot run {self._words[0]}: {error.strerror}. {advice}")
            return 126
        if self._monitor:
            self._monitor.kill_with_this_process(child.pid)
        while child.poll() is None:
            numbers = [received.popleft() for _ in range(len(received))]
            time.sleep(_POLL_SECONDS)  # A scheduler signals the processes of a job one by one.
            for number in numbers:
                # On Windows a signal comes from the console, which sends it to the command too.
                if self._monitor and not self._monitor.has_reached(child.pid, number):
                    with contextlib.suppress(OSError):
                        child.send_signal(number)
        return child.returncode

    def close(self) -> None:
        if self._monitor:
            self._monitor.close()


def _start(words: list[str]) -> subprocess.Popen[bytes]:
    """Starts a command. As in a shell, an executable text file with no #! is a shell script."""
    try:
        return subprocess.Popen(words, close_fds=False)
    except OSError as error:
        path, shell = shutil.which(words[0]), shutil.which("bash") or shutil.which("sh")
        if error.errno != errno.ENOEXEC or not (path and shell) or path.endswith(".py"):
            raise
    return subprocess.Popen([shell, path, *words[1:]], close_fds=False)


def end_as(status: int) -> NoReturn:
    """Ends this process as the command ended, given what `Command.run` returned."""
    if status < 0:
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # or it would replace the command's core
        with contextlib.suppress(OSError):  # SIGKILL has no handler
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(exit_code(status))


def exit_code(status: int) -> int:
    """Returns the code that a shell would show."""
    return 128 - status if status < 0 else status


class _GroupMonitor:
    """An idle child process, which tells a signal to this process from one to the whole job.

    Ctrl+C and schedulers signal the command too, and a second signal would interrupt the save that
    the first began. The child gets exactly those signals. It also passes on SIGKILL.
    """

    def __init__(self) -> None:
        requests, self._requests = os.pipe()
        self._replies, replies = os.pipe()
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
        self._pid = os.fork()
        if self._pid == 0:
            try:
                os.close(self._requests)
                _serve(requests, replies)
            finally:
                os._exit(0)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(requests)
        os.close(replies)

    def kill_with_this_process(self, pid: int) -> None:
        with contextlib.suppress(OSError):
            os.write(self._requests, b"%d\n" % pid)

    def has_reached(self, pid: int, number: int) -> bool:
        """Returns whether the signal that this process got was also sent to `pid`."""
        with contextlib.suppress(OSError):
            os.write(self._requests, b"%d\n" % number)
            return os.read(self._replies, 1) == b"y" and os.getpgid(pid) == os.getpgrp()
        return False

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)


def _serve(requests: int, replies: int) -> None:
    """Reads the command's pid, and then says of each signal number whether it is pending."""
    with open(requests, "rb") as lines:
        command = int(lines.readline())
        for number in map(int, lines):
            is_pending = number in signal.sigpending()
            if is_pending:
                signal.sigwait([number])
            os.write(replies, b"y" if is_pending else b"n")
    os.kill(command, signal.SIGKILL)  # The pipe closes first only if the parent was killed.

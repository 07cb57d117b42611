"""Runs the user's program exactly as if Python had started it directly."""

import builtins
import contextlib
import importlib.machinery
import os
import runpy
import shlex
import shutil
import sys
import types
from dataclasses import dataclass

from .core.console import say

_SHELL_SUFFIXES = (".sh", ".bash", ".zsh", ".sbatch", ".slurm", ".pbs", ".job", ".bat")


@dataclass(frozen=True)
class Target:
    name: str
    arguments: list[str]
    is_module: bool

    @property
    def path(self) -> str:
        return os.path.abspath(self.name)

    @property
    def is_other_program(self) -> bool:
        """Whether this names a command on PATH, a binary, or a script in another language."""
        if self.is_module or self.name.endswith(".py"):
            return False
        # A checkout may have a folder named like its command, as TRL's has.
        if not (
            os.path.isfile(self.name) or os.path.exists(os.path.join(self.name, "__main__.py"))
        ):
            return shutil.which(self.name) is not None
        line = self._head().partition(b"\n")[0]
        if line.startswith(b"#!"):
            return b"python" not in line and b" uv " not in line and not self.is_console_script
        return b"\0" in line or self.name.endswith(_SHELL_SUFFIXES)

    @property
    def is_console_script(self) -> bool:
        """Whether this is a package's command, such as `accelerate`, which may be a launcher."""
        if self.is_module or os.path.basename(os.path.dirname(self.path)) != "bin":
            return False
        # For a long path, pip writes #!/bin/sh and names Python on the second line.
        head = self._head()
        is_python = b"python" in head.partition(b"\n")[0] or b"\n'''exec'" in head
        return head.startswith(b"#!") and is_python

    def _head(self) -> bytes:
        with contextlib.suppress(OSError):
            if os.path.isfile(self.name):  # Reading a pipe would take the script away from Python.
                with open(self.name, "rb") as file:
                    return file.read(256)
        return b""

    def run(self) -> None:
        main = types.ModuleType("__main__")
        vars(main)["__builtins__"] = builtins
        sys.modules["__main__"] = main
        sys.argv = [self.name, *self.arguments]
        if self.is_module:
            _run_module(self.name, alter_argv=True)
        elif os.path.isdir(self.path):
            _search_first(self.path)
            _run_module("__main__", alter_argv=False)
        else:
            _search_first(os.path.dirname(os.path.realpath(self.path)))
            loader = importlib.machinery.SourceFileLoader("__main__", self.path)
            vars(main).update(__file__=self.path, __loader__=loader, __cached__=None)
            try:
                code = compile(loader.get_data(self.path), self.path, "exec", dont_inherit=True)
            except SyntaxError:
                if not self.name.endswith(".py"):  # A shell script needs no #! and no suffix.
                    say(f"If this is a shell script, use --exec bash {shlex.quote(self.name)}")
                raise
            exec(code, vars(main))


def _run_module(name: str, *, alter_argv: bool) -> None:
    # `__main__` has to outlive the program, for pickling in threads and exit handlers. The public
    # `runpy.run_module` would restore the previous one.
    if run_as_main := getattr(runpy, "_run_module_as_main", None):
        run_as_main(name, alter_argv)
    else:
        say("This Python lacks runpy._run_module_as_main, so exit handlers will not see __main__.")
        del sys.modules["__main__"]  # or a folder's own would not be found
        runpy.run_module(name, run_name="__main__", alter_sys=True)


def _search_first(folder: str) -> None:
    """Puts `folder` in place of the working directory in `sys.path`, unless run with -P."""
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = folder

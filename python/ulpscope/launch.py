"""Runs the user's program so that it cannot tell that Python did not start it directly."""

from __future__ import annotations

import builtins
import importlib.machinery
import os
import runpy
import sys
import types
from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    name: str
    arguments: list[str]
    is_module: bool

    @property
    def path(self) -> str:
        return os.path.abspath(self.name)

    def run(self) -> None:
        # The program's own `__main__` has to outlive it, for pickling in threads and exit
        # handlers. The public functions of runpy would take it away again.
        main = types.ModuleType("__main__")
        vars(main)["__builtins__"] = builtins
        sys.modules["__main__"] = main
        sys.argv = [self.name, *self.arguments]
        if self.is_module:
            runpy._run_module_as_main(self.name)  # type: ignore[attr-defined]
        elif os.path.isdir(self.path):
            _search_first(self.path)
            runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        else:
            _search_first(os.path.dirname(os.path.realpath(self.path)))
            loader = importlib.machinery.SourceFileLoader("__main__", self.path)
            vars(main).update(__file__=self.path, __loader__=loader, __cached__=None)
            exec(loader.source_to_code(loader.get_data(self.path), self.path), vars(main))


def _search_first(folder: str) -> None:
    """Replaces the working directory, which `python -m` put first unless run with -P."""
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = folder

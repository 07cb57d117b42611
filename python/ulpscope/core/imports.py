"""Defers patching a library until the trainer imports it.

Importing torch first would change a run: scripts set OMP_NUM_THREADS or CUDA_VISIBLE_DEVICES
before they import it.
"""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from .patching import on_undo


def when_imported(name: str, callback: Callable[[ModuleType], object]) -> None:
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        finder = _Finder(name, callback)
        sys.meta_path.insert(0, finder)
        on_undo(finder.remove)


class _Finder:
    def __init__(self, name: str, callback: Callable[[ModuleType], object]) -> None:
        self._name = name
        self._callback = callback
        self._searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        # A spec may be asked for only to see whether the library is there, so stay until it loads.
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._loaded)  # type: ignore[assignment]
        return spec

    def remove(self) -> bool:
        """Returns False if it had been removed before."""
        if is_installed := self in sys.meta_path:
            sys.meta_path.remove(self)
        return is_installed

    def _loaded(self, module: ModuleType) -> None:
        if self.remove():
            self._callback(module)


class _Loader:
    def __init__(self, loader: Any, loaded: Callable[[ModuleType], None]) -> None:
        self._loader = loader
        self._loaded = loaded

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._loaded(module)

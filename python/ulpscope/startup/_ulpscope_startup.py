"""Starts the probe once this process has imported torch, if ULPSCOPE_WATCH is set.

It runs at the start of every Python below a command, from `sitecustomize.py` or `ulpscope.pth`. So
it imports only what Python has loaded already, and its syntax is that of Python 3.6.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _Finder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> "Any":
        if name != "torch":
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, None) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = spec.loader and _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if _finder in sys.meta_path:
            sys.meta_path.remove(_finder)
            _start()


def _start() -> None:
    try:
        if tuple(sys.version_info) < (3, 10):
            raise RuntimeError("The probe needs Python 3.10.")
        _import_package()
        __import__("ulpscope.inherited", fromlist=["start"]).start()
    except Exception as error:
        if sys.stderr:
            sys.stderr.write(f"[ulpscope] {sys.executable} is not watched: {error}\n")


def _import_package() -> None:
    """Imports the probe that this file belongs to, which this Python may not have installed."""
    from importlib.util import module_from_spec, spec_from_file_location

    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    # The wheel also has a copy of this file beside the package, for `ulpscope.pth`.
    if "ulpscope" in sys.modules or os.path.basename(package) != "ulpscope":
        return
    spec = spec_from_file_location("ulpscope", os.path.join(package, "__init__.py"))
    if spec and spec.loader:
        sys.modules["ulpscope"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


_finder = _Finder()
if os.environ.get("ULPSCOPE_WATCH"):
    sys.meta_path.insert(0, _finder)

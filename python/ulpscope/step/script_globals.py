"""Keeps the script's global numbers from a backward pass, for a replay that comes a step late."""

import contextlib
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from typing import Any

from torch.nn import Module

from ..observe.source import Owner, owner_of

_SCALARS = (int, float, bool, str)
_MAX_NAMES = 128


class ScriptGlobals:
    """A skip shows only in the next step, when a global such as the step's number has moved on."""

    def __init__(self) -> None:
        # Parallel lists, so that `values` can be read without a Python call.
        self.namespaces: list[dict[str, Any]] = []
        self.names: list[str] = []
        self.values: list[object] = []

    def find_names(self, models: Iterable[Module]) -> None:
        """Looks in the user's files that call backward or define a layer."""
        codes = [(it.f_code, it.f_globals) for it, _ in traceback.walk_stack(sys._getframe())]
        for cls in {type(layer) for model in models for layer in model.modules()}:
            with contextlib.suppress(AttributeError):
                codes.append((cls.forward.__code__, cls.forward.__globals__))
        own = {id(it): it for code, it in codes if owner_of(code.co_filename) is Owner.USER}
        found = [
            (namespace, name)
            for namespace in own.values()
            for name, value in namespace.copy().items()
            if type(value) in _SCALARS and not name.startswith("_")
        ]
        found = sorted(found, key=lambda it: it[1].isupper())[:_MAX_NAMES]  # Constants go first.
        self.namespaces, self.names = [it for it, _ in found], [it for _, it in found]

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Sets the globals back inside the block, except in a file that another thread runs."""
        others = (it for key, it in sys._current_frames().items() if key != threading.get_ident())
        shared = {id(it.f_globals) for top in others for it, _ in traceback.walk_stack(top)}
        changed = [
            (namespace, name, then, now)
            for namespace, name, then in zip(self.namespaces, self.names, self.values, strict=True)
            if type(then) in _SCALARS and type(now := namespace.get(name)) is type(then)
            if now != then and id(namespace) not in shared
        ]
        try:
            for namespace, name, then, _ in changed:
                namespace[name] = then
            yield
        finally:
            for namespace, name, then, now in changed:
                if namespace.get(name) is then:  # Otherwise a handler or a callback has set it.
                    namespace[name] = now

"""Looks up other libraries' private names, so that one that has gone costs only its feature."""

import pkgutil
from typing import Any

from .gaps import Gaps


class Feature:
    """A part of the probe that needs private names. `loss` says what the user lacks without it."""

    def __init__(self, part: str, loss: str) -> None:
        self.part = part
        self._loss = loss
        self.missing: list[str] = []

    def take(self, path: str, otherwise: object = None) -> Any:
        """What "package.module:name.attribute" stands for. It imports the module."""
        try:
            return pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            self._lacks(path.replace(":", "."))
            return otherwise

    def expect(self, owner: object, *attributes: str) -> None:
        """For attributes that the code reads itself, once it has seen that none is `missing`."""
        for attribute in attributes:
            if not hasattr(owner, attribute):
                self._lacks(f"{getattr(owner, '__name__', type(owner).__name__)}.{attribute}")

    def check(self, gaps: Gaps) -> bool:
        """Whether the feature can work. If not, that is stated once, and its part is turned off."""
        if self.missing:
            gaps.turn_off(self.part, self.absence)
        return not self.missing

    @property
    def absence(self) -> str:
        cause = f"The probe needs {', '.join(self.missing)}, which the installed version lacks."
        return f"{self._loss} {cause}"

    def _lacks(self, name: str) -> None:
        if name not in self.missing:
            self.missing.append(name)

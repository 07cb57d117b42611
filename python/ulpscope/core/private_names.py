"""Looks up other libraries' private names, so that a missing one disables only its feature."""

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
        """Imports and returns "package.module:name.attribute", or `otherwise` if it is missing."""
        try:
            return pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            self.missing.append(path.replace(":", "."))
            return otherwise

    def expect(self, owner: object, *attributes: str) -> None:
        """Adds to `missing` each of these attributes that `owner` lacks."""
        name = getattr(owner, "__name__", type(owner).__name__)
        for attribute in attributes:
            if not hasattr(owner, attribute):
                self.missing.append(f"{name}.{attribute}")

    def check(self, gaps: Gaps) -> bool:
        """Returns whether the feature can work. If not, reports that and turns its part off."""
        if self.missing:
            gaps.turn_off(self.part, self.absence)
        return not self.missing

    @property
    def absence(self) -> str:
        names = ", ".join(dict.fromkeys(self.missing))
        return f"{self._loss} The probe needs {names}, which the installed version lacks."

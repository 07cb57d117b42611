"""Each editor's breakpoints, as it sent them. `debug/` decides when they are hit."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..core.log import Json
from .refusal import Refusal

_FIELDS: dict[str, dict[str, type]] = {
    "nonFinite": {},
    "silent": {},
    "skipped": {},
    "spike": {},
    "layer": {"layer": str},
    "line": {"file": str, "line": int},
}
_MAX_BREAKPOINTS = 256


@dataclass(eq=False)
class Breakpoint:
    spec: Json
    editor: Editor
    hits: int = 0
    # None until the trainer has matched the breakpoint against the model's layers.
    status: Json | None = None
    _last_step: int | None = None

    @property
    def on(self) -> str:
        return str(self.spec["on"])

    @property
    def condition(self) -> Any:
        return self.spec.get("condition")

    def once(self, step: int) -> bool:
        """Returns True only for the first call on a step, which may have several optimizers."""
        is_first, self._last_step = step != self._last_step, step
        return is_first

    def report(self, problem: str | None) -> None:
        self.status = {"id": self.spec["id"], "verified": problem is None, "message": problem}


@dataclass(eq=False)
class Editor:
    session: str | None = None  # the same after a reconnection
    breakpoints: list[Breakpoint] = field(default_factory=list)
    # Finding ids. Each stops an editor only once, or Continue would stop again on every step.
    stopped_for: set[int] = field(default_factory=set)

    def set(self, specs: list[Json]) -> None:
        """Replaces the breakpoints. One that is sent again unchanged keeps its hit count."""
        self.breakpoints = [
            next((old for old in self.breakpoints if old.spec == spec), Breakpoint(spec, self))
            for spec in specs
        ]


def specs_in(params: Json) -> list[Json]:
    """Validates a `setBreakpoints` request and returns its breakpoints, without unknown kinds."""
    specs = params["breakpoints"]
    if len(specs) > _MAX_BREAKPOINTS or not all(map(_is_valid, specs)):
        message = f"breakpoints must be a list of at most {_MAX_BREAKPOINTS} valid breakpoints."
        raise Refusal("invalid-params", message)
    return [spec for spec in specs if spec["on"] in _FIELDS]


def _is_valid(spec: object) -> bool:
    if not (isinstance(spec, dict) and isinstance(spec.get("on"), str)):
        return False
    fields = {"id": int, **_FIELDS.get(spec["on"], {})}
    return all(type(spec.get(name)) is kind for name, kind in fields.items())

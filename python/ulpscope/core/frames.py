"""Stack frames of the user's program."""

from __future__ import annotations

from dataclasses import dataclass

from .log import Json


@dataclass(frozen=True)
class Frame:
    """A function of the script, or a module call with the line that its `forward` is on."""

    name: str
    file: str | None = None
    line: int | None = None
    model: str | None = None
    module: str | None = None

    def to_json(self) -> Json:
        return dict(vars(self))

    def at(self, other: Frame) -> Frame:
        return Frame(self.name, other.file, other.line, self.model, self.module)


Stack = tuple[Frame, ...]  # innermost first


def place_of(stack: Stack) -> str:
    return stack[0].name if stack and stack[0].model else "the loss code"

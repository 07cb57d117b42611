"""Lists the torch functions that a replay calls in the parts of a model that were compiled.

A stretch of the list can be made into a Python function. That holds none of the user's code, so it
can be compiled and run outside a sandbox, and it shares no cache entry with the script's code.
"""

from __future__ import annotations

import contextlib
import itertools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core.frames import Stack
from ..core.torch_internals import TorchDispatchMode
from ..observe.compiled import Compiled, telling
from ..observe.measure import unseen
from ..observe.nested import tensors_in
from ..observe.operations import Finisher, OperationWatch
from .ambient import AutocastState, autocast_state
from .write_guard import is_operator

_CONSTANTS = (int, float, bool, str, type(None), type(...), torch.dtype, torch.device)
_CONSTANTS += (torch.layout, torch.memory_format, torch.Size)  # type: ignore[assignment]
_PLAIN = (Tensor, torch.nn.Parameter)


@dataclass
class Line:
    """One call of a torch function. Each tensor's value has a number, and is `v7` in source."""

    name: str
    source: str | None  # None if it cannot be repeated, as when it draws random numbers
    operands: list[int]
    results: dict[int, str]  # each with the source that picks it from the function's `result`
    stack: Stack
    region: int  # which call of compiled code it belongs to
    grad_enabled: bool
    autocast: AutocastState


class _Draws(TorchDispatchMode):
    """Counts the operations that draw random numbers."""

    supports_higher_order_operators = True
    count = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_operator(func) and torch.Tag.nondeterministic_seeded in func.tags:
            names = [it.name for it in func._schema.arguments]
            given = dict(zip(names, args, strict=False)) | kwargs
            self.count += "dropout_p" not in names or bool(given.get("dropout_p"))
        return func(*args, **kwargs)


class Listing:
    """The same replay always numbers its values alike."""

    def __init__(
        self,
        stack: Callable[[], Stack],
        devices: list[torch.device],
        whole: Compiled | None,
        on_value: Callable[[int, Tensor, int], None] = lambda *_: None,
    ) -> None:
        """`on_value` gets each operand and result, with its number and that of its line."""
        self._stack, self._devices, self._on_value = stack, devices, on_value
        self._numbers: dict[int, tuple[weakref.ref[Tensor], int]] = {}  # by the tensor's id
        self._is_whole = self._is_inside = whole is not None
        self._watch: Any = None
        self._draws = _Draws()  # type: ignore[no-untyped-call]
        self.draws_when_compiled = False
        self.regions: list[Compiled] = [whole] if whole else []
        self.lines: list[Line] = []
        self.sizes: list[int] = []  # in bytes, by the value's number
        self.returned: set[int] = set()
        self.names: dict[str, object] = {}  # the functions and constants that the source refers to
        self._names_by_text: dict[str, str] = {}

    @contextlib.contextmanager
    def filling(self) -> Iterator[None]:
        self._watch = OperationWatch(self._operation, sees_attributes=True)
        with telling(self), self._draws:
            self._watch.start()
            try:
                yield
            finally:
                self._watch.stop()
                self._watch, self._stack, self._on_value = None, tuple, lambda *_: None

    def call_begins(self, compiled: Compiled, _args: object, _kwargs: object) -> bool:
        if not self._is_whole:
            self._is_inside = True
            self.regions.append(compiled)
        return not self._is_whole

    def call_returned(self, output: object) -> None:
        self._is_inside = False
        with unseen():
            self.returned.update(map(self._number_of, tensors_in(output)))

    def boundary(self, stretch: range) -> tuple[list[int], list[int]]:
        """Returns the values that go into a stretch of lines, and those that come out of it."""
        own = [self.lines[at] for at in stretch if self.lines[at].source]
        others = (it for at, it in enumerate(self.lines) if at not in stretch or not it.source)
        made = [number for line in own for number in line.results]
        used = [number for line in own for number in line.operands]
        needed = self.returned | {number for line in others for number in line.operands}
        known, consumed = set(made), set(used)
        inputs = [it for it in dict.fromkeys(used) if it not in known]
        return inputs, [it for it in made if it in needed or it not in consumed]

    def source_of(self, stretch: range) -> str:
        """Returns the source of a function `part`, to be called under its first line's autocast."""
        inputs, outputs = self.boundary(stretch)
        own = [self.lines[at] for at in stretch if self.lines[at].source]
        # Numbered from 0, so that blocks which are alike get the same source.
        numbers = [*inputs, *(number for line in own for number in line.results)]
        names = {f"v{number}": f"t{at}" for at, number in enumerate(numbers)}
        text = [f"def part({', '.join(f'{{v{it}}}' for it in inputs)}):"]
        ambient = self.lines[stretch[0]].autocast
        for (grad, autocast), lines in itertools.groupby(own, _state_of):
            blocks = [] if grad else ["torch.no_grad()"]
            blocks += [
                f"torch.autocast({kind!r}, {dtype}, {dtype is not None})"
                for kind, dtype in autocast.items()
                if dtype != ambient[kind]
            ]
            text.append(f" with {', '.join(blocks)}:" if blocks else " if True:")
            for line in lines:
                text.append(f"  result = {line.source}")
                text += [f"  {{v{it}}} = {picked}" for it, picked in line.results.items()]
        text.append(f" return [{', '.join(f'{{v{it}}}' for it in outputs)}]")
        return "\n".join(text).format_map(names)

    def _operation(self, name: str, args: tuple[Any, ...], kwargs: Any) -> Finisher | None:
        if not self._is_inside:
            return None
        function, draws, at = self._watch.function, self._draws.count, len(self.lines)
        with unseen():
            operands = {self._number_of(it): it for it in tensors_in((args, kwargs))}
            for number, tensor in operands.items():
                self._on_value(number, tensor, at)
            source = self._source_of_call(function, name, args, kwargs)

        def finish(result: object) -> None:
            picked: list[tuple[str, Any]] = [("result", result)]
            if name == "__setitem__":
                picked = [(f"{{v{next(iter(operands))}}}", result)]
            elif isinstance(result, list | tuple):
                picked = [(f"result[{index}]", it) for index, it in enumerate(result)]
            results = {}
            with unseen():
                for text, tensor in picked:
                    if isinstance(tensor, Tensor):
                        number = self._number_of(tensor, is_new=True)
                        results[number] = text
                        self._on_value(number, tensor, at)
            if results:
                repeatable = source if self._draws.count == draws else None
                self.draws_when_compiled |= self._draws.count != draws
                place = self._stack(), len(self.regions) - 1
                state = torch.is_grad_enabled(), autocast_state(self._devices)
                self.lines.append(Line(name, repeatable, list(operands), results, *place, *state))

        return finish

    def _number_of(self, tensor: Tensor, *, is_new: bool = False) -> int:
        known = self._numbers.get(id(tensor))
        if is_new or known is None or known[0]() is not tensor:
            known = self._numbers[id(tensor)] = weakref.ref(tensor), len(self.sizes)
            self.sizes.append(tensor.numel() * tensor.element_size())
        return known[1]

    def _source_of_call(self, function: Any, name: str, args: Any, kwargs: Any) -> str | None:
        """Returns None for what is not torch's own, and for memory that nothing has written."""
        try:
            written = [self._source_of(it) for it in args]
            written += [f"{key}={self._source_of(it)}" for key, it in kwargs.items()]
        except TypeError:
            return None
        if "empty" in name or not all(map(str.isidentifier, kwargs)):
            return None
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", None)
            return f"{written[0]}.{attribute}" if attribute in ("T", "mT", "H", "mH") else None
        if getattr(Tensor, name, None) is function:
            return f"{written[0]}.{name}({', '.join(written[1:])})"
        module = f"{getattr(function, '__module__', '')}."
        if not module.startswith("torch.") or module.startswith(("torch._ops", "torch.ops")):
            return None
        return f"{self._name_of(function)}({', '.join(written)})"

    def _source_of(self, value: object) -> str:
        if type(value) in _PLAIN and value.layout is torch.strided:  # type: ignore[attr-defined]
            return f"{{v{self._number_of(value)}}}"  # type: ignore[arg-type]
        if isinstance(value, _CONSTANTS):
            return self._name_of(value)
        if isinstance(value, slice):
            return f"slice{self._source_of((value.start, value.stop, value.step))}"
        if isinstance(value, list | tuple):
            items = "".join(f"{self._source_of(it)}, " for it in value)
            return f"[{items}]" if isinstance(value, list) else f"({items})"
        raise TypeError(type(value))

    def _name_of(self, value: object) -> str:
        name = self._names_by_text.setdefault(repr(value), f"c{len(self._names_by_text)}")
        self.names[name] = value
        return name


def _state_of(line: Line) -> tuple[bool, AutocastState]:
    return line.grad_enabled, line.autocast

"""Observers of a replay: the layer calls that an editor steps through, and one call's tensors."""

from __future__ import annotations

import sys
import traceback
from collections import Counter
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn import Module

from ..core.log import Json
from ..observe.measure import Reading, on_gradient, resolve, unseen
from ..observe.models import Models
from ..observe.nested import floats_in, numbered, tensors_in
from ..observe.source import Owner, calling_line, owner_of
from ..observe.summed import SummedOutput
from ..replay.provenance import is_freed
from .forward_lines import forward_code
from .names import reference

_MAX_CALLS = 20_000
_MAX_TENSORS = 8  # of a call's inputs, and of its outputs


@dataclass(eq=False)
class LayerCall:
    layer: Module
    nth: int
    index: int
    parent: LayerCall | None
    site: Json
    summed: SummedOutput
    inputs: list[Reading] = field(default_factory=list)
    outputs: list[Reading] = field(default_factory=list)
    gradient: Reading | None = None

    @property
    def chain(self) -> list[LayerCall]:
        """This call and those around it, innermost first."""
        return [self, *(self.parent.chain if self.parent else [])]

    @property
    def failed(self) -> bool:
        return any(output.is_harmful for output in self.outputs)


class CallList:
    """Records every layer call of a replay, with the ranges of its tensors."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._counts: Counter[int] = Counter()
        self._open: list[LayerCall] = []
        self.calls: list[LayerCall] = []

    def enter(self, module: Module, args: tuple[Any, ...]) -> None:
        if self._models.label(module) and len(self.calls) < _MAX_CALLS:
            parent = self._open[-1] if self._open else None
            nth = self._counts[id(module)]
            self._counts[id(module)] += 1
            site = calling_line() or _line_within(self._open)
            call = LayerCall(
                module, nth, len(self.calls), parent, site, SummedOutput(module), _read(args)
            )
            self.calls.append(call)
            self._open.append(call)

    def leave(self, module: Module, kwargs: dict[str, Any], output: object) -> None:
        if not self._open or self._open[-1].layer is not module:
            return
        call = self._open.pop()
        call.inputs += _read(kwargs)
        call.summed.pass_to(lambda whole: call.outputs.extend(_read(whole)), output)

        def read_gradient(gradient: Tensor | None) -> None:
            call.gradient = None if gradient is None else Reading(gradient, thorough=True)

        for first in floats_in(output)[:1]:
            if first.grad_fn is not None:
                on_gradient(first, read_gradient)

    def to_json(self) -> list[Json]:
        resolve(r for c in self.calls for r in (*c.inputs, *c.outputs, c.gradient) if r)
        return [
            {
                **reference(call.layer, self._models),
                **call.site,
                "nth": call.nth,
                "parent": call.parent and call.parent.index,
                "inputs": _named("input", call.inputs),
                "outputs": _named("output", call.outputs),
                "outputGradient": call.gradient and call.gradient.summary(),
            }
            for call in self.calls
        ]


def _line_within(callers: list[LayerCall]) -> Json:
    """Finds the calling line when the sandbox's checkpoint replacement hides it."""
    codes = [forward_code(caller.layer) for caller in callers]
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_code in codes and owner_of(frame.f_code.co_filename) != Owner.PLUMBING:
            return {"file": frame.f_code.co_filename, "line": line}
    return {}


def _read(value: object) -> list[Reading]:
    return [Reading(tensor, thorough=True) for tensor in tensors_in(value)[:_MAX_TENSORS]]


def _named(stem: str, readings: list[Reading]) -> list[Json]:
    return [{"name": numbered(stem, i), **reading.summary()} for i, reading in enumerate(readings)]


class OneCall:
    """Calls `began` and `ended`, which a subclass defines, around a layer's `nth` call."""

    def __init__(self, layer: Module, nth: int) -> None:
        self.layer = layer
        self._calls_to_skip = nth
        self._depth = 0

    def enter(self, module: Module, args: tuple[Any, ...]) -> None:
        if module is self.layer:
            self._calls_to_skip -= 1
            if self._depth or self._calls_to_skip == -1:
                self._depth += 1
            if self._calls_to_skip == -1:
                self.began(args)

    def leave(self, module: Module, kwargs: dict[str, Any], output: object) -> None:
        if module is self.layer and self._depth:
            self._depth -= 1
            if not self._depth:
                self.ended(kwargs, output)

    def began(self, args: tuple[Any, ...]) -> None: ...

    def ended(self, kwargs: dict[str, Any], output: object) -> None: ...


class Snapshot(OneCall):
    """Copies one call's tensors, and the local tensors of its `forward` as that returns."""

    def __init__(self, layer: Module, nth: int) -> None:
        super().__init__(layer, nth)
        self.tensors: dict[str, Tensor] = {}
        self.locals: dict[str, Tensor] = {}
        self._code = forward_code(layer)
        self._barrier: Any = None  # the replay's profiling hook, which still needs every event

    def began(self, args: tuple[Any, ...]) -> None:
        self._keep("input", args)
        self._summed = SummedOutput(self.layer)
        self._barrier = sys.getprofile()
        sys.setprofile(self._profile)

    def ended(self, kwargs: dict[str, Any], output: object) -> None:
        self.close()
        self._keep("input", kwargs, first=len(self.tensors))
        self._summed.pass_to(lambda whole: self._keep("output", whole), output)
        for first in floats_in(output)[:1]:
            if first.grad_fn is not None:
                on_gradient(first, lambda gradient: self._keep("output.grad", gradient))

    def close(self) -> None:
        if sys.getprofile() == self._profile:
            sys.setprofile(self._barrier)

    def _keep(self, stem: str, value: object, first: int = 0) -> None:
        for index, tensor in enumerate(tensors_in(value)[:_MAX_TENSORS], first):
            if not is_freed(tensor):
                self.tensors[numbered(stem, index)] = _copy(tensor)

    def _profile(self, frame: FrameType, event: str, argument: object) -> None:
        self._barrier(frame, event, argument)
        # Of nested calls of one class, the outermost returns last.
        if event == "return" and frame.f_code is self._code:
            found = {name: it for name, it in frame.f_locals.items() if isinstance(it, Tensor)}
            self.locals = {name: _copy(it) for name, it in found.items() if not is_freed(it)}


def _copy(tensor: Tensor) -> Tensor:
    with unseen(tensor):
        return tensor.detach().clone()

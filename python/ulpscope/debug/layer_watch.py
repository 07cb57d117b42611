"""Observes one live step, and records each call that may hit a layer or line breakpoint.

Nothing is decided here. A condition's statistics stay on the device until the update, when the
gradients are known too.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..core.log import Json
from ..core.torch_internals import is_forward_grad_enabled
from ..observe.measure import on_gradient
from ..observe.nested import floats_in, numbered, tensors_in
from ..observe.operations import OperationWatch
from ..observe.source import module_stack
from ..replay.model_call import ModelCall
from ..step.context import Context
from .sites import Site
from .statistics import statistic

_MAX_VISITS = 4096  # in one step


@dataclass(eq=False)
class Visit:
    site: Site
    call: ModelCall
    nth: int  # which call of the layer in `call`, from 0
    reached: bool
    misses_gradient: bool = False
    # By the id of the statistic's node. Errors are stored, since raising could break backward.
    values: dict[int, Tensor | Exception] = field(default_factory=dict)

    def measure(self, node: Json, tensor: Tensor | None) -> None:
        if tensor is not None and id(node) not in self.values:
            try:
                self.values[id(node)] = statistic(node, tensor)
            except Exception as error:
                self.values[id(node)] = error.with_traceback(None)


class LayerWatch:
    def __init__(self, sites: Iterable[Site], context: Context) -> None:
        self._sites: dict[int, list[Site]] = defaultdict(list)
        for site in sites:
            self._sites[id(site.layer)].append(site)
        self._context = context
        self._counts: Counter[tuple[ModelCall, int]] = Counter()
        self._open: list[Visit] = []
        self._positional: list[tuple[Module, int]] = []
        self._operations = OperationWatch(self._note_line)
        self.visits: list[Visit] = []

    def enter(self, module: Module, args: tuple[Any, ...]) -> None:
        if self._operations.is_on:
            self._note_line()
        if id(module) in self._sites and (call := self._context.step.open_call):
            self._begin_visits(module, call)
        if self._open:
            inputs = tensors_in(args)
            self._positional.append((module, len(inputs)))
            self._measure(module, "input", inputs)
            self._follow_lines()

    def leave(self, module: Module, kwargs: dict[str, Any], output: object) -> None:
        if not self._positional or self._positional[-1][0] is not module:
            return
        self._measure(module, "input", tensors_in(kwargs), first=self._positional.pop()[1])
        self._measure(module, "output", tensors_in(output))
        self._await_gradient(module, output)
        self._open = [visit for visit in self._open if visit.site.layer is not module]
        self._follow_lines()

    def close(self) -> None:
        self._operations.stop()

    def _begin_visits(self, module: Module, call: ModelCall) -> None:
        nth = self._counts[call, id(module)]
        self._counts[call, id(module)] += 1
        for site in self._sites[id(module)][: _MAX_VISITS - len(self.visits)]:
            if site.stack is None:
                frames = module_stack(None, self._context.models.label)
                site.stack = (*(frame for frame in frames if frame.model), *call.stack)
            visit = Visit(site, call, nth, not site.statement or site.statement.always_runs)
            self.visits.append(visit)
            self._open.append(visit)

    def _terms_of(self, module: Module) -> list[tuple[Visit, Json, str]]:
        return [
            (visit, node, target.name)
            for visit in self._open
            for node, target in visit.site.terms
            if target.layer is module
        ]

    def _measure(
        self, module: Module, stem: str, tensors: Iterable[Tensor], first: int = 0
    ) -> None:
        if terms := self._terms_of(module):
            named = {numbered(stem, index): tensor for index, tensor in enumerate(tensors, first)}
            for visit, node, name in terms:
                visit.measure(node, named.get(name))

    def _await_gradient(self, module: Module, output: object) -> None:
        terms = [term for term in self._terms_of(module) if term[2] == "output.grad"]
        first = next(iter(floats_in(output)), None) if terms else None
        if first is not None and first.grad_fn is not None:

            def measure(gradient: Tensor | None) -> None:
                for visit, node, _ in terms:
                    visit.measure(node, gradient)

            on_gradient(first, measure)
        elif first is not None and _is_in_custom_function():
            for visit, _, _ in terms:
                visit.misses_gradient = True

    # A line in a branch counts once an operation or a layer is called from it. A trace function
    # would be more exact, but `sys.settrace` must stay free for a Python debugger.

    def _follow_lines(self) -> None:
        running = self._positional[-1][0] if self._positional else None
        if any(not visit.reached and visit.site.layer is running for visit in self._open):
            self._operations.start()
        elif self._operations.is_on:
            self._operations.stop()

    def _note_line(self, *_operation: object) -> None:
        for visit in self._open:
            if not visit.reached and (statement := visit.site.statement):
                frame: FrameType | None = sys._getframe(1)
                while frame and frame.f_code is not statement.code:
                    frame = frame.f_back
                visit.reached = frame is not None and frame.f_lineno in statement.lines


def _is_in_custom_function() -> bool:
    """Whether a custom function's `forward` is running, as in a reentrant checkpoint.

    Unlike `no_grad`, that turns off forward-mode gradients too.
    """
    return not (is_forward_grad_enabled() or torch.is_inference_mode_enabled())

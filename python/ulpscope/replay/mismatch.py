"""Shows that compiled code fails where the same code, uncompiled, does not.

That a replay passes proves little, since the step may have drawn other random numbers or read
other state. So parts of the code are compiled again, and run both ways on the very same values.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..core import clock, kinds
from ..core.findings import Explanation, Finding
from ..core.frames import Frame, Stack
from ..core.gaps import is_out_of_memory
from ..core.ignored_warnings import ignoring_warnings
from ..core.patching import Call
from ..observe.measure import Reading, on_gradient, unseen
from ..observe.memory import usage
from ..observe.models import Models
from ..observe.operations import plain_name
from ..observe.source import module_stack, within
from .ambient import RandomState, autocast_as
from .listing import Listing
from .model_call import ModelCall
from .passes import Passes
from .peers import Job
from .step_trace import StepTrace

_MAX_LINES = 300  # of a part that is compiled at once
_HEADROOM = 0.025  # over training's own peak, as for a replay


@dataclass
class _Values:
    """Copies of what went into a part, and of the gradients that came back to its outputs."""

    inputs: dict[int, tuple[Tensor, bool]] = field(default_factory=dict)
    gradients: dict[int, Tensor] = field(default_factory=dict)


def compiler_mismatch(
    trace: StepTrace, models: Models, step: int, seconds: float, *, in_backward: bool
) -> Finding | None:
    """For a failed step whose replay passed. Returns a finding if a compiled part is at fault.

    No compilation begins after `seconds`.
    """
    deadline = clock.timer() + seconds
    calls = [*filter(None, [trace.suspect]), *reversed([*trace.calls, *trace.loss_calls])]
    for call in dict.fromkeys(calls):
        is_wanted = call.is_compiled and not call.failure and (call.had_backward or not in_backward)
        if is_wanted and clock.timer() < deadline:
            search = _Search(trace, models, call, deadline, in_backward=in_backward)
            if finding := search.finding(step):
                trace.suspect = call
                return finding
    return None


class _Search:
    def __init__(
        self,
        trace: StepTrace,
        models: Models,
        call: ModelCall,
        deadline: float,
        *,
        in_backward: bool,
    ) -> None:
        self._replayer, self._models, self._call = trace.replayer, models, call
        self._deadline, self._in_backward = deadline, in_backward
        self._functions: dict[object, tuple[Call, Call]] = {}  # uncompiled and compiled
        self._failures: dict[range, tuple[Reading, Reading] | None] = {}
        used = usage(call.device)
        self._room = used.peak * (1 + _HEADROOM) - used.now if used else float("inf")

    def finding(self, step: int) -> Finding | None:
        if (listing := self._list(lambda *_: None, backward=False)) is None:
            return None
        self._listing, lines = listing, listing.lines
        self._call.draws_when_compiled = listing.draws_when_compiled
        by_region = _runs(range(len(lines)), lambda at: lines[at].region)
        parts = [part for region in by_region for part in self._parts_of(region, 0)]
        failing = next(filter(self._fails, parts[::-1] if self._in_backward else parts), None)
        if failing is None:
            return None
        # The line is the last one of the shortest start of the part that fails.
        length = bisect.bisect_left(failing[:-1], True, key=lambda at: self._fails_to(failing, at))
        culprit = failing[length]
        region = next(it for it in by_region if culprit in it)
        layers = _layers_of(lines[culprit].stack)
        for depth in range(len(layers), 0, -1):
            runs = _runs(region, lambda at, n=depth: _layers_of(lines[at].stack)[:n])  # type: ignore[misc]
            around = next(it for it in runs if culprit in it)
            if (around.start <= failing.start and failing.stop <= around.stop) or self._fails(
                around
            ):
                return self._describe(step, failing[: length + 1], layers[depth - 1])
        return self._describe(step, failing[: length + 1], None)

    def _fails_to(self, part: range, last: int) -> bool:
        return self._fails(range(part.start, last + 1))

    def _parts_of(self, stretch: range, depth: int) -> Iterator[range]:
        """Splits a stretch between the calls of layers, into parts small enough to compile."""
        lines = self._listing.lines
        if self._fits(stretch):
            yield stretch
        elif all(len(_layers_of(lines[at].stack)) <= depth for at in stretch):
            for half in (stretch[: len(stretch) // 2], stretch[len(stretch) // 2 :]):
                yield from self._parts_of(half, depth) if 0 < len(half) < len(stretch) else ()
        else:
            for run in _runs(stretch, lambda at: _layers_of(lines[at].stack)[: depth + 1]):
                yield from self._parts_of(run, depth + 1)

    def _fits(self, stretch: range) -> bool:
        if len(stretch) > _MAX_LINES:
            return False
        listing = self._listing
        inputs, _ = listing.boundary(stretch)
        made = (number for at in stretch for number in listing.lines[at].results)
        # An input is kept, copied for each run and has a gradient. So has a result, in effect.
        return 3 * sum(listing.sizes[it] for it in (*inputs, *made)) <= self._room

    def _fails(self, stretch: range) -> bool:
        if stretch not in self._failures:
            may_try = clock.timer() < self._deadline and self._fits(stretch)
            self._failures[stretch] = self._compare(stretch) if may_try else None
        return self._failures[stretch] is not None

    def _compare(self, stretch: range) -> tuple[Reading, Reading] | None:
        """Returns a result that only the compiled run has spoiled: uncompiled, and compiled."""
        inputs, outputs = self._listing.boundary(stretch)
        if not outputs or (values := self._values_of(stretch, inputs, outputs)) is None:
            return None
        run = functools.partial(self._run, stretch, [values.inputs[it] for it in inputs])
        seeds = [values.gradients.get(it) for it in outputs]
        shapes = tuple((it.shape, it.dtype, wanted) for it, wanted in values.inputs.values())
        try:
            with _quietly(self._call):
                expected, got = (run(it, seeds) for it in self._functions_of(stretch, shapes))
        except Exception as error:  # The compiler refuses it, or a line cannot be repeated.
            self._deadline = 0 if is_out_of_memory(error) else self._deadline
            return None
        pairs = [(a, b) for a, b in zip(expected, got, strict=True) if a and b]
        if any(a.is_harmful for a, _ in pairs):
            return None
        spoiled = ((a, b) for a, b in pairs if b.is_harmful or (a.is_finite and not b.is_finite))
        return next(spoiled, None)

    def _functions_of(self, stretch: range, shapes: object) -> tuple[Call, Call]:
        listing = self._listing
        source, first = listing.source_of(stretch), listing.lines[stretch[0]]
        compiler = listing.regions[first.region].compiler
        key = source, shapes, tuple(first.autocast.items())
        if key not in self._functions:
            # It has no `__name__`, since older compilers would import a module of that name.
            scope = {"torch": torch, **listing.names}
            exec(compile(source, f"<part {next(_PARTS)} of compiled code>", "exec"), scope)
            self._functions[key] = scope["part"], compiler(scope["part"])  # type: ignore[assignment]
        return self._functions[key]

    def _run(
        self,
        stretch: range,
        inputs: list[tuple[Tensor, bool]],
        function: Call,
        seeds: list[Tensor | None],
    ) -> list[Reading | None]:
        """Reads the part's outputs or, for a fault in backward, the gradients of its inputs."""
        leaves = [tensor.detach().requires_grad_(wanted) for tensor, wanted in inputs]
        autocast = self._listing.lines[stretch[0]].autocast
        with torch.enable_grad(), autocast_as(autocast):
            results = function(*(it.clone() for it in leaves))
        if self._in_backward:
            pairs = zip(results, seeds, strict=True)
            ends = [(it, seed) for it, seed in pairs if seed is not None and it.requires_grad]
            trained = [it for it in leaves if it.requires_grad]
            if not (ends and trained):
                return []
            starts, gradients = zip(*ends, strict=True)
            with autocast_as(dict.fromkeys(autocast)):
                results = torch.autograd.grad(starts, trained, gradients, allow_unused=True)
        return [None if it is None else Reading(it, thorough=True) for it in results]

    def _values_of(self, stretch: range, inputs: list[int], outputs: list[int]) -> _Values | None:
        values, wanted, made = _Values(), set(inputs), set(outputs)

        def keep_gradient(number: int, gradient: Tensor | None) -> None:
            with unseen():
                if gradient is not None:
                    values.gradients[number] = gradient.detach().clone()

        def keep(number: int, tensor: Tensor, line: int) -> None:
            if line in stretch and number in wanted and number not in values.inputs:
                values.inputs[number] = tensor.detach().clone(), tensor.requires_grad
            elif number in made and tensor.grad_fn is not None and self._in_backward:
                made.remove(number)
                on_gradient(tensor, functools.partial(keep_gradient, number))

        again = self._list(keep, backward=self._in_backward)
        is_same = again and again.sizes == self._listing.sizes and len(values.inputs) == len(inputs)
        return values if is_same else None

    def _list(
        self, on_value: Callable[[int, Tensor, int], None], *, backward: bool
    ) -> Listing | None:
        call = self._call

        def work(passes: Passes) -> Listing:
            boundary, label = sys._getframe(), self._models.label
            stack = lambda: within(module_stack(boundary, label), call.stack)  # noqa: E731
            listing = Listing(stack, call.devices, call.whole() if call.whole else None, on_value)
            with listing.filling():
                passes.forward()
            listing.call_returned(list(passes.outputs.values()))
            if backward:
                passes.backward("own", lambda _: None)
            return listing

        return self._replayer.run(call, work, Job("own" if backward else None), backward=backward)

    def _describe(self, step: int, stretch: range, layer: Frame | None) -> Finding:
        line = self._listing.lines[stretch[-1]]
        failure = self._failures[stretch]
        assert failure is not None
        expected, got = failure
        holds = "NaN" if got.has_nan else "Inf"
        what = f"gives gradients of {holds}" if self._in_backward else f"gives {holds}"
        name = layer.name if layer else line.stack[0].name if line.stack else "the code"
        message = (
            f"When compiled, {name} {what}. Uncompiled and on the same values, it does not. "
            f"The fault appears with the {plain_name(line.name)} operation on this line."
        )
        stack = line.stack if layer is None else (layer.at(line.stack[0]), *line.stack[1:])
        phase = "backward" if self._in_backward else "forward"
        finding = Finding(Explanation(kinds.COMPILER_MISMATCH, message), phase, step, stack)  # type: ignore[arg-type]
        finding.op = plain_name(line.name)
        finding.evidence = [
            {"name": "compiled", **got.summary()},
            {"name": "uncompiled", **expected.summary()},
        ]
        return finding


_PARTS = itertools.count()


def _layers_of(stack: Stack) -> list[Frame]:
    """Returns the layers on a stack, outermost first and without their lines."""
    return [replace(it, file=None, line=None) for it in reversed(stack) if it.model]


def _runs(stretch: range, key: Callable[[int], object]) -> list[range]:
    groups = (list(group) for _, group in itertools.groupby(stretch, key))
    return [range(group[0], group[-1] + 1) for group in groups]


@contextlib.contextmanager
def _quietly(call: ModelCall) -> Iterator[None]:
    """Lets the compiler run, whatever the script has set, and keeps it from leaving a trace."""
    random = RandomState(call.devices)
    try:
        with ignoring_warnings(), torch.compiler.set_stance("default"):
            yield
    finally:
        random.restore_torch(call.devices)

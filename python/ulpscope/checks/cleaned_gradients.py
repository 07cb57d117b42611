"""Reports NaN or Inf in an activation's gradient that the script replaces during backward.

A hook on the activation may do so, a module's backward hook, or a custom autograd function. An
audited step reads the gradient before and after each of those that tests values.
"""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn.modules import module as modules

from ..core import kinds
from ..core.budget import TimeBudget
from ..core.findings import Explanation, Finding
from ..core.frames import Stack
from ..core.patching import argument
from ..core.torch_internals import BACKWARD_HOOKS, FUNCTION_MODES, is_in_transform
from ..observe.measure import Reading, backward_hook, contents_of, on_gradient, resolve, unseen
from ..observe.nested import floats_in
from ..observe.operations import Finisher, is_being_recorded
from ..replay.explain import finding_for
from ..replay.loss_tape import nodes_behind
from ..replay.provenance import Blame, Value
from ..replay.search import SEARCH_SECONDS, Search, is_incurable
from ..step.context import Context
from ..step.listener import Listener
from ..step.pending_gradients import without_gradients
from ..step.step import Fault, Update
from .discarded import may_overflow_routinely
from .value_tests import tests_values

_MAX_CLEANERS = 1024  # in one step
_MODULE_HOOK = "BackwardHookFunctionBackward"  # the node on which torch runs a module's hooks
# These nodes send zero to the positions that forward cut off, whatever gradient arrives there.
_MASKING = re.compile(r"(Relu|Threshold|Hardtanh|Clamp(Min|Max)?|Where|MaskedFill)Backward\d")
_MAX_NODES_TO_MASK = 8
_REMOVE = "Run without the code that replaces it, and the step that fails gets its origin."


@dataclass(eq=False)
class _Cleaner:
    """Code that may replace the gradient which arrives at an autograd node."""

    name: str  # as it begins a sentence
    stack: Stack  # where a tensor's hook was registered
    node: str
    number: int
    is_before_mask: bool  # The gradient's only way on is through one of `_MASKING`.
    before: list[Reading] = field(default_factory=list)
    after: list[Reading] = field(default_factory=list)
    traced: list[Value] = field(default_factory=list)  # the same as `before`, in a live trace

    @property
    def place(self) -> tuple[str, Stack, str]:
        return self.name, self.stack, self.node

    @property
    def has_replaced(self) -> bool:
        was_finite = all(it.is_finite for it in self.before)
        return not was_finite and bool(self.after) and all(it.is_finite for it in self.after)


class CleanedGradients(Listener):
    part = "checking gradients that hooks replace"
    starts_active = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._budget = TimeBudget(up_front=SEARCH_SECONDS, share=0.01)
        self._cleaners: list[_Cleaner] = []
        self._known: dict[tuple[str, str], Finding] = {}  # by the cleaner's name and node
        self._harmless: set[tuple[str, Stack, str]] = set()

    def audit_begins(self) -> None:
        step = self.context.step
        self._cleaners, self.is_active = [], not (BACKWARD_HOOKS.missing or FUNCTION_MODES.missing)
        if self.is_active:
            step.model_hooks.append(self._operation)
            step.loss_hooks.append(self._operation)

    def _operation(self, name: str, args: Any, kwargs: dict[str, Any]) -> Finisher | None:
        if name != "register_hook":
            return None
        return self.context.gaps.attempt(self.part, self._watch_hook, args, kwargs)

    def _watch_hook(self, args: Any, kwargs: dict[str, Any]) -> Finisher | None:
        """Puts one hook before the script's, and returns what puts one after it."""
        tensor = args[0]
        with unseen():
            node = tensor.grad_fn  # A weight's hooks outlast the step, and have their own check.
            if node is None or is_in_transform() or not self._has_room:
                return None
            if not tests_values(argument(args, kwargs, 1, "hook")):
                return None
            cleaner = self._add("A hook", self.context.here(), node)
            on_gradient(tensor, backward_hook(self._read_before, cleaner))

        def finish(_: object) -> None:
            with unseen():
                on_gradient(tensor, backward_hook(self._read, cleaner.after))

        return finish

    def backward_from(self, ends: list[Tensor]) -> None:
        if not (self.is_active and self._has_room):
            return
        with self.context.audits.charged(), unseen():
            nodes = nodes_behind(ends)
            custom: list[Any] = [it for it in nodes if isinstance(it, BackwardCFunction)]
            name_of: Callable[[type], str | None] = functools.cache(self._name_if_cleaner)
            for node in custom:
                if self._has_room and (name := name_of(type(node))):
                    cleaner = self._add(name, (), node)
                    node.register_prehook(backward_hook(self._read_before, cleaner))
                    node.register_hook(backward_hook(self._read, cleaner.after))

    def _name_if_cleaner(self, node_class: Any) -> str | None:
        if node_class.__name__ == _MODULE_HOOK:
            return "A module's backward hook" if any(map(tests_values, self._hooks())) else None
        function = node_class._forward_cls
        is_cleaner = tests_values(function.backward, function)
        return f"The backward of {function.__name__}" if is_cleaner else None

    def _hooks(self) -> Iterator[object]:
        tables: list[Any] = [modules._global_backward_hooks, modules._global_backward_pre_hooks]
        for model in {id(it.module): it for it in self.context.step.trace.calls}.values():
            for layer in model.layers():
                tables += [layer._backward_hooks, layer._backward_pre_hooks]
        return itertools.chain.from_iterable(table.values() for table in tables)

    @property
    def _has_room(self) -> bool:
        return len(self._cleaners) < _MAX_CLEANERS and not self.context.step.trace.dropped_calls

    def _add(self, name: str, stack: Stack, node: Any) -> _Cleaner:
        cleaner = _Cleaner(name, stack, node.name(), node._sequence_nr(), _leads_to_mask(node))
        self._cleaners.append(cleaner)
        return cleaner

    def _read_before(self, cleaner: _Cleaner, gradients: object) -> None:
        self._read(cleaner.before, gradients)
        trace = self.context.step.trace
        for live in (trace.loss_code, *filter(None, (call.live for call in trace.calls))):
            cleaner.traced += live.arriving_at(cleaner.number)

    def _read(self, into: list[Reading], gradients: object, _received: object = None) -> None:
        if len(into) < _MAX_CLEANERS and not is_being_recorded():
            with self.context.audits.charged(), unseen():
                into += [Reading(contents_of(it)) for it in floats_in(gradients)]

    def before_update(self, update: Update) -> None:
        cleaners, self._cleaners, self.is_active = self._cleaners, [], False
        if not (cleaners and update.is_sound and update.vitals.gradients_finite):
            return
        with self.context.audits.charged():
            resolve(it for cleaner in cleaners for it in (*cleaner.before, *cleaner.after))
        # The last to be made is the first that backward comes to.
        replaced = sorted((it for it in cleaners if it.has_replaced), key=lambda it: -it.number)
        for cleaner in replaced:
            if cleaner.place not in self._harmless:
                update.fault = self._report(cleaner, update)
                return

    def _report(self, cleaner: _Cleaner, update: Update) -> Fault | None:
        context, step, key = self.context, update.step, (cleaner.name, cleaner.node)
        is_scaled = may_overflow_routinely(step.trace, update.vitals.loss_scale is not None)
        if key in self._known and not is_scaled:
            context.findings.recur(self._known[key], step.number)
            return Fault(self._known[key], self._known[key].stack, is_new=False)
        if not self._budget.has_room:
            return None
        with self._budget.charged(), without_gradients(step.trace.trained_models()):
            found = context.gaps.attempt(
                "diagnosis", _origin, cleaner, Search(step.trace), is_scaled
            )
        if cleaner.is_before_mask and (not found or _is_singular(found)):
            self._harmless.add(cleaner.place)  # as in relu(x).sqrt(), which needs no hook
            return None
        if found:
            finding = finding_for(found, step.number)
        elif is_scaled or context.identity.world_size > 1:
            return None  # It may be a routine overflow, or another rank's NaN.
        else:
            message = "An activation's gradient is not finite, and the origin was not found."
            explanation = Explanation(kinds.NON_FINITE, message, _REMOVE)
            finding = Finding(explanation, "backward", step.number, cleaner.stack or update.stack)
        place = next((f" from line {it.line}" for it in cleaner.stack if it.line), "")
        finding.consequences = [
            f"{cleaner.name}{place} replaced those gradients, and the update was made."
        ]
        kept = self._known[key] = context.findings.report(finding)
        return Fault(kept, finding.stack, is_new=kept is finding)


def _leads_to_mask(node: Any) -> bool:
    for _ in range(_MAX_NODES_TO_MASK):
        if _MASKING.fullmatch(node.name()):
            return True
        following = {it for it, _ in node.next_functions if it is not None}
        if len(following) != 1:
            break
        [node] = following
    return False


def _is_singular(found: Blame) -> bool:
    return bool(found.operation and found.operation.is_singular)


def _origin(cleaner: _Cleaner, search: Search, is_scaled: bool) -> Blame | None:
    """Under a loss scale, it returns only a fault that no lower scale would cure."""
    bad = (it for it in _suspects(cleaner, search, is_scaled) if not it.reading.is_finite)
    blames = filter(None, map(search.origin_of, bad))
    return next((it for it in blames if not is_scaled or is_incurable(it)), None)


def _suspects(cleaner: _Cleaner, search: Search, is_scaled: bool) -> Iterator[Value]:
    """Yields the gradients that the cleaner may have been given, the surest first."""
    trace = search.trace
    yield from cleaner.traced
    yield from trace.loss_code.outgoing_gradients
    calls = [call for call in reversed(trace.calls) if call.had_backward]
    # The call that made the node is the last to have begun before it.
    calls.sort(key=lambda call: call.first_node > cleaner.number)
    for call in search.in_time(calls):
        if outcome := trace.replayer.trace(call, "small" if is_scaled else "own"):
            yield from outcome.tested_gradients.get(cleaner.node, ())
            yield from outcome.bad_gradients

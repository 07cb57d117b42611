"""Follows the script's calls of its models, and the layers inside them when a step needs that."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch.nn import Module

from ..core import frameworks
from ..core.by_identity import ByIdentity
from ..core.frames import Frame
from ..core.frameworks import Framework
from ..core.torch_internals import is_being_traced, is_compiled_in_place, without_function_modes
from ..observe.memory import HEAP
from ..observe.models import is_compiled, unwrap
from ..observe.nested import floats_in
from ..observe.operations import OperationWatch
from ..replay.attributes import ChangingAttributes
from ..replay.model_call import ModelCall
from ..replay.replay import Observer
from .backward import Backward
from .context import Context
from .listener import Listener
from .operations import LIVE, MEASURING, Operations
from .step import Step

# In evaluation these take a fused path, with other rounding, unless a function mode is on.
_FUSED_IN_EVALUATION = (
    torch.nn.MultiheadAttention,
    torch.nn.TransformerEncoderLayer,
    torch.nn.TransformerEncoder,
)

_MAX_PREPARING_CALLS = 3
_REQUIRES_GRAD = attrgetter("requires_grad")


class Forward:
    def __init__(
        self,
        context: Context,
        operations: Operations,
        backward: Backward,
        begin: Callable[[], Step],
    ) -> None:
        self._context = context
        self._operations = operations
        self._backward = backward
        self._begin_step = begin
        self._open: list[Module] = []
        self.outermost: Module | None = None  # the model whose call is in progress
        # The model that is being called, if nothing needs to hear of the layers inside it.
        self.unobserved: Module | None = None
        self.is_hidden = False  # A compiled function is running, which `add_unseen_call` will add.
        self._attributes: ByIdentity[ChangingAttributes] = ByIdentity()  # by model
        self._changing = ChangingAttributes()  # of the model that was called last
        self._learning: set[ChangingAttributes] = set()  # on this step
        self._follows_operations = False
        self._modeless_depth: int | None = None  # of the layer that runs with no function mode
        self._unrecorded_depth: int | None = None  # of the one that a profile cannot look into

    def enter(self, module: Module, args: tuple[Any, ...]) -> None:
        if not self._open and not self._enter_model(module, args):
            return
        self._open.append(module)
        self.outermost = self._open[0]
        if is_compiled(module):
            self._context.models.compiled.add(unwrap(module))
        if self._operations.whole_step and not self._unrecorded_depth:
            self._pause_recording(module, *self._operations.whole_step)
        if call := self._context.step.open_call:
            if self._follows_operations and not self._modeless_depth and _needs_no_mode(module):
                self._modeless_depth = len(self._open)
                self._operations.in_model.stop()
            if self._context.step.observers and call.grad_enabled:
                self._tell(lambda observer: observer.enter(unwrap(module), args), module)

    def leave(self, module: Module, kwargs: dict[str, Any], output: object) -> None:
        if not self._open or self._open[-1] is not module:
            return
        step = self._context.step
        if step.observers and step.open_call and step.open_call.grad_enabled:
            self._tell(lambda observer: observer.leave(unwrap(module), kwargs, output), module)
        if self._modeless_depth == len(self._open):
            self._modeless_depth = None
            self._operations.in_model.start()
        if self._unrecorded_depth == len(self._open):
            self._unrecorded_depth = None
            if self._operations.whole_step:
                self._operations.whole_step[0].start()
        self._open.pop()
        if not self._open:
            self.outermost = self.unobserved = None
            self._leave_model(step, kwargs, output)

    def add_unseen_call(
        self, call: ModelCall, args: tuple[Any, ...], kwargs: dict[str, Any], output: object
    ) -> None:
        """Adds a call that has run where no hook does, as compiled or in a CUDA graph."""
        if (module := call.module) is not None:
            step = self._prepare(module, args)
            step.open_call, self._follows_operations = call, False
            self._leave_model(step, kwargs, output)

    def step_ended(self) -> None:
        if self._open or self._context.step.open_call or self.unobserved is not None:
            self.abandon_call()
        while self._learning:
            self._learning.pop().compare_modes()

    def abandon_call(self) -> None:
        """Forgets a call whose end was not seen, as after Ctrl+C."""
        if self._open:
            self._operations.in_model.stop()
        self._open.clear()
        self._unrecorded_depth = self.outermost = None
        self._context.step.open_call = self._modeless_depth = self.unobserved = None

    def _enter_model(self, module: Module, args: tuple[Any, ...]) -> bool:
        context, operations = self._context, self._operations
        if self.is_hidden or is_being_traced():
            return False
        # No wrapper has a label, so a known layer that runs its own `forward` needs no search.
        label = None if "forward" in vars(module) else context.models.label(module)
        if label is None and (label := self._find_label(module)) is None:
            return False
        step = self._prepare(module, args)
        trace = step.trace
        is_thorough = step.is_audited or step.number.bit_count() <= 1
        layers = context.models.layers_in(module, refresh=is_thorough)
        call = step.open_call = ModelCall(module, label, layers, args, trace.loss_code.values.find)
        if call.grad_enabled:
            known, model = self._attributes, unwrap(module)
            self._changing = known.get(model) or known.set(model, ChangingAttributes())
            self._changing.call_begins(call, layers, learns=is_thorough)
            if is_thorough:
                self._learning.add(self._changing)

        is_audited = bool(step.model_hooks) and call.grad_enabled and not trace.dropped_calls
        is_wanted = call.grad_enabled or context.tracing.inference_calls > 0
        is_traced = context.tracing.is_on and is_wanted and not is_compiled(module)
        if is_traced:
            context.gaps.attempt(LIVE, context.tracing.begin, call, module)
        operations.is_call_audited = is_audited
        self._follows_operations = is_audited or call.live is not None
        if self._follows_operations:
            operations.in_model.start()
        elif not ((step.observers and call.grad_enabled) or operations.whole_step):
            self.unobserved = module
        return True

    def _find_label(self, module: Module) -> Frame | None:
        if frameworks.ask(Framework.only_forwards, module):
            self._context.listeners.tell(Listener.model_called)  # It may wait for other ranks.
            return None
        with without_function_modes():
            return self._context.models.find(module)

    def _prepare(self, module: Module, args: tuple[Any, ...]) -> Step:
        """Ends what came before a model's call, and returns the step that the call belongs to."""
        context, operations = self._context, self._operations
        if context.step.trace.read_loss:
            self._backward.skips.model_called(unwrap(module))
        context.listeners.tell(Listener.model_called)
        for watch in (operations.in_loss_code, operations.after_clip, operations.after_update):
            if watch.is_installed:
                watch.stop()
        step = self._begin_step()
        if step.trace.calls:
            self._end_earlier_calls(step)
        step.trace.loss_code.model_begins(args)
        return step

    def _end_earlier_calls(self, step: Step) -> None:
        trace, last, gradient = step.trace, step.trace.calls[-1], None
        if not step.keeps_inputs:
            trace.trim(keeps_newest=False)
            if last.had_backward and last.device.type == "cpu":
                trace.loss_code.values.forget_freed()
                HEAP.micro_batch_ended(is_first=sum(it.had_backward for it in trace.calls) == 1)
        if last.had_backward and last.module is not None:
            gradient = frameworks.ask(Framework.unreduced_gradient, last.module)
        if gradient is not None or (gradient := self._backward.pending.gradient) is not None:
            trace.micro_batch_ended(gradient)

    def _leave_model(self, step: Step, kwargs: dict[str, Any], output: object) -> None:
        context, operations, trace = self._context, self._operations, step.trace
        if self._follows_operations:
            operations.in_model.stop()
        call, step.open_call = step.open_call, None
        if call is None:
            return
        trace.loss_code.follow_inputs(kwargs)
        outputs = floats_in(output)
        call.finish(kwargs, outputs)
        if step.keeps_inputs:
            trace.loss_code.values.keeps_sources = True
            if call.loss_tape:
                call.loss_tape.follows_targets = True
        self._changing.finish_learning()
        if call.live:
            context.gaps.attempt(LIVE, context.tracing.end, call, output)
            if not context.gaps.is_running(LIVE):
                call.live = None  # It has holes, so a later operation could take the blame.
        trace.add_call(call, outputs)
        context.listeners.tell(Listener.call_ended, call, output)
        if call.frozen_outputs:
            context.listeners.tell(Listener.frozen_call_ended, call)
        operations.has_loss_code |= call.grad_enabled and any(map(_REQUIRES_GRAD, outputs))
        # A frozen encoder's output is often processed before the trained model gets it. The limit
        # keeps an evaluation loop from being followed.
        is_preparation = call.is_frozen and len(trace.calls) <= _MAX_PREPARING_CALLS
        if (operations.has_loss_code or is_preparation) and not trace.loss_code.is_full:
            operations.in_loss_code.start()

    def _pause_recording(
        self, module: Module, watch: OperationWatch, note_unseen: Callable[[str], None]
    ) -> None:
        is_compiled_code = is_compiled(module) or is_compiled_in_place(module)
        if watch.is_on and (is_compiled_code or _needs_no_mode(module)):
            self._unrecorded_depth = len(self._open)
            watch.stop()
            fused = f"{type(module).__name__} in evaluation mode"
            note_unseen(f"the inside of {'compiled code' if is_compiled_code else fused}")

    def _tell(self, tell: Callable[[Observer], None], module: Module) -> None:
        if unwrap(module) is not module and not is_compiled(module):
            return  # The observers will hear of the module inside this wrapper.
        with self._context.audits.charged():
            for observer in self._context.step.observers:
                self._context.gaps.attempt(MEASURING, tell, observer)


def _needs_no_mode(module: Module) -> bool:
    """Returns whether a function mode would change how the module runs, or make it recompile."""
    return is_compiled(module) or (isinstance(module, _FUSED_IN_EVALUATION) and not module.training)

"""Answers an editor's request for a layer's tensors."""

import functools
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from ..core.gaps import describe
from ..link.debugger import Debugger, TensorRequest
from ..link.refusal import Refusal
from ..observe.capture import Capture
from ..observe.history import History
from ..replay.model_call import ModelCall
from ..replay.step_trace import StepTrace
from ..step.context import Context
from ..step.listener import Listener
from ..step.step import Step, Update
from .live_state import LiveState

_UNSEEN = (
    "This layer ran where its calls cannot be seen, as under model.compile() or inside a compiled "
    "function. Use torch.compile(model), or run with TORCH_COMPILE_DISABLE=1."
)


class LayerTensors(Listener):
    part = "sending tensors to the editor"

    def __init__(self, context: Context, debugger: Debugger) -> None:
        super().__init__(context)
        self._debugger = debugger
        self._models, self._optimizers = context.models, context.optimizers
        self._replayer = context.replayer
        self._live: list[tuple[TensorRequest, Capture]] = []
        self._history = History()
        optimizers = context.optimizers
        debugger.offer_state(
            LiveState(context.models, optimizers.built, lambda: optimizers.steps_done - 1)
        )

    def step_begins(self, step: Step) -> None:
        """Copies the requested tensors out of this step as it runs."""
        for request in self._debugger.take_requests():
            if capture := self._capture_for(request):
                self._live.append((request, capture))
        step.observers += [capture for _, capture in self._live]
        step.keeps_inputs |= bool(self._live)

    def before_update(self, update: Update) -> None:
        if self._live:
            self._send_live(update.step.trace, update.step.number)
        self._debugger.serve_state()

    def after_update(self, update: Update) -> None:
        if events := update.step.layer_events:
            update.step.layer_events = []
            self._history.add(update.step.number, events)

    def _send_live(self, trace: StepTrace, step: int) -> None:
        live, self._live = self._live, []
        for request, capture in live:
            with self._replayer.forced(by_user=True):
                if capture.calls or _call_holding(capture, trace) is None:
                    _answer(request, functools.partial(self._pack, request, capture, trace, step))
                else:  # inside compiled code, where no call is seen
                    self.send_replayed([request], trace, step, backward=True)

    def send_replayed(
        self, requests: list[TensorRequest], trace: StepTrace, step: int, *, backward: bool
    ) -> None:
        """Answers by running each model call again, since the step's activations are gone."""
        wanted = [(request, it) for request in requests if (it := self._capture_for(request))]
        calls = {capture: _call_holding(capture, trace) for _, capture in wanted}

        @functools.cache
        def replay(call: ModelCall) -> str | None:
            captures = [capture for capture in calls if calls[capture] is call]
            self._replayer.observe(call, _Together(captures), backward=backward)
            return call.failure and f"The step could not be replayed, because {call.failure}."

        def pack(request: TensorRequest, capture: Capture) -> bytes:
            call = calls[capture]
            return self._pack(request, capture, trace, step, replay(call) if call else None)

        for request, capture in wanted:
            _answer(request, functools.partial(pack, request, capture))

    def _capture_for(self, request: TensorRequest) -> Capture | None:
        layer = self._models.layer(request.model, request.module)
        if layer is None:
            message = f"The run has no layer {request.module!r} in a model {request.model!r}."
            request.answer.set_exception(Refusal("unknown-layer", f"{message} Pick one in Layers."))
            return None
        return Capture(layer)

    def _pack(
        self,
        request: TensorRequest,
        capture: Capture,
        trace: StepTrace,
        step: int,
        note: str | None = None,
    ) -> bytes:
        call = _call_holding(capture, trace)
        has_gradient = any(weight.grad is not None for weight in capture.layer.parameters())
        if call is None and has_gradient and not capture.calls:
            note = _UNSEEN
        if call and capture.failing_arguments:
            wide = self._replayer.in_float32(call, capture.layer, capture.failing_arguments)
            capture.add_float32_output(wide)
        history = self._history.before(step, request.model, request.module)
        facts = {"module": request.module, "history": history}
        return capture.to_bytes(step, self._optimizers, note, facts)


class _Together:
    def __init__(self, captures: list[Capture]) -> None:
        self._captures = captures

    def enter(self, module: Module, args: tuple[Any, ...]) -> None:
        for capture in self._captures:
            capture.enter(module, args)

    def leave(self, module: Module, kwargs: dict[str, Any], output: object) -> None:
        for capture in reversed(self._captures):
            capture.leave(module, kwargs, output)


def _call_holding(capture: Capture, trace: StepTrace) -> ModelCall | None:
    """Returns the failed call if it includes the layer, or else the last call that does."""
    for call in (trace.suspect, *reversed(trace.calls)):
        module = call.module if call else None
        if module is not None and any(layer is capture.layer for layer in module.modules()):
            return call
    return None


def _answer(request: TensorRequest, produce: Callable[[], bytes]) -> None:
    try:
        request.answer.set_result(produce())
    except Exception as error:
        message = f"The layer could not be read ({describe(error)}). Check it in a checkpoint."
        request.answer.set_exception(Refusal("capture-failed", message))

"""Answers an editor's request for a layer's tensors."""

import functools

from ..core.gaps import describe
from ..core.patching import Call
from ..link.debugger import Debugger, Query
from ..link.refusal import Refusal
from ..observe.capture import Capture
from ..observe.history import History
from ..replay.model_call import ModelCall
from ..step.context import Context
from ..step.listener import Listener
from ..step.step import Step, Update
from .live_state import LiveState

_UNSEEN = (
    "This layer ran where its calls cannot be seen, as in a graph that also holds the backward "
    "pass. Use torch.compile(model), or run with TORCH_COMPILE_DISABLE=1."
)


class LayerTensors(Listener):
    part = "sending tensors to the editor"

    def __init__(self, context: Context, debugger: Debugger) -> None:
        super().__init__(context)
        self._debugger = debugger
        self._live: list[tuple[Query, Capture]] = []
        self._history = History()
        debugger.state = LiveState(context)

    def step_begins(self, step: Step) -> None:
        """Copies the requested tensors out of this step as it runs."""
        for request in self._debugger.take_requests():
            if capture := self._capture_for(request):
                self._live.append((request, capture))
        for _, capture in self._live:
            step.observers.append(capture)
            step.keeps_inputs = True

    def before_update(self, update: Update) -> None:
        if self._live:
            self._send_live()
        self._debugger.serve_state()

    def after_update(self, update: Update) -> None:
        if events := update.step.layer_events:
            update.step.layer_events = []
            self._history.add(update.step.number, events)

    def _send_live(self) -> None:
        live, self._live = self._live, []
        for request, capture in live:
            with self.context.replayer.forced(by_user=True):
                if capture.calls or self._call_holding(capture) is None:
                    self._answer(request, capture)
                else:  # inside compiled code, where no call is seen
                    self.send_replayed([request], backward=True)

    def send_replayed(self, requests: list[Query], *, backward: bool) -> None:
        """Answers by running each model call again, since the step's activations are gone."""
        wanted = [(request, it) for request in requests if (it := self._capture_for(request))]

        @functools.cache
        def replay(call: ModelCall) -> str | None:
            captures = [it for _, it in wanted if self._call_holding(it) is call]
            self.context.replayer.observe(call, *captures, backward=backward)
            return call.failure and f"The step could not be replayed, because {call.failure}."

        for request, capture in wanted:
            self._answer(request, capture, replay)

    def _capture_for(self, request: Query) -> Capture | None:
        model, module = request.params["model"], request.params["module"]
        if (layer := self.context.models.layer(model, module)) is None:
            message = f"The run has no layer {module!r} in a model {model!r}."
            request.answer.set_exception(Refusal("unknown-layer", f"{message} Pick one in Layers."))
            return None
        return Capture(layer, operands_only=request.params.get("operandsOnly") is True)

    def _answer(self, request: Query, capture: Capture, replay: Call | None = None) -> None:
        try:
            call = self._call_holding(capture)
            note = replay(call) if replay and call else None
            request.answer.set_result((self._pack(request, capture, note), {}))
        except Exception as error:
            message = f"The layer could not be read ({describe(error)}). Check it in a checkpoint."
            request.answer.set_exception(Refusal("capture-failed", message))
        capture.release()

    def _pack(self, request: Query, capture: Capture, note: str | None) -> bytes:
        context, call = self.context, self._call_holding(capture)
        has_gradient = any(weight.grad is not None for weight in capture.layer.parameters())
        if call is None and has_gradient and not capture.calls:
            note = _UNSEEN
        if call and capture.failing_arguments:
            wide = context.replayer.in_float32(call, capture.layer, capture.failing_arguments)
            capture.add_float32_output(wide)
        model, path = request.params["model"], request.params["module"]
        facts = {"module": path, "history": self._history.before(context.step.number, model, path)}
        return capture.to_bytes(context.step.number, context.optimizers, note, facts)

    def _call_holding(self, capture: Capture) -> ModelCall | None:
        """Returns the failed call if it includes the layer, or else the last call that does."""
        trace = self.context.step.trace
        calls = filter(None, (trace.suspect, *reversed(trace.calls)))
        holding = (call for call in calls if any(it is capture.layer for it in call.layers()))
        return next(holding, None)

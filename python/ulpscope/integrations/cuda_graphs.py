"""Follows a training step, or a part of one, that the script replays as a CUDA graph."""

import math
import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..core.by_identity import ByIdentity
from ..core.gaps import STEPS
from ..core.patching import Call, patch
from ..isolation.barrier import Refused
from ..observe.compiled import is_replaying
from ..observe.measure import unseen
from ..observe.operations import ASIDE
from ..observe.vitals import UpdateAccount, fetch
from ..replay.function_call import FunctionCall, FunctionModule
from ..step.capture import GRAPHS, Capture, CapturedCall, CapturedPass, CapturedUpdate
from ..step.step import BY_GRAPH
from .integration import Integration, Probe


class CudaGraphs(Integration):
    part = GRAPHS
    starts_active = False

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self._captures: ByIdentity[Capture] = ByIdentity()  # by graph
        self._modules: ByIdentity[FunctionModule] = ByIdentity()  # by captured call

    def install(self) -> None:
        patch(torch.cuda.CUDAGraph, "capture_begin", self._begin)
        patch(torch.cuda.CUDAGraph, "capture_end", self._end)
        patch(torch.cuda.CUDAGraph, "replay", self._replay)

    def _begin(self, original: Call, graph: object, *args: Any, **kwargs: Any) -> Any:
        self.context.has_cuda_graphs = True
        # A graph that a model or the compiler captures is part of an ordinary call.
        is_scripts = self.steps.forward.outermost is None and ASIDE.watches is None
        is_followed = is_scripts and self.guard.is_open() and self.context.gaps.is_running(GRAPHS)
        if is_followed:
            self.guard.run(GRAPHS, self.steps.operations.stop)
        result = original(graph, *args, **kwargs)
        if is_followed:
            self.guard.capture = self._captures.set(graph, Capture(self.context))
        return result

    def _end(self, original: Call, graph: object, *args: Any, **kwargs: Any) -> Any:
        capture, self.guard.capture = self.guard.capture, None
        if capture:
            self.guard.run_on_any_thread(GRAPHS, capture.end)
        result = original(graph, *args, **kwargs)
        if capture:
            self.guard.run(GRAPHS, self._report_gaps, capture)
        return result

    def _report_gaps(self, capture: Capture) -> None:
        gaps = self.context.gaps
        if capture.passes:
            gaps.report(
                "CUDA graphs",
                "Activations inside a CUDA graph are not measured. Its loss, gradients and weights "
                "are checked at each replay.",
            )
        if capture.passes and any(update.has_lost_gradients for update in capture.updates):
            gaps.report(
                "gradients in a CUDA graph",
                "A CUDA graph clears its gradients by hand, so only its loss and weights are "
                "checked. Use zero_grad.",
            )

    def _replay(self, original: Call, graph: object, *args: Any, **kwargs: Any) -> Any:
        if is_replaying():
            raise Refused("it replays a CUDA graph, whose writes cannot be undone")
        capture = self._captures.get(graph)
        if not (capture and (capture.passes or capture.updates) and self.guard.is_open()):
            return original(graph, *args, **kwargs)
        calls: list[FunctionCall | None] = []
        if capture.passes:
            self.guard.run(GRAPHS, lambda: calls.extend(self._calls_of(capture)))
        else:  # It holds only the update, which is checked first like any other.
            self.guard.run(STEPS, self._check, capture.updates, None)
        result = original(graph, *args, **kwargs)
        for captured, call in zip(capture.passes, calls, strict=False):
            self.guard.run(GRAPHS, self._add, captured, call, bool(capture.updates))
        if capture.passes and capture.updates:
            self.guard.run(STEPS, self._check, capture.updates, BY_GRAPH)
        if capture.updates:
            self.guard.run(STEPS, self.steps.after_update)
        return result

    def _calls_of(self, capture: Capture) -> list[FunctionCall | None]:
        """Keeps the state in which the graph's calls are about to run."""
        return [self._call_of(it.call, bool(capture.updates)) for it in capture.passes]

    def _call_of(self, captured: CapturedCall | None, is_updated: bool) -> FunctionCall | None:
        if captured is None or (model := captured.model()) is None:
            return None
        function: Call = _refuse_after_update if is_updated else captured
        if (module := self._modules.get(captured)) is None:
            module = self._modules.set(captured, FunctionModule(weakref.ref(function)))
            module.adopt([model])
        layers = self.context.models.layers_in(module, refresh=False)
        with unseen():
            call = FunctionCall(module, captured.label, layers, (), lambda _: None)
        call.assign(module, function)
        call.stack, call.autocast, call.grad_enabled = captured.stack, captured.autocast, True
        return call

    def _add(self, captured: CapturedPass, call: FunctionCall | None, is_updated: bool) -> None:
        """Adds a pass that the graph has just made to the step."""
        backward, loss = self.steps.backward, captured.loss
        if is_updated:  # An audit compares the weights before the update with those after it.
            self.steps.begin(may_audit=False)
        if call and captured.call:
            self.steps.forward.add_unseen_call(call, (), {}, loss)
            call.set_inputs(captured.call.args, captured.call.kwargs)
            call.had_backward = True
            if (tape := captured.call.tape) is None or tape.is_complete:
                call.gradients = {0: _one_like(loss)}
            else:
                call.unkept_gradients = {0}
        backward.begins(loss)
        backward.scaler = captured.scaler
        backward.ended()

    def _check(self, updates: list[CapturedUpdate], made_by: str | None) -> None:
        for update in updates:
            self.steps.after_update()  # of the optimizer before this one
            if (optimizer := update.optimizer()) is not None:
                account = None
                if update.norms:
                    norms = fetch(update.norms)[0]
                    norm = math.nan if any(map(math.isnan, norms)) else math.hypot(*norms)
                    account = UpdateAccount(BY_GRAPH, norm, None, skipped=False)
                self.steps.before_update(optimizer, None, account, made_by=made_by)


def _one_like(loss: Tensor) -> Tensor:
    with unseen():
        return torch.ones_like(loss)


def _refuse_after_update(*_args: object, **_kwargs: object) -> NoReturn:
    raise Refused("its CUDA graph had already updated the weights")

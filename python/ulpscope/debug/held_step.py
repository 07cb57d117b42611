"""Answers the editors' queries during a stop. docs/protocol.md is the contract."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import Module

from ..core.findings import Finding
from ..core.gaps import describe
from ..core.log import Json
from ..link.debugger import Debugger, Query
from ..link.refusal import Refusal
from .actions import Actions
from .inspection import Inspection
from .layer_tensors import LayerTensors
from .names import all_layers, callable_parts, matches, reference
from .promotion import DTYPES
from .reproduction import reproduction
from .reruns import Reruns
from .sources import Sources
from .triggers import Hit, Triggers
from .what_if import WhatIf


@dataclass
class PausedStep:
    """The step at which the trainer is paused, with what is needed to answer queries about it."""

    step: Inspection
    hits: list[Hit]
    finding: Finding | None
    debugger: Debugger
    triggers: Triggers
    actions: Actions
    sources: Sources
    tensors: LayerTensors
    reruns: Reruns

    def send_tensors(self, requests: list[Query]) -> None:
        self.tensors.send_replayed(requests, backward=self.step.update.vitals.loss_finite)

    def answer(self, query: Query) -> None:
        step, params = self.step, query.params
        handlers: dict[str, Callable[[], Json | bytes | None]] = {
            "bind": self.triggers.bind,
            "stop": lambda: self._describe(query),
            "calls": lambda: self._calls(params["root"]),
            "locals": lambda: step.locals(params["at"]),
            "evaluate": lambda: step.describe(params["expression"], params["at"]),
            "tensor": lambda: step.pack(params["expression"], params["at"], params["name"]),
            "source": lambda: self.sources.read(params["file"]),
            "whatIf": lambda: self._what_if(params),
            "profileStop": lambda: self.reruns.profile(
                step.update, lambda: self.debugger.is_stopped
            ),
            "act": lambda: self._act(params),
            "reproduction": lambda: self._reproduce(params["at"], params["withBatch"]),
        }
        try:
            query.answer.set_result(handlers[query.method]() or {})
        except Refusal as refusal:
            query.answer.set_exception(refusal)
        except Exception as error:  # out of memory, or parameters of the wrong shape
            message = f"The trainer could not do that ({describe(error)}). It is still stopped."
            query.answer.set_exception(Refusal("query-failed", message))

    def _describe(self, query: Query) -> Json:
        """Describes the stop, without the hits of breakpoints that have since been removed."""
        step, vitals, scaler = self.step, self.step.update.vitals, self.step.update.scaler
        own = query.editor.breakpoints if query.editor else []
        return {
            "roots": len(step.roots),
            "suspect": step.root_number(step.update.step.trace.suspect),
            "hits": [self._hit(hit) for hit in self.hits if hit.breakpoint in own],
            "update": [frame.to_json() for frame in step.update.stack],
            "scaler": scaler and scaler.state_dict(),
            "harmful": not (
                vitals.gradients_finite
                or vitals.skipped
                or self.actions.skips(step.update.step.number)
            ),
        }

    def _hit(self, hit: Hit) -> Json:
        described = {"breakpoint": hit.breakpoint.spec["id"], "message": hit.message}
        if (visit := hit.visit) is None:
            return described
        at = {
            **reference(visit.site.layer, self.step.models),
            "root": self.step.root_number(visit.call),
            "nth": visit.nth,
        }
        if statement := visit.site.statement:
            at.update(file=statement.code.co_filename, line=statement.lines[0])
        return {**described, "at": at}

    def _calls(self, number: int) -> Json:
        if not 0 <= number < len(self.step.roots):
            raise Refusal("not-called", "The probe has kept no such model call of this step.")
        root = self.step.roots[number]
        script = [frame.to_json() for frame in root.stack]
        return {"calls": self.step.calls(root).to_json(), "script": script}

    def _what_if(self, params: Json) -> Json:
        layers = self._layers(params) if "layers" in params else None
        trial = WhatIf(self.step, self.finding, self.debugger, self.reruns)
        return trial.run(layers, _dtype(params))

    def _act(self, params: Json) -> Json:
        action, actions, update = params["action"], self.actions, self.step.update
        if action in ("skip", "scale") and update.made_by:
            cause = f"This update is made or skipped by {update.made_by}, in its own way"
            message = f"{cause}, so this cannot be done. Change that, and resume."
            raise Refusal("unsupported", message)
        handlers: dict[str, Callable[[], Json]] = {
            "skip": lambda: actions.skip(update),
            "scale": lambda: actions.set_scale(update, params.get("lossScale")),
            "promote": lambda: actions.promote(self.step, self._layers(params), _dtype(params)),
            "demote": lambda: actions.demote(update, self._layers(params)),
            "save": lambda: actions.save(update, params.get("path")),
        }
        if action not in handlers:
            raise Refusal("invalid-params", f"This probe has no action {action!r}. Update it.")
        done = handlers[action]()
        if action != "save":
            self.debugger.forget_stops()
        return done

    def _reproduce(self, at: Json, with_batch: bool) -> bytes:
        place = self.finding.place.to_json() if self.finding and "module" not in at else at
        is_backward = self.finding is not None and self.finding.phase == "backward"
        name, data = reproduction(self.step, place, with_batch=with_batch, backward=is_backward)
        batch = "with" if with_batch else "without"
        message = f"Exported a reproduction of {name}, {batch} batch data."
        self.actions.record("export", self.step.update, message)
        return data

    def _layers(self, params: Json) -> list[Module]:
        """Returns the outermost layers that match the globs. Each includes those inside it."""
        models, globs = self.step.models, params.get("layers")
        if not (isinstance(globs, list) and globs and all(type(glob) is str for glob in globs)):
            raise Refusal("invalid-params", "layers must be a list of paths or globs.")
        found: dict[Module, None] = {}
        for glob in globs:
            own = [layer for layer in all_layers(models) if matches(glob, layer, models)]
            if not own:
                raise Refusal("unknown-layer", f"No layer matches {glob}. See the Layers view.")
            found.update((part, None) for layer in own for part in callable_parts(layer))
        inner = {part for layer in found for part in layer.modules() if part is not layer}
        return [layer for layer in found if layer not in inner]


def _dtype(params: Json) -> torch.dtype:
    if params.get("dtype") not in DTYPES:
        raise Refusal("invalid-params", f"dtype must be one of {', '.join(DTYPES)}.")
    return DTYPES[params["dtype"]]

"""Inspects the paused step. Its activations are gone, so replays recompute them."""

import functools

from torch import Tensor
from torch.nn import Module

from ..core.log import Json
from ..link.refusal import Refusal
from ..observe.measure import Reading, to_host, unseen
from ..observe.safetensors import safetensors_bytes
from ..replay.model_call import ModelCall
from ..replay.replay import Observer
from ..step.context import Context
from ..step.step import Update
from .calls import CallList, LayerCall, Snapshot
from .expressions import Value, Variables, evaluate
from .forward_lines import forward_code, statement_at
from .names import Target, find, reference, title
from .statistics import path_of, sliced, statistic

_PREVIEWED_VALUES = 64
_MAX_SENT_BYTES = 256 << 20
_KEPT_SNAPSHOTS = 3
UNKEPT_GRADIENT = (
    "The gradient of the model's output was too large to keep, and the loss code cannot be run "
    "again to make it: it is compiled, or calls a custom function or another model."
)


class Inspection:
    """Looks up the tensors and layer calls of one step.

    `at` is the user's position: `root`, `model`, `module`, `nth`, `file` and `line`, each optional.
    A root is one of the step's model calls.
    """

    def __init__(self, context: Context, update: Update) -> None:
        self.context = context
        self.update = update
        self.models = context.models
        self._lists: dict[ModelCall, CallList] = {}
        self._snapshots: dict[LayerCall, Snapshot] = {}

    @functools.cached_property
    def roots(self) -> list[ModelCall]:
        trace = self.update.step.trace
        return [call for call in trace.calls if call.grad_enabled or call is trace.suspect]

    @functools.cached_property
    def variables(self) -> Variables:
        vitals = self.update.vitals
        return {
            "step": self.update.step.number,
            "rank": self.context.identity.rank,
            "loss": vitals.loss,
            "grad_norm": vitals.grad_norm,
            "loss_scale": vitals.loss_scale,
            "skipped": vitals.skipped,
        }

    def root_number(self, call: ModelCall | None) -> int | None:
        return next((number for number, root in enumerate(self.roots) if root is call), None)

    def calls(self, root: ModelCall) -> CallList:
        if root not in self._lists:
            calls = CallList(self.models)
            self.observe(root, calls)
            self._lists[root] = calls
        return self._lists[root]

    def describe(self, node: Json, at: Json) -> Json:
        """Evaluates an expression to a number, a boolean, a tensor's summary or a layer."""
        if node["type"] != "tensor":
            layer = self.layer_at(at)
            name = None if layer is None else title(layer, self.models)
            variables = {**self.variables, "layer": name}
            value = evaluate(node, variables, lambda term: self.measure(term, at))
            return {"text" if isinstance(value, str) else "value": value}
        found = self._look_up(node, at)
        if isinstance(found, Module):
            return {"layer": reference(found, self.models)}
        values = sliced(found, node)
        with unseen():
            first = values.reshape(-1)[:_PREVIEWED_VALUES].double().tolist()
        summary = Reading(values, thorough=True).summary()
        return {"tensor": {**summary, "dtype": Reading(found).summary()["dtype"]}, "first": first}

    def measure(self, node: Json, at: Json) -> Value:
        return to_host([statistic(node, self._tensor(node["of"], at))])[0]

    def pack(self, node: Json, at: Json, name: str) -> bytes:
        values = sliced(self._tensor(node, at), node)
        if values.nbytes > _MAX_SENT_BYTES:
            limit = f"{path_of(node)} is over {_MAX_SENT_BYTES >> 20} MiB"
            raise Refusal("too-large", f"{limit}. Take a slice, such as {path_of(node)}[:1024].")
        return safetensors_bytes({name: values}, {"step": str(self.update.step.number)})

    def locals(self, at: Json) -> Json:
        owner = self._owner_of_line(at)
        if owner is None:
            return {"tensors": []}
        found = self._snapshot(owner, at).locals.items()
        tensors = [{"name": name, **Reading(t, thorough=True).summary()} for name, t in found]
        return {"of": title(owner.layer, self.models), "tensors": tensors}

    def locate(self, at: Json) -> tuple[ModelCall, LayerCall]:
        """Finds the layer call at `at`. Without `nth`, the first that failed, or else the first."""
        layer = self.layer_at(at)
        root = self._root_of(layer, at)
        calls = self.calls(root).calls
        own = [call for call in calls if layer is None or call.layer is layer]
        if not own:
            raise self._not_called(layer)
        is_meant = (call.nth == at["nth"] if "nth" in at else call.failed for call in own)
        return root, next((c for c, meant in zip(own, is_meant, strict=True) if meant), own[0])

    def layer_at(self, at: Json) -> Module | None:
        model, module = at.get("model"), at.get("module")
        if model is None or module is None:
            return None
        # A finding may name a parameter.
        layer = self.models.layer(model, module)
        return self.models.layer(model, module.rpartition(".")[0]) if layer is None else layer

    def _root_of(self, layer: Module | None, at: Json) -> ModelCall:
        given = self.roots[at["root"] :][:1] if "root" in at else []
        for root in (*given, self.update.step.trace.suspect, *reversed(self.roots)):
            if root and root.module is not None and (layer is None or layer in root.layers()):
                return root
        raise self._not_called(layer)

    def _not_called(self, layer: Module | None) -> Refusal:
        name = "The model" if layer is None else title(layer, self.models)
        return Refusal("not-called", f"{name} was not called on this step.")

    def _tensor(self, node: Json, at: Json) -> Tensor:
        found = self._look_up(node, at)
        if isinstance(found, Module):
            path = path_of(node)
            raise Refusal("not-a-tensor", f"{path} is a layer. Name a tensor, as in {path}.output.")
        return found

    def _look_up(self, node: Json, at: Json) -> Tensor | Module:
        """Resolves a path. With `inSource`, as in a hover, names mean what they do on that line."""
        path, layer = node["path"], self.layer_at(at)
        target = None
        if path[0] == "self":
            owner = self._layer_of_line(at)
            target = find(path, [] if owner is None else [owner], self.models)
        elif not at.get("inSource"):
            target = find(path, self._around(layer), self.models)
        found = self._value_of(target, at) if target else self._local(path, at)
        if found is None:
            where = "" if layer is None else f" in {title(layer, self.models)}"
            raise Refusal("unknown-tensor", f"There is no {path_of(node)}{where} on this step.")
        return found

    def _value_of(self, target: Target, at: Json) -> Tensor | Module | None:
        if not target.name:
            return target.layer
        if not target.is_activation:
            return target.stored(self.context.optimizers)
        call, at = self._nearest_call(target.layer, at)
        tensor = self._snapshot(call, at).tensors.get(target.name)
        lacks_gradient = tensor is None and target.name == "output.grad"
        if lacks_gradient and not self.locate(at)[0].has_own_gradients:
            raise Refusal("cannot-replay", UNKEPT_GRADIENT)
        return tensor

    def _nearest_call(self, layer: Module, at: Json) -> tuple[LayerCall, Json]:
        """Finds the call of `layer` that encloses the user's position, or else the next one."""
        place = {"root": at["root"]} if "root" in at else {}
        there = {**place, **reference(layer, self.models)}
        if self.layer_at(at) is not None:
            root, here = self.locate(at)
            for call in (*here.chain, *self.calls(root).calls[here.index :]):
                if call.layer is layer:
                    return call, at
        return self.locate(there)[1], there

    def _local(self, path: list[str], at: Json) -> Tensor | None:
        layer = self._layer_of_line(at)
        code = None if layer is None else forward_code(layer)
        # Checking the variable names first avoids a replay for each word that the user hovers over.
        if code is None or len(path) != 1 or path[0] not in (*code.co_varnames, *code.co_cellvars):
            return None
        owner = self._owner_of_line(at)
        return self._snapshot(owner, at).locals.get(path[0]) if owner else None

    def _around(self, layer: Module | None) -> list[Module]:
        """Returns the layer and its ancestors, innermost first."""
        label = None if layer is None else self.models.label(layer)
        if label is None:
            return []
        parts = label.module.split(".") if label.module else []
        paths = (".".join(parts[:length]) for length in range(len(parts), -1, -1))
        found = (self.models.layer(label.model or "", path) for path in paths)
        return [outer for outer in found if outer is not None]

    def _layer_of_line(self, at: Json) -> Module | None:
        """Returns the layer whose `forward` has the line: the one at `at`, or an ancestor."""
        around = self._around(self.layer_at(at))
        file, line = at.get("file"), at.get("line")
        return next((it for it in around if file and line and statement_at(it, file, line)), None)

    def _owner_of_line(self, at: Json) -> LayerCall | None:
        layer = self._layer_of_line(at)
        chain = [] if layer is None else self.locate(at)[1].chain
        return next((call for call in chain if call.layer is layer), None)

    def _snapshot(self, call: LayerCall, at: Json) -> Snapshot:
        if call not in self._snapshots:
            while len(self._snapshots) >= _KEPT_SNAPSHOTS:
                del self._snapshots[next(iter(self._snapshots))]
            snapshot = Snapshot(call.layer, call.nth)
            try:
                self.observe(self.locate(at)[0], snapshot)
            finally:
                snapshot.close()
            self._snapshots[call] = snapshot
        return self._snapshots[call]

    def observe(self, root: ModelCall, observer: Observer, *, backward: bool = True) -> None:
        """Replays a model call for `observer`, and raises a `Refusal` if that fails."""
        self.context.replayer.observe(root, observer, backward=backward)
        if root.failure:
            message = f"The step could not be replayed, because {root.failure}."
            detail = f" It raised {root.error}" if root.error else ""
            raise Refusal("cannot-replay", message + detail)

"""Exports one layer's call as a safetensors file and a standalone script.

The user's classes cannot be imported without running their script. So a replay is recorded kernel
by kernel, with the casts that autocast made and the source line of each.
"""

import math
import os
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..core.autograd_nodes import note_node
from ..core.log import Json
from ..core.torch_internals import TorchDispatchMode, current_autograd_node, next_node_number
from ..isolation.barrier import Refused
from ..link.refusal import Refusal
from ..observe.measure import Reading, dispatches_itself, unseen
from ..observe.nested import floats_in, numbered, tensors_in
from ..observe.safetensors import safetensors_bytes
from ..observe.source import calling_line
from .calls import OneCall
from .inspection import Inspection
from .names import title

_MAX_BYTES = 1 << 30
_MAX_LINES = 2000

_SCRIPT = '''\
"""One layer's call on one training step, as Ulpscope exported it.

It exits with 1 if a result is not finite.{caveat}
"""

from pathlib import Path

import torch
from safetensors.torch import load_file

aten = torch.ops.aten
device = {device}
saved = load_file(Path(__file__).with_name("tensors.safetensors"), device=device)
print({heading!r})

{lines}

failed = False
for name, result in {results}.items():
    nan, inf = int(result.float().isnan().sum()), int(result.float().isinf().sum())
    print(f"{{name}}: {{result.dtype}} {{list(result.shape)}}, {{nan}} NaN, {{inf}} Inf")
    failed |= nan + inf > 0
raise SystemExit(failed)
'''
_NO_BATCH = " Batch data was left out, so the inputs are random\nvalues of the same range."


def reproduction(
    step: Inspection, at: Json, *, with_batch: bool, backward: bool
) -> tuple[str, bytes]:
    """Returns the layer's name, and a safetensors file with the script in its metadata."""
    if step.layer_at(at) is None:
        raise Refusal("unknown-layer", "This stop is in no layer. Select a layer's frame first.")
    root, call = step.locate(at)
    recorder = _Recorder(call.layer, call.nth, with_batch)
    step.observe(root, recorder, backward=backward)
    name = title(call.layer, step.models)
    size = sum(tensor.nbytes for tensor in recorder.saved.values())
    if len(recorder.lines) > _MAX_LINES or size > _MAX_BYTES:
        raise Refusal("too-large", f"{name} is too large to export. Choose a layer inside it.")
    results = ", ".join(f"{label!r}: {variable}" for label, variable in recorder.results.items())
    kind = root.device.type
    script = _SCRIPT.format(
        caveat="" if with_batch else _NO_BATCH,
        device='"cpu"' if kind == "cpu" else f'"{kind}" if torch.{kind}.is_available() else "cpu"',
        heading=f"{name} on step {step.update.step.number}",
        lines="\n".join(recorder.lines),
        results=f"{{{results}}}",
    )
    metadata = {"step": str(step.update.step.number), "layer": name, "script": script}
    return name, safetensors_bytes(recorder.saved, metadata)


class _Recorder(OneCall, TorchDispatchMode):
    def __init__(self, layer: Module, nth: int, with_batch: bool) -> None:
        OneCall.__init__(self, layer, nth)
        TorchDispatchMode.__init__(self)
        self._with_batch = with_batch
        self._is_inside = False
        self._nodes = range(0)  # the sequence numbers of the call's autograd nodes
        # By address and layout. Each tensor is kept alive, so that its address is not reused.
        self._variables: dict[object, tuple[str, Tensor]] = {}
        self._labels: dict[object, str] = {}
        self._stored: set[object] = set()
        self._made = 0
        self.lines: list[str] = []
        self.saved: dict[str, Tensor] = {}
        self.results: dict[str, str] = {}

    def began(self, args: tuple[Any, ...]) -> None:
        stored = [*self.layer.named_parameters(), *self.layer.named_buffers()]
        inputs = [(numbered("input", index), it) for index, it in enumerate(tensors_in(args))]
        self._labels = {_key(tensor): name for name, tensor in (*stored, *inputs)}
        self._stored = {_key(tensor) for _, tensor in stored}
        self._is_inside = True
        self._nodes = range(next_node_number(), 0)

    def ended(self, kwargs: dict[str, Any], output: object) -> None:
        self._is_inside = False
        self._nodes = range(self._nodes.start, next_node_number())
        for index, tensor in enumerate(floats_in(output)):
            self.results[numbered("output", index)] = self._variable(tensor)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        note_node(node := current_autograd_node())
        is_ours = self._is_inside or (node is not None and node._sequence_nr() in self._nodes)
        name = func.overloadpacket.__name__
        is_random = torch.Tag.nondeterministic_seeded in func.tags and "attention" not in name
        if not is_ours or name in ("detach", "alias"):
            return func(*args, **kwargs)
        if is_random or func.namespace != "aten":
            # The script could not make these again, so they are saved when first used.
            result = func(*args, **kwargs)
            for tensor in tensors_in(result):
                self._variables.pop(_key(tensor), None)
            return result
        written = [
            *map(self._literal, args),
            *(f"{k}={self._literal(v)}" for k, v in kwargs.items()),
        ]
        was_finite = all(Reading(tensor).is_finite for tensor in floats_in((args, kwargs)))
        result = func(*args, **kwargs)
        if tensors_in(result):
            self._write(f"{func}({', '.join(written)})", result, node, was_finite, name)
        return result

    def _write(self, call: str, result: Any, node: Any, was_finite: bool, name: str) -> None:
        is_several = not isinstance(result, Tensor)
        made = list(result) if is_several else [result]
        names = [self._name(it) if isinstance(it, Tensor) else "_" for it in made]
        notes = [node.name()] if node else []
        if node is None and (site := calling_line()):
            notes.append(ascii(f"{os.path.basename(site['file'])}:{site['line']}")[1:-1])
        readings = [] if "empty" in name else [Reading(it) for it in floats_in(made)]
        if was_finite and not all(reading.is_finite for reading in readings):
            notes.append("finite in, NaN or Inf out")
        if node and any(not reading.is_finite for reading in readings):
            bad = (n for n, it in zip(names, made, strict=True) if floats_in(it))
            self.results["gradient"] = next(bad)
        target = f"[{', '.join(names)}]" if is_several else names[0]
        self.lines.append(f"{target} = {call}" + (f"  # {', '.join(notes)}" if notes else ""))

    def _name(self, tensor: Tensor) -> str:
        self._made += 1
        self._variables[_key(tensor)] = f"t{self._made}", tensor
        return f"t{self._made}"

    def _variable(self, tensor: Tensor) -> str:
        key = _key(tensor)
        if key not in self._variables:
            label = self._labels.get(key, f"tensor.{self._made + 1}")
            self.lines.append(f"t{self._made + 1} = {self._load(tensor, label)}")
            self._name(tensor)
        return self._variables[key][0]

    def _load(self, tensor: Tensor, label: str) -> str:
        if self._with_batch or _key(tensor) in self._stored:
            with unseen():
                self.saved[label] = tensor.detach().to("cpu", copy=True)
            loaded = f"saved[{label!r}]"
        else:
            summary = Reading(tensor, thorough=True).summary()
            low, high = summary.get("min", 0), summary.get("max", 1)
            spread = f"torch.rand({list(tensor.shape)}, device=device) * {high - low!r} + {low!r}"
            loaded = f"({spread}){'' if floats_in(tensor) else '.round()'}.to({tensor.dtype})"
        if tensor.is_contiguous() or 0 in tensor.stride():
            return loaded
        layout = f"{list(tensor.shape)}, {list(tensor.stride())}, dtype={tensor.dtype}"
        return f"torch.empty_strided({layout}, device=device).copy_({loaded})"

    def _literal(self, value: object) -> str:
        if isinstance(value, Tensor):
            return self._variable(value)
        if isinstance(value, list | tuple):
            return f"[{', '.join(map(self._literal, value))}]"
        if isinstance(value, float) and not math.isfinite(value):
            return f'float("{value}")'
        return "device" if isinstance(value, torch.device) else repr(value)


def _key(tensor: Tensor) -> object:
    if dispatches_itself(tensor):  # it has no address to use as a key, and cannot be saved
        raise Refused(f"an export cannot hold a tensor of class {type(tensor).__name__}")
    with unseen():
        signs = tensor.is_conj(), tensor.is_neg()
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, signs

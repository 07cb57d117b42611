"""A layer's tensors from one step, as the bytes of a safetensors file."""

import contextlib
import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..core.frameworks import Framework, ask
from ..core.log import Json
from ..link.events import encode
from . import heap_growth
from .experts import GroupedProduct
from .linear_maps import (
    MAX_VALUES,
    InnerProduct,
    LinearMap,
    grouped_map,
    is_linear,
    linear_map,
    product_behind,
)
from .measure import Reading, backward_hook, dtype_name, on_gradient, unseen, values_of
from .models import recipe_of
from .nested import floats_in, numbered
from .operations import Finisher, OperationWatch, autocast_dtype, plain_name
from .optimizers import Optimizers
from .safetensors import safetensors_bytes
from .shards import local_shard, stored_values
from .summed import SummedOutput

_MAX_BYTES = 256 << 20  # of parameters and their gradients
_MAX_PARAMETERS = 16
_MAX_ACTIVATIONS = 4
_MAX_CALLS = 64
_MAX_MAPS = 3  # a gated expert has three


@dataclass
class _Call:
    has_operands_only: bool = False
    tensors: dict[str, Tensor] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    maps: list[LinearMap] = field(default_factory=list)
    inner: InnerProduct | None = None
    autocast: torch.dtype | None = None
    # Set when the call turned finite inputs into a non-finite output.
    failing_arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = None

    def add(self, name: str, tensor: Tensor, note: str = "") -> None:
        if self.has_operands_only:
            return
        with unseen():
            values = values_of(tensor.to_dense() if tensor.is_sparse else stored_values(tensor))
            if values is None or not values.is_floating_point():
                return
            if values.numel() > MAX_VALUES:
                values, sampling = _sample(values)
                note = f"{note} {sampling}".strip()
            self.tensors[name] = values.to("cpu", copy=True, memory_format=torch.contiguous_format)
        if note:
            self.notes[f"note:{name}"] = note

    def follow(self, output: Tensor, source: Tensor) -> None:
        """Keeps the gradient that reaches `source`: the output, or what it is a view of."""
        shape = None if source is output else output.shape

        def add_gradient(gradient: Tensor | None) -> None:
            if gradient is not None:
                with unseen(gradient):
                    self.add("output.grad", gradient.reshape(shape) if shape else gradient)

        on_gradient(source, backward_hook(add_gradient))

    def is_finite(self, stem: str) -> bool:
        named = [t for name, t in self.tensors.items() if name.startswith(stem)]
        return all(Reading(tensor).is_finite for tensor in named)


class Capture:
    """Keeps the tensors of a layer's first call, live or replayed, or of its first failing one."""

    def __init__(self, layer: Module, *, operands_only: bool = False) -> None:
        """`operands_only` leaves out all but the operands of its matrix products."""
        self.layer = layer
        self._operands_only = operands_only
        self.calls = 0
        self._kept: _Call | None = None
        self._open: list[tuple[_Call, tuple[Any, ...], SummedOutput]] = []
        self._watch = OperationWatch(self._operation)
        with unseen():
            self._has_experts = any(p.ndim == 3 for p in layer.parameters(recurse=False))
            if any(p.is_cpu for p in layer.parameters()):
                heap_growth.hold(self)

    @property
    def failing_arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        return self._kept.failing_arguments if self._kept else None

    def enter(self, module: Module, args: tuple[Any, ...]) -> None:
        if module is self.layer:
            self.calls += 1
            call = _Call(self._operands_only)
            if self.calls <= _MAX_CALLS and not self.failing_arguments:
                _add_all(call, "input", floats_in(args))
            self._open.append((call, args, SummedOutput(module)))
            if self._kept is None and ask(Framework.is_parallel_linear, module):
                call.inner = InnerProduct(is_lean=self._operands_only)
            if call.inner or (self._has_experts and self._kept is None):
                self._watch.start()

    def leave(self, module: Module, kwargs: dict[str, Any], output: object) -> None:
        if module is not self.layer:
            return
        self._watch.stop()
        call, args, summed = self._open.pop()

        def keep(whole: object) -> None:
            _add_all(call, "input", floats_in(kwargs), first=len(call.tensors))
            _add_all(call, "output", floats_in(whole))
            if call.is_finite("input") and not call.is_finite("output"):
                call.failing_arguments = (args, kwargs)
            if self._kept is None or call.failing_arguments:
                self._kept = call
                self._follow(call, floats_in((summed.args or args, kwargs)), floats_in(output))

        if self.calls <= _MAX_CALLS and not self.failing_arguments:
            summed.pass_to(keep, output)

    def _follow(self, call: _Call, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Keeps a linear layer's operands, and any layer's output gradient."""
        layer = self.layer
        if outputs and outputs[0].grad_fn is not None:
            first = outputs[0]
            call.follow(first, product_behind(first) if is_linear(layer) else first)
        if is_linear(layer) and inputs and outputs:
            call.autocast = autocast_dtype(inputs[0].device.type)
            if found := linear_map(layer, inputs[0], outputs[0], is_lean=self._operands_only):
                call.maps.append(found)
        elif call.inner and (found := call.inner.end()):
            call.autocast = autocast_dtype(outputs[0].device.type)
            call.maps.append(found)

    def _operation(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Finisher | None:
        if self._open and (inner := self._open[-1][0].inner):
            return inner.operation(plain_name(name), args)
        product = GroupedProduct.of(plain_name(name), args, kwargs)
        if product is None or not self._open or len(self._open[-1][0].maps) >= _MAX_MAPS:
            return None

        def finish(output: Tensor) -> None:
            with contextlib.suppress(Exception):  # it runs inside the user's forward
                if found := grouped_map(self.layer, product, output, is_lean=self._operands_only):
                    self._open[-1][0].maps.append(found)

        return finish

    def add_float32_output(self, output: object) -> None:
        wide = next(iter(floats_in(output)), None)
        narrow = self._kept.tensors.get("output") if self._kept else None
        if self._kept and wide is not None and narrow is not None and Reading(wide).is_finite:
            dtype = dtype_name(narrow.dtype)
            note = f"The same call made again in float32: what {dtype} had to hold."
            self._kept.add("output.fp32", wide, note)

    def to_bytes(self, step: int, optimizers: Optimizers, note: str | None, facts: Json) -> bytes:
        """`facts` are added to the description of the layer."""
        self._watch.stop()  # in case the layer raised
        call = self._kept or _Call(self._operands_only)
        notes = [note] if note else []
        if self._kept is None and not note:
            notes.append("This layer was not called on this step, so it has no input or output.")
        if self.calls > 1:
            which = "first that failed" if call.failing_arguments else "first"
            notes.append(f"The layer ran {self.calls} times. This is the {which}.")

        parameters = list(self.layer.named_parameters())
        sent = size = 0
        for name, parameter in itertools.islice(parameters, _MAX_PARAMETERS):
            if size >= _MAX_BYTES:
                break
            is_shard = local_shard(parameter).numel() < parameter.numel()
            call.add(name, parameter, "This rank's shard." if is_shard else "")
            if parameter.grad is not None:
                scaling = _scaled(optimizers.gradient_scale(parameter))
                call.add(f"{name}.grad", parameter.grad, scaling)
            size += 2 * min(parameter.numel(), MAX_VALUES) * parameter.element_size()
            sent += 1
        if sent < len(parameters):
            notes.append(f"Only the first {sent} of its {len(parameters)} parameters are here.")
        if "output.grad" in call.tensors and optimizers.loss_scale != 1:
            sampling = call.notes.get("note:output.grad", "")
            call.notes["note:output.grad"] = f"{_scaled(optimizers.loss_scale)} {sampling}".strip()

        metadata = {"step": str(step), **call.notes, **({"note": " ".join(notes)} if notes else {})}
        operands = {
            f"product.{index}.{role}": tensor
            for index, found in enumerate(call.maps)
            for role, tensor in found.tensors.items()
        }
        metadata["layer"] = encode({**self._describe(call), **facts})
        return safetensors_bytes({**call.tensors, **operands}, metadata)

    def release(self) -> None:
        """Frees the copies now. The step and the hooks on its graph may outlive the answer."""
        if self._kept:
            for tensors in (self._kept.tensors, *(it.tensors for it in self._kept.maps)):
                tensors.clear()
        heap_growth.let_go(self)

    def _describe(self, call: _Call) -> Json:
        return {
            "class": type(self.layer).__name__,
            "isLinear": isinstance(self.layer, torch.nn.Linear),
            "recipe": recipe_of(self.layer),
            "autocast": call.autocast and dtype_name(call.autocast),
            "maps": [found.to_json(f"product.{index}") for index, found in enumerate(call.maps)],
        }


def _add_all(call: _Call, stem: str, tensors: list[Tensor], first: int = 0) -> None:
    for index, tensor in enumerate(tensors[: _MAX_ACTIVATIONS - first], first):
        call.add(numbered(stem, index), tensor)


def _scaled(scale: float) -> str:
    if math.isnan(scale):
        return "It may include the loss scale."
    return "" if scale == 1 else f"It includes the loss scale, {scale:g}."


def _sample(values: Tensor) -> tuple[Tensor, str]:
    """Samples evenly spaced rows, plus the one with the amax, which sets a tensorwise scale."""
    width = values.shape[-1] if values.shape[-1] <= MAX_VALUES // 2 else 1
    rows = values.reshape(-1, width)
    count = MAX_VALUES // width - 1
    spaced = torch.arange(count, device=rows.device) * len(rows) // count
    largest = torch.maximum(rows.amax(1), -rows.amin(1)).argmax(keepdim=True, dim=0)
    chosen = torch.cat([spaced, largest]).unique()
    unit = "rows" if width > 1 else "values"
    note = f"Sampled: {len(chosen):,} of {len(rows):,} {unit}, the largest among them."
    return rows[chosen], note

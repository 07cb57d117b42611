"""One step's dtypes and ranges, layer by layer."""

import contextlib
import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy

from ..core.frames import Frame
from ..core.log import Json
from .experts import GroupedProduct, group_sizes
from .measure import Reading, dtype_name, on_gradient, resolve, unseen
from .models import Models, layers_of, recipe_of
from .nested import floats_in, numbered, tensors_in
from .operations import CASTS, Finisher, plain_name
from .optimizers import Optimizers, gradient_of
from .samples import evidence
from .source import calling_line
from .summed import SummedOutput

_MAX_TENSORS = 4  # of a layer's inputs, and of its outputs
_MAX_CALLS = 64  # of one layer in one step; a recurrent cell may have thousands
_BATCH = 1024  # Layers whose weights are read with one sync. It bounds the readings' memory.

_PRODUCTS = (
    "linear",
    "conv",
    "matmul",
    "mm",
    "addmm",
    "bmm",
    "baddbmm",
    "einsum",
    "scaled_mm",
    "grouped_mm",
)
_NOT_ARITHMETIC = {*CASTS, "detach"}


@dataclass
class _Layer:
    calls: int = 0
    order: int | None = None  # in which its first call returned, among the layers
    is_counted: bool = True
    called_at: Json = field(default_factory=dict)
    inputs: dict[int, list[Reading]] = field(default_factory=lambda: defaultdict(list))
    outputs: dict[int, list[Reading]] = field(default_factory=lambda: defaultdict(list))
    gradients: list[Reading] = field(default_factory=list)
    expert_offsets: Tensor | None = None  # of its first grouped product in this step
    product_dtype: torch.dtype | None = None
    widest_dtype: torch.dtype | None = None

    def read(self, tensor: Tensor) -> Reading:
        with unseen():
            return Reading(tensor, thorough=self.is_counted or tensor.is_cpu)

    def readings(self) -> Iterator[Reading]:
        for readings in (*self.inputs.values(), *self.outputs.values(), self.gradients):
            yield from readings


class Audit:
    """Observes module calls, live or replayed, and summarises them in `layers` events.

    Counting NaN and Inf is slow on a GPU, and checking for them first would sync. So if `counted`
    is given, only its layers are counted, and layers with non-finite values are added to it.
    """

    def __init__(
        self,
        models: Models,
        counted: weakref.WeakSet[Module] | None = None,
        charged: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        self._models = models
        self._counted = counted
        self._charged = charged
        self._layers: dict[int, _Layer] = defaultdict(_Layer)
        self._open: list[tuple[Module, int, SummedOutput]] = []
        self._finished: dict[int, Frame | None] = {}  # in order, so children before parents

    def enter(self, module: Module, args: tuple[Any, ...]) -> None:
        layer = self._layers[id(module)]
        layer.calls += 1
        layer.is_counted = self._counted is None or module in self._counted
        layer.called_at = layer.called_at or calling_line()
        # Inputs are read now, since the layer may overwrite them.
        count, is_compiled = self._read(layer, layer.inputs, args), module in self._models.compiled
        self._open.append((module, count, SummedOutput(module, is_compiled=is_compiled)))

    def leave(self, module: Module, kwargs: dict[str, Any], output: object) -> None:
        layer = self._layers[id(module)]
        _, count, summed = self._open.pop()
        self._read(layer, layer.inputs, kwargs, first=count)
        summed.pass_to(functools.partial(self._read, layer, layer.outputs), output)
        if layer.order is None:
            layer.order = len(self._finished)
            self._finished[id(module)] = self._models.label(module)
        first = next(iter(floats_in(output)), None)
        if first is not None and layer.calls <= _MAX_CALLS and first.grad_fn is not None:
            on_gradient(first, lambda gradient: self._read_gradient(layer, gradient))

    def operation(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Finisher | None:
        """Records a layer's compute dtype: that of its matmuls, or else the widest that it used."""
        name = plain_name(name)
        if not self._open or name in _NOT_ARITHMETIC:
            return None
        layer = self._layers[id(self._open[-1][0])]
        if layer.expert_offsets is None and (product := GroupedProduct.of(name, args, kwargs)):
            layer.expert_offsets = product.offsets

        def finish(result: object) -> None:
            for tensor in floats_in(result)[:1]:
                if name.startswith(_PRODUCTS):
                    layer.product_dtype = layer.product_dtype or tensor.dtype
                elif not layer.widest_dtype or tensor.dtype.itemsize > layer.widest_dtype.itemsize:
                    layer.widest_dtype = tensor.dtype

        return finish

    def complete_from(self, replayed: "Audit") -> None:
        """Adds what a replay saw inside compiled code. Ranges that were measured live stay."""
        for key, layer in replayed._layers.items():
            if (live := self._layers.get(key)) and live.outputs:
                layer.inputs, layer.outputs = live.inputs, live.outputs
                layer.called_at, layer.calls = live.called_at, live.calls
                layer.gradients = live.gradients or layer.gradients
            self._layers[key] = layer
        self._finished = replayed._finished | self._finished

    def twin(self) -> "Audit":
        return Audit(self._models, self._counted)

    @property
    def saw_calls(self) -> bool:
        return bool(self._layers)

    @property
    def lacks_counts(self) -> bool:
        return any(reading.lacks_counts for reading in self._resolved())

    def _resolved(self) -> list[Reading]:
        readings = [reading for layer in self._layers.values() for reading in layer.readings()]
        resolve(readings)
        return readings

    def first_to_fail(self) -> Frame | None:
        """Returns the first layer that turned finite inputs into NaN or +inf, at its call site."""
        self._resolved()
        for key, label in self._finished.items():
            layer = self._layers[key]
            if label and not _any_bad(layer.inputs) and _any_bad(layer.outputs):
                return label.at(Frame("", **layer.called_at))
        return None

    def events(self, optimizers: Optimizers) -> Iterator[Json]:
        """Yields an event for each model that ran, or for every model if no call was seen."""
        models = [(name, list(layers_of(model))) for name, model in self._models.items()]
        ran = [(n, layers) for n, layers in models if any(id(m) in self._layers for _, m in layers)]
        for name, layers in ran or models:
            batches = (layers[at : at + _BATCH] for at in range(0, len(layers), _BATCH))
            described = [it for batch in batches for it in self._describe(batch, optimizers)]
            yield {"model": name, "layers": described}

    def _describe(self, layers: list[tuple[str, Module]], optimizers: Optimizers) -> list[Json]:
        stored = [_Stored(module, optimizers) for _, module in layers]
        called = (layer for _, it in layers if (layer := self._layers.get(id(it))))
        parts: list[_Stored | _Layer] = [*stored, *called]
        resolve(reading for part in parts for reading in part.readings())
        for own in stored:
            own.count_non_finite()
        resolve(reading for own in stored for reading in own.readings())
        return [
            {"module": path, "recipe": recipe_of(it), **self._calls_json(it), **own.to_json()}
            for (path, it), own in zip(layers, stored, strict=True)
        ]

    def _calls_json(self, module: Module) -> Json:
        layer = self._layers.get(id(module))
        if layer is None:
            return {}
        if self._counted is not None and not all(r.is_finite for r in layer.readings()):
            self._counted.add(module)
        # A container's own operations, such as a residual sum, do not set its compute dtype.
        is_leaf = not module._modules
        compute = layer.product_dtype or (layer.widest_dtype if is_leaf else None)
        offsets = layer.expert_offsets
        return {
            **layer.called_at,
            "order": layer.order,
            "compute": compute and dtype_name(compute),
            "tokensPerExpert": None if offsets is None else group_sizes(offsets),
            "inputs": _named("input", layer.inputs),
            "outputs": _named("output", layer.outputs),
            "outputGradient": _combined(layer.gradients) if layer.gradients else None,
        }

    @staticmethod
    def _read(layer: _Layer, into: dict[int, list[Reading]], value: object, first: int = 0) -> int:
        tensors = tensors_in(value)[: _MAX_TENSORS - first]
        if layer.calls <= _MAX_CALLS:
            for index, tensor in enumerate(tensors, first):
                into[index].append(layer.read(tensor))
        return first + len(tensors)

    def _read_gradient(self, layer: _Layer, gradient: Tensor | None) -> None:
        # Inside the user's backward, where an error, even out of memory, would end the job.
        try:
            if gradient is not None and len(layer.gradients) < _MAX_CALLS:
                with self._charged():
                    layer.gradients.append(layer.read(gradient))
        except Exception:
            layer.gradients.clear()


def _any_bad(slots: dict[int, list[Reading]]) -> bool:
    return any(reading.is_harmful for slot in slots.values() for reading in slot)


def _combined(readings: list[Reading]) -> Json:
    """Returns one summary for several calls of a layer, with the dtype and shape of the first."""
    summaries = [reading.summary() for reading in readings]
    combined = dict(summaries[0])
    for key, merge in (("min", min), ("max", max), ("nan", sum), ("inf", sum)):
        if known := [summary[key] for summary in summaries if key in summary]:
            combined[key] = merge(known)
    return combined


def _named(stem: str, slots: dict[int, list[Reading]]) -> list[Json]:
    return [{"name": numbered(stem, i), **_combined(slots[i])} for i in sorted(slots)]


class _Stored:
    """A layer's own parameters, with their gradients and optimizer state, and its buffers."""

    def __init__(self, module: Module, optimizers: Optimizers) -> None:
        self._parameters = [
            (name, it, gradient_of(it), optimizers.gradient_scale(it), optimizers.state_of(it))
            for name, it in module.named_parameters(recurse=False)
            if not is_lazy(it)
        ]
        buffers = module.named_buffers(recurse=False)
        self._buffers = {name: it for name, it in buffers if not is_lazy(it)}
        self._tensors = list(self._buffers.values())
        for _, parameter, gradient, _, state in self._parameters:
            self._tensors += [parameter, *state.values(), *([] if gradient is None else [gradient])]
        self._readings = {id(it): Reading(it, thorough=it.is_cpu) for it in self._tensors}

    def readings(self) -> Iterable[Reading]:
        return self._readings.values()

    def count_non_finite(self) -> None:
        """Reads again, thoroughly, each tensor whose quick reading found a NaN or an infinity."""
        for tensor in self._tensors:
            if self._readings[id(tensor)].lacks_counts:
                self._readings[id(tensor)] = Reading(tensor, thorough=True)

    def to_json(self) -> Json:
        readings = self._readings
        parameters = [
            {
                "name": name,
                **readings[id(parameter)].summary(),
                "gradient": None if grad is None else readings[id(grad)].summary(divisor=scale),
                "state": self._listed(state),
            }
            for name, parameter, grad, scale, state in self._parameters
        ]
        return {"parameters": parameters or None, "buffers": self._listed(self._buffers)}

    def _listed(self, tensors: dict[str, Tensor]) -> list[Json] | None:
        return evidence(**{name: self._readings[id(it)] for name, it in tensors.items()}) or None

"""One step's dtypes and ranges, layer by layer."""

from __future__ import annotations

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..core.frames import Frame
from ..core.log import Json
from .experts import Routing
from .float8 import recipe_of
from .measure import Reading, combine, dtype_name, on_gradient, resolve, unseen
from .models import Models, layers_of
from .nested import floats_in, numbered, tensors_in
from .operations import CASTS, plain_name
from .optimizers import Optimizers
from .source import calling_line

_MAX_TENSORS = 4  # of a layer's inputs, and of its outputs
_MAX_CALLS = 64  # of one layer in one step; a recurrent cell may have thousands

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
    is_counted: bool = True
    called_at: Json = field(default_factory=dict)
    inputs: dict[int, list[Reading]] = field(default_factory=lambda: defaultdict(list))
    outputs: dict[int, list[Reading]] = field(default_factory=lambda: defaultdict(list))
    gradients: list[Reading] = field(default_factory=list)
    routing: Routing = field(default_factory=Routing)
    product_dtype: torch.dtype | None = None
    widest_dtype: torch.dtype | None = None

    def read(self, tensor: Tensor) -> Reading:
        with unseen():
            return Reading(tensor, thorough=self.is_counted or tensor.is_cpu)

    def readings(self) -> Iterator[Reading]:
        for readings in (*self.inputs.values(), *self.outputs.values(), self.gradients):
            yield from readings


class Audit:
    """Hears of module calls, live or replayed, and sums them up in `layers` events.

    Counting NaN and Inf is dear on a GPU, and looking first would be a sync. So an audit may be
    given `troubled`, the layers where earlier ones met any. It counts only there, and adds to them.
    """

    def __init__(
        self,
        models: Models,
        troubled: weakref.WeakSet[Module] | None = None,
        charged: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        self._models = models
        self._troubled = troubled
        self._charged = charged
        self._layers: dict[int, _Layer] = defaultdict(_Layer)
        self._open: list[tuple[Module, int]] = []
        self._finished: dict[int, Frame | None] = {}  # in order, so children before parents

    def enter(self, module: Module, args: tuple[Any, ...]) -> None:
        layer = self._layers[id(module)]
        layer.calls += 1
        layer.is_counted = self._troubled is None or module in self._troubled
        layer.called_at = layer.called_at or calling_line()
        # Now, since the layer may overwrite them.
        self._open.append((module, self._read(layer, layer.inputs, args)))

    def leave(self, module: Module, kwargs: dict[str, Any], output: object) -> None:
        layer = self._layers[id(module)]
        self._read(layer, layer.inputs, kwargs, first=self._open.pop()[1])
        self._read(layer, layer.outputs, output)
        self._finished.setdefault(id(module), self._models.label(module))
        first = next(iter(floats_in(output)), None)
        if first is not None and first.grad_fn is not None and layer.calls <= _MAX_CALLS:
            on_gradient(first, lambda gradient: self._read_gradient(layer, gradient))

    def operation(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[[Any], None] | None:
        """The compute dtype is that of a layer's products; with none, the widest that it used."""
        name = plain_name(name)
        if not self._open or name in _NOT_ARITHMETIC:
            return None
        layer = self._layers[id(self._open[-1][0])]
        layer.routing.operation(name, args, kwargs)

        def finish(result: object) -> None:
            for tensor in floats_in(result)[:1]:
                if name.startswith(_PRODUCTS):
                    layer.product_dtype = layer.product_dtype or tensor.dtype
                elif not layer.widest_dtype or tensor.dtype.itemsize > layer.widest_dtype.itemsize:
                    layer.widest_dtype = tensor.dtype

        return finish

    @property
    def heard_calls(self) -> bool:
        return bool(self._layers)

    @property
    def lacks_counts(self) -> bool:
        return any(reading.lacks_counts for reading in self._resolved())

    def _resolved(self) -> list[Reading]:
        readings = [reading for layer in self._layers.values() for reading in layer.readings()]
        resolve(readings)
        return readings

    def first_to_fail(self) -> Frame | None:
        """The first layer that made NaN or +inf of finite inputs, at the line that called it."""
        self._resolved()
        for key, label in self._finished.items():
            layer = self._layers[key]
            if label and not _any_bad(layer.inputs) and _any_bad(layer.outputs):
                return label.at(Frame("", **layer.called_at))
        return None

    def events(self, optimizers: Optimizers) -> Iterator[Json]:
        """One for each model that ran or, where no call could be seen, for each model."""
        models = [(name, list(layers_of(model))) for name, model in self._models.items()]
        ran = [(n, layers) for n, layers in models if any(id(m) in self._layers for _, m in layers)]
        for name, layers in ran or models:
            stored = [_Stored(module, optimizers) for _, module in layers]
            parts: list[_Stored | _Layer] = [*stored, *self._layers.values()]
            resolve(reading for part in parts for reading in part.readings())
            for own in stored:
                own.count_non_finite()
            resolve(reading for own in stored for reading in own.readings())
            yield {
                "model": name,
                "layers": [
                    {
                        "module": path,
                        "recipe": recipe_of(module),
                        **self._calls_json(module),
                        **own.to_json(),
                    }
                    for (path, module), own in zip(layers, stored, strict=True)
                ],
            }

    def _calls_json(self, module: Module) -> Json:
        layer = self._layers.get(id(module))
        if layer is None:
            return {}
        if self._troubled is not None and not all(r.is_finite for r in layer.readings()):
            self._troubled.add(module)
        # A container's own operations are glue, such as a residual sum.
        is_leaf = not module._modules
        compute = layer.product_dtype or (layer.widest_dtype if is_leaf else None)
        return {
            **layer.called_at,
            "compute": compute and dtype_name(compute),
            "tokensPerExpert": layer.routing.tokens_per_expert(),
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
    return any(not (r.is_finite or r.looks_like_mask) for slot in slots.values() for r in slot)


def _combined(readings: list[Reading]) -> Json:
    return combine([reading.summary() for reading in readings])


def _named(stem: str, slots: dict[int, list[Reading]]) -> list[Json]:
    return [{"name": numbered(stem, i), **_combined(slots[i])} for i in sorted(slots)]


class _StoredReading:
    """Quick at first: the tensor is still there, should it need a second look."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.reading = Reading(tensor)

    def summary(self, divisor: float = 1.0) -> Json:
        return self.reading.summary(divisor)


class _Stored:
    """A layer's own parameters, with their gradients and optimizer state, and its buffers."""

    def __init__(self, module: Module, optimizers: Optimizers) -> None:
        self._readings: list[_StoredReading] = []
        self._parameters = [
            (
                name,
                self._read(parameter),
                None if parameter.grad is None else self._read(parameter.grad),
                optimizers.gradient_scale(parameter),
                {key: self._read(t) for key, t in optimizers.state_of(parameter).items()},
            )
            for name, parameter in module.named_parameters(recurse=False)
            if not torch.nn.parameter.is_lazy(parameter)
        ]
        self._buffers = {
            name: self._read(buffer)
            for name, buffer in module.named_buffers(recurse=False)
            if not torch.nn.parameter.is_lazy(buffer)
        }

    def _read(self, tensor: Tensor) -> _StoredReading:
        self._readings.append(_StoredReading(tensor))
        return self._readings[-1]

    def readings(self) -> list[Reading]:
        return [stored.reading for stored in self._readings]

    def count_non_finite(self) -> None:
        for stored in self._readings:
            if stored.reading.lacks_counts:
                stored.reading = Reading(stored.tensor, thorough=True)

    def to_json(self) -> Json:
        parameters = [
            {
                "name": name,
                **value.summary(),
                "gradient": gradient and gradient.summary(divisor=scale),
                "state": _listed(state),
            }
            for name, value, gradient, scale, state in self._parameters
        ]
        return {"parameters": parameters or None, "buffers": _listed(self._buffers)}


def _listed(readings: dict[str, _StoredReading]) -> list[Json] | None:
    return [{"name": name, **reading.summary()} for name, reading in readings.items()] or None

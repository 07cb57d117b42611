"""Makes a model's linear and MoE layers run a recipe, or high precision, during one replay."""

from __future__ import annotations

import contextlib
import functools
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Embedding, Linear, Module, Parameter
from torch.overrides import TorchFunctionMode

from ..core.torch_internals import function_modes, without_function_modes
from ..isolation.barrier import Refused
from ..observe.experts import GroupedProduct, group_sizes
from ..observe.linear_maps import is_linear
from ..observe.measure import dispatches_itself, unseen
from ..observe.models import recipe_of
from ..observe.operations import autocast_dtype, plain_name
from ..observe.shards import stored_values
from ..observe.widening import Widening
from .products import Destination, Lookup, Plan, Product
from .recipes import FOR_EXPERTS, Recipe
from .sketch import Sketch


def may_convert(layer: Module) -> bool:
    """Returns whether it is a linear layer, or may hold stacked experts."""
    weights = layer._parameters.values()
    return is_linear(layer) or any(it is not None and it.ndim == 3 for it in weights)


class Emulation:
    """The layers in `converted` run the recipe. All others run in high precision, even fp8 ones."""

    def __init__(self, recipe: Recipe, converted: Container[Module], sketch: Sketch) -> None:
        self._recipe = recipe
        self._converted = converted
        self._sketch = sketch
        self.trained: dict[Tensor, Hashable] = {}  # each parameter's key in the sketch
        self.multiplications = Counter[Module]()  # in each layer's forward products

    @contextlib.contextmanager
    def applied_to(self, model: Module) -> Iterator[None]:
        """Use it inside a replay. It lasts through backward, which may recompute layers."""
        with contextlib.ExitStack() as undo:
            undo.callback(self.trained.clear)
            plain: dict[int, Parameter] = {}
            for layer in model.modules():
                if isinstance(layer, torch.jit.ScriptModule):
                    continue
                if may_convert(layer) or isinstance(layer, Embedding):
                    _put(undo, vars(layer), "forward", _Forward(self, layer))
                for name, weight in list(layer._parameters.items()):
                    if weight is not None and dispatches_itself(weight):
                        if id(weight) not in plain:
                            plain[id(weight)] = _unwrapped(weight)
                        _put(undo, layer._parameters, name, plain[id(weight)])
            for name, weight in model.named_parameters():
                if weight.requires_grad and weight.numel():
                    self.trained[weight] = id(model), name
            yield

    def linear(self, layer: Module, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if (dtype := autocast_dtype(x.device.type)) and x.dtype != torch.float64:
            x = x.to(dtype)
        recipe = self._recipe if layer in self._converted else None
        plan = Plan(recipe, self._destination(weight))
        output = self._apply(layer, x.reshape(-1, x.shape[-1]), weight, bias, plan)
        return output.view(*x.shape[:-1], -1)

    def grouped(self, layer: Module, product: GroupedProduct) -> Tensor:
        weights = product.weights.mT
        recipe = FOR_EXPERTS if layer in self._converted else None
        plan = Plan(recipe, self._destination(weights), group_sizes(product.offsets))
        return self._apply(layer, product.tokens, weights, None, plan)

    def embedding(self, ids: Tensor, table: Tensor, options: dict[str, Any]) -> Tensor | None:
        """Returns None for a lookup that is left to autograd."""
        is_special = options.get("max_norm") is not None or options.get("scale_grad_by_freq")
        if is_special or table not in self.trained or ids.is_nested or not ids.numel():
            return None
        to = Destination(self._sketch, self.trained[table], table, is_transposed=False)
        padding = options.get("padding_idx")
        output: Tensor = Lookup.apply(table, ids, padding, to)  # type: ignore[no-untyped-call]
        return output

    def _apply(
        self, layer: Module, x: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan
    ) -> Tensor:
        self.multiplications[layer] += x.numel() * weight.shape[-2]
        output: Tensor = Product.apply(x, weight, bias, plan)  # type: ignore[no-untyped-call]
        return output

    def _destination(self, weight: Tensor) -> Destination | None:
        """Finds the parameter that the weight is, or is the transpose of."""
        for parameter in (weight, weight._base):
            if parameter is not None and parameter in self.trained and parameter.ndim > 1:
                with unseen():
                    layouts = [_layout(parameter), _layout(parameter.detach().mT)]
                if _layout(weight) in layouts:
                    is_transposed = _layout(weight) != layouts[0]
                    key = self.trained[parameter]
                    return Destination(self._sketch, key, parameter, is_transposed)
        return None


class _Forward:
    """Stands in for a layer's `forward`."""

    def __init__(self, emulation: Emulation, layer: Module) -> None:
        self._emulation = emulation
        self._layer = layer
        # torchao's linear layers quantize in an autograd function, which no mode can replace.
        is_torchaos = isinstance(layer, Linear) and recipe_of(layer) is not None
        self._forward: Callable[..., Any] = (
            Linear.forward.__get__(layer) if is_torchaos else layer.forward
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _Products(self._emulation, self._layer):
            return self._forward(*args, **kwargs)


class _Products(TorchFunctionMode):
    """Replaces a linear layer's first product, any layer's grouped ones, and lookups."""

    def __init__(self, emulation: Emulation, layer: Module) -> None:
        self._emulation = emulation
        self._layer = layer
        self._awaits_linear = is_linear(layer)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs, name = kwargs or {}, plain_name(getattr(func, "__name__", "").partition(".")[0])
        if self._awaits_linear and (operands := _linear_operands(name, args, kwargs)):
            self._awaits_linear = False
            linear = functools.partial(self._emulation.linear, self._layer)
            # A layer that the user has promoted keeps its wider dtype.
            promotions = [mode for mode in function_modes() if isinstance(mode, Widening)]
            with without_function_modes():
                if promotions:
                    return promotions[-1].__torch_function__(linear, types, operands)
                return linear(*operands)
        if (product := GroupedProduct.of(name, args, kwargs)) and kwargs.get("bias") is None:
            with without_function_modes():
                output = self._emulation.grouped(self._layer, product)
                return output.to(kwargs.get("out_dtype") or output.dtype)
        if func is torch.nn.functional.embedding and len(args) == 2:
            with without_function_modes():
                if (rows := self._emulation.embedding(args[0], args[1], kwargs)) is not None:
                    return rows
        return func(*args, **kwargs)


def _linear_operands(
    name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor, Tensor | None] | None:
    """Returns the input, the weight as [outputs, inputs], and the bias."""
    if name == "linear" and len(args) >= 2:
        x, weight, bias = *args[:2], args[2] if len(args) > 2 else kwargs.get("bias")
    elif name == "addmm" and len(args) == 3 and not kwargs and args[0].ndim == 1:
        x, weight, bias = args[1], args[2].T, args[0]
    else:
        return None
    is_plain = not (x.is_nested or x.is_sparse or dispatches_itself(x))
    is_float = x.is_floating_point() and weight.is_floating_point()
    return (x, weight, bias) if is_plain and is_float and weight.ndim == 2 and x.numel() else None


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _unwrapped(weight: Tensor) -> Parameter:
    values = stored_values(weight)
    if dispatches_itself(values):
        raise Refused(f"it has weights of the tensor subclass {type(weight).__name__}")
    with unseen():
        return Parameter(values.data, weight.requires_grad)


def _put(undo: contextlib.ExitStack, table: dict[str, Any], name: str, value: object) -> None:
    if name in table:
        undo.callback(table.__setitem__, name, table[name])
    else:
        undo.callback(table.pop, name, None)
    table[name] = value

"""The operands of a layer's matrix products, kept so that they still multiply when sampled.

A map takes X [tokens, inputs] through W [outputs, inputs], and gets G [tokens, outputs] back.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..core.frameworks import Framework, ask
from ..core.log import Json
from .experts import GroupedProduct, group_sizes
from .measure import backward_hook, on_gradient, unseen, values_of
from .shards import local_shard, stored_values

MAX_VALUES = 1 << 24  # in one tensor: a 4096 x 4096 weight goes whole
_LEAN_VALUES = 1 << 22
_RUN = 128  # rows are sampled in runs, so that every block recipe sees real blocks
_DTYPES = {torch.float64, torch.float32, torch.float16, torch.bfloat16}


class LinearMap:
    """Copies X and W when it is made, and G when backward reaches it."""

    def __init__(
        self,
        name: str,
        x: Tensor,
        weight: Tensor,
        *,
        transposed: bool,
        sizes: list[int] | None,
        is_lean: bool,
    ) -> None:
        """`is_lean` asks for a smaller sample where the copies compete with training for memory."""
        most = min(MAX_VALUES, _LEAN_VALUES) if is_lean and x.is_cpu else MAX_VALUES
        self._name, self._transposed, self._sizes = name, transposed, sizes
        axis = -1 if transposed else -2
        self._inputs, self._outputs = x.shape[-1], weight.shape[axis]
        x = x.reshape(-1, self._inputs)
        self._tokens = len(x) if sizes is None else sum(sizes)

        groups = sizes or [self._tokens]
        self._columns = _spaced(self._outputs, most // (len(groups) * self._inputs))
        room = most // max(self._inputs, len(self._columns))
        kept = [_spaced(size, room * size // max(self._tokens, 1)) for size in groups]
        starts = itertools.accumulate(groups, initial=0)
        self._rows = torch.cat([rows + start for rows, start in zip(kept, starts, strict=False)])
        self._offsets = list(itertools.accumulate(map(len, kept)))
        self._is_sampled = len(self._rows) < self._tokens or len(self._columns) < self._outputs

        self._amax: dict[str, float] = {}
        self.tensors: dict[str, Tensor] = {}
        self._keep("input", x, x[self._rows.to(x.device)])
        self._keep("weight", weight, weight.index_select(axis, self._columns.to(weight.device)))

    def follow(self, output: Tensor) -> None:
        if output.grad_fn is not None:
            on_gradient(output, backward_hook(self._add_gradient))

    def to_json(self, prefix: str) -> Json:
        described: Json = {
            "name": self._name,
            **{role: f"{prefix}.{role}" for role in self.tensors},
            "transposed": self._transposed,
            "tokens": self._tokens,
            "inputs": self._inputs,
            "outputs": self._outputs,
        }
        if self._sizes is not None:
            described["experts"] = {"tokens": self._sizes, "offsets": self._offsets}
        if self._is_sampled:
            described["sampling"] = (
                f"Sampled: {len(self._rows):,} of {self._tokens:,} tokens and "
                f"{len(self._columns):,} of {self._outputs:,} output channels, the same in every "
                "operand. Products that sum over them are only indicative."
            )
            if self._sizes is None:
                described["amax"] = self._amax
        return described

    def _add_gradient(self, gradient: Tensor | None) -> None:
        with unseen():
            if gradient is not None and (values := _readable(gradient)) is not None:
                values = values.reshape(-1, self._outputs)
                if self._sizes is None and len(values) != self._tokens:  # It is sharded otherwise.
                    return
                rows, columns = self._rows.to(values.device), self._columns.to(values.device)
                self._keep("gradient", values, values[rows[:, None], columns])

    def _keep(self, role: str, whole: Tensor, sample: Tensor) -> None:
        self.tensors[role] = sample.cpu().contiguous()
        if self._is_sampled:
            low, high = torch.aminmax(whole)
            self._amax[role] = torch.maximum(high, -low).item()


class InnerProduct:
    """Finds this rank's product inside a parallel linear layer, among the functions that it calls.

    The layer's own input and output will not do. Either may be gathered, scattered or summed.
    """

    def __init__(self, *, is_lean: bool) -> None:
        self._is_lean = is_lean
        self._map: LinearMap | None = None
        self._result: Tensor | None = None  # with the bias, once that has been added

    def operation(self, name: str, args: tuple[Any, ...]) -> Callable[[Tensor], None] | None:
        if name == "matmul" and self._map is None and len(args) == 2:
            return functools.partial(self._multiplied, *args)
        if name == "add" and self._result is not None and args[0] is self._result:
            return self._add_bias if self._result.grad_fn is None else None
        return None

    def end(self) -> LinearMap | None:
        """Call it after the layer. Its custom function has given the result a gradient by then."""
        result, self._result = self._result, None
        if self._map and result is not None:
            self._map.follow(result)
        return self._map

    def _multiplied(self, x: Tensor, transposed: Tensor, result: Tensor) -> None:
        with contextlib.suppress(Exception), unseen():  # It runs inside the user's forward.
            values, weights = _readable(x), _readable(transposed)
            if values is not None and weights is not None and weights.ndim == 2:
                self._map = LinearMap(
                    "weight", values, weights.T, transposed=False, sizes=None, is_lean=self._is_lean
                )
                self._result = result

    def _add_bias(self, result: Tensor) -> None:
        self._result = result


def is_linear(layer: Module) -> bool:
    return isinstance(layer, torch.nn.Linear) or bool(ask(Framework.is_transposed_linear, layer))


def product_behind(output: Tensor) -> Tensor:
    """Returns the tensor to hook for a linear layer's output gradient.

    With a batch dimension the output is a view of the product, and a view loses its hooks to a
    later in-place operation, such as ReLU(inplace=True).
    """
    with unseen():
        base = None if output.is_nested else getattr(output, "_base", None)
        if base is None or base.grad_fn is None or base.numel() != output.numel():
            return output
        return base if base.is_contiguous() and output.is_contiguous() else output


def linear_map(layer: Module, x: Tensor, output: Tensor, *, is_lean: bool) -> LinearMap | None:
    """Captures a linear layer's operands, or under tensor parallelism this rank's part of them.

    Returns None if they are unreadable, or do not make up the product that this rank computed.
    """
    with unseen():
        weight: Any = layer._parameters.get("weight", vars(layer).get("weight"))
        values, weights = _readable(x), None if weight is None else _readable(weight)
        if values is None or weights is None or weights.ndim != 2 or values.ndim == 0:
            return None
        transposed = bool(ask(Framework.is_transposed_linear, layer))
        shape = weights.shape if transposed else weights.shape[::-1]
        result = local_shard(output)
        if tuple(shape) != (values.shape[-1], result.shape[-1]):
            return None
        if values.shape[:-1].numel() != result.shape[:-1].numel():
            return None
        found = LinearMap(
            "weight", values, weights, transposed=transposed, sizes=None, is_lean=is_lean
        )
    found.follow(product_behind(output))
    return found


def grouped_map(
    layer: Module, product: GroupedProduct, output: Tensor, *, is_lean: bool
) -> LinearMap | None:
    with unseen():
        values, weights = _readable(product.tokens), _readable(product.weights)
        sizes = group_sizes(product.offsets)
        if values is None or weights is None or len(sizes) != len(weights):
            return None
        if not 0 < sum(sizes) <= len(values):
            return None
        found = LinearMap(
            _name_of(layer, weights), values, weights, transposed=True, sizes=sizes, is_lean=is_lean
        )
    found.follow(output)
    return found


def _name_of(layer: Module, weights: Tensor) -> str:
    """Names the parameter that `weights` is a view of or, failing that, may be a cast of."""
    stacks = [(name, stored_values(it)) for name, it in layer.named_parameters() if it.ndim == 3]
    views = [name for name, it in stacks if it.data_ptr() == weights.data_ptr()]
    alike = [name for name, it in stacks if sorted(it.shape) == sorted(weights.shape)]
    return next(iter(views), alike[0] if len(alike) == 1 else "experts")


def _readable(tensor: Tensor) -> Tensor | None:
    values = values_of(stored_values(tensor)) if tensor.layout == torch.strided else None
    return values if values is not None and tensor.dtype in _DTYPES else None


def _spaced(size: int, room: int) -> Tensor:
    """Returns every index below `size` if they fit in `room`, or else evenly spaced runs."""
    indices = torch.arange(size, device="cpu")
    room = max(room, 1)
    if size <= room:
        return indices
    run = min(_RUN, room)
    runs = indices[: size - size % run].view(-1, run)
    return runs[torch.arange(room // run, device="cpu") * len(runs) // (room // run)].flatten()

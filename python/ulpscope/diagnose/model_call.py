from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..observe.measure import on_gradient, unseen
from ..observe.models import unwrap
from ..observe.nested import floats_in
from ..observe.source import Frame, script_stack
from ..torch_internals import tree_flatten, tree_unflatten
from .ambient import RandomState, autocast_state
from .provenance import Value

_MAX_BUFFER_BYTES = 64 << 10  # running statistics and amax histories, not masks or position tables
_MAX_GRADIENT_BYTES = 32 << 20  # of one output; the logits of a large model are far past it


@dataclass
class Argument:
    tensor: Tensor  # detached, so as not to keep the graph behind it alive
    requires_grad: bool
    earlier: Value | None  # where it came from, if that was followed


class ModelCall:
    """One call of a model by the script, with what it takes to make the same call again."""

    def __init__(
        self, module: Module, label: Frame, args: tuple[Any, ...], find: Callable[[Tensor], Any]
    ) -> None:
        self._module = weakref.ref(unwrap(module))
        self.is_wrapped = unwrap(module) is not module
        self._find = find
        self.label = label
        self.stack = script_stack()
        self.bytes = 0
        # Flat, since a container may check its contents, as a PackedSequence does.
        self._args = self._flatten(args)
        self._kwargs = self._flatten({})
        self.gradients: dict[int, Tensor] = {}
        self.unkept_gradients: set[int] = set()  # of outputs, for their size
        self.had_backward = False
        self.failure: str | None = None  # why it cannot be replayed

        first = next(module.parameters(), None)
        self.device = torch.device("cpu") if first is None else first.device
        self.grad_enabled = torch.is_grad_enabled()
        self.autocast = autocast_state(self.device)
        self.random = RandomState(self.device)
        layers = _layers(module)
        self.training = {id(layer): layer.training for layer in layers}
        self.buffers = _small_buffers(layers)

    @property
    def module(self) -> Module | None:
        return self._module()

    def finish(self, kwargs: dict[str, Any], output: object) -> None:
        # torch shows keyword arguments to a global hook only after the call.
        self._kwargs = self._flatten(kwargs)
        for index, tensor in enumerate(floats_in(output)):
            if tensor.grad_fn is not None:
                on_gradient(tensor, _gradient_keeper(weakref.ref(self), index))

    @property
    def has_only_plain_arguments(self) -> bool:
        plain = (Argument, int, float, str, type(None), torch.dtype, torch.device)
        return all(isinstance(leaf, plain) for leaf in (*self._args[0], *self._kwargs[0]))

    def arguments(self, rebuild: Callable[[object], object]) -> tuple[Any, Any]:
        """The positional and keyword arguments, with `rebuild` applied to each leaf."""
        args, kwargs = (
            tree_unflatten(map(rebuild, leaves), shape)
            for leaves, shape in (self._args, self._kwargs)
        )
        return args, kwargs

    def _flatten(self, arguments: object) -> tuple[list[object], object]:
        leaves, shape = tree_flatten(arguments)
        return [self._keep(leaf) for leaf in leaves], shape

    def _keep(self, leaf: object) -> object:
        if not isinstance(leaf, Tensor):
            return leaf
        earlier = self._find(leaf)
        with unseen(leaf):
            self.bytes += leaf.numel() * leaf.element_size()
            kept = leaf.detach() if leaf.requires_grad else leaf
            return Argument(kept, leaf.requires_grad, earlier)


def _gradient_keeper(reference: weakref.ref[ModelCall], index: int) -> Callable[[Any], None]:
    def keep(gradient: Tensor | None) -> None:
        with contextlib.suppress(Exception), unseen(gradient):  # it runs inside the user's backward
            if (call := reference()) and gradient is not None:
                call.had_backward = True
                if (size := gradient.numel() * gradient.element_size()) <= _MAX_GRADIENT_BYTES:
                    call.gradients[index] = gradient.detach()
                    call.bytes += size
                else:
                    call.unkept_gradients.add(index)

    return keep


def _layers(model: Module) -> list[Module]:
    """As `modules()`, in a tenth of its time: that builds every layer's name."""
    found, seen = [model], {id(model)}
    for layer in found:
        for child in layer._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                found.append(child)
    return found


def _small_buffers(layers: list[Module]) -> dict[tuple[int, str], Tensor]:
    """Copies from before the call, since a stateful layer moves them as it runs."""
    with unseen():
        return {
            (id(layer), name): buffer.detach().clone()
            for layer in layers
            for name, buffer in layer._buffers.items()
            if type(buffer) is Tensor
            and buffer.numel() * buffer.element_size() <= _MAX_BUFFER_BYTES
        }

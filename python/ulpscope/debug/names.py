"""Resolves globs and dotted paths to the models' layers and tensors."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import Tensor
from torch.nn import Module

from ..core.findings import listed
from ..core.log import Json
from ..observe.measure import unseen
from ..observe.models import Models, layers_of, unwrap
from ..observe.optimizers import Optimizers

_ACTIVATION = re.compile(r"(input|output)(\.\d+)?|output\.grad")


def all_layers(models: Models) -> Iterator[Module]:
    for _, model in models.items():
        yield from (layer for _, layer in layers_of(model))


def matches(glob: str, layer: Module, models: Models) -> bool:
    """Whether the glob matches the layer's path, its `Model:path`, or its class name."""
    label = models.label(layer)
    names = (label.name, f"{label.model}:{label.module}", type(layer).__name__) if label else ()
    return any(fnmatchcase(name, glob) for name in names)


def counterparts(layer: Module, models: Models) -> list[Module]:
    """Returns the same layer in the other blocks: those whose paths differ only in numbers."""

    def role(part: Module) -> object:
        label = models.label(part)
        return label and (label.model, type(part), re.sub(r"\b\d+\b", "", label.module or ""))

    own = role(layer)
    return [other for other in all_layers(models) if other is not layer and role(other) == own]


def only_holds_layers(layer: Module) -> bool:
    """Whether the layer is a container that is never called, such as a ModuleList."""
    return type(layer).forward is Module.forward and "forward" not in vars(layer)


def callable_children(layer: Module) -> list[Module]:
    return [found for child in layer.children() for found in callable_parts(unwrap(child))]


def callable_parts(layer: Module) -> list[Module]:
    return callable_children(layer) if only_holds_layers(layer) else [layer]


def title(layer: Module, models: Models) -> str:
    label = models.label(layer)
    return label.name if label else type(layer).__name__


def titles(layers: list[Module], models: Models) -> str:
    return listed([title(layer, models) for layer in layers])


def reference(layer: Module, models: Models) -> Json:
    label = models.label(layer)
    return {"model": label and label.model, "module": label and label.module}


@dataclass(frozen=True)
class Target:
    """A layer, or with `name` one of its tensors."""

    layer: Module
    name: str

    @property
    def is_activation(self) -> bool:
        return _ACTIVATION.fullmatch(self.name) is not None

    def stored(self, optimizers: Optimizers) -> Tensor | None:
        """A parameter, its gradient without the loss scale, its optimizer state, or a buffer."""
        own, _, part = self.name.partition(".")
        tensor = _attribute(self.layer, own)
        if tensor is None or not part:
            return tensor
        if part != "grad":
            return optimizers.state_of(tensor).get(part)
        if not tensor.is_leaf or tensor.grad is None:
            return None
        scale = optimizers.gradient_scale(tensor)
        with unseen(tensor.grad):
            return tensor.grad if scale == 1 else tensor.grad.float() / scale


def inside(layer: Module, path: Sequence[str]) -> Target | None:
    """Follows `path` down from `layer`."""
    if path and (child := layer._modules.get(path[0])) is not None:
        # A child may well be called `output`, as in BERT. `output` alone is still the tensor.
        found = inside(unwrap(child), path[1:])
        if found and not _ACTIVATION.fullmatch(".".join(path)):
            return found
    target = Target(layer, "output.grad" if list(path) == ["grad"] else ".".join(path))
    is_stored = 1 <= len(path) <= 2 and _attribute(layer, path[0]) is not None
    return target if not path or target.is_activation or is_stored else None


def find(path: Sequence[str], scope: Sequence[Module], models: Models) -> Target | None:
    """Looks in each layer of `scope`, innermost first, and then from the top of each model."""
    if scope and (found := inside(scope[0], path[1:] if path[0] == "self" else path)):
        return found
    tops = models.items()
    # Further out a path must start with a child, or `weight` could mean some other layer's.
    for outer in (*scope[1:], *(top for _, top in tops)):
        if path[0] in outer._modules and (found := inside(outer, path)):
            return found
    for name, top in tops:
        found = inside(top, path[1:]) if path[0] in (name, "model") else None
        if found or (not scope and (found := inside(top, path))):
            return found
    return None


def _attribute(layer: Module, name: str) -> Tensor | None:
    """Returns a layer's tensor by name. Avoids `getattr`, which would run the user's properties."""
    for holder in (layer._parameters, layer._buffers, vars(layer)):
        if isinstance(tensor := holder.get(name), Tensor):
            return tensor
    return None

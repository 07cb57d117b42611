"""Finds the models that modules belong to, and names their layers. It keeps none of them alive."""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from ..core import frameworks
from ..core.by_identity import ByIdentity
from ..core.frames import Frame
from ..core.frameworks import WRAPPERS, Framework
from ..core.log import Json, Log
from .source import calling_line

Role = Literal["parameter", "buffer"]


def unwrap(module: Module) -> Module:
    """Returns the user's module from inside any wrappers, such as that of torch.compile."""
    for cls in type(module).__mro__:
        if cls.__name__ in WRAPPERS and (wrapped := next(module.children(), None)) is not None:
            return unwrap(wrapped)
    return module


def is_sharded(model: Module) -> bool:
    return any(frameworks.ask(Framework.is_sharded, layer) for layer in model.modules())


def is_spread(model: Module) -> bool:
    """Returns whether a replay needs other ranks: for its shards, or for its DTensors' parts."""
    return is_sharded(model) or any(hasattr(type(it), "to_local") for it in model.parameters())


def is_compiled(module: Module) -> bool:
    """Returns whether it is torch.compile's wrapper, or a framework's subclass of that."""
    return type(module).__name__.endswith("OptimizedModule")


def recipe_of(layer: Module) -> str | None:
    return frameworks.ask(Framework.recipe, layer)


def class_name(module: Module) -> str:
    return (frameworks.ask(Framework.original_class, module) or type(module)).__name__


def layers_of(module: Module) -> Iterator[tuple[str, Module]]:
    """Yields what `named_modules()` does, without the wrappers."""
    seen = set()
    waiting = [("", module)]
    while waiting:
        path, layer = waiting.pop()
        layer = unwrap(layer)
        if id(layer) not in seen:
            seen.add(id(layer))
            yield path, layer
            waiting += reversed([(join(path, n), child) for n, child in layer.named_children()])


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


class LayerList:
    """A module's layers, listed once, so that an ordinary step need not walk through them."""

    def __init__(self, module: Module) -> None:
        self.deleted: list[object] = []
        self.by_id: dict[int, Any] = {
            id(it): weakref.proxy(it, self.deleted.append) for it in module.modules()
        }
        self.with_buffers = {key: layer for key, layer in self.by_id.items() if layer._buffers}

    def first_parameter(self) -> Tensor | None:
        for layer in self.by_id.values():
            parameters: dict[str, Tensor | None] = layer._parameters
            for parameter in parameters.values():
                if parameter is not None:
                    return parameter
        return None

    def modes(self) -> dict[int, bool]:
        return {} if self.deleted else {key: layer.training for key, layer in self.by_id.items()}


class Models:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._models: weakref.WeakValueDictionary[str, Module] = weakref.WeakValueDictionary()
        self._announced: dict[str, list[Json]] = {}
        self._labels: dict[int, Frame] = {}  # by the layer's id, for as long as it lives
        self._parents = WeakIdKeyDictionary()
        self._definitions = WeakIdKeyDictionary()
        self._layer_lists: ByIdentity[LayerList] = ByIdentity()
        # What torch.compile has wrapped, so that the calls inside it are not seen.
        self.compiled: weakref.WeakSet[Module] = weakref.WeakSet()

    def is_slice(self, parent: Module, child: Module) -> bool:
        """Returns whether a known layer is only listed again, as by `self.layers[:n]`."""
        label = self._labels.get(id(child))
        return bool(label and label.module) and id(parent) not in self._labels

    def note_child(self, parent: Module, child: Module) -> None:
        """Records a layer's parent, so that a call of only `model.encoder` gets full names."""
        if id(parent) in self._labels:
            self._layer_lists.clear()
        if self._parent_of(child) is None:
            self._parents[child] = weakref.ref(parent)
            self._definitions[child] = calling_line()

    def take_definitions(self, other: "Models") -> None:
        """Takes over what another run saw of how layers were built."""
        self._parents, self._definitions = other._parents, other._definitions

    def label(self, module: Module) -> Frame | None:
        return self._labels.get(id(module))

    def label_of(self, tensor: Tensor) -> Frame:
        return next((at for at, other in self.tensors() if other is tensor), Frame("a parameter"))

    def layers_in(self, module: Module, *, refresh: bool) -> LayerList:
        layers = self._layer_lists.get(module)
        if refresh or layers is None or layers.deleted:
            layers = self._layer_lists.set(module, LayerList(module))
        return layers

    def find(self, module: Module) -> Frame | None:
        """Returns the label of a module that the script called, or None if it is in no model."""
        if is_compiled(module):
            self.compiled.update(module.children())
        module = unwrap(module)
        if label := self.label(module):
            return label
        top = self._top_of(module)
        if next(top.parameters(), None) is None:
            return None
        # `self.layers[:2]` is a new Sequential on every step, but not a new model.
        children = [self.label(unwrap(child)) for child in top.children()]
        if isinstance(top, torch.nn.Sequential) and all(children):
            return Frame(type(top).__name__)
        self.add(top)
        return self.label(module)

    def find_owners(self, parameters: list[Tensor]) -> None:
        """Announces the models that hold these parameters, for a step whose calls were not seen."""
        wanted = set(map(id, parameters))
        for layer in list(self._parents):
            if not wanted.isdisjoint(map(id, layer._parameters.values())):
                self.find(layer)

    def add(self, model: Module, name: str | None = None) -> None:
        """Announces a model, or its layers again if they have changed."""
        model = unwrap(model)
        known = next((known for known, other in self.items() if other is model), None)
        name = known or self._free_name(name or class_name(model))
        self._models[name] = model
        layers = []
        for path, layer in layers_of(model):
            if layer is not model and (inner := self.label(layer)) and inner.module == "":
                self._models.pop(inner.model or "", None)  # it was a model until it was wrapped
            if id(layer) not in self._labels:
                weakref.finalize(layer, self._labels.pop, id(layer)).atexit = False
            self._labels[id(layer)] = Frame(path or name, model=name, module=path)
            count = sum(p.numel() for p in layer.parameters(recurse=False) if not is_lazy(p))
            facts = {"module": path, "class": class_name(layer), "parameterCount": count}
            layers.append({**facts, **(self._definitions.get(layer, {}) if path else {})})
        if self._announced.get(name) != layers:
            self._announced[name] = layers
            self._log.emit("model", model=name, layers=layers)

    def name_new_layers(self) -> None:
        """Labels the layers that were added or replaced since the last audit."""
        for _, model in self.items():
            if not all(self.label(layer) for _, layer in layers_of(model)):
                self.add(model)

    def items(self) -> list[tuple[str, Module]]:
        return list(self._models.items())

    def layer(self, model: str, path: str) -> Module | None:
        top = self._models.get(model)
        return None if top is None else dict(layers_of(top)).get(path)

    def tensors(self) -> Iterator[tuple[Frame, torch.Tensor]]:
        """Yields every parameter and buffer, labelled with its own name."""
        for name, model in self.items():
            for path, layer in layers_of(model):
                for key, tensor in (*layer._parameters.items(), *layer._buffers.items()):
                    if tensor is not None and not is_lazy(tensor):
                        yield Frame(join(path, key), model=name, module=join(path, key)), tensor

    def stored_in(self, model: Module) -> Iterator[tuple[Frame, torch.Tensor, Role]]:
        """Yields the parameters and buffers of a model or a part of one, with their labels."""
        for layer in model.modules():
            owner = self.label(layer)
            tables: dict[Role, Any] = {"parameter": layer._parameters, "buffer": layer._buffers}
            for role, table in tables.items() if owner else ():
                for name, tensor in table.items():
                    if owner and tensor is not None and not is_lazy(tensor):
                        path = join(owner.module or "", name)
                        yield Frame(path, model=owner.model, module=path), tensor, role

    def _parent_of(self, child: Module) -> Module | None:
        reference = self._parents.get(child)
        parent: Module | None = reference and reference()
        if parent is None or not any(other is child for other in parent._modules.values()):
            return None
        return parent

    def _top_of(self, module: Module) -> Module:
        chain = [module]
        while (parent := self._parent_of(chain[-1])) is not None:
            if any(parent is seen for seen in chain):
                break
            chain.append(parent)
        return chain[-1]

    def _free_name(self, stem: str) -> str:
        """Returns an unused name. That of a model which has been freed is used again."""
        names = itertools.chain([stem], (f"{stem} {n}" for n in itertools.count(2)))
        return next(name for name in names if name not in self._models)

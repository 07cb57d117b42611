"""What general code may ask about a training framework, without knowing which one is in use.

Each file of `integrations/` has a subclass that overrides the answers which apply to it.
"""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, Concatenate, NamedTuple, ParamSpec, TypeVar, cast

from .log import Json
from .sharding import Sharding

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module

P = ParamSpec("P")
T = TypeVar("T")


class Cell(NamedTuple):
    name: str  # as the notebook's tracebacks give it
    file: str  # a copy of its source


class Framework:
    # The names of module classes that have the user's module as their first child.
    wrappers: ClassVar[tuple[str, ...]] = ()
    # The folders of its source in which a rank only waits for other ranks.
    waits_in: ClassVar[tuple[str, ...]] = ()
    # The packages whose optimizers round each update to nearest and change no weight later.
    plain_optimizers: ClassVar[tuple[str, ...]] = ()
    # The names of the exceptions that it raises for another process's failure.
    relayed_errors: ClassVar[tuple[str, ...]] = ()
    # Backward passes so far whose gradients were averaged over every rank of the job.
    reductions = 0

    def install(self) -> None:
        """Patches the framework, at once or when the script imports it."""

    # Unwrapping

    def only_forwards(self, module: Module) -> bool:
        """Returns whether this call only prepares the inputs, and then calls the model."""
        return False

    def changes_nothing(self, node: object) -> bool:
        """Returns whether an autograd node is its own, and passes a tensor and its gradient on."""
        return False

    def replicated_models(self) -> Iterable[Module]:
        """Lists the models that it has wrapped for data parallelism."""
        return ()

    def stored_values(self, tensor: Tensor) -> Tensor | None:
        """Returns the plain tensor inside a subclass that quantizes it only within a product."""
        return None

    def recipe(self, layer: Module) -> str | None:
        """Names a low-precision layer's recipe, such as "fp8 rowwise", as the Check page does."""
        return None

    def is_transposed_linear(self, layer: Module) -> bool:
        """Returns whether it is a linear layer whose weight is stored as [inputs, outputs]."""
        return False

    def is_parallel_linear(self, layer: Module) -> bool:
        """Returns whether it is a linear layer that makes collectives around its `matmul`."""
        return False

    # Sharding and replicas

    def is_sharded(self, layer: Module) -> bool:
        """Returns whether calling this layer gathers its weights from other ranks."""
        return False

    def original_class(self, module: Module) -> type | None:
        """Returns the module's class from before the framework replaced it."""
        return None

    def replica_groups(self) -> Iterable[tuple[Any, Iterable[Tensor]]]:
        """Lists each process group that averages gradients, with the parameters concerned."""
        return ()

    def keeps_gradients_local(self) -> bool:
        """Returns whether the script has turned that averaging off, or replaced it."""
        return False

    def unreduced_gradient(self, model: Module) -> Tensor | None:
        """Returns an early weight's gradient, if it holds that back between micro-batches."""
        return None

    def sharding(self, model: Module) -> Sharding | None:
        """Describes the weights of the model that it has sharded, if any. On any thread."""
        return None

    def unsharded(self, model: Module) -> contextlib.AbstractContextManager[object]:
        """Wraps a replay of the model, to set or suspend what the framework does around a call."""
        return contextlib.nullcontext()

    def keep_loss_code(self) -> None:
        """Is told that this step may be profiled, and so that `loss_code` may be called."""

    def loss_code(self, model: Module) -> Callable[[list[Tensor]], Tensor] | None:
        """Returns what computes the loss from the outputs of the model's latest call, in a replay.

        It is for a trainer whose loss no tape can follow.
        """
        return None

    def offloaded(self, layer: Module, name: str) -> Json | None:
        """Says where the values of a layer's parameter on the meta device are kept."""
        return None

    # Source

    def cell_of(self, file: str) -> Cell | None:
        """Returns the notebook's cell that was compiled under this file name."""
        return None

    # Checkpoints

    def saved_step(self, parts: list[Mapping[Any, Any]], path: str | None) -> object:
        """Reads the count of optimizer steps, skipped ones included, from its own checkpoint."""
        return None


WRAPPERS: set[str] = set()
# By a method's name: that method of each framework in use which overrides it.
_answers: dict[str, list[Callable[..., Any]]] = defaultdict(list)
IN_USE: list[Framework] = []


def add(framework: Framework) -> None:
    IN_USE.append(framework)
    WRAPPERS.update(framework.wrappers)
    for name in overridden(Framework, framework):
        _answers[name].append(getattr(framework, name))


def clear() -> None:
    IN_USE.clear()
    _answers.clear()


def ask(
    question: Callable[Concatenate[Framework, P], T], *args: P.args, **kwargs: P.kwargs
) -> T | None:
    """Calls a method on each framework, and returns the first result besides None and False."""
    for method in _answers[question.__name__]:
        if (answer := method(*args, **kwargs)) is not None and answer is not False:
            return cast(T, answer)
    return None


def collect(question: Callable[[Framework], Iterable[T]]) -> list[T]:
    return [item for method in _answers[question.__name__] for item in method()]


def overridden(base: type, instance: object) -> list[str]:
    """Lists the public methods of `base` that the instance's class overrides."""
    methods = {name: it for name, it in vars(base).items() if callable(it) and name[0] != "_"}
    return [name for name, it in methods.items() if getattr(type(instance), name) is not it]


def has_class(value: object, names: Iterable[str]) -> bool:
    """Does what `isinstance` does, by name, so that the framework need not be imported."""
    return not set(map(attrgetter("__name__"), type(value).__mro__)).isdisjoint(names)

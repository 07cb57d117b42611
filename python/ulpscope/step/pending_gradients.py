"""Follows the gradients that await an update, by one weight of each model."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator

from torch import Tensor
from torch.nn import Module

from ..core.by_identity import ByIdentity
from ..core.torch_internals import version_of
from ..observe.measure import Reading, unseen
from ..observe.models import is_sharded
from ..observe.optimizers import gradient_of
from .script_globals import ScriptGlobals


class PendingGradients:
    def __init__(self) -> None:
        self._chosen: ByIdentity[weakref.ref[Tensor]] = ByIdentity()  # by model
        # By each weight's id: the weight, and its version as backward ended.
        self._pending: dict[int, tuple[weakref.ref[Tensor], int | None]] = {}
        self._zeroed: set[int] = set()
        # They were discarded, but the optimizer holds copies, to which they may have moved.
        self.have_moved = False
        # As the last pass ended: one weight, its `grad`, and the version of that.
        self.sample: tuple[weakref.ref[Tensor], weakref.ref[Tensor], int] | None = None
        self.globals = ScriptGlobals()
        self._passes = 0

    def __bool__(self) -> bool:
        return bool(self._pending)

    @property
    def weights(self) -> list[Tensor]:
        return [it for weight, _ in self._pending.values() if (it := weight()) is not None]

    @property
    def gradient(self) -> Tensor | None:
        """That of an early layer, which nearly every NaN reaches."""
        return next(map(gradient_of, self.weights[:1]), None)

    @property
    def were_weights_written(self) -> bool:
        return any(version_of(it) != self._pending[id(it)][1] for it in self.weights)

    @property
    def kept(self) -> list[Tensor]:
        """The weights whose gradients the script has not discarded."""
        remaining = (it for it in self.weights if id(it) not in self._zeroed)
        return [it for it in remaining if gradient_of(it) is not None]

    def is_kept_by(self, model: Module) -> bool:
        chosen = self._chosen.get(model)
        return any(chosen and it is chosen() for it in self.kept)

    def look_for_zeros(self) -> None:
        """Notes gradients that the script has zeroed by hand. On a device it costs a sync."""
        for weight in self.kept:
            if (gradient := gradient_of(weight)) is not None and Reading(gradient).numbers == [
                0,
                0,
            ]:
                self._zeroed.add(id(weight))

    def backward_ended(self, models: list[Module]) -> None:
        self.clear()
        self._passes, kept = self._passes + 1, self.globals
        if self._passes.bit_count() == 1:
            kept.find_names(models)
        kept.values = list(map(dict.get, kept.namespaces, kept.names))
        for model in models:
            chosen = self._chosen.get(model)
            weight = chosen() if chosen else None
            # A search on every step would walk through all the layers of a frozen base model.
            if chosen is None or weight is None or gradient_of(weight) is None:
                trained = (it for it in model.parameters() if gradient_of(it) is not None)
                if (weight := next(trained, None)) is None:
                    continue
                chosen = self._chosen.set(model, weakref.ref(weight))
            self._pending[id(weight)] = chosen, version_of(weight)
            if type(gradient := weight.grad) is Tensor:
                self.sample = chosen, weakref.ref(gradient), getattr(gradient, "_version", 0)

    def zeroed(self, weights: Iterable[Tensor], *, is_final: bool) -> None:
        """Notes a `zero_grad`. It leaves `main_grad` alone, where only a final one counts."""
        ids = {id(it) for it in self.weights if is_final or not hasattr(it, "main_grad")}
        self._zeroed.update(ids.intersection(map(id, weights)))

    def clear(self) -> None:
        self._pending, self._zeroed, self.have_moved = {}, set(), False
        self.sample = None


@contextlib.contextmanager
def without_gradients(models: list[Module]) -> Iterator[None]:
    """Hides gradients that the script has written, since a replay passes over the finite ones."""
    weights = (it for model in models if not is_sharded(model) for it in model.parameters())
    with unseen():
        hidden = [
            (weight, it)
            for weight in weights
            if type(it := weight.grad) is Tensor
            # torch would refuse to take back any other.
            if (it.shape, it.dtype, it.device) == (weight.shape, weight.dtype, weight.device)
        ]
    try:
        with unseen():
            for weight, _ in hidden:
                weight.grad = None
        yield
    finally:
        with unseen():
            for weight, gradient in hidden:
                weight.grad = gradient

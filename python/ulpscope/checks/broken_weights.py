"""Remembers which weights are not finite, since every later step that uses them fails too."""

import weakref

from torch import Tensor
from torch.optim import Optimizer

from ..core.findings import Finding
from ..observe.measure import Reading
from ..observe.optimizers import parameters_of
from ..step.context import Context


class BrokenWeights:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._causes: dict[int, tuple[weakref.ref[Tensor], Finding]] = {}  # by the weight's id

    def add(self, weights: list[Tensor], cause: Finding) -> None:
        self._causes.update({id(it): (weakref.ref(it), cause) for it in weights})

    def cause(self, optimizer: Optimizer | None = None) -> Finding | None:
        """Returns what broke a weight that this step may use. Other models' do not count."""
        if not self._causes:
            return None
        models = [call.module for call in self._context.step.trace.calls]
        used = {id(it) for model in models if model is not None for it in model.parameters()}
        # A weight that is in no model, such as a master copy, may stand for any of them.
        unused = {id(it) for _, it in self._context.models.tensors()} - used if used else set()
        unused.difference_update(map(id, parameters_of(optimizer) if optimizer else ()))
        for key, (reference, cause) in list(self._causes.items()):
            if key not in unused:
                if (weight := reference()) is not None and not Reading(weight).is_finite:
                    return cause
                del self._causes[key]  # It is gone, or a checkpoint was loaded.
        return None

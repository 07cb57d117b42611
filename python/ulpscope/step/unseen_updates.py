"""Notices a script that trains on while the probe sees no optimizer step."""

import weakref

from torch import Tensor
from torch.nn import Module

from ..core.gaps import NO_STEPS, Gaps
from ..core.torch_internals import version_of

_ADVICE = (
    "If the script compiles the optimizer's step, compile only the model. Updates that are made "
    "without a torch.optim.Optimizer are not watched."
)

# In a row. One pass proves little: SAM moves the weights, and an attack drops the gradients.
_PASSES_THAT_WROTE = 3
_PASSES_BEFORE_ANY_STEP = 100


class UnseenUpdates:
    """Follows one weight that backward reached, from the end of one pass to the next."""

    def __init__(self, gaps: Gaps) -> None:
        self._gaps = gaps
        self._weight: weakref.ref[Tensor] | None = None
        self._last: weakref.ref[Tensor] | None = None
        self._model: weakref.ref[Module] | None = None  # to which `_last` belongs
        self._version: int | None = None
        self._wrote = self._dropped = 0
        self._has_stepped = False

    @property
    def gradient(self) -> Tensor | None:
        weight = self._weight() if self._weight else None
        return None if weight is None else weight.grad

    def backward_ended(self, model: Module) -> None:
        weight = self._last() if self._last and self._model and self._model() is model else None
        # A search on every step would walk through all the layers of a frozen base model.
        if weight is None or weight.grad is None:
            weight = next((it for it in model.parameters() if it.grad is not None), None)
        self._weight = None if weight is None else weakref.ref(weight)
        self._last, self._model = self._weight, weakref.ref(model)
        self._version = None if weight is None else version_of(weight)

    def backward_begins(self) -> bool:
        """Returns whether the script has discarded the last gradients without a step."""
        weight, self._weight = self._weight() if self._weight else None, None
        if weight is None or weight.grad is not None:
            return False
        self._dropped += 1
        self._wrote = self._wrote + 1 if version_of(weight) != self._version else 0
        is_overdue = self._dropped >= _PASSES_BEFORE_ANY_STEP and not self._has_stepped
        if self._wrote >= _PASSES_THAT_WROTE or is_overdue:
            since = f"since step {self._gaps.step() - 1}" if self._has_stepped else "so far"
            message = (
                f"No optimizer step was seen in the {self._dropped} backward passes {since}, "
                f"so that training is not watched. {_ADVICE}"
            )
            self._gaps.report(NO_STEPS, message, unwatched=True)
        return True

    def step_seen(self) -> None:
        self._weight, self._wrote, self._dropped, self._has_stepped = None, 0, 0, True

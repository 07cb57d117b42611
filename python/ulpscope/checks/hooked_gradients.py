"""Measures each weight's gradient before the script's own hooks can replace it."""

from collections.abc import Iterable

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..core.budget import Budget
from ..observe.measure import backward_hook, on_gradient
from ..observe.operations import is_being_recorded
from ..observe.vitals import norms

_MAX_NORMS = 4096


class HookedGradients:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._handles: list[RemovableHandle] = []
        self._norms: list[Tensor] = []

    def start(self, tensors: Iterable[Tensor]) -> None:
        self.stop()
        for weight in filter(_has_hooks, tensors):
            earlier = list(weight._backward_hooks or ())
            self._handles.append(on_gradient(weight, backward_hook(self._measure)))
            # torch calls hooks in the order of their insertion, and ignores `move_to_end`.
            table = weight._backward_hooks or {}
            for key in earlier:
                table[key] = table.pop(key)

    def take_norms(self) -> list[Tensor]:
        taken, self._norms = self._norms, []
        return taken

    def stop(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        self._norms = []

    def _measure(self, gradient: Tensor | None) -> None:
        if gradient is not None and len(self._norms) < _MAX_NORMS and not is_being_recorded():
            with self._budget.charged():
                self._norms += norms([gradient])


def _has_hooks(tensor: Tensor) -> bool:
    tables = ("_backward_hooks", "_post_accumulate_grad_hooks")
    # A backward that adds to `main_grad` itself hands the hooks uninitialized memory.
    is_real = tensor.requires_grad and not hasattr(tensor, "main_grad")
    return is_real and any(getattr(tensor, it, None) for it in tables)

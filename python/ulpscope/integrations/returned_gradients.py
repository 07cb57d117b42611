"""Follows `torch.autograd.grad` in a script that has no optimizer for those weights."""

import math
from collections import deque
from typing import Any

import torch
from torch import Tensor

from ..core.patching import Call, argument, patch
from ..observe.nested import floats_in
from ..observe.optimizers import parameters_of
from ..observe.vitals import UpdateAccount, fetch, norms
from ..step.step import BY_SCRIPT, Update
from .integration import Integration, Probe, in_use
from .manual_updates import ManualUpdates
from .torch_modules import TorchModules

_MAX_NORMS = 256


class ReturnedGradients(Integration):
    """Takes such a call for a backward pass. Other scripts never get the patch."""

    part = "following torch.autograd.grad"

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self._is_patched = self._is_in_pass = False
        self._norms: deque[Tensor] = deque(
            maxlen=_MAX_NORMS
        )  # of the gradients that await an update
        self._passes = 0

    def model_called(self) -> None:
        if not self.context.optimizers.known:
            self.follow()

    def follow(self) -> None:
        if not self._is_patched:
            self._is_patched = True
            patch(torch.autograd, "grad", self._grad)

    def backward_begins(self) -> None:
        if self._passes and not self._is_in_pass:  # Those gradients were only looked at.
            self.context.step.trace.losses.clear()
            self._forget()

    def before_update(self, update: Update) -> None:
        self._forget()

    def _forget(self) -> None:
        self._norms.clear()
        self._passes, self.is_active = 0, False

    def _grad(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        inputs, result = argument(args, kwargs, 1, "inputs"), None
        weights = inputs if isinstance(inputs, list | tuple) else floats_in(inputs)
        if argument(args, kwargs, 4, "create_graph") or not self._are_trained_by_hand(weights):
            return original(*args, **kwargs)

        def run(_: object) -> None:
            nonlocal result
            result = original(*args, **kwargs)

        self._is_in_pass = True
        try:
            in_use(TorchModules).backward(run, argument(args, kwargs, 0, "outputs"))
        finally:
            self._is_in_pass = False
        current = in_use(ReturnedGradients)  # A notebook may have begun another run.
        current.guard.run(self.part, current.keep, floats_in(result))
        return result

    def _are_trained_by_hand(self, weights: Any) -> bool:
        if not (weights and self.guard.is_open() and self.steps.forward.outermost is None):
            return False
        if not any(isinstance(it, torch.nn.Parameter) for it in weights):
            return False
        held = {id(it) for one in in_use(ManualUpdates).optimizers() for it in parameters_of(one)}
        return held.isdisjoint(map(id, weights)) and not self.steps.backward.pending

    def keep(self, gradients: list[Tensor]) -> None:
        self.follow()
        self._norms.extend(norms(gradients))
        self._passes, self.is_active = self._passes + 1, True
        in_use(ManualUpdates).await_write(self._account)

    def _account(self) -> UpdateAccount | None:
        """The norm of several passes' sum is unknown, unless one of them is not finite."""
        if not self._passes:
            return None
        (values,) = fetch(self._norms)
        norm = math.nan if any(map(math.isnan, values)) else math.hypot(*values)
        is_known = self._passes == 1 or not math.isfinite(norm)
        return UpdateAccount(BY_SCRIPT, norm if is_known else None, None, skipped=False)

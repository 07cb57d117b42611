"""Follows lasting tensors between audited steps, for an average of the weights that stands still.

It uses the profile's shadows without a tape, so it also works where no profile can be made.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..core.findings import Explanation, Finding, percent
from ..core.kinds import Kind
from ..core.torch_internals import is_in_transform
from ..observe.measure import unseen
from ..observe.optimizers import parameters_of
from ..observe.shards import local_shard
from ..step.context import Context
from ..step.listener import Listener
from ..step.operations import Operations
from ..step.step import Step
from . import calls
from .calls import Call, Finisher, is_plain, tensors_of
from .places import Places
from .state import Shadows
from .tape import is_narrow
from .verdicts import frame_of

LOST_EMA_UPDATE = Kind(
    "lost-ema-update",
    "warning",
    "A moving average of the weights is kept in 16 bits, where its decay rounds away.",
    "Keep the averaged copy in float32.",
)

_MIN_VALUES = 16
_MAX_SHADOWS = 16
_SUM = 1 - 3e-6  # of its old value, which a tensor then keeps in full but for noise


class Averages(Listener):
    part = "the check of moving averages"

    def __init__(self, context: Context, operations: Operations) -> None:
        super().__init__(context)
        self._watch = operations.after_update
        self.shadows: Shadows | None = None
        self._step = 0

    def step_ended(self, step: Step) -> None:
        """Call this after an audited step, and after the next. Ordinary steps then pay nothing."""
        if self.shadows:
            with self.context.audits.charged():
                self._judge()
        if step.is_audited and self._operation not in step.after_update_hooks:
            step.after_update_hooks.append(self._operation)

    def training_ends(self, failed: bool) -> None:
        self._judge()

    def _operation(self, name: str, args: tuple[Any, ...], kwargs: Any) -> Finisher | None:
        if name in calls.QUERIES or is_in_transform():
            return None
        with unseen():
            if not (self.shadows or any(is_narrow(it.dtype) for it in tensors_of(args))):
                return None
            if self.shadows is None:
                self.shadows = Shadows(Places(self.context.models.label), _MAX_SHADOWS)
                self._step = self.context.step.number
            call = Call(self._watch.function, name, _local(args), _local(kwargs))
            follow = self.shadows.before(call)

        def finish(result: object) -> None:
            with unseen():
                follow(_local(result))  # type: ignore[misc]

        return finish if follow else None

    def _judge(self) -> None:
        shadows, self.shadows = self.shadows, None
        if shadows is None:
            return
        with unseen():
            changes = shadows.changes(lambda storage, _: ("", "tensor", storage))
            lost = [it for it in changes if it.is_lost and it.values >= _MIN_VALUES]
            if not lost:
                return
            held = (it for each in self.context.optimizers.built() for it in parameters_of(each))
            trained = [it for it in map(local_shard, held) if is_plain(it)]
            own = [
                it.untyped_storage()
                for weight in trained
                for it in (weight, weight.grad)
                if it is not None and is_plain(it)
            ]
            sizes = {weight.numel() for weight in trained}
            labelled = [(label, local_shard(it)) for label, it in self.context.models.tensors()]
            for change in lost:
                if change.size not in sizes or any(change.owner is it for it in own):
                    continue
                if change.memory > _SUM:  # A sum forgets nothing. The profile judges those.
                    continue
                names = (
                    label
                    for label, it in labelled
                    if is_plain(it) and it.untyped_storage() is change.owner
                )
                message = (
                    f"An EMA update is lost to rounding in {change.dtype}: the average keeps "
                    f"{percent(max(change.kept, 0))} of the change that it gets in float32."
                )
                explanation, stack = (
                    Explanation(LOST_EMA_UPDATE, message),
                    (frame_of(change.place),),
                )
                finding = Finding(explanation, "optimizer", self._step, stack, next(names, None))
                self.context.findings.report(finding)


def _local(value: Any) -> Any:
    """The arguments, with this rank's shard in place of each DTensor."""
    if isinstance(value, Tensor):
        return local_shard(value)
    if type(value) is dict:
        return {key: _local(it) for key, it in value.items()}
    return type(value)(map(_local, value)) if type(value) in (list, tuple) else value

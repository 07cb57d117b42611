"""Micro-batch gradients that lose their low bits as they are added into a 16-bit `.grad`."""

import weakref

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from ..core.findings import Explanation, percent
from ..core.kinds import Kind
from ..observe.measure import backward_hook, dtype_name, on_gradient, to_host, unseen
from ..observe.operations import is_being_recorded
from ..observe.samples import is_narrow, sample
from ..step.context import Context
from ..step.step import Step, Update
from .check import Check

NARROW_ACCUMULATION = Kind(
    "narrow-accumulation",
    "warning",
    "Adding micro-batches into a 16-bit `.grad` rounded off 1% or more of the gradient.",
    "Accumulate in float32: keep the parameters in float32 under autocast, or add each "
    "micro-batch's gradient to a float32 buffer.",
)

_PARAMETERS = 8
_MIN_ERROR = 0.01


class _RoundingError:
    """Repeats each addition on a sample in float32, and sums what the real one rounds off."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = weakref.ref(parameter)
        self.error: Tensor | None = None
        self.total: Tensor | None = None

    def add(self, gradient: Tensor | None) -> None:
        # A script may capture its graph after passes with no update, which leave this hook on.
        if is_being_recorded():
            return
        with unseen():
            parameter = self.parameter()
            if parameter is None or parameter.grad is None or gradient is None:
                self.error = None
                return
            old, new = sample(parameter.grad), sample(gradient)
            if old is not None and new is not None:
                self.total = old.float() + new.float()
                error = (old + new).float() - self.total
                self.error = error if self.error is None else self.error + error


class NarrowAccumulation(Check):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._trackers: list[_RoundingError] = []
        self._hooks: list[RemovableHandle] = []
        self._accumulates = True  # until a step shows otherwise

    def reset(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._trackers, self._hooks = [], []

    def step_begins(self, step: Step) -> None:
        if not self._accumulates:
            return
        tensors = (tensor for _, tensor in self.context.models.tensors())
        narrow = [t for t in tensors if is_narrow(t) and t.requires_grad and t.is_leaf]
        for parameter in narrow[:: len(narrow) // _PARAMETERS + 1]:
            self._trackers.append(tracker := _RoundingError(parameter))
            self._hooks.append(on_gradient(parameter, backward_hook(tracker.add)))

    def before_update(self, update: Update) -> None:
        self._accumulates = len(update.step.trace.losses) > 1
        if not (update.vitals.gradients_finite and self._accumulates):
            return
        sums = [(it, it.error, it.total) for it in self._trackers]
        ratios = {it: e.norm() / s.norm() for it, e, s in sums if e is not None and s is not None}
        errors = to_host([ratio.nan_to_num(0, 0) for ratio in ratios.values()])
        # Takes the median, since a gradient that happens to cancel has a large relative error.
        ranked = sorted(zip(errors, ratios, strict=True), key=lambda pair: pair[0])
        if ranked and (median := ranked[(len(ranked) - 1) // 2])[0] >= _MIN_ERROR:
            self._report(update, *median)

    def _report(self, update: Update, error: float, tracker: _RoundingError) -> None:
        parameter = tracker.parameter()
        if parameter is None or parameter.grad is None:
            return
        label = self.context.models.label_of(parameter)
        message = (
            f"Accumulating {len(update.step.trace.losses)} micro-batches in "
            f"{dtype_name(parameter.dtype)} put an error of {percent(error)} into the gradient "
            f"of {label.name}."
        )
        explanation = Explanation(NARROW_ACCUMULATION, message)
        stack = update.step.trace.losses[-1].stack
        self.report(explanation, "backward", stack, label, gradient=parameter.grad)

"""16-bit weights that never move, because each update rounds back to the old value."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..core.findings import Explanation, Finding, listed, percent
from ..core.kinds import Kind
from ..observe.measure import dtype_name, to_host, unseen
from ..observe.optimizers import is_plain
from ..observe.samples import evidence, is_narrow, sample
from ..step.context import Context
from ..step.step import Update
from .check import Check

LOST_UPDATE = Kind(
    "lost-update",
    "warning",
    "Three quarters or more of a 16-bit parameter's values had gradients and did not move in 16 "
    "steps, because each update is less than half the gap to the next value. Only the optimizers "
    "of torch and transformers are judged, as others may carry the remainder, and not during a "
    "warm-up or below half the peak learning rate.",
    "Keep float32 master weights (float32 parameters under autocast do that), or use an "
    "optimizer with stochastic rounding or Kahan summation.",
)

_STEPS = 16
_MIN_SAMPLES = 4
_MIN_VALUES = 8
_MIN_SHARE = 0.75


class _Window:
    """A sample of one parameter, followed over a run of steps."""

    def __init__(self, step: int, start: Tensor) -> None:
        self.first_step = step
        self.samples = 0
        # For a parameter of a few values, such as a temperature: a full step of Adam rounds away.
        self.is_below_a_step = False
        self._start = start
        self._still = torch.ones_like(start, dtype=torch.bool)
        self._update_counts = torch.zeros_like(start, dtype=torch.int16)

    def add(self, weights: Tensor, updated: Tensor) -> None:
        self.samples += 1
        self._still &= weights == self._start
        self._update_counts += updated

    def counts(self) -> list[Tensor]:
        updated = self._update_counts * 2 >= self.samples
        return [(updated & self._still).count_nonzero(), updated.count_nonzero()]


class LostUpdate(Check):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._windows = WeakIdKeyDictionary()
        self._peak_rates = WeakIdKeyDictionary()

    def before_update(self, update: Update) -> None:
        optimizer = update.optimizer
        if not is_plain(type(optimizer).step):
            return
        if not update.vitals.gradients_finite:
            self._windows.clear()
            return
        with unseen():
            complete = [
                (parameter, self._windows.pop(parameter))
                for group in optimizer.param_groups
                for parameter in group["params"]
                if is_narrow(parameter) and self._sample(update, parameter, group["lr"])
            ]
            counts = iter(to_host([count for _, window in complete for count in window.counts()]))
        lost = []
        for parameter, window in complete:
            still, updated = next(counts), next(counts)
            is_enough = updated >= _MIN_VALUES or (updated > 0 and window.is_below_a_step)
            if is_enough and still >= _MIN_SHARE * updated:
                lost.append((still / updated, parameter, window))
        if lost:
            self._report(update, sorted(lost, key=lambda entry: -entry[0]))

    def _sample(self, update: Update, parameter: Tensor, rate: float | Tensor | None) -> bool:
        """Samples a parameter, and returns whether its window is now long enough to judge."""
        if rate is None or (isinstance(rate, Tensor) and not rate.is_cpu):
            rate = 1.0  # the optimizer's own choice, or one that would cost a sync to read
        rate = float(rate)
        peak = self._peak_rates.get(parameter, rate)
        self._peak_rates[parameter] = max(peak, rate)
        weights = sample(parameter)
        gradient = None if parameter.grad is None else sample(parameter.grad)
        if weights is None or gradient is None or rate == 0 or not peak / 2 <= rate <= peak:
            self._windows.pop(parameter, None)
            return False

        updated = gradient != 0
        if isinstance(update.optimizer, torch.optim.SGD):
            # Its step follows the gradient's size, and float32 would lose a tiny one too.
            updated = rate * gradient.float().abs() > weights.float().abs() * 2.0**-20
        if parameter not in self._windows:
            self._windows[parameter] = window = _Window(update.step.number, weights)
            if len(weights) < _MIN_VALUES and "Adam" in type(update.optimizer).__name__:
                half_gap = float(weights.abs().min()) * torch.finfo(weights.dtype).eps / 4
                window.is_below_a_step = rate < half_gap
        window = self._windows[parameter]
        window.add(weights, updated)
        steps: int = update.step.number - window.first_step
        return steps >= _STEPS and bool(window.samples >= _MIN_SAMPLES)

    def _report(self, update: Update, lost: list[tuple[float, Tensor, _Window]]) -> None:
        labels = {id(tensor): label for label, tensor in self.context.models.tensors()}
        names = [labels[id(p)].name if id(p) in labels else "a parameter" for _, p, _ in lost]
        share, parameter, window = lost[0]
        steps = update.step.number - window.first_step
        message = (
            f"Updates are lost to rounding in {dtype_name(parameter.dtype)}: {percent(share)} of "
            f"{names[0]} did not move in {steps} steps with gradients."
        )
        explanation = Explanation(LOST_UPDATE, message)
        finding = Finding(explanation, "optimizer", window.first_step, update.stack)
        finding.subject = labels.get(id(parameter))
        finding.op = f"{type(update.optimizer).__name__}.step"
        finding.evidence = evidence(weight=parameter)
        if others := [f"{n} ({percent(s)})" for n, (s, _, _) in zip(names, lost, strict=True)][1:]:
            finding.consequences = [f"Nor did {listed(others)}."]
            finding.also_concerns = names[1:]
        self.context.findings.report(finding)

"""Running statistics that turn non-finite on a step whose loss stays finite."""

from torch.nn import Parameter

from ..core import kinds
from ..core.findings import Explanation, Finding
from ..core.frames import Frame
from ..core.kinds import Kind
from ..observe.measure import Reading, resolve
from ..observe.samples import evidence
from ..step.context import Context
from ..step.step import Step, Update
from .check import Check

POISONED_BUFFER = Kind(
    "poisoned-buffer",
    "warning",
    "A buffer, such as a running variance, turned NaN or Inf while the loss stayed finite. A "
    "skipped step spares the weights but not the buffers, and a running average never recovers.",
    "Keep running statistics in float32 and compute them from x.float(), or update them only "
    "when the new value is finite.",
)

_MAX_VALUES = 1 << 16  # statistics, not masks or caches


class PoisonedBuffer(Check):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._before: dict[Frame, Reading] = {}

    def step_begins(self, step: Step) -> None:
        self._before = self._before or self._read()

    def before_update(self, update: Update) -> None:
        if not self._before:
            return
        before, self._before = self._before, self._read()
        resolve([*before.values(), *self._before.values()])
        poisoned = [
            label
            for label, now in self._before.items()
            if label in before and _was_poisoned(before[label], now)
        ]
        # After a NaN in the loss, that finding lists these buffers instead.
        if poisoned and not self.context.findings.of_kind(*kinds.NON_FINITE_KINDS):
            self._report(update, poisoned)

    def _read(self) -> dict[Frame, Reading]:
        return {
            label: Reading(tensor)
            for label, tensor in self.context.models.tensors()
            if not isinstance(tensor, Parameter)
            and tensor.is_floating_point()
            and tensor.numel() <= _MAX_VALUES
        }

    def _report(self, update: Update, poisoned: list[Frame]) -> None:
        label, *others = poisoned
        reading = self._before[label]
        message = (
            f"The buffer {label.name} now holds {'NaN' if reading.has_nan else 'Inf'}, although "
            "the loss stayed finite. Evaluation and checkpoints will get it."
        )
        calls = (call for call in update.step.trace.calls if call.label.model == label.model)
        stack = next((call.stack for call in calls), update.stack)
        explanation = Explanation(POISONED_BUFFER, message)
        finding = Finding(explanation, "forward", update.step.number, stack, label)
        finding.evidence = evidence(buffer=reading)
        finding.other_modules = dict.fromkeys(other.name for other in others)
        self.context.findings.report(finding)


def _was_poisoned(before: Reading, now: Reading) -> bool:
    return now.is_harmful and before.is_finite and before.shape == now.shape

"""Turns spikes into findings: one each for the first few, and for any that lasts."""

from collections.abc import Iterable

from ..core.findings import Explanation, Finding, listed
from ..core.frames import Stack
from ..core.kinds import LOSS_SPIKE
from ..step.context import Context
from .saves import Save
from .series import Shift
from .spike import Cause, Spike

_SEPARATE = 3  # Later spikes are counted on the latest finding with the same cause.
_MAX_LASTING = 8
_MAX_LISTED = 64
_SHIFT_FIX = (
    "If this was not planned, look at what changed near that step: the data, a schedule, or a "
    "layer's setting such as dropout."
)


class Reports:
    def __init__(self, context: Context, saves: Iterable[Save]) -> None:
        self._context = context
        self._saves = saves
        self._count = self._lasting = 0
        self._latest: dict[Cause, Spike] = {}

    def add(self, spike: Spike) -> None:
        earlier = self._latest.get(spike.diagnosis.cause)
        if self._count < _SEPARATE or earlier is None or earlier.finding is None:
            self._publish(spike)
            return
        if len(earlier.repeats) < _MAX_LISTED:
            earlier.repeats.append(spike.jump.step)
            self.revise(earlier)
        self._context.findings.recur(earlier.finding, spike.jump.step)

    def shifted(self, shift: Shift, step: int, stack: Stack) -> None:
        """Gives one note for the run, on which later shifts are counted.

        It is never a warning: other data or a schedule gives the same curve in a healthy run.
        """
        began = step + 1 - shift.steps
        message = (
            f"The loss has been about {shift.now:.4g} from step {began} to step {step}, up from "
            f"about {shift.before:.4g}. No single step stood out of the noise, so none was rerun "
            "and the cause is unknown."
        )
        finding = Finding(
            Explanation(LOSS_SPIKE, message, _SHIFT_FIX),
            "forward",
            began,
            stack,
            key=Shift,
            details={"cause": "unknown", "spikes": [began]},
            is_quiet=bool(self._context.identity.rank),
        )
        self._context.findings.report(finding)

    def recovered(self, spike: Spike, step: int) -> None:
        spike.outcome, spike.is_lasting = f"The run had recovered by step {step}.", False
        self.revise(spike)

    def revise(self, spike: Spike) -> None:
        if spike.finding:
            spike.finding = self._context.findings.revise(spike.finding, self._finding(spike))
        elif spike.is_lasting and self._lasting < _MAX_LASTING:
            self._lasting += 1
            self._publish(spike)

    def _publish(self, spike: Spike) -> None:
        self._count += 1
        if not spike.is_lasting:
            self._latest[spike.diagnosis.cause] = spike
        spike.finding = self._context.findings.report(self._finding(spike))

    def _finding(self, spike: Spike) -> Finding:
        finding = spike.to_finding(list(self._saves), is_first_rank=not self._context.identity.rank)
        if spike.repeats:
            steps = (
                f"step{'s' * (len(spike.repeats) > 1)} {listed(list(map(str, spike.repeats)), 8)}"
            )
            finding.consequences.append(f"Spikes with the same kind of cause followed on {steps}.")
        return finding

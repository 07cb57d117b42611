"""Turns spikes into findings: one each for the first few, and for any that lasts."""

from collections.abc import Iterable

from ..core.findings import Finding, listed
from ..step.context import Context
from .saves import Save
from .spike import Cause, Spike

_SEPARATE = 3  # Later spikes are counted on the latest finding with the same cause.
_MAX_LASTING = 8
_MAX_LISTED = 64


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

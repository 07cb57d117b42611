"""An overflow that a later operation turns into a finite, wrong value.

An audit looks only at what goes into the few operations that can hide an infinity. When one is
there, a replay finds out whether it is an overflow or a mask.
"""

from torch import Tensor

from ..core import kinds
from ..core.findings import Explanation
from ..core.frames import Stack, place_of
from ..observe.measure import Reading, resolve
from ..replay.explain import finding_for
from ..replay.provenance import ABSORBERS, Operation, blame
from ..replay.search import Search
from ..step.context import Context
from ..step.step import Update
from .check import Check, FunctionCall

# These overflow harmlessly in a hand-written sigmoid or tanh, so they are not reported.
_SATURATING = {"exp", "expm1", "exp2", "cosh", "sinh"}


class HiddenOverflow(Check):
    in_forward = frozenset(ABSORBERS)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._examined: set[object] = set()

    def reset(self) -> None:
        self._suspects: list[tuple[Reading, Stack]] = []

    def operation(self, call: FunctionCall) -> None:
        operand = ABSORBERS[call.name](call.args)
        if isinstance(operand, Tensor) and operand.is_floating_point():
            self._suspects.append((Reading(operand), self.context.here()[:1]))

    def before_update(self, update: Update) -> None:
        resolve(reading for reading, _ in self._suspects)
        lines = {
            (frame.file, frame.line)
            for reading, stack in self._suspects
            if not reading.is_finite and not reading.has_nan
            for frame in stack
        }
        known = self.context.findings.of_kind(kinds.HIDDEN_OVERFLOW)
        if lines - self._examined:
            if self._examine(update):
                self._examined |= lines
        elif lines and known:
            self.context.findings.recur(known, update.step.number)

    def _examine(self, update: Update) -> bool:
        """Replays the step's calls, and reports the overflows that they hide.

        Returns False if a call could not be replayed. Later steps are then traced live.
        """
        absorbed, is_complete = list(update.step.trace.loss_code.absorbed), True
        calls = [call for call in update.step.trace.calls if call.grad_enabled]
        for call in Search(update.step.trace).in_time(calls):
            outcome = self.context.replayer.trace(call) or call.live
            absorbed += outcome.absorbed if outcome else []
            is_complete &= bool(outcome) or not call.needs_force
        for hider in absorbed:
            self._judge(hider, update.step.number)
        if not is_complete:
            self.context.tracing.follow_up()
        return is_complete

    def _judge(self, hider: Operation, step: int) -> None:
        (operand,) = hider.operands
        if operand.reading.is_finite or operand.reading.has_nan:
            return
        found = blame(operand)
        if not found.operation or found.operation.name in _SATURATING:
            return
        finding = finding_for(found, step)
        if finding.kind is kinds.OVERFLOW and not found.value.reading.looks_like_mask:
            becomes = "the dtype's limit" if hider.name in ("nan_to_num", "clamp") else "zero"
            hides = f"Then {hider.name} in {place_of(hider.stack)} turned it into {becomes}"
            message = f"{finding.explanation.message} {hides}, so the loss stays finite and wrong."
            finding.explanation = Explanation(kinds.HIDDEN_OVERFLOW, message)
            self.context.findings.report(finding)

"""An overflow in a call that gets no gradient: validation, generation or a frozen encoder.

Such a NaN may never reach a loss, or the script may replace it. A replay tells an overflow from a
NaN that came in with the data. Where the call cannot be made again, as with a cache that it has
added to, the next few calls are traced as they run.
"""

import torch

from ..core import kinds
from ..core.budget import TimeBudget
from ..core.findings import Explanation, Finding
from ..observe.measure import resolve
from ..replay.explain import finding_for
from ..replay.live_trace import LiveTrace
from ..replay.model_call import ModelCall
from ..replay.provenance import blame
from ..replay.replay import Outcome
from ..step.context import Context
from ..step.listener import Listener
from ..step.step import Update

_UP_FRONT_SECONDS = 2.0
_SHARE_OF_RUN = 0.001
_FOLLOWED_CALLS = 8
_OUTCOME = "That call gets no gradient, and no training loss showed it."


class InferenceOverflow(Listener):
    part = "the check of calls without a gradient"
    starts_active = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._budget = TimeBudget(_UP_FRONT_SECONDS, _SHARE_OF_RUN)
        self._pending: Finding | None = None
        self._has_followed_up = False

    def frozen_call_ended(self, call: ModelCall) -> None:
        if not self.context.options.audits:
            return
        tracing = self.context.tracing
        tracing.inference_calls = max(tracing.inference_calls - 1, 0)
        if self._pending or not _uses_float16(call):
            return
        resolve(call.frozen_outputs)
        if not any(it.is_harmful for it in call.frozen_outputs):
            return
        outcome: LiveTrace | Outcome | None = call.live
        if outcome is None and self._budget.has_room:
            with self._budget.charged():
                outcome = self.context.replayer.trace(call)
        outputs = outcome.outputs if outcome else []
        resolve(it.reading for it in outputs)
        bad = next((it for it in outputs if it.reading.is_harmful), None)
        if bad and (found := blame(bad)).operation:
            finding = finding_for(found, self.context.step_number)
            if finding.kind is kinds.OVERFLOW:
                message = f"{finding.explanation.message} {_OUTCOME}"
                finding.explanation = Explanation(kinds.HIDDEN_OVERFLOW, message)
                finding.verdict = "undecided"  # The call is over by the time of a stop.
                self._pending, tracing.inference_calls, self.is_active = finding, 0, True
        elif bad is None and not self._has_followed_up:
            self._has_followed_up = True
            tracing.follow_inference(_FOLLOWED_CALLS)

    def before_update(self, update: Update) -> None:
        """Reports it only now, since a NaN that does reach the loss gets a finding of its own."""
        if self._pending and update.is_sound:
            self._report()
        self._pending, self.is_active = None, False

    def training_ends(self, failed: bool) -> None:
        self._report()

    def _report(self) -> None:
        finding, self._pending = self._pending, None
        if finding is None:
            return
        # Weights that have begun to overflow in training do so in validation too.
        if not self.context.findings.of_kind(kinds.OVERFLOW):
            self.context.findings.report(finding)


def _uses_float16(call: ModelCall) -> bool:
    """Reading the outputs now costs a sync, which bfloat16 and float32 are spared."""
    if torch.float16 in call.autocast.values():
        return True
    first = next(call.module.parameters(), None) if call.module is not None else None
    dtypes = [it.dtype for it in call.frozen_outputs]
    return torch.float16 in (*dtypes, None if first is None else first.dtype)

"""Reports NaN or Inf that the script discards, where the check of the step has reported nothing.

The script may overwrite bad gradients before its update, or skip a step that no replay reproduces.
"""

import math

import torch
from torch import Tensor

from ..core import kinds
from ..core.budget import TimeBudget
from ..core.findings import Explanation, Finding
from ..core.frames import Stack
from ..core.torch_internals import has_compiled
from ..observe.measure import all_finite
from ..observe.operations import OperationWatch, is_being_recorded
from ..observe.vitals import fetch, norms
from ..replay.explain import finding_for
from ..replay.not_found import not_found
from ..replay.provenance import Blame
from ..replay.search import SEARCH_SECONDS, Search
from ..replay.step_trace import StepTrace
from ..step.context import Context
from ..step.listener import Listener
from ..step.pending_gradients import without_gradients
from ..step.step import BY_SCRIPT, Fault, Update
from .hooked_gradients import HookedGradients

_LEARNING_UPDATES = 2
_MAX_NORMS = 256
_GUARDS = frozenset({"isnan", "isinf", "isfinite", "nan_to_num", "nan_to_num_"})

_SKIPPED = "The script skipped the update."
_OVERWRITTEN = "The script overwrote the gradients that were not finite, and made the update."
_DROPPED = "The script went on to another batch before its update."
_CHANGED = (
    "Suspect something that the model reads and that has changed since the call, such as a "
    "setting of the next step. If the fault comes again soon, it gets its origin."
)


class Discarded(Listener):
    """After the first updates it is active on audited steps, and if the script may write gradients.

    Such a script tests or replaces values before its second update, or writes them unusually later.
    """

    part = "checking gradients that the script discards"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._budget = TimeBudget(up_front=SEARCH_SECONDS, share=0.01)
        self._updates = 0
        self._is_writer = False
        self._norms: list[Tensor] | None = None  # at the end of each of this step's passes
        self._watch = OperationWatch(self._operation)
        self._hooked = HookedGradients(context.audits)
        self._is_audited = False
        self._is_frameworks = False  # whether one made the last update, after its own check
        self._healthy_zeros = 0  # steps whose gradients were all zero, with no fault found

    def audit_begins(self) -> None:
        if not self._is_frameworks:
            self.is_active = self._is_audited = True
            self._hooked.start(tensor for _, tensor in self.context.models.tensors())

    def gradients_discarded(self, is_overwritten: bool) -> None:
        # Writes on the first steps are the script's habit, and the mode shows what they are.
        is_unexplained = self._updates >= _LEARNING_UPDATES or has_compiled()
        self._is_writer |= is_overwritten and is_unexplained
        self.is_active = True

    def model_called(self) -> None:
        if self._watch.is_installed:
            self._watch.stop()

    def cell_ends(self, failed: bool) -> None:
        self.model_called()
        self._hooked.stop()

    backward_begins = model_called
    training_ends = cell_ends

    def backward_ended(self) -> None:
        if is_being_recorded():
            return
        step = self.context.step
        earlier = self._norms[-_MAX_NORMS:] if self._norms and len(step.trace.losses) > 1 else []
        with self.context.audits.charged(factor=self._is_audited):
            self._norms = [*earlier, *self._hooked.take_norms(), *norms(_gradients(step.trace))]
        if step.trace.dropped_calls:  # The audit ends here, and an update may never come.
            self._hooked.stop()
        # Compiled code would be compiled again under the mode. The first step shows if any is.
        if self._updates == _LEARNING_UPDATES - 1 and not (self._is_writer or has_compiled()):
            self._watch.start()

    def _operation(self, name: str, args: tuple[object, ...], kwargs: object) -> None:
        if name in _GUARDS and args and isinstance(args[0], Tensor):
            self._is_writer |= args[0].dim() > 0

    def before_update(self, update: Update) -> None:
        self.model_called()
        vitals, taken, self._norms = update.vitals, self._norms, None
        is_audited, self._is_audited = self._is_audited, False
        self._hooked.stop()
        self._updates += not update.position
        self._is_frameworks = update.made_by not in (None, BY_SCRIPT)
        is_plain = not self._is_frameworks and vitals.loss_scale is None
        self._is_writer &= is_plain  # A scaler's or a framework's own check sees the overflow.
        self.is_active = self._is_writer or self._updates < _LEARNING_UPDATES
        may_have_written = is_plain and (self._is_writer or self._updates <= _LEARNING_UPDATES)
        if not update.is_sound or self._is_frameworks or vitals.loss is None:
            return
        if vitals.skipped and is_plain:
            self._check_skip(update)
        elif vitals.skipped or not vitals.gradients_finite:
            return
        elif may_have_written:
            self._check_overwrite(update, taken)
        elif is_audited and taken:
            with self.context.audits.charged():
                was_finite = all(map(math.isfinite, fetch(taken)[0]))
            # A weight that no optimizer has may hold an old NaN in its gradient for good.
            if not was_finite and all_finite(_gradients(update.step.trace)):
                self._check_overwrite(update, taken)
        elif vitals.grad_norm == 0 and vitals.loss and self.context.identity.world_size == 1:
            self._check_zeros(update)

    def _check_zeros(self, update: Update) -> None:
        """Replays a step whose gradients are all zero: ever more rarely, if that is healthy."""
        if (self._healthy_zeros + 1).bit_count() == 1:
            update.fault = self._overwritten(update, is_certain=False)
        self._healthy_zeros += update.fault is None

    def _overwritten(self, update: Update, *, is_certain: bool) -> Fault | None:
        has_scaler = update.vitals.loss_scale is not None
        return self._report(
            _OVERWRITTEN, update.stack, is_certain=is_certain, has_scaler=has_scaler
        )

    def _check_skip(self, update: Update) -> None:
        vitals = update.vitals
        if not vitals.gradients_finite:
            update.fault = self._report(_SKIPPED, update.stack, was_searched=True)
        elif not (vitals.grad_norm or vitals.unclipped_grad_norm):  # The gradients are gone.
            update.fault = self._report(_SKIPPED, update.stack, is_certain=False)

    def _check_overwrite(self, update: Update, taken: list[Tensor] | None) -> None:
        if taken is None and self._is_writer:  # It is the first write, so only a replay can tell.
            update.fault = self._overwritten(update, is_certain=False)
        elif taken and not all(map(math.isfinite, values := fetch(taken)[0])):
            is_nan = any(map(math.isnan, values))  # An infinite norm may be one of finite values.
            update.fault = self._overwritten(update, is_certain=is_nan)

    def batch_dropped(self) -> None:
        step, faults = self.context.step, self.context.findings.faults()
        if not any(it.severity == "error" and it.last_step >= step.number for it in faults):
            self._report(_DROPPED, self.context.here(), was_searched=True)

    def _report(
        self,
        outcome: str,
        stack: Stack,
        *,
        is_certain: bool = True,
        was_searched: bool = False,
        has_scaler: bool = False,
    ) -> Fault | None:
        """`was_searched` says that the check of the step has looked, and reported nothing."""
        step, findings = self.context.step, self.context.findings
        search = Search(step.trace)
        is_half = computes_in_half(step.trace) and not search.bad_loss()
        is_scaled = is_half and may_overflow_routinely(step.trace, has_scaler)
        if not self._budget.has_room or (was_searched and is_scaled):
            return None
        with self._budget.charged(), without_gradients(step.trace.trained_models()):
            found: Blame | None = self.context.gaps.attempt(
                "diagnosis", search.origin_at_any_scale if is_scaled else search.origin
            )
        if found and not (was_searched and (is_half or found.value.role == "parameter")):
            finding = finding_for(found, step.number)
        elif is_certain and not (found or is_scaled) and self.context.identity.world_size == 1:
            finding = self._without_origin(search, stack, is_late=outcome != _OVERWRITTEN)
        else:
            return None  # Among several ranks, it may be another's NaN.
        finding.consequences = [outcome]
        kept = findings.report(finding)
        return Fault(kept, finding.stack, is_new=kept is finding)

    def _without_origin(self, search: Search, stack: Stack, *, is_late: bool) -> Finding:
        self.context.tracing.follow_up()
        facts = {"loss_finite": not search.bad_loss(), "before_reduction": False}
        finding = not_found(search, None, self.context.step.number, stack, **facts)
        suspect = search.trace.suspect
        if is_late and suspect and not (suspect.failure or search.dead_end):
            finding.explanation = Explanation(
                kinds.NON_FINITE, finding.explanation.message, _CHANGED
            )
        return finding


def _gradients(trace: StepTrace) -> list[Tensor]:
    weights = (it for model in trace.trained_models() for it in model.parameters())
    return [it.grad for it in weights if it.grad is not None]


def computes_in_half(trace: StepTrace) -> bool:
    dtypes = {it.dtype for model in trace.trained_models() for it in model.parameters()}
    return torch.float16 in dtypes.union(*(call.autocast.values() for call in trace.calls))


def may_overflow_routinely(trace: StepTrace, has_scaler: bool) -> bool:
    """Returns whether it computes in float16 under a loss scale, which may be written by hand."""
    last = (next(iter(it.value.earlier), it.value).made_by for it in trace.losses)
    is_scaled = has_scaler or any(it is None or it.name in ("mul", "div") for it in last)
    return is_scaled and computes_in_half(trace)

"""Steps that a loss scaler skips again and again, although a replay at that scale is finite."""

from ..core.budget import TimeBudget
from ..core.findings import Finding
from ..observe.collective_count import world_size
from ..observe.measure import all_finite
from ..replay.not_found import not_found
from ..replay.search import SEARCH_SECONDS, Search
from ..replay.step_trace import StepTrace
from ..step.context import Context
from ..step.step import Update

_IN_A_ROW = 3  # A kernel that is not deterministic may overflow once where its replay does not.


class UnexplainedSkips:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._budget = TimeBudget(up_front=SEARCH_SECONDS, share=0.002)
        self._steps: list[int] = []  # since the last skip that a replay reproduced

    def finding(self, update: Update) -> Finding | None:
        """Takes a skip that follows a good step, and that small gradients do not reproduce."""
        trace, step = update.step.trace, update.step.number
        if not (self._budget.has_room and _replay_must_fail(trace)):
            return None
        search = Search(trace)
        with self._budget.charged():
            found = self._context.gaps.attempt("diagnosis", lambda: [search.origin()])
        if not found or search.is_out_of_time or any(it.failure for it in trace.calls):
            return None
        if any(found) or search.dead_end:
            self._steps.clear()
            return None
        self._context.tracing.follow_up()
        self._steps = [*self._steps[: _IN_A_ROW - 1], step]
        if len(self._steps) < _IN_A_ROW:
            return None
        first, second, _ = self._steps
        facts = {"loss_finite": True, "before_reduction": False}
        finding = not_found(search, None, step, update.stack, **facts)
        finding.consequences = [
            f"The scaler skipped steps {first}, {second} and {step}, and no overflow at its scale "
            "explains them. Each skip lowers the scale."
        ]
        return finding


def _replay_must_fail(trace: StepTrace) -> bool:
    """Whether a routine overflow would show in a replay of one of the calls.

    It would not if it came from another rank, a fused kernel, or a sum over several calls.
    """
    calls = [call for call in trace.calls if call.had_backward]
    if world_size() > 1 or trace.dropped_calls or trace.loss_calls or trace.has_scaled_penalty:
        return False
    # No replay follows the gradient of a stored auxiliary loss, or of casts before the first call.
    if trace.loss_code.values.has_other_gradients:
        return False
    # The gradients of a weight that a model and the loss share are added at its one cast.
    cast = trace.loss_code.cast_weights()
    if any(id(it) in cast for model in trace.trained_models() for it in model.parameters()):
        return False
    if not calls or any(call.is_compiled or not call.has_own_gradients for call in calls):
        return False
    # Autocast casts a weight once for all the calls before a backward pass.
    if len(calls) > len(trace.losses) * len(trace.trained_models()):
        return False
    return all_finite(gradient for call in calls for gradient in call.gradients.values())

"""The verdicts of a what-if, and how to reach one from the finding when nothing can be replayed."""

from typing import Literal

from ..core import kinds
from ..core.findings import Finding
from ..core.log import Json
from ..replay.search import Search
from ..replay.step_trace import StepTrace
from .rounding import any_rounding, rounding_in_constants

Verdict = Literal["precision", "data-or-maths", "not-reproducible", "undecided", "sound"]

_IN_ANY_DTYPE = (
    kinds.EMPTY_REDUCTION,
    kinds.MASKED_ROW,
    kinds.MASK_ARITHMETIC,
    kinds.NON_FINITE_CONSTANT,
)
# Of finite float16 operands, these cannot overflow float32. An exp or a power can.
_BOUNDED = {"add", "sub", "mul", "div", "square", "sum", "mean", "norm", "var", "mse_loss"} | {
    *("matmul", "mm", "bmm", "addmm", "linear", "einsum")
}
_NOT_ROUNDED = "It ran in float32 already, and nothing that led to it shows 16-bit rounding."
_NOT_FROM_FRESH_STATE = (
    "The optimizer does not fail again from fresh state, so look at the state that it had loaded, "
    "and at that step's learning rate."
)


def verdict(name: Verdict, message: str) -> Json:
    return {"verdict": name, "message": message, "layers": []}


def of_update(finding: Finding, *, may_round: bool) -> Json:
    """Judges a fault in the optimizer. It is for one that a stand-in did not reproduce.

    `may_round` says that the optimizer's code is not known to stay in the weights' dtype.
    """
    dtype, cause = finding.evidence[0]["dtype"], finding.explanation.message
    if finding.kind is kinds.OPTIMIZER_EPS and dtype == "float16":
        return verdict("precision", f"{cause} No layer's promotion cures that. {finding.fix}")
    has_narrow_state = any(it["dtype"] in ("float16", "bfloat16") for it in finding.evidence)
    if dtype in ("float32", "float64") and not (may_round or has_narrow_state):
        return verdict("data-or-maths", f"The update failed in {dtype}. {cause}")
    return verdict("undecided", f"{cause} {_NOT_FROM_FRESH_STATE}")


def of_loss_code(finding: Finding, trace: StepTrace, rerun: tuple[Verdict, str] | None) -> Json:
    """Judges a fault outside any layer: by its `rerun` in float32, or else by its operands."""
    dtypes = {tensor["dtype"] for tensor in finding.evidence}
    cause, calls = finding.explanation.message, list(trace.calls)
    if rerun and (rerun[0] != "data-or-maths" or finding.kind in _IN_ANY_DTYPE):
        return verdict(rerun[0], f"{cause} {rerun[1]}")
    if finding.kind in _IN_ANY_DTYPE:
        return verdict("data-or-maths", f"{cause} It would in any dtype.")
    overflowed = finding.kind is kinds.OVERFLOW and finding.op in _BOUNDED
    has_flushed_eps = finding.kind is kinds.FLUSHED_EPS or finding.covers is not None
    if not rerun and dtypes == {"float16"} and (overflowed or has_flushed_eps):
        advice = "It is outside any layer, so cast its operands with .float() in the source."
        return verdict("precision", f"{cause} {advice}")
    operation = found.operation if (found := Search(trace).origin()) else None
    if not (operation or rerun):
        return verdict("undecided", f"{cause} That is outside any layer, and cannot be replayed.")
    look = rounding_in_constants if rerun else any_rounding
    if operation and (rounding := look(operation, calls)):
        unknown = "That cannot be run again in float32, so rounding is not ruled out."
        return verdict("undecided", f"{cause} Its operands {rounding}. {unknown}")
    return verdict("data-or-maths", f"{cause} {rerun[1] if rerun else _NOT_ROUNDED}")

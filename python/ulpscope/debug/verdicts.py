"""The verdicts of a what-if, and how to reach one from the finding when nothing can be replayed."""

from collections.abc import Iterable
from typing import Literal

import torch

from ..core import kinds
from ..core.findings import Finding
from ..core.log import Json
from ..replay.model_call import ModelCall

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
_NOT_FROM_FRESH_STATE = (
    "The optimizer does not fail again from fresh state, so look at the state that it had loaded, "
    "and at that step's learning rate."
)


def verdict(name: Verdict, message: str) -> Json:
    return {"verdict": name, "message": message, "layers": []}


def of_update(finding: Finding) -> Json:
    """Judges a fault in the optimizer. It is for one that a stand-in did not reproduce."""
    dtype, cause = finding.evidence[0]["dtype"], finding.explanation.message
    if finding.kind is kinds.OPTIMIZER_EPS and dtype == "float16":
        return verdict("precision", f"{cause} No layer's promotion cures that. {finding.fix}")
    if dtype in ("float32", "float64"):
        return verdict("data-or-maths", f"The update failed in {dtype}. {cause}")
    return verdict("undecided", f"{cause} {_NOT_FROM_FRESH_STATE}")


def of_loss_code(finding: Finding, calls: Iterable[ModelCall]) -> Json:
    """Judges a fault outside any layer from its measured operands, if it cannot be rerun."""
    dtypes = {tensor["dtype"] for tensor in finding.evidence}
    cause = finding.explanation.message
    if finding.kind in _IN_ANY_DTYPE:
        return verdict("data-or-maths", f"{cause} It would in any dtype.")
    if dtypes <= {"float32", "float64"} and not any(map(_is_mixed, calls)):
        return verdict("data-or-maths", f"{cause} The whole step ran in float32 already.")
    overflowed = finding.kind is kinds.OVERFLOW and finding.op in _BOUNDED
    has_flushed_eps = finding.kind is kinds.FLUSHED_EPS or finding.covers is not None
    if dtypes == {"float16"} and (overflowed or has_flushed_eps):
        advice = "It is outside any layer, so cast its operands with .float() in the source."
        return verdict("precision", f"{cause} {advice}")
    return verdict("undecided", f"{cause} That is outside any layer, and cannot be replayed.")


def _is_mixed(call: ModelCall) -> bool:
    parameters = call.module.parameters() if call.module is not None else ()
    is_narrow = any(p.dtype not in (torch.float32, torch.float64) for p in parameters)
    return is_narrow or any(call.autocast.values())

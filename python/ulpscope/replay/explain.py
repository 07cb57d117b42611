"""Says in words why an operation made a NaN or an infinity, and what to do about it."""

import dataclasses
import math

import torch

from ..core import kinds
from ..core.findings import Explanation, Finding
from ..core.frames import place_of
from ..core.log import Json
from ..observe.measure import Reading, dtype_name
from .provenance import NORMALISING, POLES, Blame, Operation, Value

_DOMAINS = {
    "sqrt": "a negative number",
    "rsqrt": "a negative number",
    "log": "a negative number",
    "log2": "a negative number",
    "log10": "a negative number",
    "log1p": "a number of -1 or less",
    "logit": "a number outside (0, 1)",
    "pow": "a negative base",
    "acos": "a number outside [-1, 1]",
    "asin": "a number outside [-1, 1]",
    "atanh": "a number outside (-1, 1)",
    "acosh": "a number below 1",
}
_MAY_DIVIDE_BY_COUNT = ("mean", "var", "std", "nll_loss", "cross_entropy")
# The names that people know these kernels by.
_COMMON_NAMES = dict.fromkeys(
    ("mm", "addmm", "bmm", "baddbmm", "matmul", "linear"), "matrix product"
) | {
    "convolution": "convolution",
    "to": "cast",
    "add": "sum",
    "mul": "product",
}


def finding_for(found: Blame, step: int) -> Finding:
    operation = found.operation
    assert operation is not None
    stored = found.value.role in ("parameter", "buffer")
    explanation = _explain(found, operation)
    if found.may_be_received and (found.follows_collective or operation.may_communicate):
        message = f"{explanation.message} It may have come from another rank."
        explanation = dataclasses.replace(explanation, message=message)
    finding = Finding(
        explanation,
        "backward" if operation.node else "forward",
        step,
        operation.stack,
        subject=found.value.label if stored else None,
        op=operation.node or operation.name,
        evidence=_evidence(found, operation),
        may_be_received=found.may_be_received,
    )
    if (guard := operation.flushed_eps) and operation.hits_zero:
        message = f"{finding.explanation.message} Its epsilon of {guard.eps:g} is zero in float16."
        finding.explanation = Explanation(finding.kind, message, kinds.FLUSHED_EPS.fix)
        warning = Explanation(kinds.FLUSHED_EPS, message)
        finding.covers = Finding(warning, "forward", step, guard.stack).cause
    return finding


def _explain(found: Blame, operation: Operation) -> Explanation:
    result = found.value.reading
    if found.came_from_outside:
        return _from_outside(found, operation)
    if operation.unseen:
        return _unseen(operation, result)
    if any(not operand.reading.is_finite for operand in operation.operands):
        return _from_mask(operation, result)
    if operation.has_infinite_literal:
        return Explanation(
            kinds.NON_FINITE_CONSTANT,
            f"{_subject(operation)} writes {_kind(result)} on purpose, and nothing removes it.",
        )
    if operation.node and operation.is_singular:
        return Explanation(
            kinds.SINGULAR_GRADIENT,
            f"{_subject(operation)} is {_kind(result)}, although its forward value passed: the "
            "derivative does not exist at that input.",
        )
    invalid = None if operation.node else _invalid(operation, result)
    return invalid or _overflow(operation, result, found.used_by)


def _from_outside(found: Blame, operation: Operation) -> Explanation:
    value = found.value
    holds = _kind(value.reading)
    if found.is_unseen_write:
        return Explanation(
            kinds.NON_FINITE,
            f"An operand of {_subject(operation, capital=False)} holds {holds}, but did not "
            "earlier in the step. Code that the probe cannot see, such as a C++ kernel or a "
            "collective, has written to it since.",
            "Look at what is given that tensor before this line, and at any other rank's findings.",
        )
    if value.role in ("parameter", "buffer") and value.label:
        return Explanation(
            kinds.NON_FINITE_WEIGHT,
            f"The {value.role} {value.label.name} already held {holds} when the model was called.",
        )
    whose = f"An input of {value.label.name}" if value.label else "A tensor made elsewhere"
    return Explanation(
        kinds.NON_FINITE_INPUT,
        f"{whose} already held {holds}, and {_subject(operation, capital=False)} spread it.",
    )


def _unseen(operation: Operation, result: Reading) -> Explanation:
    holds, dtype, where = _kind(result), dtype_name(result.dtype), place_of(operation.stack)
    if operation.unseen == "collective":
        message = f"The {operation.name} in {where} gave {holds}, although this rank sent none."
        return Explanation(kinds.NON_FINITE, message, "Look at the other ranks' findings and logs.")
    if not operation.operands:
        return Explanation(
            kinds.OPAQUE_KERNEL,
            f"A tensor that {where} allocated with torch.empty holds {holds}. Either a kernel that "
            "torch cannot see wrote that, or part of it was never written.",
        )
    limit = f" Its limit is {_max(result):.5g}." if result.dtype == torch.float16 else ""
    return Explanation(
        kinds.OPAQUE_KERNEL,
        f"A kernel in {where}, which torch cannot see into, was given finite values and wrote "
        f"{holds} in {dtype}.{limit}",
    )


def _from_mask(operation: Operation, result: Reading) -> Explanation:
    subject = _subject(operation)
    if result.has_nan and any(word in operation.name for word in ("softmax", "attention")):
        return Explanation(
            kinds.MASKED_ROW,
            f"{subject} got a fully masked row, all -inf, and gave NaN.",
        )
    formulas = {"mul": " (0 * inf)", "sub": " (inf - inf)", "add": " (inf - inf)"}
    how = formulas.get(operation.name, "") if result.has_nan else ""
    message = f"{subject} turned a mask's infinity into {_kind(result)}{how}."
    return Explanation(kinds.MASK_ARITHMETIC, message)


def _invalid(operation: Operation, result: Reading) -> Explanation | None:
    name = operation.name
    lowest = operation.operands[0].reading.numbers[:1] if operation.operands else []
    could_be_negative = name not in POLES or any(number < 0 for number in lowest)
    if "ctc_loss" in name and not result.has_nan:
        message = f"{_subject(operation)} is Inf, since a target cannot be aligned with its input."
        fix = "Drop the samples whose target is too long for the input, or pass zero_infinity=True."
        return Explanation(kinds.INVALID_OPERATION, message, fix)
    if name in _DOMAINS and could_be_negative and (result.has_nan or name not in POLES):
        what = f"got {_DOMAINS[name]}"
    elif operation.hits_zero and name.startswith("log"):
        what = "took the log of 0"
    elif operation.hits_zero and name != "sqrt":
        what = "computed 0/0" if result.has_nan else "divided by zero"
    elif result.has_nan and name.startswith(_MAY_DIVIDE_BY_COUNT):
        return Explanation(
            kinds.EMPTY_REDUCTION,
            f"{_subject(operation)} had too few values to average, and computed 0/0.",
        )
    else:
        return None
    return Explanation(
        kinds.INVALID_OPERATION,
        f"{_subject(operation)} {what}, which gives {_kind(result)}.",
    )


def _overflow(operation: Operation, result: Reading, used_by: tuple[str, ...]) -> Explanation:
    subject, dtype = _subject(operation), dtype_name(result.dtype)
    counts = result.summary()
    # A NaN with no infinity beside it may have another cause, inside a kernel that we cannot see.
    if result.has_nan and not counts.get("inf") and "float8" not in dtype:
        return Explanation(
            kinds.INVALID_OPERATION,
            f"{subject} gave NaN from finite {dtype} operands.",
            "Check the operands' ranges against what the operation accepts, and try it in float32.",
        )
    total = torch.Size(result.shape).numel()
    bad = counts.get("inf", 0) + counts.get("nan", 0)
    share = f"{bad:,} of {total:,} values" if bad else "a value"
    message = f"{subject} overflowed {dtype}: {share} passed its limit of {_max(result):.5g}."
    return Explanation(kinds.OVERFLOW, message, _overflow_fix(operation, result.dtype, used_by))


def _overflow_fix(operation: Operation, dtype: torch.dtype, used_by: tuple[str, ...]) -> str | None:
    if operation.name in ("exp", "expm1", "cosh", "sinh") and not operation.node:
        return _exponential_fix(operation.name, dtype, [it for it in used_by if it != "to"])
    if dtype.itemsize == 1:
        return "Clamp to the format's limit before the cast, or use a smaller scale."
    if dtype != torch.float16:
        return (
            "Values this large mean that training diverged or an input is far out of scale, which "
            "no dtype cures. Lower the learning rate, clip gradients, and check this step's batch."
        )
    return None


def _exponential_fix(name: str, dtype: torch.dtype, used_by: list[str]) -> str:
    """Suggests a fix for an overflowing exponential, from the operations that use its result."""
    if used_by[:1] == ["log1p"] or used_by[:2] == ["add", "log"]:
        return "Use F.softplus(x) for log(1 + exp(x)), or torch.logaddexp for two exponentials."
    if NORMALISING in used_by[:2] or used_by[:2] in (["sum", "log"], ["mean", "log"]):
        return "Use softmax, log_softmax, logsumexp or sigmoid, which cannot overflow."
    wider = ", or compute this term in float32" if dtype == torch.float16 else ""
    return (
        f"In {dtype_name(dtype)}, {name} overflows once its argument passes about "
        f"{math.log(torch.finfo(dtype).max):.0f}. Clamp the argument below that{wider}. If it "
        "keeps growing, as a log-variance or a log-ratio can, find out why."
    )


def _subject(operation: Operation, *, capital: bool = True) -> str:
    """Names the operation and its place, as in "The matrix product in blocks.2.down"."""
    if operation.node:
        # torch's own nodes are numbered, as SqrtBackward0 is. A custom function's is not.
        forward, _, number = operation.node.rpartition("::")[2].partition("Backward")
        name = "a cast" if forward == "ToCopy" else forward.lower() if number else forward
        what = f"gradient of {name}"
    else:
        what = _COMMON_NAMES.get(operation.name, f"{operation.name} operation")
    return f"{'The' if capital else 'the'} {what} in {place_of(operation.stack)}"


def _kind(reading: Reading) -> str:
    return "NaN" if reading.has_nan else "-Inf" if reading.looks_like_mask else "Inf"


def _max(reading: Reading) -> float:
    return float(torch.finfo(reading.dtype).max)


def _evidence(found: Blame, operation: Operation) -> list[Json]:
    evidence = [
        {"name": _operand_name(index, operand), **operand.reading.summary()}
        for index, operand in enumerate(operation.operands[:8], 1)
    ]
    if not found.came_from_outside:
        evidence.append({"name": "result", **found.value.reading.summary()})
    return evidence


def _operand_name(index: int, operand: Value) -> str:
    operand = operand.earlier[0] if len(operand.earlier) == 1 else operand
    stored = operand.role in ("parameter", "buffer")
    return operand.label.name if stored and operand.label else f"operand {index}"

"""Evaluates the syntax trees that an editor sends for conditions and watches.

The editor parses the text (src/expression). A tree can do only what is listed here.
"""

import math
import operator
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from ..core.log import Json
from ..link.refusal import Refusal

# None is a value that is not known: a gradient that never came, or a loss that is still to come.
Value = float | bool | str | None
Variables = Mapping[str, Value]


def _divide(left: float, right: float) -> float:
    return left / right if right else left * math.copysign(math.inf, right)


_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "%": lambda left, right: left % right if right else math.nan,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_UNARY: dict[str, Callable[[Any], Value]] = {"-": operator.neg, "not": operator.not_, "abs": abs}


def evaluate(
    node: Json, variables: Variables, measure: Callable[[Json], Value] = lambda _: None
) -> Value:
    """Evaluates a tree, using `measure` for statistics. None propagates, as NULL does in SQL."""

    def of(operand: Json) -> Value:
        return evaluate(operand, variables, measure)

    match node:
        case {"type": "number", "value": int() | float() as number}:
            return float(number)
        case {"type": "text", "value": str() as text}:
            return text
        case {"type": "variable", "name": str() as name}:
            return variables.get(name)
        case {"type": "statistic"}:
            return measure(node)
        case {"type": "unary", "op": str() as op, "of": operand} if op in _UNARY:
            return None if (value := of(operand)) is None else _UNARY[op](value)
        case {"type": "binary", "op": "and" | "or" as op, "left": left, "right": right}:
            decisive: bool = op == "or"
            if (first := of(left)) is decisive or (second := of(right)) is decisive:
                return decisive
            return None if first is None or second is None else not decisive
        case {"type": "binary", "op": str() as op, "left": left, "right": right}:
            return _apply(op, of(left), of(right))
    raise malformed()


def _apply(op: str, left: Value, right: Value) -> Value:
    if left is None or right is None:
        return None
    if op in ("==", "!=") and isinstance(left, str) and isinstance(right, str):
        return (left == right or fnmatchcase(left, right)) is (op == "==")
    if op not in _OPERATORS or isinstance(left, str) or isinstance(right, str):
        raise malformed()
    result: Value = _OPERATORS[op](left, right)
    return result


def statistics_in(node: object) -> Iterator[Json]:
    if isinstance(node, dict):
        if node.get("type") == "statistic":
            yield node
        else:
            for operand in node.values():
                yield from statistics_in(operand)


def malformed() -> Refusal:
    return Refusal("bad-expression", "The probe does not know this expression. Update the probe.")

"""Where a layer's `forward` is in the source, and what a line of it is part of."""

import ast
import functools
import inspect
import linecache
import os
from dataclasses import dataclass
from types import CodeType
from typing import Any

from torch.nn import Module

_COMPUTING = (ast.Call, ast.BinOp, ast.AugAssign, ast.Subscript, ast.UnaryOp)


def forward_code(layer: Module) -> CodeType | None:
    forward: Any = getattr(type(layer), "forward", None)  # a ScriptModule's class has none
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return code if isinstance(code, CodeType) else None


@dataclass(frozen=True)
class Statement:
    code: CodeType
    lines: range
    # It is in no branch or loop, and no `return` comes before it.
    always_runs: bool
    computes: bool


def statement_at(layer: Module, file: str, line: int) -> Statement | None:
    """The statement of the layer's `forward` on that line, or the next after a blank one."""
    code = forward_code(layer)
    if code is None or _canonical(code.co_filename) != _canonical(file):
        return None
    return _statement(code, code.co_filename, line)


@functools.lru_cache(1024)
def _canonical(file: str) -> str:
    return os.path.normcase(os.path.realpath(file))


@functools.lru_cache(1024)
def _statement(code: CodeType, file: str, line: int) -> Statement | None:
    """Parses the statement. `file` is for the cache, since code objects compare without it."""
    function = _definition(file, code.co_firstlineno)
    if function is None or not code.co_firstlineno <= line <= (function.end_lineno or 0):
        return None
    statements = [n for n in ast.walk(function) if isinstance(n, ast.stmt) and n is not function]
    later = [node for node in statements if _own_lines(node).stop > line]
    found = min(later, key=lambda node: node.lineno)
    returns = any(isinstance(n, ast.Return) and n.lineno < found.lineno for n in statements)
    lines = _own_lines(found)
    return Statement(
        code,
        lines,
        always_runs=not returns and _is_unconditional(found, function.body),
        computes=any(isinstance(n, _COMPUTING) and n.lineno in lines for n in ast.walk(found)),
    )


def _own_lines(node: ast.stmt) -> range:
    """Returns a statement's lines, or only the header's for a compound statement."""
    body = getattr(node, "body", None)
    last = max(body[0].lineno - 1, node.lineno) if body else node.end_lineno or node.lineno
    return range(node.lineno, last + 1)


def _is_unconditional(node: ast.stmt, body: list[ast.stmt]) -> bool:
    inner = (other.body for other in body if isinstance(other, ast.With | ast.Try))
    return node in body or any(_is_unconditional(node, block) for block in inner)


def _definition(file: str, first_line: int) -> ast.FunctionDef | None:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # edited since it was imported
        return None
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            starts = [node.lineno, *(decorator.lineno for decorator in node.decorator_list)]
            if first_line in starts:
                return node
    return None

"""Tells from a function's code whether it looks for NaN or Inf, or replaces them.

That separates a hook that cleans a gradient from one that masks it by position, as a custom ReLU
does. Both turn a NaN into zero, but a NaN at a masked position does no harm.
"""

import dis
import enum
import functools
import inspect
import itertools
import operator
import re
from collections.abc import Iterable, Sequence
from types import CodeType, FunctionType, MethodType, ModuleType

from ..observe.source import Owner, owner_of

_MAX_DEPTH = 3  # of helpers that call helpers


class _Uses(enum.Flag):
    NOTHING = 0
    TEST = enum.auto()
    CLAMP = enum.auto()
    MASK = enum.auto()


_NAMES = {
    _Uses.TEST: re.compile(r"nan_to_num_?|is(nan|inf|finite|posinf|neginf)"),
    _Uses.CLAMP: re.compile(r"(clamp|clip)(_min|_max)?_?"),
    _Uses.MASK: re.compile(r"where|masked_fill_?"),
}


def tests_values(function: object, owner: type | None = None) -> bool:
    """Returns whether it, or a helper that it names, does. `owner` has the methods it may call.

    A clamp counts only in code that has no mask, where nothing else can have removed an Inf.
    """
    uses = _uses(function, owner, _MAX_DEPTH)
    return _Uses.TEST in uses or uses == _Uses.CLAMP


def _uses(function: object, owner: type | None, depth: int) -> _Uses:
    if depth < 0:
        return _Uses.NOTHING
    if isinstance(function, functools.partial):
        return _joined(_uses(it, owner, depth - 1) for it in (function.func, *function.args))
    if isinstance(function, MethodType):
        bound = function.__self__
        owner = bound if isinstance(bound, type) else type(bound)
    if isinstance(function, MethodType | staticmethod | classmethod):
        return _uses(function.__func__, owner, depth)
    if inspect.isbuiltin(function) or inspect.ismethoddescriptor(function):
        return _named([getattr(function, "__name__", "")])
    if not isinstance(function, FunctionType):
        call = inspect.getattr_static(type(function), "__call__", None)
        is_plain = isinstance(call, FunctionType)
        return _uses(call, type(function), depth - 1) if is_plain else _Uses.NOTHING
    code = function.__code__
    if owner_of(code.co_filename) is Owner.PLUMBING:  # A decorator of torch's wraps the script's.
        return _uses(getattr(function, "__wrapped__", None), owner, depth)
    names, own = _read(code)
    if _Uses.TEST in own:
        return own
    return own | _joined(_uses(it, owner, depth - 1) for it in _helpers(function, names, owner))


def _joined(uses: Iterable[_Uses]) -> _Uses:
    return functools.reduce(operator.or_, uses, _Uses.NOTHING)


def _named(names: Sequence[str]) -> _Uses:
    return _joined(use for use, pattern in _NAMES.items() if any(map(pattern.fullmatch, names)))


def _helpers(function: FunctionType, names: frozenset[str], owner: type | None) -> list[object]:
    """Lists the functions that the code names: globals, their attributes, and closure variables."""
    found = [function.__globals__.get(name) for name in names]
    for cell in function.__closure__ or ():
        if cell != type(cell)():  # An empty one raises.
            found.append(cell.cell_contents)
    scopes = [it for it in (*found, owner) if issubclass(type(it), ModuleType | type)]
    found += [inspect.getattr_static(it, name, None) for it in scopes for name in names]
    kinds = (FunctionType, MethodType, staticmethod, classmethod, functools.partial)
    return [it for it in found if type(it) in kinds]


@functools.lru_cache(maxsize=1024)
def _read(code: CodeType) -> tuple[frozenset[str], _Uses]:
    """Returns the names that the code and its nested code use, and what they do."""
    nested = [_read(it) for it in code.co_consts if isinstance(it, CodeType)]
    uses = _named(code.co_names) | _joined(found for _, found in nested)
    if _compares_with_itself(code):
        uses |= _Uses.TEST
    if any(it.opname == "STORE_SUBSCR" for it in dis.get_instructions(code)):
        uses |= _Uses.MASK
    names = frozenset(code.co_names).union(*(names for names, _ in nested))
    return names, uses


def _compares_with_itself(code: CodeType) -> bool:
    """Finds `x != x` and `x == x`. From Python 3.13 on, one instruction may load both."""
    loaded: list[object] = []
    for step, following in itertools.pairwise(dis.get_instructions(code)):
        if "LOAD_FAST" not in step.opname and step.opname != "LOAD_DEREF":
            loaded.clear()
            continue
        loaded += step.argval if isinstance(step.argval, tuple) else [step.argval]
        if following.opname == "COMPARE_OP" and len(loaded) > 1 and loaded[-1] == loaded[-2]:
            return True
    return False

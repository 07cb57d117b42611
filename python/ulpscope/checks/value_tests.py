"""Tells from a function's code whether it looks for NaN or Inf, or replaces them.

That separates a hook that cleans a gradient from one that masks it by position, as a custom ReLU
does. Both turn a NaN into zero, but a NaN at a masked position does no harm.
"""

import dis
import functools
import inspect
import itertools
import re
from types import CodeType, FunctionType, MethodType, ModuleType

from ..observe.source import Owner, owner_of

_TEST = re.compile(r"nan_to_num_?|is(nan|inf|finite|posinf|neginf)|(clamp|clip)(_min|_max)?_?")
_MAX_DEPTH = 3  # of helpers that call helpers


def tests_values(function: object, owner: type | None = None, depth: int = _MAX_DEPTH) -> bool:
    """Returns whether it, or a helper that it names, does. `owner` has the methods it may call."""
    if depth < 0:
        return False
    if isinstance(function, functools.partial):
        return any(tests_values(it, owner, depth - 1) for it in (function.func, *function.args))
    if isinstance(function, MethodType):
        bound = function.__self__
        owner = bound if isinstance(bound, type) else type(bound)
    if isinstance(function, MethodType | staticmethod | classmethod):
        return tests_values(function.__func__, owner, depth)
    if inspect.isbuiltin(function) or inspect.ismethoddescriptor(function):
        return bool(_TEST.fullmatch(getattr(function, "__name__", "")))
    if not isinstance(function, FunctionType):
        call = inspect.getattr_static(type(function), "__call__", None)
        return isinstance(call, FunctionType) and tests_values(call, type(function), depth - 1)
    code = function.__code__
    if owner_of(code.co_filename) is Owner.PLUMBING:  # A decorator of torch's wraps the script's.
        return tests_values(getattr(function, "__wrapped__", None), owner, depth)
    names, has_test = _read(code)
    return has_test or any(
        tests_values(it, owner, depth - 1) for it in _helpers(function, names, owner)
    )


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
def _read(code: CodeType) -> tuple[frozenset[str], bool]:
    """Returns the names that the code and its nested code use, and whether it tests values."""
    nested = [_read(it) for it in code.co_consts if isinstance(it, CodeType)]
    has_test = any(map(_TEST.fullmatch, code.co_names)) or _compares_with_itself(code)
    names = frozenset(code.co_names).union(*(names for names, _ in nested))
    return names, has_test or any(found for _, found in nested)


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

"""Replaces other libraries' functions. All of the probe's patches go through here.

Apart from what the probe does in it, a replacement behaves as the original: it has the same
signature, pickles under the same name, and is the same to TorchScript and torch.compile.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any

Call = Callable[..., Any]

PATCHES: list[tuple[ModuleType | type, str]] = []  # each replaced function's owner and name
_UNDO: list[Callable[[], object]] = []
_is_compiler_on: Callable[[], object] = bool
_outside_compiler: Any = None


def patch(owner: ModuleType | type, name: str, around: Call, *, in_compiler: bool = False) -> None:
    """Replaces a function by `around(original, ...)`.

    While torch compiles or exports, the original is called directly, unless `in_compiler` is set.
    """
    original = getattr(owner, name)
    is_inherited = isinstance(owner, type) and name not in vars(owner)
    is_compiling = getattr(sys.modules.get("torch.compiler"), "is_compiling", bool)

    # Do not copy the original's attributes: torch.compile would use them to bypass the patch.
    @functools.wraps(original, updated=())
    def patched(*args: Any, **kwargs: Any) -> Any:
        if not in_compiler and is_compiling():
            return original(*args, **kwargs)
        if _is_compiler_on():
            return _outside_compiler(around, original, *args, **kwargs)
        return around(original, *args, **kwargs)

    # pickle looks a function up by these names, and wants to find the very same object.
    if isinstance(owner, type):
        patched.__module__, patched.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"
    elif isinstance(original, FunctionType):
        _replace_imported(original, patched)
    else:
        patched.__module__, patched.__qualname__ = owner.__name__, name
    setattr(owner, name, patched)
    _script_as(original, patched)
    PATCHES.append((owner, name))

    def undo() -> None:
        if getattr(owner, name) is not patched:  # The script has wrapped it in turn.
            return
        if is_inherited:
            delattr(owner, name)
            return
        setattr(owner, name, original)
        if not isinstance(owner, type):
            _replace_imported(patched, original)

    on_undo(undo)


def follow_at_graph_breaks(is_on: Callable[[], object], outside: Call) -> None:
    """Makes patches go through `outside` when they are called between two compiled graphs."""
    global _is_compiler_on, _outside_compiler
    _is_compiler_on, _outside_compiler = is_on, outside


def on_undo(undo: Callable[[], object]) -> None:
    """Registers how to remove a hook, for `undo_all`."""
    _UNDO.append(undo)


def undo_all() -> None:
    """Removes every patch and hook, the latest first. A notebook does so between its runs."""
    while _UNDO:
        _UNDO.pop()()
    PATCHES.clear()


@contextlib.contextmanager
def temporarily_replaced(owner: ModuleType | type, name: str, replacement: Call) -> Iterator[None]:
    """Replaces a function inside a `with` block. Unlike `patch`, it only sets the attribute."""
    original = vars(owner).get(name)  # None if a class inherits it
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        if original is None:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


def argument(args: tuple[Any, ...], kwargs: dict[str, Any], index: int, *names: str) -> Any:
    if index < len(args):
        return args[index]
    for name in names:
        if name in kwargs:
            return kwargs[name]
    return None


def _replace_imported(original: Call, patched: Call) -> None:
    """Replaces a function in the module that defines it, and in every one that has imported it."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # `vars` would load a lazily imported module.
            names = ModuleType.__getattribute__(module, "__dict__")
            names.update({key: patched for key, it in names.copy().items() if it is original})


def _script_as(original: Call, patched: Call) -> None:
    """Registers the patch with TorchScript, which knows `torch.save` and others by identity."""
    with contextlib.suppress(KeyError, AttributeError):
        operators = sys.modules["torch.jit._builtins"]
        if operator := operators._find_builtin(original):
            operators._register_builtin(patched, operator)

"""Lists the C objects and functions that are known to have no lasting side effects.

Python code can be inspected before it runs, and C cannot. So these are allowlists, and anything
that they leave out ends a replay.
"""

import collections
import contextvars
import functools
import itertools
import random
import sys
import threading
import types
import weakref
from typing import Any

IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...)})
CONTAINERS = (dict, list, set, collections.deque, bytearray)

# The journal saves the state of these, or they have none but their attributes and items.
_SAVED = (
    *IMMUTABLE,
    *CONTAINERS,
    *(object, type, tuple, frozenset, collections.OrderedDict, collections.defaultdict),
    *(types.SimpleNamespace, types.ModuleType, types.FunctionType, threading.local),
    *(contextvars.ContextVar, random.Random.__base__),
)
_TABLES: list[dict[str, str]] = [{}, collections.OrderedDict()]
# They hold other objects and change nothing themselves.
_HOLDERS = (
    *(types.MethodType, types.MethodWrapperType, types.MappingProxyType, types.CellType),
    *(functools.partial, staticmethod, classmethod, weakref.ProxyType, weakref.CallableProxyType),
    *(type(view) for table in _TABLES for view in (table.keys(), table.values(), table.items())),
)
# A copy of one of these shares no position with the original, unlike a copy of `zip` or `cycle`.
_COPYABLE_ITERATORS = {
    *(type(iter(sequence)) for sequence in ([0], (0,), range(1), "0")),
    *(itertools.count, itertools.repeat),
}
_STATELESS_TYPES = {
    *("NotImplementedType", "slice", "property", "super", "code", "frame", "traceback", "Token"),
    *("getset_descriptor", "member_descriptor", "method_descriptor", "wrapper_descriptor"),
    *("classmethod_descriptor", "_tuplegetter", "GenericAlias", "UnionType", "PyCapsule"),
    "_lru_cache_wrapper",  # The barrier refuses a call that misses the cache.
    # They change only through their methods, and `is_allowed` checks each call.
    *("lock", "RLock", "SimpleQueue", "socket"),
}
_STATELESS_PACKAGES = {
    *("torch", "numpy", "math", "cmath", "re", "_sre", "operator", "_operator", "time", "datetime"),
    *("decimal", "typing", "_typing", "_functools", "_abc", "_weakref", "_warnings", "_json"),
    *("_contextvars", "_collections", "_heapq", "_bisect", "_struct", "_string", "itertools"),
    *("unicodedata", "_statistics", "binascii", "_stat", "ml_dtypes"),
}
_ALLOWED = {
    "sys": {"_getframe", "exc_info", "exception", "intern", "getsizeof", "getrecursionlimit"},
    "posix": {"getpid", "getcwd", "fspath", "stat", "lstat", "cpu_count", "urandom"},
    "nt": {"getpid", "getcwd", "fspath", "stat", "lstat", "cpu_count", "urandom"},
    "_thread": {"get_ident", "allocate_lock", "get_native_id"},
    "_imp": {"acquire_lock", "release_lock"},
    "gc": {"collect", "isenabled"},
}
_REFUSED_BUILTINS = {"print", "open", "input", "breakpoint"}
_REFUSED_METHODS = {"tofile", "dump", "resize"}
# `__exit__` is allowed because `with` has already taken the lock, without a profiling event.
_ALLOWED_METHODS = {"__exit__", "locked", "isatty", "fileno", "qsize", "empty"}

_bases: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()


def native_base(cls: type) -> type:
    """The class nearest to `cls` that is written in C, which is `object` for a plain one."""
    if cls not in _bases:
        _bases[cls] = next(at for at, base in enumerate(cls.__mro__) if _is_native(base))
    return cls.__mro__[_bases[cls]]


def _is_native(cls: type) -> bool:
    descriptors = (types.WrapperDescriptorType, types.MethodDescriptorType)
    return not cls.__flags__ & (1 << 9) or any(  # the flag of a class made at run time
        (isinstance(member, descriptors) and member.__objclass__ is cls)
        or type(member).__name__ in ("instancemethod", "cython_function_or_method")
        for member in list(vars(cls).values())
    )


def is_holder(value: object) -> bool:
    return native_base(type(value)) in _HOLDERS


def is_iterator(value: object) -> bool:
    """Whether it is a C iterator or a generator, which advances without a profiling event."""
    return hasattr(native_base(type(value)), "__next__") and not _is_file(value)


def is_copyable(iterator: object) -> bool:
    # The second is what `iter` gives for an array or any other sequence.
    return type(iterator) in _COPYABLE_ITERATORS or type(iterator).__name__ == "iterator"


def is_known(value: Any) -> bool:
    """Whether code that holds this object can change it only in ways that are seen or saved."""
    base = native_base(type(value))
    if base in _SAVED or base in _HOLDERS or issubclass(base, BaseException | weakref.ref):
        return True
    if _is_file(value):  # a loop over a file reads it without a profiling event
        return bool(getattr(value, "closed", True) or not value.readable())
    if base.__name__ == "cython_function_or_method":
        return _package(value) in _STATELESS_PACKAGES
    if is_iterator(value):
        return False
    is_torchs = base.__name__ == "pybind11_object" and _package(type(value)) == "torch"
    return (
        issubclass(base, tuple | type)
        or base.__name__ in _STATELESS_TYPES
        or _package(base) in _STATELESS_PACKAGES
        or is_torchs
    )


def is_allowed(function: Any) -> bool:
    """Whether every side effect of this built-in function or method can be undone."""
    owner, name = function.__self__, function.__name__
    if owner is None or isinstance(owner, types.ModuleType) or is_kernel(function):
        package = _package(function)
        if package == "builtins":
            return name not in _REFUSED_BUILTINS
        allowed = package in _STATELESS_PACKAGES or name in _ALLOWED.get(package, ())
        # torch's own operators belong to no module.
        return allowed or is_kernel(function) or (owner is None and not package)
    if name in _ALLOWED_METHODS or isinstance(owner, type) or is_iterator(owner):
        return True
    base = native_base(type(owner))
    if _is_file(owner) or base.__name__ in ("lock", "RLock", "SimpleQueue", "socket"):
        return False
    return is_known(owner) and not (_package(base) == "numpy" and name in _REFUSED_METHODS)


def is_kernel(function: Any) -> bool:
    """Whether the function is from a pybind11 extension, as fused kernels are.

    It is assumed to write only to tensors, which the sandbox then saves.
    """
    holder = type(function.__self__).__name__
    return holder == "PyCapsule" or holder.startswith("pybind11_detail_function_record")


def is_array(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and issubclass(type(value), numpy.ndarray)


def bit_generator_of(value: Any) -> Any:
    """Returns the object that holds a numpy generator's state, or None for any other value."""
    module = sys.modules.get("numpy.random")
    if module is None or not issubclass(
        type(value), module.Generator | module.RandomState | module.BitGenerator
    ):
        return None
    return getattr(value, "bit_generator", value)


def _is_file(value: object) -> bool:
    return native_base(type(value)).__module__ == "_io"


def _package(value: object) -> str:
    return str(getattr(value, "__module__", None) or "").partition(".")[0]


def attributes_of(owner: object) -> dict[str, Any]:
    """Returns an object's `__dict__`, without running the user's `__getattribute__`."""
    try:
        table = native_base(type(owner)).__getattribute__(owner, "__dict__")  # type: ignore[call-arg,arg-type]
    except AttributeError:
        return {}
    return table if type(table) is dict else {}

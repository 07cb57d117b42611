"""Finds the objects that a function can reach, by following the names that its code uses."""

import contextvars
import copy
import functools
import gc
import itertools
import random
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any, Protocol

from . import native
from .bytecode import Access, access_of
from .journal import Journal, items_of, slot_value

_CACHED_FUNCTION = type(functools.cache(bool))
_MAX_ITEMS = 1_000_000  # of one container
_LONG = 64  # a longer container is walked once for each function, and not on every call


class Host(Protocol):
    """Handles the objects that need the framework to save them, such as tensors."""

    def is_trusted(self, namespace: ModuleType | type) -> bool:
        """Whether this module or class is the framework's, whose own state needs no saving."""

    def claims(self, value: object) -> bool:
        """Called with every other object. Returns True if it needs no following or saving."""

    def keeps_state(self, value: object) -> bool:
        """Whether the framework's own code, which is not inspected, may change this object."""

    def generator_saved(self, generator: object) -> None:
        """Called once a Python or numpy random generator is saved, and so may be changed."""


class Reach:
    """Saves reachable objects in `journal`, and calls `refuse` for those that cannot be saved."""

    def __init__(self, journal: Journal, host: Host, refuse: Callable[[str], None]) -> None:
        self._journal = journal
        self._host = host
        self._refuse = refuse
        self._closures: set[CodeType] = set()
        self.cached_code: set[CodeType | None] = set()  # of the functions behind `lru_cache`
        self.shared: set[int] = set()  # the ids of the objects that other threads can reach

    def enter(self, frame: FrameType) -> None:
        """Saves what a function can reach, just before its first instruction."""
        code, names = frame.f_code, frame.f_globals
        access = access_of(code)
        if access.writes_closure and code not in self._closures:
            self._save_closures(code)
        self._journal.save_keys(names, access.globals_written)
        if "globals" in access.globals_read:
            self._save_attributes(names, access)
        # `.0` is the iterator that a comprehension has just been given.
        variables = dict(frame.f_locals)
        if code.co_name == "__init__" and code.co_argcount:
            self._note_if_new(variables.get(code.co_varnames[0]))
        self.returned(variables.pop(".0", None), access)
        found = [self._attribute(names, name) for name in access.globals_read & names.keys()]
        modules = (sys.modules.get(name) for name in _imported(access, names))
        self.follow(variables.values(), access, are_operands=True)
        self.follow([*found, *modules], access)

    def returned(self, value: object, access: Access) -> None:
        """Follows a returned value. An iterator in it is new, or it would have been refused."""
        values, waiting = [], [value]
        while waiting:
            if not native.is_iterator(value := waiting.pop()):
                values.append(value)
            elif not hasattr(value, "send"):  # a generator's code is inspected when it runs
                parts = gc.get_referents(value)
                if type(value) in (zip, map):  # They keep their iterators in a tuple.
                    parts = [
                        it for part in parts for it in (part if type(part) is tuple else [part])
                    ]
                waiting += parts
        self.follow(values, access, are_operands=True)

    def follow(
        self, roots: Iterable[object], access: Access, *, are_operands: bool = False
    ) -> None:
        """Saves all that `roots` lead to. Computed attribute names apply only to operands."""
        waiting = [root for root in roots if type(root) not in native.IMMUTABLE]
        if not waiting:
            return
        operands = set(map(id, waiting)) if are_operands and access.reads_any_attribute else ()
        seen: dict[int, object] = {}
        while waiting:
            value = waiting.pop()
            if type(value) not in native.IMMUTABLE and id(value) not in seen:
                seen[id(value)] = value
                waiting += self._visit(value, access, id(value) in operands)

    def _note_if_new(self, owner: object) -> None:
        if not native.attributes_of(owner):
            entry = self._journal.entry(owner)
            entry.is_new |= entry.first_attributes is None and not entry.saved

    def _visit(self, value: Any, access: Access, reads_all: bool) -> Iterable[object]:
        """Saves one object, and returns the objects that it leads to."""
        cls = type(value)
        if issubclass(cls, ModuleType | type):
            return self._namespace(value, access)
        if cls is BuiltinFunctionType:
            return () if isinstance(value.__self__, ModuleType) else (value.__self__,)
        if self._host.claims(value):
            return ()
        if not native.is_known(value):
            self._refuse(f"uses a {cls.__name__} object, whose state cannot be put back")
            return ()
        found = list(self._contents(value, access))
        if cls is not native.native_base(cls):
            found.append(cls)
            found += self._slots(value, access)
        if cls.__dictoffset__ or native.native_base(cls).__name__ == "_local":
            found += self._attributes(value, access, reads_all)
        return found

    def _contents(self, value: Any, access: Access) -> Iterable[object]:
        """Saves an object's items or internal state, and returns the objects in them."""
        cls, journal = type(value), self._journal
        if issubclass(cls, (*native.CONTAINERS, tuple, frozenset)):
            return self._items(value, access)
        if native.is_holder(value):
            return gc.get_referents(value)
        if issubclass(cls, weakref.ref):
            return (weakref.ref.__call__(value),)
        if cls is contextvars.ContextVar:  # the replay has a context of its own
            return (value.get(None),)
        if native.is_array(value):
            if self._may_restore(value, access.writes_items):
                journal.save_array(value)
        elif issubclass(cls, random.Random) and not issubclass(cls, random.SystemRandom):
            journal.save(value, "state", random.Random.getstate, _put_random)
            self._host.generator_saved(value)
        elif (bits := native.bit_generator_of(value)) is not None:
            journal.save(bits, "state", _numpy_state, _put_numpy_state)
            self._host.generator_saved(value)
        return ()

    def _items(self, container: Any, access: Access) -> Iterable[object]:
        size = native.native_base(type(container)).__len__(container)  # type: ignore[attr-defined]
        if size > _MAX_ITEMS:
            self._refuse(f"uses a {type(container).__name__} that is too long to copy")
            return ()
        if size > _LONG and self._was_walked(container, access):
            return ()
        is_mutable = issubclass(type(container), native.CONTAINERS)
        if is_mutable and self._may_restore(container, access.writes_items):
            self._journal.save_items(container)
        return items_of(container)

    def _may_restore(self, target: object, is_written: bool) -> bool:
        """Whether to save an object. Refuses a write to one that another thread uses.

        That thread would see the replay's writes, and restoring would undo its own.
        """
        if id(target) in self.shared and is_written:
            self._refuse(f"writes to a {type(target).__name__} that another thread uses")
        return id(target) not in self.shared or is_written

    def _attributes(self, owner: object, access: Access, reads_all: bool) -> list[object]:
        table = native.attributes_of(owner)
        entry = self._journal.entry(owner)
        if entry.first_attributes is None:
            entry.first_attributes = frozenset(map(id, table.values()))
        if id(owner) in self.shared and not access.attributes_written.isdisjoint(table):
            self._may_restore(owner, is_written=True)
        if not entry.is_new:
            self._save_attributes(table, access)
            if id(owner) not in self.shared and self._host.keeps_state(owner):
                containers = (it for it in table.values() if type(it) in (list, dict, set))
                for part in (table, *containers):
                    self._journal.save_items(part)
        if type(owner) is _CACHED_FUNCTION:
            self.cached_code.add(getattr(table.get("__wrapped__"), "__code__", None))
        first, names = entry.first_attributes, table.keys()
        return [
            self._attribute(table, name)
            for name in (list(names) if reads_all else access.names & names)
            # An iterator that was stored during the replay was also made during it.
            if id(table[name]) in first or not native.is_iterator(table[name])
        ]

    def _save_attributes(self, table: dict[str, Any], access: Access) -> None:
        if access.writes_any_attribute:
            self._journal.save_items(table)
        else:
            self._journal.save_keys(table, access.attributes_written)

    def _attribute(self, table: dict[str, Any], name: str) -> object:
        """Returns what an attribute leads to. An iterator cannot be rewound, so it is copied."""
        value = table[name]
        if not native.is_copyable(value) or id(value) in self.shared:
            return value
        entry = self._journal.entry(table)
        if id(value) not in entry.walked_for:
            try:
                substitute = copy.copy(value)
            except TypeError:  # Python 3.14 no longer copies those of itertools
                return value
            self._journal.save_keys(table, [name])
            table[name] = substitute
            entry.walked_for.add(id(substitute))
        return gc.get_referents(value)

    def _slots(self, owner: object, access: Access) -> Iterator[object]:
        for cls in type(owner).__mro__:
            members = vars(cls) if "__slots__" in vars(cls) else {}
            for name, slot in members.items():
                if isinstance(slot, MemberDescriptorType):
                    if not self._journal.entry(owner).is_new:
                        self._journal.save_slot(owner, slot)
                    if name in access.names or access.reads_any_attribute:
                        yield slot_value(owner, slot)

    def _namespace(self, owner: Any, access: Access) -> list[object]:
        if self._host.is_trusted(owner) or self._was_walked(owner, access):
            return []
        table = native.attributes_of(owner) if isinstance(owner, ModuleType) else vars(owner)
        names = access.names & table.keys()
        written = access.attributes_written | (
            access.names if access.writes_any_attribute else set()
        )
        if isinstance(owner, ModuleType):
            self._journal.save_keys(table, written)
            return [self._attribute(table, name) for name in names]
        if native.native_base(owner) is owner:
            return []
        self._journal.save_class_attributes(owner, written)
        return [*(table[name] for name in names), *owner.__bases__]

    def _was_walked(self, value: object, access: Access) -> bool:
        walked = self._journal.entry(value).walked_for
        return access in walked or bool(walked.add(access))  # type: ignore[func-returns-value]

    def _save_closures(self, code: CodeType) -> None:
        """Saves the cells of all functions with this code, since a frame does not name its own."""
        self._closures.add(code)
        functions = [it for it in gc.get_referrers(code) if type(it) is FunctionType]
        if not functions:  # `gc.freeze` hides them
            self._refuse(f"sets a variable of the function around {code.co_name}")
        for cell in itertools.chain.from_iterable(it.__closure__ or () for it in functions):
            self._journal.save_slot(cell, vars(type(cell))["cell_contents"])  # It works as a slot.


def _imported(access: Access, names: dict[str, Any]) -> Iterator[str]:
    """The modules that an `import` inside the function may mean, relative ones included."""
    parts = str(names.get("__package__") or "").split(".")
    for name in access.imports:
        yield from (name, name.partition(".")[0])
        yield from (".".join(filter(None, [*parts[:n], name])) for n in range(1, len(parts) + 1))


def _put_random(generator: random.Random, state: Any) -> bool:
    is_changed = bool(random.Random.getstate(generator) != state)
    random.Random.setstate(generator, state)
    return is_changed


def _numpy_state(bits: Any) -> Any:
    return bits.get_state(legacy=False) if hasattr(bits, "get_state") else bits.state


def _put_numpy_state(bits: Any, state: Any) -> bool:
    is_changed = repr(_numpy_state(bits)) != repr(state)
    if hasattr(bits, "set_state"):
        bits.set_state(state)
    else:
        bits.state = state
    return is_changed

"""Saves Python objects before a replay may change them, and puts them back afterwards."""

import collections
import contextlib
import operator
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import MemberDescriptorType
from typing import Any

from ..core.patching import Call
from .native import native_base

_ABSENT = object()
_MAX_COPIED_BYTES = 4 << 20  # of one array

# Called with an object and its saved state. Returns whether it had anything to undo.
Restorer = Callable[[Any, Any], object]
_Accessors = tuple[Call, Call, Call]  # They get, set and delete one member of an object.


@dataclass
class Entry:
    """The saved state of one object. Only `target` may refer to the object: see `prune`."""

    target: Any
    saved: dict[object, tuple[Restorer, Any]] = field(default_factory=dict)  # by the part saved
    walked_for: set[object] = field(default_factory=set)
    # The ids of its attributes when it was first met. Any others were set during the replay.
    first_attributes: frozenset[int] | None = None
    is_new: bool = False  # the replay built it, so there is nothing to put back


class Journal:
    """Saves each part of an object once, when first asked, and later restores it in place."""

    def __init__(self) -> None:
        self._entries: dict[int, Entry] = {}
        self.has_undone = False  # whether the replay changed anything

    def entry(self, target: object) -> Entry:
        if id(target) not in self._entries:
            self._entries[id(target)] = Entry(target)
        return self._entries[id(target)]

    def save(self, target: Any, part: object, read: Callable[[Any], Any], put: Restorer) -> None:
        """Saves `read(target)` for `put` to restore, unless that part is already saved."""
        saved = self.entry(target).saved
        if part not in saved:
            saved[part] = (put, read(target))

    def save_items(self, container: Any) -> None:
        self.save(container, "items", items_of, _put_items)

    def save_keys(self, table: dict[str, Any], keys: Iterable[str]) -> None:
        """Saves only these keys of a dict, since another thread may be setting others."""
        for key in keys:
            self._save_member(table, key, _KEYS)

    def save_class_attributes(self, cls: type, names: Iterable[str]) -> None:
        for name in names:
            self._save_member(cls, name, _CLASS_ATTRIBUTES)

    def save_slot(self, owner: object, slot: MemberDescriptorType) -> None:
        self._save_member(owner, slot, _SLOTS)

    def _save_member(self, target: object, key: object, accessors: _Accessors) -> None:
        self.save(target, (key,), lambda it: (accessors, key, accessors[0](it, key)), _put_member)

    def save_array(self, array: Any) -> None:
        """Saves an array. A large one is made read-only instead, so a write ends the replay."""
        if not array.flags.writeable:
            return
        if array.nbytes <= _MAX_COPIED_BYTES:
            self.save(array, "values", lambda it: it.copy(), _put_in_array)
        else:
            lock = operator.methodcaller("setflags", write=False)
            self.save(array, "values", lock, lambda it, _: it.setflags(write=True))

    def prune(self) -> None:
        """Drops objects that only the journal refers to, so that their tensors can be freed."""
        baseline = _references(Entry(object()))
        for key in list(self._entries):
            if _references(self._entries[key]) <= baseline:
                del self._entries[key]

    def undo(self) -> None:
        """Restores everything, latest first, so that the older of two overlapping saves wins."""
        self.prune()
        with contextlib.ExitStack() as restorers:  # one that raises must not stop the others
            for entry in self._entries.values():
                for put, state in entry.saved.values():
                    restorers.callback(self._put, put, entry.target, state)
        self._entries.clear()

    def _put(self, put: Restorer, target: object, state: object) -> None:
        self.has_undone |= bool(put(target, state))


def _references(entry: Entry) -> int:
    return sys.getrefcount(entry.target)


def items_of(container: Any) -> list[Any]:
    """Lists the items, or a dict's keys and values in turn, without calling subclass methods."""
    base: Any = native_base(type(container))
    if issubclass(base, dict):
        return [part for pair in list(base.items(container)) for part in pair]
    return list(base.__iter__(container))


def _put_items(container: Any, items: list[Any]) -> bool:
    now = items_of(container)
    if len(now) == len(items) and all(map(operator.is_, now, items)):
        return False
    base: Any = native_base(type(container))
    if issubclass(base, dict):
        _put_pairs(base, container, dict(zip(items[::2], items[1::2], strict=True)))
    else:
        base.clear(container)
        (base.update if base is set else base.extend)(container, items)
    return True


def _put_pairs(base: Any, table: Any, pairs: Mapping[Any, Any]) -> None:
    """Restores a dict. Clears it only if its order changed, since it may be a module's globals."""
    for key in [key for key in base.keys(table) if key not in pairs]:
        base.__delitem__(table, key)
    if not all(map(operator.is_, base.keys(table), pairs)):
        base.clear(table)
    for key, value in pairs.items():
        (base if base is collections.OrderedDict else dict).__setitem__(table, key, value)


def _put_member(target: object, saved: tuple[_Accessors, object, object]) -> bool:
    (get, put, delete), key, value = saved
    if get(target, key) is value:
        return False
    if value is _ABSENT:
        delete(target, key)
    else:
        put(target, key, value)
    return True


def slot_value(owner: object, slot: MemberDescriptorType) -> object:
    try:
        return slot.__get__(owner)
    except (AttributeError, ValueError):  # an empty slot, or an empty cell
        return _ABSENT


_KEYS = (lambda it, key: it.get(key, _ABSENT), operator.setitem, operator.delitem)
_CLASS_ATTRIBUTES = (lambda it, key: vars(it).get(key, _ABSENT), type.__setattr__, type.__delattr__)
_SLOTS = (slot_value, lambda it, key, to: key.__set__(it, to), lambda it, key: key.__delete__(it))


def _put_in_array(array: Any, values: Any) -> bool:
    if array.tobytes() == values.tobytes():
        return False
    array[...] = values
    return True

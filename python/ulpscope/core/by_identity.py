"""A map from objects, by identity, that does not keep them alive."""

import weakref
from typing import Generic, TypeVar

T = TypeVar("T")


class ByIdentity(Generic[T]):
    """For use on every step. A lookup in torch's `WeakIdKeyDictionary` takes six Python calls."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[object], T]] = {}

    def get(self, key: object) -> T | None:
        entry = self._entries.get(id(key))
        return entry[1] if entry else None

    def set(self, key: object, value: T) -> T:
        entries, number = self._entries, id(key)
        entries[number] = weakref.ref(key, lambda _: entries.pop(number, None)), value
        return value

    def clear(self) -> None:
        self._entries.clear()

"""Finds the objects that the script's other threads can reach, and would see a replay change."""

import gc
import sys
import threading
import traceback
from collections.abc import Callable, Iterable
from types import CodeType, FunctionType
from typing import Any

from . import native
from .bytecode import access_of
from .journal import items_of

_MAX_OBJECTS = 100_000
_MAX_ITEMS = 64  # of one container


def shared_objects(is_users: Callable[[CodeType], bool]) -> set[int]:
    """Returns the ids of the objects that the user's code on other threads can reach."""
    stacks = sys._current_frames()
    del stacks[threading.get_ident()]
    running = [frame for top in stacks.values() for frame, _ in traceback.walk_stack(top)]
    frames = [frame for frame in running if is_users(frame.f_code)]
    found: set[int] = set()
    waiting: list[tuple[object, CodeType]] = []
    seen: set[tuple[int, CodeType]] = set()

    def start(code: CodeType, names: dict[str, Any], variables: Iterable[object]) -> None:
        used = (names[name] for name in access_of(code).globals_read & names.keys())
        waiting.extend((value, code) for value in (*used, *variables))

    for frame in frames:
        is_function = frame.f_locals is not frame.f_globals
        start(frame.f_code, frame.f_globals, list(frame.f_locals.values()) if is_function else ())
    while waiting and len(seen) < _MAX_OBJECTS:
        value, code = waiting.pop()
        if type(value) in native.IMMUTABLE or (id(value), code) in seen:
            continue
        seen.add((id(value), code))
        found.add(id(value))
        if type(value) is FunctionType:
            if is_users(value.__code__):
                start(value.__code__, value.__globals__, value.__closure__ or ())
        elif native.is_holder(value):
            parts = gc.get_referents(value)
            # A method's `self` is read with the names of that method.
            own = next((it.__code__ for it in parts if type(it) is FunctionType), code)
            waiting += [(part, own) for part in parts]
        elif issubclass(type(value), (*native.CONTAINERS, tuple)):
            waiting += [(item, code) for item in items_of(value)[:_MAX_ITEMS]]
        elif type(value).__dictoffset__ and not isinstance(value, type):
            table, names = native.attributes_of(value), access_of(code).names
            waiting += [(table[name], code) for name in names & table.keys()]
            methods = (vars(cls).get(name) for cls in type(value).__mro__ for name in names)
            for method in methods:
                if type(method) is FunctionType and is_users(method.__code__):
                    start(method.__code__, method.__globals__, [value])
    return found

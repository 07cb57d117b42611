"""What a function's own instructions can read and write."""

import dis
import functools
from dataclasses import dataclass
from types import CodeType

_BY_NAME = {"getattr", "setattr", "delattr"}
_READS_ANY = {"vars", "__dict__", "globals", "attrgetter", "methodcaller", "__getattribute__"}
_WRITES_ANY = {"setattr", "delattr", "__setattr__", "__delattr__", "vars", "__dict__", "globals"}
_ATTRIBUTE_STORES = {"STORE_ATTR", "DELETE_ATTR"}
_GLOBAL_STORES = {"STORE_GLOBAL", "DELETE_GLOBAL"}
_CELL_STORES = {"STORE_DEREF", "DELETE_DEREF"}
_ITEM_STORES = {"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"}
_MUTATORS = {
    *("add", "append", "appendleft", "clear", "discard", "extend", "extendleft", "heappop"),
    *("heappush", "insert", "pop", "popitem", "popleft", "remove", "setdefault", "update"),
}


@dataclass(frozen=True, eq=False)
class Access:
    names: frozenset[str] = frozenset()  # of attributes and globals, and strings that may be one
    globals_read: frozenset[str] = frozenset()
    globals_written: frozenset[str] = frozenset()
    attributes_written: frozenset[str] = frozenset()
    imports: frozenset[str] = frozenset()
    reads_any_attribute: bool = False  # by a name that it computes
    writes_any_attribute: bool = False
    writes_closure: bool = False
    # Whether it looks like code that changes a container. Nothing relies on a False for safety,
    # except where another thread holds the container too.
    writes_items: bool = False


@functools.lru_cache(maxsize=4096)
def access_of(code: CodeType) -> Access:
    """Returns what the code can access. Nested functions are inspected when they are called."""
    steps = list(dis.get_instructions(code))

    def named_by(opnames: set[str]) -> frozenset[str]:
        return frozenset(step.argval for step in steps if step.opname in opnames)

    used = set(code.co_names)
    constants = [c for it in code.co_consts for c in (it if isinstance(it, tuple) else (it,))]
    computes_name = any(
        step.opname == "LOAD_GLOBAL" and step.argval in _BY_NAME and not _is_named(steps[at + 1 :])
        for at, step in enumerate(steps)
    )
    return Access(
        names=frozenset(used | {c for c in constants if isinstance(c, str) and c.isidentifier()}),
        globals_read=named_by({"LOAD_GLOBAL", "LOAD_NAME"}),
        globals_written=named_by(_GLOBAL_STORES),
        attributes_written=named_by(_ATTRIBUTE_STORES),
        imports=named_by({"IMPORT_NAME"}),
        reads_any_attribute=computes_name or not used.isdisjoint(_READS_ANY),
        writes_any_attribute=not used.isdisjoint(_WRITES_ANY),
        writes_closure=not named_by(_CELL_STORES).isdisjoint(code.co_freevars),
        writes_items=not used.isdisjoint(_MUTATORS) or any(map(_changes_its_operand, steps)),
    )


def _is_named(arguments: list[dis.Instruction]) -> bool:
    """Whether a `getattr`, `setattr` or `delattr` call has a constant as the attribute's name."""
    rest = (step for step in arguments[1:] if step.opname not in ("LOAD_ATTR", "EXTENDED_ARG"))
    name, following = next(rest, None), next(rest, None)
    if name is None or following is None or name.opname != "LOAD_CONST":
        return False
    # In `"layer" + suffix` and in an f-string, the constant is only the start of the name.
    after = next(rest, following)
    return not any(step.opname.startswith(("BINARY", "FORMAT")) for step in (following, after))


def _changes_its_operand(step: dis.Instruction) -> bool:
    is_in_place = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
    return is_in_place or step.opname.startswith("INPLACE_") or step.opname in _ITEM_STORES

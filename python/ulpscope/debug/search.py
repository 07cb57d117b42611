"""Finds a minimal set of layers whose promotion makes a step finite."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

Cures = Callable[[list[T]], bool]


def smallest_cure(
    top: T, suspects: list[T], children: Callable[[T], list[T]], cures: Cures[T]
) -> list[T] | None:
    """Returns a minimal set of layers for which `cures` is true, or None if even `top` fails.

    The first of `suspects` is tried alone, and then all of them. After that the search starts at
    `top`, and replaces each layer by those of its children that are enough.
    """
    if suspects and cures(suspects[:1]):
        return suspects[:1]
    if suspects[1:] and cures(suspects):
        return _needed([], suspects, cures, is_known_to_fail=True)
    if not cures([top]):
        return None
    settled: list[T] = []
    waiting = [top]
    while waiting:
        layer = waiting.pop(0)
        others, inner = settled + waiting, children(layer)
        if inner and cures(others + inner):
            waiting = _needed(others, inner, cures) + waiting
        else:
            settled.append(layer)
    # Narrowing one layer can make another needless.
    return _needed([], settled, cures, is_known_to_fail=True)


def _needed(
    given: list[T], candidates: Sequence[T], cures: Cures[T], *, is_known_to_fail: bool = False
) -> list[T]:
    """Returns the candidates needed beside `given`, in about 2k log(n/k) trials (QuickXplain)."""
    if given and not is_known_to_fail and cures(given):
        return []
    if len(candidates) == 1:
        return list(candidates)
    first, second = (list(candidates[: len(candidates) // 2]), candidates[len(candidates) // 2 :])
    of_second = _needed(given + first, second, cures)
    return _needed(given + of_second, first, cures, is_known_to_fail=not of_second) + of_second

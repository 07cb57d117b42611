"""Reads autograd nodes without making a deep graph overflow the stack when it is freed.

torch frees a graph in a loop. But in torch 2.13 a node that Python has once seen is freed by a
nested C call, and a chain of about 45,000 such nodes is a segmentation fault. CPython limits the
nesting of its own containers' deallocation. So a node gets a container with its edges, through
which the nodes before it are then freed. It keeps nothing alive that the edges do not.
"""

import itertools
from typing import Any

_EDGES, _IS_COVERED = "ulpscope.edges", "ulpscope.is_covered"
_MAX_NESTED = 2048  # nodes, of about 250 bytes of stack each
_noted = itertools.count(1)


def edges_of(node: Any) -> tuple[tuple[Any, int], ...]:
    """Returns `next_functions`. Any walk of unbounded length must use this."""
    edges: tuple[tuple[Any, int], ...] = node.next_functions
    node.metadata[_EDGES] = edges
    return edges


def note_node(node: Any) -> None:
    """Counts a node that the probe reads outside a walk, and now and then covers all before it."""
    if node is None or next(_noted) % _MAX_NESTED:
        return
    waiting = [node]
    while waiting:
        if (node := waiting.pop()) is not None and _IS_COVERED not in node.metadata:
            node.metadata[_IS_COVERED] = True
            waiting += [earlier for earlier, _ in edges_of(node)]

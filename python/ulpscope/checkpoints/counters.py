"""Reads the step number from a checkpoint whose save the probe did not see."""

import os
import re
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from ..core import frameworks
from ..core.frameworks import Framework

# A script's own counter may be the last step's number, the next one's, or a count of batches.
_KEYS = (
    *("global_step", "global_steps", "step", "steps", "next_step", "steps_done"),
    *("iteration", "iter_num", "num_updates"),
)
_IN_NAME = re.compile(
    r"(?:(?<![a-z])(?:steps?|iter(?:ation)?)[-_=]?|^(?:checkpoint|ckpt)[-_])(\d{1,12})(?![a-z\d])",
    re.IGNORECASE,
)
_MAX_DEPTH = 4
_MAX_LISTED = 16
_MAX_VALUES = 1 << 18


def parts_of(content: object, depth: int = _MAX_DEPTH) -> Iterator[Mapping[Any, Any]]:
    """Yields the mapping and its nested ones, outermost first, without entering optimizer state.

    The file may be a data set, or refer to itself. So each comes once, and their size is bounded.
    """
    seen: dict[int, object] = {}
    waiting, room = deque([(content, 1)]), _MAX_VALUES
    while waiting and room > 0:
        part, level = waiting.popleft()
        if not isinstance(part, Mapping) or id(part) in seen or len(part) > _MAX_VALUES:
            continue
        seen[id(part)], room = part, room - len(part)
        yield part
        for value in part.values() if level < depth and "param_groups" not in part else ():
            # A trainer with several optimizers may keep them in a list.
            listed = value[:_MAX_LISTED] if isinstance(value, list) else ()
            states = (it for it in listed if isinstance(it, Mapping) and "param_groups" in it)
            waiting.extend((it, level + 1) for it in (value, *states))


def stated_step(content: object, path: str | None) -> tuple[int | None, bool]:
    """Returns the checkpoint's step counter, and whether it is known to count as the probe does."""
    parts = list(parts_of(content, depth=2))
    exact = _count(frameworks.ask(Framework.saved_step, parts, path))
    counts = (_count(part.get(key)) for part in parts for key in _KEYS)
    first = (count for count in counts if count is not None)
    return (next(first, None), False) if exact is None else (exact, True)


def step_in_name(path: str) -> int | None:
    folder, name = os.path.split(path)
    found = _IN_NAME.search(name) or _IN_NAME.search(os.path.basename(folder))
    return int(found[1]) if found else None


def updates_in(optimizer_state: Mapping[str, Any]) -> int | None:
    """Returns the optimizer's own step count, which omits skipped steps. SGD keeps none."""
    states = optimizer_state.get("state", {}).values()
    holders = [*states, *optimizer_state.get("param_groups", ())]
    counts = [_count(holder.get("step")) for holder in holders if isinstance(holder, Mapping)]
    return max((count for count in counts if count is not None), default=None)


def reconcile(stated: int, updates: int, *, may_have_skipped: bool) -> int:
    """Returns the script's counter if skipped steps explain its lead, or else `updates`."""
    # A scaler skips up to 16 steps on its way down, and few after that.
    is_plausible = may_have_skipped and updates < stated <= updates + 16 + updates // 10
    return stated if is_plausible else updates


def _count(value: object) -> int | None:
    if isinstance(value, Tensor):
        # A count kept in bfloat16 sticks at 256.
        is_count = value.numel() == 1 and value.element_size() >= 4 and not value.is_meta
        value = value.item() if is_count else None
    if isinstance(value, str) and value.isdecimal() and len(value) < 16:
        return int(value)  # the metadata of a safetensors file
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value < 2**53:
        return int(value) if value == int(value) else None
    return None

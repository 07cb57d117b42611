"""Calls the ranks back to a step whose bad gradient only some of them have seen.

The others have made the update, and are blocked in the next step's first collective. None can
reach the next update before this rank has, so that is where they meet.
"""

from .groups import PeerGroup

_KEY = "revisit"


class Revisits:
    def __init__(self, group: PeerGroup) -> None:
        self._group = group
        self._heard = group.store.get(_KEY)  # A value that is there already is a dead job's.
        self._tick: int | None = None

    def ask(self) -> None:
        """Requests a meeting at the next update, and waits until the ranks have heard of it."""
        group = self._group
        self._tick = tick = group.ticks.now + 1
        group.store.put(_KEY, tick)
        group.forget_misses()  # The ranks that went on have just missed several barriers.
        group.wait_at(f"{_KEY}-heard-{tick}")

    def poll(self) -> None:
        if (tick := self._group.store.get(_KEY)) != self._heard and tick is not None:
            self._heard = self._tick = tick
            self._group.arrive(f"{_KEY}-heard-{tick}")

    def take_due(self) -> bool:
        """Whether a meeting is due at this update. It says so once."""
        if self._tick != self._group.ticks.now or self._group.ticks.is_private:
            return False
        self._tick = None
        return True

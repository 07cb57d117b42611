"""Holds every rank before the same update, so that a healthy step can be replayed together."""

import contextlib
import time
from collections.abc import Callable, Iterator

from ..step.meetings import Meeting
from .groups import WorldGroup
from .joint_replays import JointReplays

_ARRIVAL_SECONDS = 10.0  # The ranks have only just left the same backward pass.
_ARRIVAL_SHARE, _MEETING_SHARE = 1 / 8, 1 / 2  # of the job's shortest collective timeout
_INVITATION = "invitation"


class RankMeetings:
    def __init__(
        self, group: WorldGroup, joint: JointReplays, invited: Callable[[int, int], None]
    ) -> None:
        """`invited` is given a step and the rank that wants it profiled, on any thread."""
        self._group = group
        self._joint = joint
        self._invited = invited
        self._invitation = group.store.get(_INVITATION)

    @contextlib.contextmanager
    def held(self, purpose: str, unless: Callable[[], object] = bool) -> Iterator[Meeting]:
        group, name = self._group, f"{purpose}-{self._joint.version}"
        meeting = Meeting()
        try:
            meeting.has_all = self._meet(f"{name}-begins", self._arrival_deadline(), unless)
            if meeting.has_all:  # So none is waiting in a collective.
                self._joint.running_at = now = time.monotonic()
                meeting.deadline = now + group.timeout() * _MEETING_SHARE
            yield meeting
        finally:
            if group.rank == 0 and meeting.note is not None:
                group.store.put(f"{purpose}-note", [name, meeting.note])
            # A rank that has given up arrives too, or one that came late would wait for it.
            group.arrive(f"{name}-ends")
            has_ended = meeting.has_all and self._meet(f"{name}-ends", meeting.deadline)
            written = group.store.get(f"{purpose}-note") if has_ended else None
            meeting.note = written[1] if written and written[0] == name else None

    def invite(self, step: int) -> bool:
        self._group.store.put(_INVITATION, [step, self._group.rank])
        self.poll()
        return self._meet(f"{_INVITATION}-{step}", self._arrival_deadline())

    def poll(self) -> None:
        invitation = self._group.store.get(_INVITATION)
        if invitation and invitation != self._invitation:
            self._invitation = invitation
            self._invited(*invitation)
            self._group.arrive(f"{_INVITATION}-{invitation[0]}")

    def _arrival_deadline(self) -> float:
        seconds = _ARRIVAL_SECONDS + 2 * self._group.poll_seconds
        return time.monotonic() + min(seconds, self._group.timeout() * _ARRIVAL_SHARE)

    def _meet(self, barrier: str, deadline: float, unless: Callable[[], object] = bool) -> bool:
        """Unlike a group's own barrier, it outlasts a rank's long work between two replays."""
        group, started = self._group, time.monotonic()
        if group.watched() < group.size:
            return False
        group.arrive(barrier)
        while group.store.arrivals(barrier) < group.size:
            if unless() or time.monotonic() > deadline:
                return False
            if group.meanwhile():
                started = time.monotonic()
            pause = max((time.monotonic() - started) / 8, group.poll_seconds / 500)
            time.sleep(min(pause, group.poll_seconds / 4))
        return True

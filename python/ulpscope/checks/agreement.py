"""Decides which rank reports a fault that a model's own collectives have carried between ranks."""

from typing import Protocol

import torch

from ..core.findings import Finding
from ..core.frames import Stack
from ..replay.provenance import Blame
from ..replay.search import Search

Claim = tuple[int, int]  # The lowest wins.


class Peers(Protocol):
    """The other ranks, to which a collective carries a NaN, or from which one has come."""

    allows_joint_replays: bool
    began_elsewhere: bool  # This rank's loss is finite and another's is not, so a search is idle.

    @property
    def splits_model(self) -> bool: ...

    @property
    def splits_gradients(self) -> bool: ...

    def collective_timeout(self) -> float: ...

    def has_origin(self) -> bool: ...

    def has_bad_loss(self) -> bool: ...

    def step_failed(self, *, is_routine: bool, loss_finite: bool | None) -> None: ...

    def step_abandoned(self, *, loss_finite: bool) -> None: ...

    def has_another_abandoned(self) -> bool: ...

    def ask_to_revisit(self) -> bool: ...

    def take_revisit(self) -> bool: ...

    def step_revisited(self) -> bool: ...

    def revisit_ends(self) -> None: ...

    def await_partners(self) -> bool: ...

    def elect(self, claim: Claim | None) -> bool | None: ...

    def remote_finding(self, own: Finding, stack: Stack, *, is_local: bool) -> Finding | None: ...

    def diagnosed(
        self, finding: Finding | None, *, ruined: bool, is_last: bool = False
    ) -> None: ...


def agreed_origin(
    found: Blame | None, search: Search, peers: Peers | None, *, is_skipped: bool = False
) -> tuple[Blame | None, bool]:
    """Returns this rank's origin, and whether a partner has a better one instead.

    Best is an origin to which a rank's own failure leads, and of those the earliest. A rank may
    also have sent a NaN that never came back to it, as an expert does for another rank's tokens.
    Last comes an origin that may only be where another rank's NaN arrived.
    """
    if peers is None or not peers.await_partners():
        return found, False
    own, strength = found, 0
    if not (own and is_own(own)) or own.may_be_received:
        own, strength = _origin_of_sent(search, is_skipped), 1
    if own is None and is_own(found):
        own, strength = found, 2
    has_won = peers.elect((strength, own.operation.moment) if own and own.operation else None)
    if has_won is None:
        return found, False
    return (own, False) if has_won else (None, True)


def is_own(found: Blame | None) -> bool:
    return bool(found and found.operation and found.operation.unseen != "collective")


def _origin_of_sent(search: Search, is_skipped: bool) -> Blame | None:
    for value in [value for call in search.trace.calls for value in call.sent]:
        found = search.origin_of(value)
        if found and found.operation and is_own(found) and not found.deliberate:
            is_padding = found.operation.unseen and not found.operation.operands
            may_be_routine = is_skipped and found.value.reading.dtype == torch.float16
            if not (is_padding or may_be_routine):
                return found
    return None

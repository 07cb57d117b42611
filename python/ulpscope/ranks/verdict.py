"""Decides which replica is the outlier. Each decides for itself, so that only one reports."""

from dataclasses import dataclass

from ..observe.fingerprint import Fingerprint, Narrow, common_rounding, difference, relative_gap
from .exchange import Fingerprints
from .groups import Member


@dataclass(frozen=True)
class Mismatch:
    peer: Fingerprints
    names: list[str]  # weights first, in the model's order
    compared: int
    rounded: Narrow | None
    gap: float  # the relative difference of the first tensor, estimated from its samples
    lacks_state: bool = False


def mismatch(own: Fingerprints, peer: Fingerprints) -> Mismatch | None:
    weights, weights_compared = _differing(own.weights, peer.weights)
    states, states_compared = _differing(own.state or {}, peer.state or {})
    differing, compared = weights or states, weights_compared + states_compared
    if differing:
        kinds = [difference(*pair) or "other" for pair in differing.values()]
        gap = relative_gap(*next(iter(differing.values())))
        return Mismatch(peer, [*weights, *states], compared, common_rounding(kinds), gap)
    # A part of the state may be missing by design, where the optimizer is sharded.
    if own.state == {} and peer.state and (own.has_recovered or peer.has_recovered):
        return Mismatch(peer, list(peer.state), compared, None, 0.0, lacks_state=True)
    return None


def is_outlier(peer: Fingerprints, own: Fingerprints) -> bool:
    """Returns whether the peer sees a mismatch from its side, such as state that it lacks."""
    return mismatch(peer, own) is not None


def own_mismatch(
    own: Fingerprints, peers: list[Fingerprints], order: list[Member]
) -> Mismatch | None:
    """Returns how this replica differs, if it is the one that should report the mismatch."""
    found = [m for peer in peers if (m := mismatch(own, peer))]
    if decisive := next((m for m in found if m.rounded or m.lacks_state), None):
        return decisive
    # Those that are rounded copies of this one say so themselves.
    found = [m for m in found if not ((theirs := mismatch(m.peer, own)) and theirs.rounded)]
    if not found or len(found) < len(peers):
        return None
    if len(found) > 1:
        if not mismatch(found[0].peer, found[1].peer):
            return found[0]  # outvoted
        # All replicas differ from each other, and one report is enough.
        return found[0] if own.has_recovered or order[1:2] == [own.owner] else None
    peer = found[0].peer
    if own.has_recovered != peer.has_recovered:
        return found[0] if own.has_recovered else None
    is_earlier = own.owner in order and peer.owner in order[order.index(own.owner) :]
    return None if is_earlier else found[0]


def _differing(
    own: dict[str, Fingerprint], other: dict[str, Fingerprint]
) -> tuple[dict[str, tuple[Fingerprint, Fingerprint]], int]:
    """Returns the pairs that differ, by name, and how many were compared."""
    pairs = {name: (value, other[name]) for name, value in own.items() if name in other}
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}, len(pairs)

"""Decides which replica is the outlier. Each decides for itself, so that only one reports."""

from dataclasses import dataclass

from ..observe.fingerprint import Narrow, compare, relative_gap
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
    own_state, peer_state = own.state or {}, peer.state or {}
    weights, weights_compared, weights_rounded = compare(own.weights, peer.weights)
    states, states_compared, states_rounded = compare(own_state, peer_state)
    compared = weights_compared + states_compared
    if weights:
        gap = relative_gap(own.weights[weights[0]], peer.weights[weights[0]])
        return Mismatch(peer, [*weights, *states], compared, weights_rounded, gap)
    if states:
        gap = relative_gap(own_state[states[0]], peer_state[states[0]])
        return Mismatch(peer, states, compared, states_rounded, gap)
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

"""Which replica is the odd one out, and how. Each comes to its own verdict, so one reports."""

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
    gap: float  # of the first, as far as the samples show
    lacks_state: bool = False


def mismatch(own: Fingerprints, peer: Fingerprints) -> Mismatch | None:
    pairs = _pairs(own.weights, peer.weights)
    states = _pairs(own.state or {}, peer.state or {})
    differing = _differing(pairs) or _differing(states)
    compared = len(pairs) + len(states)
    if differing:
        kinds = [difference(*pair) or "other" for pair in differing.values()]
        names = [*_differing(pairs), *_differing(states)]
        gap = relative_gap(*next(iter(differing.values())))
        return Mismatch(peer, names, compared, common_rounding(kinds), gap)
    # A part of the state may be missing by design, where the optimizer is sharded.
    if own.state == {} and peer.state and (own.has_recovered or peer.has_recovered):
        return Mismatch(peer, list(peer.state), compared, None, 0.0, lacks_state=True)
    return None


def is_odd(peer: Fingerprints, own: Fingerprints) -> bool:
    """Whether the peer finds a difference from its side, which may be a state that it lacks."""
    return mismatch(peer, own) is not None


def own_mismatch(
    own: Fingerprints, peers: list[Fingerprints], order: list[Member]
) -> Mismatch | None:
    """How this replica differs, if it is the one to say so."""
    found = [m for peer in peers if (m := mismatch(own, peer))]
    if telling := next((m for m in found if m.rounded or m.lacks_state), None):
        return telling
    # Those that are rounded copies of this one say so themselves.
    found = [m for m in found if not ((theirs := mismatch(m.peer, own)) and theirs.rounded)]
    if not found or len(found) < len(peers):
        return None
    if len(found) > 1:
        if not mismatch(found[0].peer, found[1].peer):
            return found[0]  # outvoted
        # Every replica has gone its own way, and one report is enough.
        return found[0] if own.has_recovered or order[1:2] == [own.owner] else None
    peer = found[0].peer
    if own.has_recovered != peer.has_recovered:
        return found[0] if own.has_recovered else None
    is_earlier = own.owner in order and peer.owner in order[order.index(own.owner) :]
    return None if is_earlier else found[0]


def _pairs(
    own: dict[str, Fingerprint], other: dict[str, Fingerprint]
) -> dict[str, tuple[Fingerprint, Fingerprint]]:
    return {name: (value, other[name]) for name, value in own.items() if name in other}


def _differing(
    pairs: dict[str, tuple[Fingerprint, Fingerprint]],
) -> dict[str, tuple[Fingerprint, Fingerprint]]:
    return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}

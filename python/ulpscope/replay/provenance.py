"""Which operation made which value, and the walk from a failure back to its cause.

The first non-finite value of a step is often harmless: a mask, or something that a `where`
discards. So the walk starts at the value that failed, and follows only non-finite operands.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Generic, Literal, TypeVar

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ..core.frames import Frame, Stack
from ..core.torch_internals import has_storage, without_function_modes
from ..observe.measure import Reading, contents_of, nearest_zero, unseen, values_of
from ..observe.shards import local_shard

T = TypeVar("T")

# Operations that blow up at zero, or whose derivative does, and the argument that has to be zero.
POLES = {"div": 1} | dict.fromkeys(
    ["reciprocal", "sqrt", "rsqrt", "pow", "log", "log2", "log10"], 0
)

# In `Blame.used_by`: a division of two non-finite values, as in a handwritten softmax.
NORMALISING = "normalising div"

# Their derivatives blow up too, and not just where the input is zero.
_STEEP = {"acos", "asin", "acosh", "atanh", "logit", "log1p", "std", "atan2", "xlogy"}

# Operations that can make an infinity finite, and how to find the argument that would hold it.
ABSORBERS: dict[str, Callable[[Sequence[object]], object]] = {
    **dict.fromkeys(["rsqrt", "reciprocal", "nan_to_num", "clamp"], lambda args: args[0]),
    "div": lambda args: args[1] if len(args) > 1 else None,
    "pow": lambda args: args[0] if _is_exponent_below(0, args) else None,
}


@dataclass(eq=False)
class Value:
    reading: Reading
    made_by: Operation | None = None
    # Returns the same tensor as another trace saw it, or else a bad input of the untraced code that
    # made it. Calling it may run a replay.
    same_as: Callable[[], Value | None] | None = None
    # For a value that was there before the trace began.
    # One that is "unfollowed" was computed during the step, by code that the trace could not see.
    role: Literal["input", "output", "gradient", "parameter", "buffer", "unfollowed"] | None = None
    label: Frame | None = None
    kept: Tensor | None = None  # a small tensor that was made of no traced one, for a what-if
    earlier: Sequence[Value] = ()  # what the same trace read in this memory before, latest first
    # No traced operation made it, and it was read after a collective that the trace missed.
    follows_collective: bool = False


@dataclass(eq=False)
class Operation:
    name: str
    stack: Stack
    operands: list[Value] = field(default_factory=list)
    # It was handed float("inf") or the like, as `masked_fill` is.
    has_infinite_literal: bool = False
    # For one of POLES: the smallest magnitude in the operand that must not be zero.
    nearest_zero: Reading | None = None
    # In backward: the autograd node that this is part of.
    node: str | None = None
    is_in_backward: bool = False  # also true in a backward that records a graph
    # For one of POLES: the epsilon that should have kept that operand from zero.
    flushed_eps: FlushedGuard | None = None
    # Set if the probe cannot see inside the operation.
    unseen: Literal["kernel", "collective", "compiled"] | None = None
    # In a live trace: other ranks' values may have come in, as in an operation on a DTensor.
    may_communicate: bool = False
    # In a replay, the number of collectives before it. It orders operations across ranks.
    moment: int = 1 << 30

    @staticmethod
    def of(name: str, stack: Stack, arguments: tuple[object, ...]) -> Operation:
        literal = any(isinstance(a, float) and not math.isfinite(a) for a in arguments)
        return Operation(name, stack, has_infinite_literal=literal)

    @property
    def hits_zero(self) -> bool:
        return self.nearest_zero is not None and self.nearest_zero.numbers[:1] == [0]

    @property
    def is_singular(self) -> bool:
        return self.name in _STEEP or self.hits_zero


@dataclass(frozen=True)
class FlushedGuard:
    eps: float
    stack: Stack


@dataclass(frozen=True)
class Blame:
    """The origin of a NaN or an infinity: `operation` made `value`, or was the first to use it."""

    value: Value
    operation: Operation | None
    deliberate: bool = False  # an intended infinity, such as a mask
    used_by: tuple[str, ...] = ()  # the first few operations between the origin and the failure
    mask: Blame | None = None  # where the mask began, if the operation was given one

    @property
    def came_from_outside(self) -> bool:
        return self.value.made_by is None

    @property
    def is_unseen_write(self) -> bool:
        """Whether the tensor did not hold it when last read, and no traced operation wrote it."""
        return bool(self.value.earlier) and self.value.role is None

    @property
    def has_no_writer(self) -> bool:
        """Whether nothing is known of what wrote the value, as for a tensor from `empty`."""
        maker = self.value.made_by
        return not maker.operands and maker.unseen == "kernel" if maker else self.is_unseen_write

    @property
    def may_be_received(self) -> bool:
        """Whether the value may be another rank's, though its maker is no known collective."""
        if self.mask:  # A -inf from another rank looks like one.
            return self.mask.may_be_a_copy
        maker = self.value.made_by
        is_inside_maker = maker is not None and maker.may_communicate and not maker.hits_zero
        return is_inside_maker or self.has_no_writer or self.follows_collective

    @property
    def follows_collective(self) -> bool:
        return (self.mask or self).value.follows_collective

    @property
    def may_be_a_copy(self) -> bool:
        maker = self.value.made_by
        return self.may_be_received or bool(maker and maker.unseen == "collective")


def blame(failure: Value) -> Blame:
    """Walks back from a non-finite value to its origin."""
    blames: dict[Value, Blame] = {}
    waiting = [failure]
    while waiting:  # not recursive, since a NaN passes through thousands of operations
        value = waiting[-1]
        causes = _causes(value)
        if unknown := [cause for cause in causes if cause not in blames]:
            waiting += unknown
        else:
            blames[waiting.pop()] = _blame_of(value, [(cause, blames[cause]) for cause in causes])
    found = blames[failure]
    if found.deliberate and failure.made_by:  # a mask that nothing should have let through
        return Blame(failure, failure.made_by, deliberate=True, mask=found.mask)
    return found


def _causes(value: Value) -> list[Value]:
    candidates = value.made_by.operands if value.made_by else value.earlier
    causes = [cause for cause in candidates if not cause.reading.is_finite]
    if not value.made_by and value.role != "gradient":  # A gradient is the sum of those before.
        causes = [cause for cause in causes if _accounts_for(cause.reading, value.reading)][:1]
    if causes:
        return causes
    same = value.same_as and value.same_as()
    return [same] if same and not same.reading.is_finite else []


def _accounts_for(earlier: Reading, now: Reading) -> bool:
    """Whether memory can hold what it does with no write since. A mask does not explain a NaN."""
    return earlier.has_nan or (not now.has_nan and (earlier.is_harmful or now.looks_like_mask))


def _doubts(cause: tuple[Value, Blame]) -> tuple[bool, ...]:
    """Orders causes, the best first.

    -inf is the likeliest to be harmless. What unseen code wrote may be a copy of another cause,
    and a NaN from outside may mark missing data.
    """
    value, found = cause
    return value.reading.looks_like_mask, found.may_be_a_copy, found.came_from_outside


def _blame_of(value: Value, causes: list[tuple[Value, Blame]]) -> Blame:
    operation = value.made_by
    if real := [(cause, found) for cause, found in causes if not found.deliberate]:
        _, found = min(real, key=_doubts)
        is_onward = found.operation and operation and len(found.used_by) < 3
        onward = (operation.name,) if is_onward and operation else ()
        if onward == ("div",) and len(real) > 1:
            onward = (NORMALISING,)
        used_by = found.used_by + onward
        return Blame(found.value, found.operation or operation, used_by=used_by, mask=found.mask)
    if operation is None:
        if causes:
            return causes[0][1]
        return Blame(value, None, deliberate=value.reading.looks_like_mask)
    is_mask = bool(causes) or operation.has_infinite_literal
    is_mask |= operation.unseen is not None and value.reading.looks_like_mask
    masks = (found.mask or found for _, found in causes)
    mask = max(masks, key=lambda it: it.may_be_a_copy, default=None)
    return Blame(value, operation, deliberate=is_mask and not value.reading.has_nan, mask=mask)


def absorbed_by(name: str, args: Sequence[object]) -> object:
    return ABSORBERS[name](args) if name in ABSORBERS else None


def read_pole(name: str, args: Sequence[object]) -> Reading | None:
    """Reads the smallest magnitude in the operand that must not be zero, for one of POLES."""
    operand = args[POLES[name]] if POLES.get(name, len(args)) < len(args) else None
    if name == "pow" and isinstance(args[-1], int | float) and not _is_exponent_below(1, args):
        return None
    with unseen():
        if isinstance(operand, int | float):
            operand = torch.tensor(float(operand), dtype=torch.float64, device="cpu")
        values = values_of(contents_of(operand)) if isinstance(operand, Tensor) else None
        return None if values is None else Reading(nearest_zero(values))


def _is_exponent_below(bound: float, args: Sequence[object]) -> bool:
    return len(args) > 1 and isinstance(args[1], int | float) and args[1] < bound


class ByStorage(Generic[T]):
    """A map keyed by a tensor's storage, so that views and in-place results share an entry."""

    def __init__(self) -> None:
        # The weak reference lets the data be freed, but keeps the key from being reused.
        self._entries: dict[int, tuple[StorageWeakRef, T]] = {}

    def __setitem__(self, tensor: Tensor, entry: T) -> None:
        if (storage := storage_of(tensor)) is not None:
            self._entries[storage._cdata] = (StorageWeakRef(storage), entry)

    def get(self, tensor: Tensor) -> T | None:
        storage = storage_of(tensor) if self._entries else None
        found = None if storage is None else self._entries.get(storage._cdata)
        return found[1] if found else None

    def forget_freed(self) -> None:
        """Drops the entries of freed storages.

        On the host each keeps a small block beside the freed data, which stops malloc reusing that.
        """
        self._entries = {key: it for key, it in self._entries.items() if not it[0].expired()}


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """Returns a tensor's storage, if any. For a subclass, that of the plain tensor inside it."""
    with without_function_modes():
        if type(tensor) is not Tensor:
            tensor = local_shard(contents_of(tensor))
        return tensor.untyped_storage() if has_storage(tensor) else None


def fills_storage(tensor: Tensor) -> bool:
    """Whether every byte of its storage is the tensor's, so that a reading holds for any view."""
    with without_function_modes():
        if type(tensor) is not Tensor:
            tensor = local_shard(contents_of(tensor))
        if not has_storage(tensor) or tensor.is_nested:
            return True
        is_same_size = tensor.nbytes == tensor.untyped_storage().nbytes()
        return is_same_size and (tensor.is_contiguous() or 0 not in tensor.stride())


def is_freed(tensor: Tensor) -> bool:
    """Whether its memory has been taken away, as that of a sharded weight is between uses."""
    storage = storage_of(tensor)
    return storage is not None and not storage.nbytes() and local_shard(tensor).numel() > 0


def shares_memory(tensor: Tensor, others: list[Tensor]) -> bool:
    own = storage_of(tensor)
    storages = (storage_of(other) for other in others)
    return own is not None and any(s is not None and s._cdata == own._cdata for s in storages)

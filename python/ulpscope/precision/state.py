"""Checks that 16-bit tensors which outlive a step change as they would in float32.

Beside each elementwise operation on such a tensor, it repeats the operation on a small sample, in
float32. That sample is the tensor's shadow. At the end of the step, the change of the tensor is
compared with the change of its shadow. It makes no difference who wrote the tensor, or how.

A second shadow starts from slightly different values. It tells a sum or a slow average, in which
lost updates add up, from a fast average or a copy, which soon forgets them.
"""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..observe.measure import dtype_name
from ..observe.operations import CASTS
from . import calls
from .calls import Call, is_plain, tensors_of
from .execute import widen
from .places import Places
from .profile import Json
from .tape import Place, is_narrow, sample, substitute

_SAMPLE = 128
_SHIFT = 2.0**-6  # of the second shadow's start
_LEAST_KEPT, _LONG_MEMORY = 0.25, 0.995
_MAX_ORIGINS = 16  # a value that comes from more is an activation, as a rule
_MIN_AMONG_OTHERS = 16  # values, for the shifts of other tensors to average out
_MAX_WHOLE = 1 << 17  # values, of an operation that cannot be repeated on a sample
_ELEMENTWISE = frozenset(
    {
        *("add", "sub", "rsub", "mul", "div", "neg", "lerp", "addcmul", "addcdiv", "sqrt", "rsqrt"),
        *("pow", "square", "abs", "sign", "reciprocal", "maximum", "minimum", "clamp", "clamp_min"),
        *("clamp_max", "clone", "copy", "fused_adam", "fused_adamw", "fused_sgd", "fused_adagrad"),
        *CASTS,
    }
)
_SCATTERS = frozenset({"index_add", "scatter_add", "scatter_reduce", "index_put", "batch_norm"})


@dataclass(eq=False)
class _Origin:
    """A 16-bit tensor as the step found it."""

    storage: weakref.ref[Any]
    start: Tensor
    shift: Tensor


@dataclass(eq=False)
class _Shadow:
    exact: Tensor
    shifted: Tensor
    origins: frozenset[_Origin]  # those that it was computed from
    own: _Origin | None = None  # its own earlier contents
    place: Place | None = None  # of the last operation that wrote it
    op: str = ""
    actual: Tensor | None = None


@dataclass
class Change:
    """How one lasting tensor changed in a step, against how it would have in float32."""

    name: str | None
    role: str
    place: Place
    op: str
    dtype: str
    size: int
    values: int  # of the sample, that would have changed
    kept: float  # the part of float32's change that it has, along that change
    # The share of its values that moved, although in float32 they end where they began.
    drifted: float
    memory: float  # the part of a difference in its old values that is still in its new ones
    is_carried: bool = False  # another tensor holds what it lost, as in Kahan summation
    owner: Any = field(default=None, repr=False)

    @property
    def is_lost(self) -> bool:
        """Whether most of its change was lost, in a way that adds up over steps."""
        return self.kept <= _LEAST_KEPT and not self.is_carried and self.memory >= _LONG_MEMORY

    def to_json(self) -> Json:
        return {
            "name": self.name,
            "role": self.role,
            "file": self.place.line.file,
            "line": self.place.line.line,
            "dtype": self.dtype,
            "kept": round(self.kept, 3),
            "drifted": round(self.drifted, 3) or None,
            "carried": self.is_carried or None,
        }


# Given a storage and an offset in it: a name, a role, and whatever else the caller wants back.
Namer = Callable[[Any, int], tuple[str, str, Any] | None]
_Key = tuple[int, int, bool]


def _key(tensor: Tensor) -> _Key:
    return int(tensor.storage_offset()), tensor.numel(), tensor.is_contiguous()


def _is_dense(tensor: Tensor) -> bool:
    layouts = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    return any(tensor.is_contiguous(memory_format=layout) for layout in layouts)


class Shadows:
    def __init__(self, places: Places, limit: int = 1024) -> None:
        """`limit` is the most tensors to follow."""
        self._limit = limit
        self._places = places
        self._shadows: weakref.WeakKeyDictionary[Any, dict[_Key, _Shadow]] = (
            weakref.WeakKeyDictionary()
        )
        self._fresh: weakref.WeakSet[Any] = weakref.WeakSet()  # storages made during the step
        self._generator = torch.Generator().manual_seed(0)

    def before(self, call: Call) -> Callable[[Any], None] | None:
        return calls.for_each_part(call, self._before)

    def changes(self, name_of: Namer) -> list[Change]:
        """Those of the tensors that are still alive and were computed from their earlier selves."""
        alive = [
            (storage, key, shadow, shadow.actual.float() - shadow.exact)
            for storage, shadows in list(self._shadows.items())
            for key, shadow in shadows.items()
            if shadow.actual is not None
        ]
        gaps = defaultdict(list)
        for _, _, shadow, gap in alive:
            for source in shadow.origins:
                gaps[source].append(gap)
        changes = []
        for storage, key, shadow, gap in alive:
            if not (origin := _predecessor(shadow)):
                continue
            name, role, owner = name_of(storage, key[0]) or (None, "tensor", None)
            if role != "gradient" and (change := _change(shadow, origin, name, role, key[1])):
                change.is_carried = any(_offsets(gap, it) for it in gaps[origin] if it is not gap)
                change.owner = owner
                changes.append(change)
        return sorted(changes, key=lambda it: (it.kept - it.drifted, -it.values))

    def _before(self, call: Call) -> Callable[[Any], None] | None:
        tensors = tensors_of((call.args, call.kwargs))
        if not all(map(is_plain, tensors)):
            return None
        written = [] if call.target is None else [call.target]
        if call.name.startswith("fused_") or calls.writes_lists(call):
            written = tensors
        elif call.name == "batch_norm":
            written = [it for it in call.args[1:3] if isinstance(it, Tensor)]
        has_graph = torch.is_grad_enabled() and any(it.requires_grad for it in tensors)
        is_repeatable = calls.is_torchs_own(call.function) and any(map(self._matters, tensors))
        exact = None
        if is_repeatable and call.name in _ELEMENTWISE and not has_graph:
            exact = self._on_samples(call, tensors, written)
        elif is_repeatable and call.name in _SCATTERS and any(map(self._matters, written)):
            exact = self._on_copies(call, tensors, written)
        return functools.partial(self._after, call, tensors, written, exact)

    def _matters(self, tensor: Tensor) -> bool:
        """Whether it has a shadow, or is a 16-bit tensor from before the step."""
        storage = tensor.untyped_storage()
        if _key(tensor) in self._shadows.get(storage, ()):
            return True
        is_lasting = is_narrow(tensor.dtype) and storage not in self._fresh
        return is_lasting and _is_dense(tensor) and len(self._shadows) < self._limit

    def _shadow(self, tensor: Tensor) -> _Shadow:
        if not (_is_dense(tensor) and self._matters(tensor)):
            values = widen(sample(tensor, _SAMPLE))
            return _Shadow(values, values, frozenset())
        storage = tensor.untyped_storage()
        shadows = self._shadows.setdefault(storage, {})
        if _key(tensor) not in shadows:
            start = sample(tensor, _SAMPLE).float()
            # Random signs keep the shifts of different tensors apart.
            signs = torch.randint(2, start.shape, generator=self._generator, device="cpu") * 2 - 1
            origin = _Origin(weakref.ref(storage), start, start * _SHIFT * signs.to(start.device))
            shadow = _Shadow(start, start + origin.shift, frozenset([origin]), origin)
            shadows[_key(tensor)] = shadow
        return shadows[_key(tensor)]

    def _on_samples(
        self, call: Call, tensors: list[Tensor], written: list[Tensor]
    ) -> list[_Shadow] | None:
        """The shadows of what it writes, or else of its result."""
        if call.name in CASTS:
            if not self._matters(tensors[0]):
                return None
            source = self._shadow(tensors[0])
            return [_Shadow(source.exact, source.shifted, source.origins)]
        if any(tensor.dtype == torch.float64 or tensor.is_complex() for tensor in tensors):
            return None
        if len({tensor.shape for tensor in tensors if tensor.numel() != 1}) > 1:
            return None
        shadows = [self._shadow(tensor) for tensor in tensors]
        sources = shadows[1:] if call.name == "copy" else shadows
        origins = frozenset(origin for shadow in sources for origin in shadow.origins)
        if len(origins) > _MAX_ORIGINS:
            return None

        def repeated(samples: list[Tensor]) -> list[Tensor]:
            pairs = zip(samples, tensors, strict=True)
            operands = [it.clone().reshape(() if whole.dim() == 0 else -1) for it, whole in pairs]
            result = _repeat(call, operands)
            made = [operands[_index(tensors, it)] for it in written] or tensors_of(result)
            return [it.reshape(-1) for it in made]

        both = repeated([it.exact for it in shadows]), repeated([it.shifted for it in shadows])
        return [_Shadow(exact, shifted, origins) for exact, shifted in zip(*both, strict=True)]

    def _on_copies(
        self, call: Call, tensors: list[Tensor], written: list[Tensor]
    ) -> list[_Shadow] | None:
        """It starts from the actual values, so it cannot follow another write in the same step."""
        shadows = [self._shadow(it) for it in written]
        if any(it.place for it in shadows) or sum(it.numel() for it in tensors) > _MAX_WHOLE:
            return None

        def repeated(factor: float) -> list[Tensor]:
            operands = [widen(it.detach()).clone() for it in tensors]
            targets = [operands[_index(tensors, it)].mul_(factor) for it in written]
            _repeat(call, operands)
            return [sample(it, _SAMPLE) for it in targets]

        made = []
        for old, exact, shifted in zip(shadows, repeated(1), repeated(1 + _SHIFT), strict=True):
            if old.own:
                old.own.shift = old.own.start * _SHIFT
            made.append(_Shadow(exact, shifted, old.origins))
        return made

    def _after(
        self,
        call: Call,
        tensors: list[Tensor],
        written: list[Tensor],
        exact: list[_Shadow] | None,
        result: Any,
    ) -> None:
        results = [it for it in tensors_of(result) if is_plain(it)]
        storages = [tensor.untyped_storage() for tensor in tensors]
        fresh = [it for it in results if not any(it.untyped_storage() is s for s in storages)]
        self._fresh.update(it.untyped_storage() for it in fresh if is_narrow(it.dtype))
        for position, tensor in enumerate(written or fresh):
            storage = tensor.untyped_storage()
            shadow = exact[position] if exact and position < len(exact) else None
            if shadow is None or not (_is_dense(tensor) and tensor.is_floating_point()):
                if written:  # by something that cannot be followed, so it is no longer judged
                    self._shadows.pop(storage, None)
                    self._fresh.add(storage)
                continue
            shadows = self._shadows.setdefault(storage, {})
            old = shadows.get(_key(tensor))
            shadow.place, shadow.op = self._places.here(), call.name
            if old:
                shadow.own = old.own
            device = tensor.device
            shadow.exact, shadow.shifted = shadow.exact.to(device), shadow.shifted.to(device)
            shadow.actual = sample(tensor, _SAMPLE)
            if shadow.actual.shape == shadow.exact.shape:
                shadows[_key(tensor)] = shadow


def _index(tensors: list[Tensor], tensor: Tensor) -> int:
    return next(index for index, it in enumerate(tensors) if it is tensor)


def _repeat(call: Call, operands: list[Tensor]) -> Any:
    args, kwargs = substitute(calls.template_of((call.args, call.kwargs), []), operands, wide=True)
    with torch.no_grad():
        return call.function(*args, **kwargs)


def _predecessor(shadow: _Shadow) -> _Origin | None:
    """Its own earlier contents or, after `state = f(state)`, the one tensor that it replaced."""
    if shadow.actual is None or not is_narrow(shadow.actual.dtype):
        return None
    if shadow.own:
        return shadow.own if shadow.own in shadow.origins else None
    gone = [it for it in shadow.origins if it.storage() is None]
    return gone[0] if len(gone) == 1 and gone[0].start.shape == shadow.exact.shape else None


def _change(
    shadow: _Shadow, origin: _Origin, name: str | None, role: str, size: int
) -> Change | None:
    assert shadow.actual is not None and shadow.place
    start = origin.start.to(shadow.exact.device).double()
    wanted, got = shadow.exact.double() - start, shadow.actual.double() - start
    finite = wanted.isfinite() & got.isfinite()
    start, wanted, got = start[finite], wanted[finite], got[finite]
    # Float32 rounds too, so a smaller change than this is none.
    least = start.abs().clamp(min=float(start.abs().mean())) * 2.0**-21
    due = wanted.abs() > least
    values = int(due.sum())
    drifted = float(((got != 0) & ~due).double().mean()) if not values else 0.0
    if not (values or drifted > 0):
        return None
    # Each value counts by its own change, so that a few large ones do not hide the rest.
    kept = float((got[due] / wanted[due]).mean()) if values else 1.0
    memory = _memory(shadow, origin)
    dtype = dtype_name(shadow.actual.dtype)
    return Change(name, role, shadow.place, shadow.op, dtype, size, values, kept, drifted, memory)


def _memory(shadow: _Shadow, origin: _Origin) -> float:
    """Regresses the shift at the end on that at the start. It is 0 where that cannot be told."""
    shift = origin.shift.to(shadow.exact.device).double()
    left = (shadow.shifted - shadow.exact).double()
    if not shift.any() or (len(shadow.origins) > 1 and len(shift) < _MIN_AMONG_OTHERS):
        return 0.0
    return float((left * shift).nansum() / shift.square().nansum())


def _offsets(gap: Tensor, other: Tensor) -> bool:
    """Whether one tensor's gap from its shadow is the other's, with either sign."""
    if gap.shape != other.shape or gap.device != other.device:
        return False
    length = float(gap.norm())
    return min(float((gap + other).norm()), float((gap - other).norm())) < length / 2

"""Fingerprints: a few bytes that show whether two tensors are equal, and if not, how they differ.

They are computed where the tensor lives, from this rank's shard, and come to the host together.
"""

import functools
import itertools
import math
import struct
from collections.abc import Mapping
from typing import Literal, TypeVar

import torch
from torch import Tensor

from .measure import pieces_of, unseen, values_of
from .temporaries import widened
from .vitals import fetch

K = TypeVar("K")

# In hex: a hash of every value's float32 bits, and then a few of the values themselves.
Fingerprint = str
Narrow = Literal["bfloat16", "float16"]
Difference = Narrow | Literal["other"]

_SAMPLES = 8
_WIDTH = 1021  # odd, or the sign flips of a whole row would cancel
_CHUNK = _WIDTH << 14  # values; bounds the temporaries
_FACTORS = 1 << 15
_MASK = (1 << 64) - 1
# How many of float32's 23 fraction bits each lacks, and its smallest step.
_NARROW: dict[Narrow, tuple[int, float]] = {"bfloat16": (16, 2.0**-133), "float16": (13, 2.0**-24)}


def fingerprints(tensors: Mapping[K, Tensor]) -> dict[K, Fingerprint]:
    """Fingerprints tensors with one transfer per device. Those with no local values are omitted."""
    with unseen(), torch.no_grad():
        dense = ((key, values_of(it)) for key, it in tensors.items() if not it.is_sparse)
        measured = {key: _measure(it.reshape(-1)) for key, it in dense if it is not None}
    numbers, prints = iter(fetch(*itertools.chain(*measured.values()))), {}
    for key, hashes, words in zip(measured, numbers, numbers, strict=True):
        total = sum(int(it) * (2 * index + 1) for index, it in enumerate(hashes)) & _MASK
        prints[key] = struct.pack(f">Q{len(words)}i", total, *words).hex()
    return prints


def _measure(flat: Tensor) -> tuple[list[Tensor], list[Tensor]]:
    """Returns the hash of each chunk, and the bits of the samples."""
    parts = (flat,) if len(flat) <= _CHUNK else flat.split(_CHUNK)
    stride = len(flat) // _SAMPLES | 1
    # A view would keep alive the flat copy of every channels-last weight.
    samples = flat[::stride][:_SAMPLES].to(torch.float32, copy=True)
    return [_hash(part) for part in parts], [samples.view(torch.int32)]


def _hash(values: Tensor) -> Tensor:
    """Hashes the bits. Integer sums wrap and commute, so device and thread count do not matter."""
    if values.dtype == torch.float64:  # equals the float32 hash if float32 holds every value
        return _hash(values.float()) + 3 * _hash((values - values.float()).float())
    while len(values) > _FACTORS:
        values = _folded(values).view(torch.float32)
    return (_words(values) * _factors(values.device)[: len(values)]).sum()


def _folded(values: Tensor) -> Tensor:
    """Returns the sums of rows and columns. A change must leave both as they were to go unseen."""
    full = len(values) // _WIDTH * _WIDTH
    grid = values[:full].view(-1, _WIDTH)
    is_copied = values.is_cpu and values.dtype is not torch.float32
    rows, columns = [], None
    for words in map(_words, pieces_of(grid) if is_copied else [grid]):
        rows.append(words.sum(1, dtype=torch.int32))
        part = words.sum(0, dtype=torch.int32)
        columns = part if columns is None else columns.add_(part)
    assert columns is not None
    return torch.cat([*rows, columns, _words(values[full:])])


def _words(values: Tensor) -> Tensor:
    return widened(values).view(torch.int32)


@functools.cache
def _factors(device: torch.device) -> Tensor:
    """Returns odd pseudo-random factors, without touching the trainer's random generator."""
    mixed = torch.arange(1, _FACTORS + 1, device="cpu") * 0x2545F4914F6CDD1D
    mixed = (mixed ^ (mixed >> 29)) * 0x5851F42D4C957F2D
    return ((mixed ^ (mixed >> 32)) | 1).to(device)


def samples_of(fingerprint: Fingerprint) -> tuple[float, ...]:
    data = bytes.fromhex(fingerprint)[8:]
    return struct.unpack(f">{len(data) // 4}f", data)


def fits(fingerprint: Fingerprint, dtype: Narrow) -> bool:
    """Returns whether all values fit the dtype. If so, their low bits and the hash's are zero."""
    words = [fingerprint[:16], *(fingerprint[i : i + 8] for i in range(16, len(fingerprint), 8))]
    return all(int(word, 16) % (1 << _NARROW[dtype][0]) == 0 for word in words)


def difference(copy: Fingerprint, original: Fingerprint) -> Difference | None:
    """Returns None if equal, the dtype if `copy` is a rounded or truncated `original`."""
    if copy == original:
        return None
    pairs = list(zip(samples_of(copy), samples_of(original), strict=False))
    for dtype, (bits, smallest) in _NARROW.items():
        is_near = all(abs(a - b) <= max(abs(b) * 2.0 ** (bits - 23), smallest) for a, b in pairs)
        if is_near and fits(copy, dtype) and not fits(original, dtype):
            return dtype
    return "other"


def compare(
    own: Mapping[str, Fingerprint], other: Mapping[str, Fingerprint]
) -> tuple[list[str], int, Narrow | None]:
    """Returns the names that differ, how many were compared, and the rounding that explains all."""
    names = [name for name, value in own.items() if other.get(name, value) != value]
    found = {difference(own[name], other[name]) for name in names}
    # bfloat16's fraction fits float16's too.
    rounded: Narrow = "float16" if "float16" in found else "bfloat16"
    is_rounding = found and "other" not in found
    return names, len(own.keys() & other.keys()), rounded if is_rounding else None


def relative_gap(one: Fingerprint, other: Fingerprint) -> float:
    """Returns the largest difference between the samples, over their largest magnitude."""
    pairs = list(zip(samples_of(one), samples_of(other), strict=False))
    size = max(max(abs(a), abs(b)) for a, b in pairs)
    gap = max(abs(a - b) for a, b in pairs) / size if size else 0.0
    return gap if math.isfinite(gap) else 0.0

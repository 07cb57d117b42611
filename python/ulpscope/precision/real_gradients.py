"""Checks a joined tape's gradients against those that the model's own backward gives.

The tape derives the backward of a custom function or a collective from its forward. That is wrong
for a straight-through estimator, for one, or where a kernel does part of the work. So the ranks
replay the step once more, with backward, and send a sample of each weight's gradient.
"""

from __future__ import annotations

import contextlib
import functools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from ..observe.measure import unseen
from ..observe.shards import local_values
from ..replay.collectives import Exchange
from ..replay.passes import Passes
from .backward import SAMPLE
from .calls import is_plain
from .repeats import Sampled
from .store import Abandoned
from .tape import Backward, Tape, sample, sample_stride
from .values import real_view

_NAME = "exchange of gradients"
_ALLOWED, _ALLOWED_IN_A_WEIGHT = 0.02, 0.1  # relative differences, even where the error is small
# Of the norm of all gradients: a difference that may be noise in one weight, and in a weight whose
# gradient is nothing but noise.
_NOISE, _ONLY_NOISE = 0.001, 0.01
_NEGLIGIBLE = 1e-4  # of that norm
_MAX_NAMES = 3

Samples = dict[str, list[Tensor]]  # by weight: one from each rank that has it


def sampled(passes: Passes, loss: Tensor, weights: list[tuple[str, Tensor]]) -> Samples:
    """Runs backward in a replay."""
    samples: Samples = {}

    def keep(name: str, gradient: Tensor | None) -> None:
        with unseen():
            if gradient is not None and is_plain(own := local_values(gradient)):
                samples[name] = [sample(real_view(own), SAMPLE).float().cpu()]

    with contextlib.ExitStack() as hooks:
        for name, weight in weights:
            if weight.requires_grad:
                hooks.callback(weight.register_hook(functools.partial(keep, name)).remove)
        passes.backward_from(loss, lambda _: None)
    return samples


def gathered(own: Samples, exchange: Exchange, ranks: list[int], receiver: int) -> Samples:
    """Returns all ranks' samples on the receiver."""

    def send(data: Tensor) -> list[Tensor]:
        return exchange(_NAME, ranks, [data if it == receiver else data[:0] for it in ranks])

    text = json.dumps({name: len(it) for name, (it,) in own.items()}).encode()
    texts = send(torch.frombuffer(bytearray(text), dtype=torch.uint8))
    flats = send(torch.cat([torch.empty(0, device="cpu").float(), *(it for (it,) in own.values())]))
    samples: Samples = defaultdict(list)
    for header, flat in zip(texts, flats, strict=True):
        lengths = json.loads(bytes(header.tolist()) or "{}")
        for name, part in zip(lengths, flat.split([*lengths.values(), 0]), strict=False):
            samples[name].append(part)
    return samples


def attach(tape: Tape, samples: Samples) -> None:
    """Gives each weight the gradients that it may have: any one rank's, or the sum of all.

    The tape has a weight once if the ranks' copies are equal, and each may get only a term.
    """
    for name in samples.keys() - {it.name for it in tape.gradients}:
        if any(it.any() for it in samples[name]):
            raise Abandoned(f"{name} is used only in code that cannot be recorded")
    for entry in (it for it in tape.entries if isinstance(it, Backward)):
        for index, it in enumerate(entry.accumulations):
            if (label := it.weight.value.name) is None:  # It is an input, or another model's.
                continue
            stride = sample_stride(it.weight.numel, SAMPLE)
            nothing = torch.zeros(math.ceil(it.weight.numel / stride), device="cpu")
            rows = [row for row in samples.get(label, []) if len(row) == len(nothing)]
            stacked = torch.stack([*rows, sum(rows, nothing)]).to(it.weight.value.device)
            entry.accumulations[index] = it._replace(live_sample=stacked, sample_stride=stride)


def confirm(
    derived: Collection[str],
    run: Sampled,
    allowed: float,
    errors: dict[str, float],
    noise: Callable[[], float],
) -> str:
    """Raises `Abandoned` unless the run agrees with the samples. Returns what it still lacks.

    `errors` has each weight's, and `noise` measures a difference that last bits can cause.
    """
    mismatch, weights = run.mismatch, run.mismatches()
    total = math.hypot(*(size for _, size in weights.values()))

    def excess(name: str | None) -> float:
        difference, size = weights[name]
        if name not in errors:  # If the two norms are equal, the tape gives it no gradient at all.
            return difference - (_NEGLIGIBLE if difference == size else _ONLY_NOISE) * total
        return difference - max(_ALLOWED_IN_A_WEIGHT, 2 * errors[name]) * size - _NOISE * total

    worst, names = max(weights, key=excess), _listed(derived)
    if excess(worst) > 0 or (mismatch > max(allowed, _ALLOWED) and mismatch > noise()):
        difference, size = weights[worst]
        amount = difference / max(size, difference)
        raise Abandoned(
            f"the gradient of {worst} is {amount:.0%} off the derivative of the forward pass. "
            f"Custom code ({names}) has another backward, rounds much more there, or runs a "
            "kernel that cannot be recorded"
        )
    return (
        f"the backward of custom code ({names}). The derivative of its forward stands in, which "
        f"moves the gradients by {mismatch:.1%}"
    )


def _listed(names: Collection[str]) -> str:
    first, rest = sorted(names)[:_MAX_NAMES], len(names) - _MAX_NAMES
    return ", ".join(first) + (f" and {rest} more" if rest > 0 else "")

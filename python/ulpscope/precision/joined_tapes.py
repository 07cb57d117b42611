"""Joins the tapes of tensor-parallel ranks into one, which a single rank can run.

A collective becomes an ordinary sum or concatenation of the ranks' values. What every rank computes
alike is kept once, so its gradient is summed over the ranks' parts where the live step sums it.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from collections import Counter
from collections.abc import Container

import torch
from torch import Tensor

from ..replay.collectives import REDUCTIONS
from ..replay.spill import digest_of
from .distributed import exchanged
from .sent_tapes import described, name_of
from .store import Abandoned
from .tape import Accumulation, Backward, Gradient, Op, Ref, Slot, Tape, Value


def joined(tapes: list[Tape], split_weights: Container[str]) -> Tape:
    """`tapes` are in the order of their group. Each rank has its own part of `split_weights`."""
    joiner = _Joiner(split_weights)
    stretches = [_between_collectives(tape) for tape in tapes]
    if len(set(map(len, stretches))) > 1:
        raise Abandoned("its ranks made different collectives")
    for parts in zip(*stretches, strict=True):
        for rank, (ops, _) in enumerate(parts):
            for op in ops:
                joiner.add(rank, op)
        joiner.add_collective([op for _, op in parts if op])
    return joiner.end(tapes)


def _between_collectives(tape: Tape) -> list[tuple[list[Op], Op | None]]:
    """Returns each stretch of operations, with the collective that ends it."""
    stretches: list[tuple[list[Op], Op | None]] = []
    ops: list[Op] = []
    for op in (it for it in tape.entries if isinstance(it, Op)):
        if op.function is not exchanged:
            ops.append(op)
        elif len(op.args[2]) == 1:  # Its group is this rank alone.
            ops.append(_combination([op], 0))
        else:
            stretches.append((ops, op))
            ops = []
    return [*stretches, (ops, None)]


def _combination(collective: list[Op], rank: int) -> Op:
    """Returns the operation that makes one rank's result of a collective from all its operands."""
    own, ranges = collective[rank], [tuple(op.args[2][rank]) for op in collective]
    args = (own.args[1], ranges, own.results[0].shape, *map(Slot, range(len(collective))))
    operands = [op.operands[0] for op in collective]
    return dataclasses.replace(own, function=_combine, args=args, operands=operands)


def _combine(
    reduction: str | None, ranges: list[tuple[int, int]], shape: tuple[int, ...], *sources: Tensor
) -> Tensor:
    parts = [it.reshape(-1)[start:stop] for it, (start, stop) in zip(sources, ranges, strict=True)]
    if reduction is None:
        return torch.cat(parts).view(shape)
    if reduction == "avg":
        parts = [part / len(parts) for part in parts]
    return functools.reduce(REDUCTIONS[reduction], parts[1:], parts[0].clone()).view(shape)


class _Joiner:
    def __init__(self, split_weights: Container[str]) -> None:
        self._split_weights = split_weights
        self._ops: list[Op] = []
        self._same: dict[Value, Value] = {}  # for each value of any rank, the one that is kept
        self._leaves: dict[object, Value] = {}
        self._known: dict[object, Op] = {}
        self._repeats: Counter[object] = Counter()

    def add(self, rank: int, op: Op) -> None:
        op = dataclasses.replace(op, operands=list(map(self._kept, op.operands)))
        state = None if op.random_state is None else digest_of(op.random_state)
        arguments = json.dumps(described((op.args, op.kwargs, op.autocast)))
        key = name_of(op.function), arguments, tuple(op.operands), op.place, state
        # What a rank computes twice stays twice, as each has a rounding and a gradient of its own.
        self._repeats[rank, key] += 1
        first = self._known.setdefault((key, self._repeats[rank, key]), op)
        if first is op:
            self._ops.append(op)
        for own, kept in zip(op.results, first.results, strict=True):
            self._same[own.value] = kept.value

    def add_collective(self, collective: list[Op]) -> None:
        for rank in range(len(collective)):
            op = _combination(collective, rank)
            op.results[0].value.is_active = op.flows
            self.add(rank, op)

    def end(self, tapes: list[Tape]) -> Tape:
        backwards = [it for tape in tapes for it in tape.entries if isinstance(it, Backward)]
        seeds = {self._kept(it.receiver): it for entry in backwards for it in entry.seeds}
        weights: dict[Value, Accumulation] = {}
        for it in (it for entry in backwards for it in entry.accumulations):
            weight = self._kept(it.weight)
            weights.setdefault(weight.value, it._replace(weight=weight))
        kept = {it.after.value for it in weights.values()}
        backward = Backward(
            [dataclasses.replace(it, receiver=ref) for ref, it in seeds.items()],
            list(weights.values()),
        )
        gradients: list[Gradient] = [it for tape in tapes for it in tape.gradients]
        unseen = {what: place for tape in tapes for what, place in tape.unseen.items()}
        entries: list[Op | Backward] = [*self._ops, backward]
        gradients = [it for it in gradients if it.ref.value in kept]
        derived = {name for tape in tapes for name in tape.derived}
        return Tape(entries, gradients, unseen=unseen, derived=derived)

    def _kept(self, ref: Ref) -> Ref:
        value = ref.value
        if value not in self._same:
            assert value.data
            self._same[value] = value
            if value.name is None or value.name not in self._split_weights:
                kind = value.name, value.dtype, value.device, value.is_active, value.is_weight
                key = kind, digest_of(value.data.get())
                self._same[value] = self._leaves.setdefault(key, value)
        return ref._replace(value=self._same[value])

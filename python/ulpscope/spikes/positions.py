"""Finds the samples and tokens of a batch that carry a spike. It reports positions, never data."""

import contextlib
import itertools
import statistics
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ..core.findings import listed
from ..isolation.barrier import Refused
from ..replay.kept_inputs import Argument
from ..replay.model_call import ModelCall

_EXPLAINED = 0.9  # of the rise
_MOST = 0.75  # More of the samples than this are the whole batch.
_FEW = 0.25
_OUTLIER = 5.0  # times the median
_MAX_LISTED = 256
_MAX_SPANS = 8


@dataclass
class Positions:
    samples: list[int]
    count: int  # of the batch's samples
    tokens: list[int] = field(default_factory=list)  # positions in those samples
    rest: float = 1.0  # the other samples' mean loss, as a share of the batch's

    @property
    def is_whole_batch(self) -> bool:
        return len(self.samples) > _MOST * self.count

    @property
    def is_few(self) -> bool:
        return len(self.samples) <= _FEW * self.count

    def describe(self) -> str:
        tokens = f", at {_named('token', self.tokens)}" if self.tokens else ""
        if self.is_whole_batch:
            return f"{'all' if self.count == len(self.samples) else 'most'} of its samples{tokens}"
        return f"{_named('sample', self.samples)} of {self.count}{tokens}"

    def to_json(self) -> dict[str, object]:
        return {"samples": self.samples[:_MAX_LISTED], "tokens": self.tokens[:_MAX_LISTED] or None}


def of_loss(
    call: ModelCall, terms: Tensor | None, usual_share: float, earlier: Tensor | None
) -> Positions | None:
    """`usual_share` is the usual loss as a share of this batch's. `earlier` has ordinary terms."""
    first = _first_input(call)
    if terms is None or first is None or len(first) < 1:
        return None
    count, length = len(first), first.shape[1] if first.dim() > 1 else 0
    has_tokens = length > 1 and terms.numel() in (count * length, count * (length - 1))
    if not (len(terms) == count or (terms.dim() == 1 and has_tokens)):
        return None
    terms = terms.reshape(count, -1)
    means = terms.mean(1).tolist()
    whole = statistics.fmean(means)
    usual = whole * usual_share
    samples = _carriers([it - usual for it in means])
    if not samples or whole <= 0:
        return None
    others = [it for at, it in enumerate(means) if at not in set(samples)]
    found = Positions(samples, count, rest=statistics.fmean(others) / whole if others else 1.0)
    if has_tokens and not first.is_floating_point():
        # Some positions always have a high loss, as the first token does.
        usual_at = terms.new_tensor(usual)
        if earlier is not None and earlier.numel() == terms.numel():
            usual_at = earlier.reshape(count, -1).mean(0)
        tokens = _carriers((terms[samples].mean(0) - usual_at).tolist())
        found.tokens = tokens if len(tokens) <= 2 * _FEW * terms.shape[1] else []
    return found


def of_gradient(call: ModelCall) -> Positions | None:
    """Finds the few samples whose inputs, or gradients at the outputs, are outliers."""
    first = _first_input(call)
    for tensor in (*call.gradients.values(), first) if first is not None else ():
        if type(tensor) is Tensor and tensor.is_floating_point() and tensor.dim():
            rows = tensor.detach()[:, None]
            sizes = torch.linalg.vector_norm(rows, dim=list(range(1, rows.dim()))).tolist()
            limit = max(_OUTLIER * statistics.median(sizes), max(sizes) / _OUTLIER)
            found = Positions([at for at, it in enumerate(sizes) if it > limit], len(sizes))
            if found.samples and found.is_few and first is not None and len(sizes) == len(first):
                return found
    return None


def _first_input(call: ModelCall) -> Tensor | None:
    with contextlib.suppress(Refused):
        tensors = (it.value for it in call.held if isinstance(it, Argument))
        return next((it for it in tensors if not it.is_nested and it.dim()), None)
    return None


def _carriers(excess: list[float]) -> list[int]:
    """Returns the fewest positions that make up most of the sum, and those nearly as large."""
    wanted, ranked = _EXPLAINED * sum(excess), sorted(excess, reverse=True)
    sums = zip(ranked, itertools.accumulate(ranked), strict=True)
    least = next((it for it, total in sums if total >= wanted > 0), None)
    return [at for at, it in enumerate(excess) if least and it >= least / 2]


def _named(noun: str, positions: list[int]) -> str:
    """Returns "sample 3" or "samples 0, 4 to 7"."""
    spans = []
    for _, group in itertools.groupby(enumerate(positions), lambda it: it[1] - it[0]):
        run = [str(position) for _, position in group]
        spans += [f"{run[0]} to {run[-1]}"] if len(run) > 2 else run
    return f"{noun}{'s' * (len(positions) > 1)} {listed(spans, _MAX_SPANS)}"

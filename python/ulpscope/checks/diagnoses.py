"""Holds what the checks of failed, skipped and unfinished steps share."""

import math
from collections.abc import Callable

import torch

from ..core.budget import TimeBudget
from ..core.findings import Finding
from ..core.frames import Frame
from ..observe.measure import resolve
from ..replay.provenance import Blame
from ..replay.search import SEARCH_SECONDS, Search, is_scaled_overflow
from ..step.context import Context
from ..step.step import BY_SCRIPT, Fault, Step, Update
from .agreement import Peers
from .broken_weights import BrokenWeights
from .compiler import CompilerCheck


class Diagnoses:
    """Times the searches for an origin, and remembers the latest finding that they led to."""

    def __init__(self, context: Context, peers: Callable[[], Peers | None]) -> None:
        self._context = context
        self.peers = peers
        self.budget = TimeBudget(up_front=SEARCH_SECONDS, share=0.01)
        self.broken_weights = BrokenWeights(context)
        self.compiler = CompilerCheck(context)
        self.latest: Finding | None = None

    def timed(self, search: Callable[[], Blame | None]) -> Blame | None:
        with self.budget.charged():
            return self._context.gaps.attempt("diagnosis", search)

    def report(self, finding: Finding, replacing: Finding | None = None) -> Fault:
        self.latest = self._context.findings.report(finding, replacing=replacing)
        return Fault(self.latest, finding.stack, is_new=self.latest is finding)

    def recur(self, finding: Finding, step: int) -> Fault:
        self._context.findings.recur(finding, step)
        return Fault(finding, finding.stack, is_new=False)


def first_to_fail(step: Step) -> Frame | None:
    """Returns the first layer, or else the first sharded block, whose output was bad."""
    if step.ranges:
        return step.ranges.first_to_fail()
    resolve(reading for _, reading in step.block_outputs)
    return next((block for block, reading in step.block_outputs if reading.is_harmful), None)


def origin_at_own_scale(search: Search) -> Blame | None:
    """Finds an origin, unless it is a routine overflow under a hand-written loss scale."""
    found = search.origin()
    is_half = found and found.value.reading.dtype == torch.float16 and not search.bad_loss()
    if is_half and found and found.operation and is_scaled_overflow(found.operation):
        return search.origin_at_any_scale()
    return found


def outcome_of(update: Update) -> str:
    """Says what became of a failed step's loss, gradients and update."""
    vitals = update.vitals
    if vitals.loss is None:
        what = "The gradients were not finite"
    elif vitals.loss_finite:
        what = "The loss stayed finite, but the gradients did not"
    else:
        what = f"The loss became {'NaN' if math.isnan(vitals.loss or 0) else 'infinite'}"
    if vitals.skipped and update.made_by == BY_SCRIPT:
        return f"{what}. The script skipped the update."
    if vitals.skipped and vitals.loss_scale is not None:
        return f"{what}. The scaler skipped the step, but a lower loss scale does not cure this."
    return f"{what}."

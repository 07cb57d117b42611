"""Decides when the compiler is tried as the cause of a failed step."""

from ..core import kinds
from ..core.budget import TimeBudget
from ..core.findings import Finding
from ..replay.mismatch import compiler_mismatch
from ..step.context import Context
from ..step.step import Update
from .agreement import Peers

_SECONDS = 60.0
_ONE_COMPILATION = 30.0  # seconds; it cannot be interrupted


class CompilerCheck:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._budget = TimeBudget(up_front=_SECONDS, share=0.01)

    def finding(self, update: Update, peers: Peers | None) -> Finding | None:
        """For a step whose failure no uncompiled replay has shown."""
        context, step, in_backward = self._context, update.step, update.vitals.loss_finite
        calls = [it for it in (*step.trace.calls, *step.trace.loss_calls) if it.is_compiled]
        # Code that is compiled into CUDA graphs would overwrite the outputs of the script's own.
        if all(call.failure for call in calls) or context.has_cuda_graphs:
            return None
        is_spread = any(call.is_spread for call in calls)
        is_wanted = not (is_spread and peers and peers.began_elsewhere)
        known = context.findings.of_kind(kinds.COMPILER_MISMATCH)
        if is_wanted and known and known.phase == ("backward" if in_backward else "forward"):
            return Finding(known.explanation, known.phase, step.number, known.stack)
        seconds = _SECONDS
        if peers:  # They go on to their next collective, and wait there for this rank.
            seconds = min(seconds, peers.collective_timeout() / 2 - _ONE_COMPILATION)
        if seconds <= 0:
            return None
        if not (is_spread and peers):
            with context.replayer.jointly(False):
                return self._search(update, seconds)
        if not peers.allows_joint_replays:
            return None
        # A rank with nothing to search stays too, since the others need its shards meanwhile.
        with context.meetings.held("compiler", unless=peers.has_origin) as meeting:
            return self._search(update, seconds) if is_wanted and meeting.has_all else None

    def _search(self, update: Update, seconds: float) -> Finding | None:
        if not self._budget.has_room:
            return None
        with self._budget.charged():
            return self._context.gaps.attempt(
                "comparing compiled code",
                compiler_mismatch,
                update.step.trace,
                self._context.models,
                update.step.number,
                seconds,
                in_backward=update.vitals.loss_finite,
            )

"""Searches the step before this one, if its bad gradient reached only some ranks' shards.

The rank where it began may have seen nothing, and made its update. So each rank keeps a step's
calls until the next update, and one that saw the gradient keeps the weights that it was to spoil.
"""

import contextlib
from collections.abc import Callable, Iterator

from torch import Tensor

from ..core.findings import Finding
from ..observe.measure import Reading, contents_of, resolve, unseen
from ..observe.optimizers import parameters_of
from ..observe.shards import local_shard, stored_values
from ..replay.explain import finding_for
from ..replay.kept_inputs import may_keep
from ..replay.memory_limit import is_plain
from ..replay.provenance import Blame, is_freed
from ..replay.search import Search
from ..replay.spill import Extent, SpillFile, bytes_of
from ..replay.step_trace import StepTrace
from ..step.context import Context
from ..step.step import Update
from .agreement import Peers, agreed_origin, is_own

_LATER = (
    "It reached only some ranks' shards, so the step was replayed at the next update, when the "
    "weights with finite gradients were one update newer."
)


class Revisit:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.step = 0  # the number of the step before
        self._trace: StepTrace | None = None
        self._file = SpillFile()
        self._weights: list[tuple[Tensor, Extent]] = []  # each one's bytes, and their old values

    def keep_step(self, update: Update, peers: Peers | None) -> None:
        """A global norm carries a bad gradient to every rank, so such a step is not kept."""
        if update.step.number != self.step:
            self._weights.clear()
        step, self.step = update.step, update.step.number
        if not update.position:  # An earlier optimizer of the step may have had no such norm.
            self._trace = None
        if peers and not _has_global_norm(update) and peers.splits_gradients:
            calls = step.trace.calls
            # The limit on kept inputs holds for the two steps together.
            if calls and may_keep(2 * sum(call.bytes for call in calls), calls[0].device):
                self._trace = step.trace

    def keep_weights(self, update: Update) -> None:
        weights = [it for it in parameters_of(update.optimizer) if it.grad is not None]
        readings = [Reading(contents_of(it.grad)) for it in weights if it.grad is not None]
        resolve(readings)
        with contextlib.suppress(OSError), unseen():
            for weight, reading in zip(weights, readings, strict=True):
                values = stored_values(local_shard(weight))
                if not reading.is_finite and is_plain(values) and not is_freed(values):
                    self._weights.append((data := bytes_of(values), self._file.write(data)))

    def finding(self, peers: Peers, timed: Callable[..., Blame | None]) -> Finding | None:
        """Searches with the other ranks. Returns a finding if the fault began on this one."""
        trace, replayer = self._trace, self._context.replayer
        if trace is None or trace is self._context.step.trace:  # This rank only serves the others.
            trace = StepTrace(replayer)
        search = Search(trace)
        trace.forget_replays()
        with self._earlier_weights(), replayer.revisiting(list(trace.calls)):
            if not peers.step_revisited():
                return None
            with replayer.jointly(True):
                found, _ = agreed_origin(timed(search.origin), search, peers)
        # Otherwise the replay may show what has happened since.
        is_as_it_was = not any(call.changes_inputs for call in trace.calls)
        if not (found and is_own(found) and found.value.role != "parameter" and is_as_it_was):
            return None
        finding = finding_for(found, self.step)
        finding.consequences = ["The loss stayed finite, but the gradients did not.", _LATER]
        return finding

    @contextlib.contextmanager
    def _earlier_weights(self) -> Iterator[None]:
        file, weights, self._file, self._weights = self._file, self._weights, SpillFile(), []
        with contextlib.closing(file), contextlib.ExitStack() as undo:
            with contextlib.suppress(OSError):
                for data, earlier in weights:
                    undo.callback(file.read, file.write(data), data)
                    file.read(earlier, data)
            yield


def _has_global_norm(update: Update) -> bool:
    """Whether the script took one norm of all of the optimizer's gradients, on all ranks."""
    vitals = update.vitals
    is_whole = vitals.unclipped_grad_norm is not None and vitals.left_out_norm is None
    return is_whole and not any(it.is_local for it in update.step.trace.clips)

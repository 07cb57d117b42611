"""Finds a spike's cause, by experiment where the step can be run again.

Three reruns decide it: the step as it was, the step in float32, and an earlier batch on the step's
weights. Where they cannot be made or do not decide, only strong evidence names a cause.
"""

import math
import os
import statistics
from collections.abc import Callable, Sequence

from ..core.findings import percent
from ..core.frames import Frame
from ..isolation.barrier import Refused
from ..observe.gradient_shares import gradient_shares
from ..observe.measure import dtype_name, to_host, unseen
from ..observe.operations import plain_name
from ..observe.optimizers import parameters_of
from ..step.context import Context
from ..step.step import Update
from .mechanisms import Logit, Mechanism, Mechanisms, grown_logits
from .modes import Float32, Inside, Line
from .positions import Positions, of_gradient, of_loss
from .reruns import Batch, EarlierBatch, Reruns, Result, batches_of
from .spike import Diagnosis, Jump
from .track import Track

# Shares of a spike's rise that are left in a rerun.
_NEGLIGIBLE, GONE, PRESENT = 0.02, 0.25, 0.5

_BATCH_FIX = (
    "Look at these samples in your data, and filter them or skip the batch. Clipping the gradients "
    "limits the harm."
)
_UNKNOWN_FIX = "Stop on the next one with the Loss spikes breakpoint, and look at the step there."


class Inquiry:
    """The search for one spike's cause."""

    def __init__(
        self, context: Context, reruns: Reruns, update: Update, track: Track, jump: Jump
    ) -> None:
        self._context = context
        self._reruns = reruns
        self._update = update
        self._track = track
        self._jump = jump
        self._is_of_loss = jump.signal == "loss"
        self._notes: list[str] = []  # what was ruled out, or could not be
        self._inside: Inside | None = None
        self._count = 1  # of micro-batches
        self._own = math.nan  # the worst micro-batch's value
        self._are_weights_at_fault = False
        self._is_decided = False  # by a rerun, which then overrules other evidence

    def diagnose(self, tracks: Sequence[Track], logits: Sequence[Logit]) -> Diagnosis:
        found = None
        try:
            found = self._experiment()
        except Refused as reason:
            self._notes.append(f"The step could not be rerun, because {reason}.")
        step = self._jump.step
        if self._inside and (largest := self._inside.attention.largest()):
            logits = [*(it for it in logits if it[0] < step), (step, *largest)]
        if found and found.cause == "precision":
            found.notes += [it.sentence for it in filter(None, [grown_logits(logits)])]
            return found
        if found and self._is_decided:
            return found
        search = Mechanisms(self._context, self._update, tracks)
        mechanisms = search.find(self._track.snapshots, logits)
        blamed = [it for it in mechanisms if it.is_strong and not self._is_decided]
        if found and not blamed:
            return found
        if blamed := mechanisms if self._are_weights_at_fault else blamed:
            return self._of_weights(blamed)
        notes = [*self._notes, *(it.sentence for it in mechanisms)]
        if not mechanisms:
            same = " and no parameter moved much more than usual" * search.has_compared
            notes.append(f"The learning rate did not jump{same}.")
        if self._are_weights_at_fault and self._is_of_loss:
            notes.append("A buffer or an attribute of the model may have changed.")
        return Diagnosis("unknown", ["The cause is unknown.", *notes, self._share()], _UNKNOWN_FIX)

    def _experiment(self) -> Diagnosis | None:
        batch, result = self._reproduce()
        if found := self._try_float32(batch):
            return found
        try:
            earlier = self._track.batch_before(self._jump.step)
            if self._has_other_code(batch, earlier):
                self._is_decided = True
                return None
            backward = not self._is_of_loss
            rerun = self._reruns.run_earlier(earlier, batch.call, backward=backward, mode=Inside)
        except Refused as reason:
            self._notes.append(f"No earlier batch could be tried on these weights: {reason}.")
            where = self._positions(batch, result, None) if self._is_of_loss else None
            if not (where and where.is_few and self._is_gone(where.rest * self._own)):
                return None
            rest = where.rest * self._own * self._count
            return self._of_batch(batch, where, f"The others have the usual loss, {rest:.4g}.")
        if self._is_of_loss:
            value = loss_with(earlier, rerun, self._count)
            left, is_high = self._jump.share_of_rise(value), value > self._jump.level.limit
        else:
            value = rerun.gradient_norm
            left, is_high = value / self._own, False
        tried = f"On these weights the batch of step {earlier.step} gives {value:.4g}"
        # A quarter of a huge rise is still a spike.
        if left <= (_NEGLIGIBLE if is_high else GONE):
            self._is_decided = True
            where = self._positions(batch, result, rerun)
            return self._of_batch(batch, where, f"{tried}, so the weights are not at fault.")
        self._is_decided = self._are_weights_at_fault = left >= (GONE if is_high else PRESENT)
        verdict = "so the batch is not at fault" if self._is_decided else "which does not decide it"
        self._notes.insert(0, f"{tried}, {verdict}.")
        return None

    def _reproduce(self) -> tuple[Batch, Result]:
        """Reruns the worst micro-batch as it was. Raises `Refused` if that gives something else."""
        batches, jump = batches_of(self._update), self._jump
        losses = to_host([it.loss.reshape(()) for it in batches])
        batch, self._count = batches[losses.index(max(losses))], len(batches)
        if not self._is_of_loss and self._count > 1:
            norms = [
                self._reruns.run(it.call, it.tape, backward=True).gradient_norm for it in batches
            ]
            batch = batches[norms.index(max(norms))]

        def look(place: Callable[[], Frame]) -> Inside:
            self._inside = Inside(place)
            return self._inside

        result = self._reruns.run(batch.call, batch.tape, backward=not self._is_of_loss, mode=look)
        self._own, loss = self._value(result), losses[batch.index]
        if not abs(result.loss - loss) <= 0.05 * abs(loss) + 1e-12:
            raise Refused(f"a rerun gave a loss of {result.loss:.4g}, and the step {loss:.4g}")
        if not (self._is_of_loss or jump.share_of_rise(self._own * self._count) >= PRESENT):
            source = "another rank" if self._context.identity.world_size > 1 else "the script"
            gives = f"its batch alone gives a gradient norm of {self._own:.4g}"
            raise Refused(f"{gives}, so the rest may come from {source}")
        return batch, result

    def _try_float32(self, batch: Batch) -> Diagnosis | None:
        assert self._inside
        lines = self._inside.lines
        if not lines:
            self._notes.append("Nothing in the step has fewer than 32 bits.")
            return None

        def with_rounding(chosen: Sequence[Line]) -> float:
            def mode(place: Callable[[], Frame]) -> Float32:
                return Float32(place, lines, set(chosen))

            backward = not self._is_of_loss
            return self._value(
                self._reruns.run(batch.call, batch.tape, backward=backward, mode=mode)
            )

        try:
            wide = with_rounding([])
        except Refused as reason:
            self._notes.append(f"It could not be rerun in float32, because {reason}.")
            return None
        if not self._is_gone(wide):
            self._notes.append("It is there in float32 too.")
            return None
        one = "the step" if self._count == 1 else f"micro-batch {batch.index}"
        gives = f"In float32 {one} gives {wide:.4g}, and not {self._own:.4g}."
        fix = "Compute that part in float32: cast its operands with .float(), outside autocast."
        found = Diagnosis("precision", ["The cause is precision.", gives], fix, is_direct=True)
        try:
            line = _first_to_matter(list(lines), lambda it: self._is_back(with_rounding(it), wide))
        except Refused as reason:
            found.sentences.append(f"Its line was not found, because {reason}.")
            return found
        places, (name, dtype) = list(lines[line].places), list(lines[line].dtypes.items())[-1]
        found.stack = (places[0] if len(places) == 1 else Frame("", *line),)
        found.op = plain_name(name) if len(lines[line].dtypes) == 1 else None
        at = f"{os.path.basename(line[0] or '')}:{line[1]}"
        found.sentences.append(f"It comes back with the rounding to {dtype_name(dtype)} at {at}.")
        return found

    def _has_other_code(self, batch: Batch, earlier: EarlierBatch) -> bool:
        """Returns whether the step differs from the earlier one in more than batch and weights."""
        tape, since = batch.tape.with_factors_of(earlier.tape), f"on step {earlier.step}"
        if batch.call.was_training != earlier.was_training:
            mode = "training" if batch.call.was_training else "evaluation"
            self._notes.insert(0, f"The model is in {mode} mode, which it was not {since}.")
        elif tape is None:
            self._notes.insert(0, f"The loss code made other operations than {since}.")
        elif tape is not batch.tape and not self._is_back(
            self._value(self._reruns.run(batch.call, tape, backward=not self._is_of_loss)),
            self._jump.level.usual / self._count,
        ):
            self._notes.insert(0, f"It is gone with the factors that the loss code had {since}.")
        else:
            return False
        return True

    def _positions(self, batch: Batch, result: Result, earlier: Result | None) -> Positions | None:
        with unseen():
            if not self._is_of_loss:
                return of_gradient(batch.call)
            share = self._jump.level.usual / self._count / self._own if self._own else 1
            return of_loss(batch.call, result.terms, share, earlier.terms if earlier else None)

    def _of_batch(self, batch: Batch, where: Positions | None, proof: str) -> Diagnosis:
        whole = "the batch" if self._count == 1 else f"micro-batch {batch.index} of {self._count}"
        cause = f"The cause is {whole}" + (f": {where.describe()}." if where else ".")
        details = where.to_json() if where else {}
        details["microBatch"] = batch.index if self._count > 1 else None
        return Diagnosis("batch", [cause, proof], _BATCH_FIX, batch.call.stack, details=details)

    def _of_weights(self, mechanisms: list[Mechanism]) -> Diagnosis:
        first = mechanisms[0]
        sure = "is" if self._are_weights_at_fault else "seems to be"
        sentences = [f"The cause {sure} a change of the weights.", first.sentence]
        subject = next((it.subject for it in mechanisms if it.subject), None)
        found = Diagnosis("weights", sentences, first.fix, subject=subject, began=first.began)
        found.notes = [*(it.sentence for it in mechanisms[1:]), *self._notes, self._share()]
        found.details["mechanism"], found.is_direct = first.name, first.is_direct
        return found

    def _share(self) -> str:
        shares = gradient_shares(self._context.models, parameters_of(self._update.optimizer))
        layer = max(shares, key=shares.__getitem__, default=None)
        if layer is None or len(shares) < 2 or shares[layer] < 0.5:
            return ""
        return f"The layer {layer} has {percent(shares[layer])} of the squared gradient norm."

    def _value(self, result: Result) -> float:
        return result.loss if self._is_of_loss else result.gradient_norm

    def _is_gone(self, value: float) -> bool:
        """Judges a value of the worst micro-batch."""
        level = self._jump.level
        usual = level.usual / (self._count if self._is_of_loss else math.sqrt(self._count))
        return value - usual <= min(GONE * (self._own - usual), level.limit - level.usual)

    def _is_back(self, value: float, without: float) -> bool:
        if self._is_of_loss:
            return not value - without < GONE * (self._own - without)
        return not value < statistics.geometric_mean([self._own, max(without, 1e-30)])


def loss_with(earlier: EarlierBatch, rerun: Result, micro_batches: int) -> float:
    """Returns the loss that the earlier step would have now, judged by its first micro-batch."""
    [then] = to_host([earlier.own_loss.reshape(())])
    return earlier.step_loss + micro_batches * (rerun.loss - then)


def _first_to_matter(lines: list[Line], brings_back: Callable[[list[Line]], bool]) -> Line:
    """Returns the line that brings the spike back, as lines are rounded in the order they ran."""
    if not brings_back(lines):
        raise Refused("it comes from inside an operation, such as a sum in 16 bits")
    low, high = 0, len(lines)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if brings_back(lines[:middle]) else (middle, high)
    return lines[high - 1]

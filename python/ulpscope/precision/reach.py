"""Checks that a gradient reaches each trainable weight that the loss depends on, and survives."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..core.findings import Explanation, listed
from ..core.kinds import Kind
from ..observe.models import Models
from ..observe.optimizers import parameters_of
from .calls import is_plain
from .lapse import Lapse
from .plan import needed
from .recorder import Recorder
from .tape import Backward, Op, Place, Value, sample

NO_GRADIENT = Kind(
    "no-gradient",
    "warning",
    "In two profiled steps, the loss depended on a weight that the optimizer trains, and no "
    "gradient got to the optimizer. A weight that the loss does not use, such as an unused head "
    "or an expert that was not chosen, does not count, and nor does one used under no_grad.",
    "Remove what cuts the graph, such as detach(), a cast to integers, or a reentrant checkpoint "
    "whose inputs need no gradient. If these weights are meant to stay as they are, call "
    "requires_grad_(False) on them.",
)
_NOT_CUT = (
    "Under autocast, do not call the model with no_grad earlier in the same block, or pass "
    "cache_enabled=False."
)
_STALE = "Build the optimizer after the model has been cast, loaded or had its weights replaced."
_ZEROED = (
    "Clear the gradients only after the optimizer's step, and check the limit of the clipping."
)


class Reach:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._first_seen = WeakIdKeyDictionary()  # a sample of each weight that got no gradient

    def lapses(self, recorder: Recorder, optimizer: Any, others: list[Any]) -> list[Lapse]:
        """Call this once the tape has been finished. `optimizer` is the one about to step."""
        backwards = [it for it in recorder.tape.entries if isinstance(it, Backward)]
        own = [it for it in parameters_of(optimizer) if it.requires_grad and is_plain(it)]
        reached = {
            it.weight.value: it.live_sample for entry in backwards for it in entry.accumulations
        }
        values = {id(weight): recorder.values.find(weight) for weight in own}
        samples = (reached.get(value) for value in values.values() if value)
        had_gradients = any(it is not None and it.any() for it in samples)
        if not any(it.grad is not None and it.grad.any() for it in own) and had_gradients:
            return [self._zeroed(recorder, backwards[-1])]
        idle = [
            weight
            for weight in own
            if weight.grad is None
            and values[id(weight)] not in reached
            and not optimizer.state.get(weight)
            and self._never_moved(weight)
        ]
        if not (idle and backwards):
            return []
        by_value = {value: it for it in idle if (value := values[id(it)])}
        lapses = self._cut(recorder, backwards, by_value), self._stale(idle, [optimizer, *others])
        return list(filter(None, lapses))

    def _never_moved(self, weight: Tensor) -> bool:
        now = sample(weight, 64)
        first = self._first_seen.setdefault(weight, now)
        return bool(first.device == now.device and torch.equal(first, now))

    def _zeroed(self, recorder: Recorder, last: Backward) -> Lapse:
        entries = recorder.tape.entries
        later = needed(
            entries[entries.index(last) + 1 :], [it.ref.value for it in recorder.tape.gradients]
        )
        writers = [it.place for it in later if isinstance(it, Op) and it.written is not None]
        message = "Backward gave gradients, but they are all zero or gone when the optimizer steps."
        explanation = Explanation(NO_GRADIENT, message, _ZEROED)
        return Lapse(explanation, "optimizer", writers[0] if writers else None)

    def _cut(
        self, recorder: Recorder, backwards: list[Backward], idle: dict[Value, Tensor]
    ) -> Lapse | None:
        """Follows the idle weights towards the loss, up to where their graph ends."""
        losses = [seed.receiver.value for entry in backwards for seed in entry.seeds]
        used: dict[Value, Place] = {}
        carrying: dict[Value, Place | None] = dict.fromkeys(idle)  # each with where it was made
        cut: Place | None = None
        for op in needed(recorder.tape.entries, losses):
            refs = [it for it in op.operands if it.value in carrying] if isinstance(op, Op) else []
            for ref in refs:
                assert isinstance(op, Op)
                if ref.flows:
                    carrying.update((it.value, op.place) for it in op.results)
                    used.setdefault(ref.value, op.place)
                elif ref.value not in idle:
                    cut = recorder.detached_at.get(ref.value) or cut or carrying[ref.value]
        weights = [value for value in used if value in idle]
        if not weights:
            return None
        labels = [self._models.label_of(idle[value]) for value in weights]
        names = listed([label.name for label in labels])
        why = "The graph ends at this line." if cut else "Autograd has no record of this use."
        message = f"The loss depends on {names}, but backward gives no gradient for that. {why}"
        explanation = Explanation(NO_GRADIENT, message, None if cut else _NOT_CUT)
        return Lapse(explanation, "backward", cut or used[weights[0]], labels[0])

    def _stale(self, idle: list[Tensor], optimizers: list[Any]) -> Lapse | None:
        """The optimizer holds weights that the model has since replaced."""
        held = {id(it) for optimizer in optimizers for it in parameters_of(optimizer)}
        tensors = list(self._models.tensors())
        in_models = {id(tensor) for _, tensor in tensors}
        shapes = {it.shape for it in idle if id(it) not in in_models}
        untrained = [
            label
            for label, it in tensors
            if id(it) not in held and it.shape in shapes and it.is_leaf and it.grad is not None
        ]
        if not untrained:
            return None
        message = (
            f"No optimizer gets the gradient of {listed([it.name for it in untrained])}. This one "
            "holds weights of the same shape that are in no model."
        )
        return Lapse(Explanation(NO_GRADIENT, message, _STALE), "optimizer", None, untrained[0])

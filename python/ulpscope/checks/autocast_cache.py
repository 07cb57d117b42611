"""A forward pass that uses autocast's cast of a weight from before the last update."""

from typing import Any

import torch
from torch import Tensor

from ..core.autograd_nodes import note_node
from ..core.findings import Explanation
from ..core.frames import Stack
from ..core.kinds import Kind
from ..core.torch_internals import next_node_number
from ..observe.operations import Finisher
from ..step.step import Update
from .check import Check, FunctionCall

STALE_AUTOCAST_CACHE = Kind(
    "stale-autocast-cache",
    "error",
    "Autocast keeps its casts of the weights until its outermost block ends. The optimizer "
    "stepped inside that block, so forward goes on using the old weights.",
    "Put only the forward pass and the loss inside `with torch.autocast(...)`, not the loop.",
)

_MAX_DEPTH = 5  # nodes from a product to its weight's cast: views, a transpose, the cast


class StaleAutocastCache(Check):
    in_forward = frozenset({"linear", "conv1d", "conv2d", "conv3d", "matmul", "addmm", "mm"})
    _first_fresh_node: int | None = None  # the first autograd node made after the last update
    _site: Stack = ()

    def reset(self) -> None:
        self._stale: Tensor | None = None

    def before_update(self, update: Update) -> None:
        if self._stale is not None:
            label = self.context.models.label_of(self._stale)
            message = (
                f"The forward pass used autocast's cached copy of {label.name} from before the "
                "last update, because the optimizer steps inside the autocast block."
            )
            explanation = Explanation(STALE_AUTOCAST_CACHE, message)
            self.report(explanation, "forward", self._site, label, weight=self._stale)

    def after_update(self, update: Update) -> None:
        if not update.vitals.skipped:
            depth = torch.autocast_increment_nesting() - 1  # there is no plain getter
            torch.autocast_decrement_nesting()
            self._first_fresh_node = next_node_number() if depth else None
            self._site = update.stack

    def operation(self, call: FunctionCall) -> Finisher | None:
        first_fresh = self._first_fresh_node
        if first_fresh is None or self._stale is not None:
            return None

        def finish(result: Tensor) -> None:
            self._stale = _cast_before(result.grad_fn, first_fresh, _MAX_DEPTH)

        return finish


def _cast_before(node: Any, number: int, depth: int) -> Tensor | None:
    """Returns a weight whose cast is an autograd node older than node `number`, if any."""
    if node is None or depth == 0:
        return None
    note_node(node)
    sources = [source for source, _ in node.next_functions]
    if node.name() == "ToCopyBackward0" and node._sequence_nr() < number:
        weight: Tensor | None = getattr(sources[0], "variable", None)
        return weight if isinstance(weight, torch.nn.Parameter) else None
    found = (_cast_before(source, number, depth - 1) for source in sources)
    return next((weight for weight in found if weight is not None), None)

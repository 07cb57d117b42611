"""Records what DTensors compute: the operators on this rank's parts, and the collectives.

A function mode sees a call on DTensors, but neither the local products that it turns into nor the
collectives that it makes on the way. A dispatch mode sees both, so this is only for replays.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ..core.torch_internals import TorchDispatchMode, is_faking
from ..observe.measure import unseen
from ..observe.shards import is_distributed, local_values
from ..replay.collectives import OTHER_TRANSPORTS, Collective, is_collective, is_for_subclass
from .backward import is_in_transparent_function
from .calls import QUERIES, Call, Finisher, is_plain, tensors_of
from .recording import Recording
from .store import Abandoned


def exchanged(*_: object) -> Tensor:
    """Stands for a collective on one rank's tape, until the ranks' tapes are joined.

    Its arguments are the operand, the reduction's name, and the range that goes to each rank.
    """
    raise Abandoned("its layers are split across ranks")


class LocalOperations(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, recording: Recording) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recording = recording
        self.ranks: list[int] = []  # with which this one shares its collectives
        self.has_collectives = False  # even if only in a group of one
        self._is_inside = False  # a call on DTensors
        self._has_graph = False  # of that call
        self._detached: dict[int, Tensor] = {}  # its local tensors that pass no gradient, by id

    def operation(self, call: Call) -> Finisher | None:
        """Hears of each torch function. One on plain tensors is recorded as it is."""
        tensors = tensors_of((call.args, call.kwargs))
        is_local = not any(is_distributed(type(it)) for it in tensors)
        if call.raw_name in QUERIES or (is_local and not _communicates(call.function)):
            self._is_inside = False
            return self._recording.operation(call)
        is_enabled = torch.is_grad_enabled()
        self._is_inside, self._has_graph = True, is_enabled or is_in_transparent_function()
        with unseen():
            parts = [(it, local_values(it)) for it in tensors]
            self._detached = {id(own): own for it, own in parts if is_enabled > it.requires_grad}
            for tensor, own in parts:
                if isinstance(tensor, Parameter) and own is not tensor and is_plain(own):
                    self._recording.recorder.values.add_weight(own, tensor.requires_grad)
        return lambda result: self._finish(call, result)

    def _finish(self, call: Call, result: object) -> None:
        self._is_inside, self._detached = False, {}
        values = self._recording.recorder.values
        with unseen():
            for tensor in tensors_of(result) if torch.is_grad_enabled() else ():
                own = local_values(tensor)
                is_trained = tensor.grad_fn is not None and own.numel() > 0
                if is_trained and not (is_plain(own) and values.read(own, True).flows):
                    raise Abandoned(f"the gradient of {call.name} cannot be followed across ranks")

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_faking() or not self._is_inside:
            return func(*args, **kwargs)
        if is_for_subclass(func, types):
            if func.__name__.startswith("nll_loss") and (given := _with_replicated_targets(args)):
                with self:
                    return func(*given, **kwargs)
            return NotImplemented  # The subclass's own operators then come here.
        if is_collective(func):
            return self._collective(func, args, kwargs)
        if _communicates(func):  # It only waits, or wraps a result.
            return func(*args, **kwargs)
        call, operands = Call(func, func.__name__, args, kwargs), tensors_of((args, kwargs))
        finish = self._on_tape(self._recording.recorder.before, call)
        result = func(*args, **kwargs)
        if finish:
            self._on_tape(finish, result)
        if operands and all(id(it) in self._detached for it in operands):
            self._detached.update((id(it), it) for it in tensors_of(result))
        return result

    def _collective(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with unseen():
            collective = Collective.of(func, args, kwargs)
            ranks = collective.ranks
        if collective.targets:
            raise Abandoned(f"its own code calls {collective.kind} in place")
        if len(ranks) > 1 and ranks != (self.ranks or ranks):
            raise Abandoned("its collectives span several groups of ranks")
        self.ranks = ranks if len(ranks) > 1 else self.ranks
        self.has_collectives = True
        result = func(*args, **kwargs)
        for (source,), made in zip(collective.sources, tensors_of(result), strict=True):
            name = collective.reduction_name if collective.reduction else None
            arguments = (source, name, _ranges(collective, source))
            call = Call(exchanged, collective.kind, arguments, {})
            self._on_tape(self._recording.recorder.add, call, made)
        return result

    def _on_tape(self, work: Callable[..., Any], *args: object) -> Any:
        recorder = self._recording.recorder
        recorder.passes = lambda it: self._has_graph and id(it) not in self._detached
        try:
            with unseen(), torch.no_grad():
                return work(*args)
        finally:
            recorder.passes = None


def _communicates(function: Any) -> bool:
    name = getattr(function, "__module__", None) or ""
    return bool(OTHER_TRANSPORTS.search(name))


def _with_replicated_targets(args: tuple[Any, ...]) -> list[Any] | None:
    """Does for plain targets what `loss_parallel()` did, which the script has left by now."""
    logits = args[0]
    if not hasattr(logits, "from_local") or Tensor not in map(type, args):
        return None
    return [
        logits.from_local(it, logits.device_mesh, run_check=False) if type(it) is Tensor else it
        for it in args
    ]


def _ranges(collective: Collective, source: Tensor) -> list[tuple[int, int]]:
    """Returns the part of the flat source that goes to each rank."""
    count, size = len(collective.ranks), source.numel()
    if collective.kind in ("all_reduce", "all_gather", "broadcast"):
        return [(0, size if collective.sent else 0)] * count
    with unseen():
        sizes = [part.numel() for part in collective.outgoing([source])]
    return list(itertools.pairwise([0, *itertools.accumulate(sizes)]))

"""Records a replay's collectives, and what DTensors compute on this rank's parts.

A function mode sees a call on DTensors, but neither the local products that it turns into nor the
collectives that it makes on the way. A dispatch mode sees both, so this is only for replays.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ..core.torch_internals import TorchDispatchMode, is_faking
from ..observe.measure import unseen
from ..observe.models import Models
from ..observe.shards import is_distributed, local_values
from ..replay.collectives import OTHER_TRANSPORTS, Collective, is_collective, is_for_subclass
from .backward import is_in_custom_function
from .calls import QUERIES, Call, Finisher, is_plain, tensors_of
from .places import Places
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
        self._backward = recording.recorder.backward
        self._backward.derives_custom = True
        self.ranks: list[int] = []  # with which this one shares its collectives
        self.has_collectives = False  # even if only in a group of one
        self._is_inside = False  # a call on DTensors
        self._has_graph = self._is_local = False  # of that call
        self._detached: dict[int, Tensor] = {}  # its local tensors that pass no gradient, by id

    def operation(self, call: Call) -> Finisher | None:
        """Hears of each torch function. One on plain tensors is recorded as it is."""
        tensors = tensors_of((call.args, call.kwargs))
        is_local = not any(is_distributed(type(it)) for it in tensors)
        is_opaque = _communicates(call.function) or _is_librarys(call.function)
        if call.raw_name in QUERIES or (is_local and not is_opaque):
            self._is_inside = False
            return self._recording.operation(call)
        is_enabled = torch.is_grad_enabled()
        self._is_inside, self._is_local = True, is_local
        self._has_graph = is_enabled or self._backward.is_in_derived_function()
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
                is_trained = not tensor.is_leaf and own.numel() > 0
                if is_trained and not (is_plain(own) and values.read(own, True).flows):
                    raise Abandoned(f"the gradient of {call.name} cannot be followed across ranks")
                if is_trained and _is_librarys(call.function):  # What it detaches is not seen.
                    self._recording.recorder.tape.derived.add(call.name)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_faking() or not (self._is_inside or is_collective(func)):
            return func(*args, **kwargs)
        if not self._is_inside:  # A group's own methods pass no function mode.
            self._has_graph = torch.is_grad_enabled() or self._backward.is_in_derived_function()
            self._is_local = True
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
        if not collective.sources:  # It is a barrier.
            return func(*args, **kwargs)
        if len(ranks) > 1 and ranks != (self.ranks or ranks):
            raise Abandoned("its collectives span several groups of ranks")
        self.ranks = ranks if len(ranks) > 1 else self.ranks
        self.has_collectives = True
        recorder = self._recording.recorder
        if self._is_local and not is_in_custom_function():
            recorder.tape.derived.add(collective.kind)
        sources = [self._on_tape(self._source, parts) for parts in collective.sources]
        for target in tensors_of(collective.targets):
            self._on_tape(recorder.values.will_write, target)
        result = func(*args, **kwargs)
        name = collective.reduction_name if collective.reduction else None
        results = collective.targets or [[it] for it in tensors_of(result)]
        for source, parts, targets in zip(sources, collective.sources, results, strict=True):
            call = Call(exchanged, collective.kind, (source, name, _ranges(collective, parts)), {})
            self._on_tape(self._add_result, call, targets)
        return result

    def _source(self, parts: list[Tensor]) -> Tensor:
        """Returns a collective's operand as one tensor, which the tape has as it is now."""
        recorder, source = self._recording.recorder, parts[0]
        if len(parts) > 1:
            source = _concatenated(*parts)
            recorder.add(Call(_concatenated, "cat", tuple(parts), {}), source)
        recorder.values.read(source, False)
        return source

    def _add_result(self, call: Call, targets: list[Tensor]) -> None:
        """A target's old values are no operand, or each rank's result would seem to differ."""
        recorder, whole = self._recording.recorder, _as_one(targets)
        if whole is not None and not self._is_part_of_a_result(whole):
            recorder.add(call, whole)
            return
        recorder.add(call, flat := _concatenated(*targets))
        for target, part in zip(targets, flat.split([it.numel() for it in targets]), strict=True):
            if not self._is_part_of_a_result(target):
                recorder.add(Call(Tensor.clone, "clone", (part.view(target.shape),), {}), target)
            elif finish := recorder.before(
                Call(Tensor.copy_, "copy_", (target, part.view(target.shape)), {})
            ):
                finish(target)

    def _is_part_of_a_result(self, tensor: Tensor) -> bool:
        value = self._recording.recorder.values.find(tensor)
        return value is not None and value.data is None and value.size > tensor.numel()

    def _on_tape(self, work: Callable[..., Any], *args: object) -> Any:
        recorder = self._recording.recorder
        recorder.passes = lambda it: self._has_graph and id(it) not in self._detached
        try:
            with unseen(), torch.no_grad():
                return work(*args)
        finally:
            recorder.passes = None


def splits_a_layer(call: Call, places: Places, models: Models) -> bool:
    """Whether a live call is a collective inside a model, on the path of its gradients."""
    if not _communicates(call.function):
        return False
    with unseen():
        is_trained = any(it.requires_grad for it in tensors_of((call.args, call.kwargs)))
    _, model, module = places.here()
    if model is None or not (is_trained or is_in_custom_function()):
        return False
    # Only its statistics are shared, and its kernels have no derivative.
    return not isinstance(models.layer(model, module or ""), torch.nn.SyncBatchNorm)


def _communicates(function: Any) -> bool:
    name = getattr(function, "__module__", None) or ""
    return bool(OTHER_TRANSPORTS.search(name))


def _is_librarys(function: Any) -> bool:
    """Whether it is another library's function that hides its operations from function modes."""
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    return isinstance(function, FunctionType) and package != "torch"


def _with_replicated_targets(args: tuple[Any, ...]) -> list[Any] | None:
    """Does for plain targets what `loss_parallel()` did, which the script has left by now."""
    logits = args[0]
    if not hasattr(logits, "from_local") or Tensor not in map(type, args):
        return None
    return [
        logits.from_local(it, logits.device_mesh, run_check=False) if type(it) is Tensor else it
        for it in args
    ]


def _concatenated(*parts: Tensor) -> Tensor:
    return torch.cat([part.reshape(-1) for part in parts])


def _as_one(parts: list[Tensor]) -> Tensor | None:
    """Returns the tensor of which these are the consecutive parts, if they are."""
    first, end = parts[0], parts[0].storage_offset()
    if len(parts) == 1:
        return first
    for part in parts:
        is_next = part.untyped_storage() is first.untyped_storage() and part.storage_offset() == end
        if not (is_next and part.is_contiguous()):
            return None
        end += part.numel()
    return first.detach().as_strided([end - first.storage_offset()], [1])


def _ranges(collective: Collective, source: list[Tensor]) -> list[tuple[int, int]]:
    """Returns the part of the flat source that goes to each rank."""
    count, size = len(collective.ranks), source[0].numel()
    if collective.kind in ("all_reduce", "all_gather", "broadcast"):
        return [(0, size if collective.sent else 0)] * count
    with unseen():
        sizes = [part.numel() for part in collective.outgoing(source)]
    return list(itertools.pairwise([0, *itertools.accumulate(sizes)]))

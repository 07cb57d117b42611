"""Undoes what a replay's operations write to tensors and generators that it did not make."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.torch_internals import TorchDispatchMode, is_faking, set_eval_frame
from ..isolation.barrier import Barrier, Refused
from ..observe.measure import dispatches_itself, unseen
from ..observe.nested import tensors_in
from .blocks import GatheredBlocks
from .collectives import Collective, Collectives, is_collective
from .memory_limit import MemoryLimit, is_plain, write_or_refuse
from .provenance import ByStorage, shares_memory, storage_of
from .recompute import Recomputation
from .spill import SpillFile, bytes_of

Run = Callable[[], Any]  # carries out an operation, and returns its result

# Half of all operations are these, which only describe their operand's memory in another way.
_VIEWS = {"view", "unsafe_view", "t", "transpose", "permute", "expand", "detach", "alias"}
_VIEWS |= {"slice", "select", "squeeze", "unsqueeze"}
_MAX_COPIED_BYTES = 4 << 20  # in all; the rest goes to a file


def is_operator(func: Any) -> bool:
    """Whether `func` is an ordinary operator, and not a higher-order one such as `cond`."""
    return hasattr(func, "_schema") and hasattr(func, "overloadpacket")


def is_plain_view(func: Any, args: tuple[Any, ...]) -> bool:
    return _is_view(func) and is_plain(args[0])


@functools.cache
def _is_view(func: Any) -> bool:
    is_aten = is_operator(func) and func.namespace == "aten"
    return is_aten and func.overloadpacket.__name__.lstrip("_") in _VIEWS


def written_by(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
    return [
        tensor
        for index, name in _written_arguments(func)
        for tensor in tensors_in(args[index] if index < len(args) else kwargs.get(name))
    ]


@functools.cache
def _written_arguments(func: Any) -> list[tuple[int, str]]:
    arguments = enumerate(func._schema.arguments if is_operator(func) else ())
    return [(at, it.name) for at, it in arguments if it.alias_info and it.alias_info.is_write]


class WriteGuard(TorchDispatchMode):
    """Saves tensors before a replay writes them, brings in its operands, and applies `limit`."""

    supports_higher_order_operators = True

    def __init__(
        self,
        barrier: Barrier,
        limit: MemoryLimit,
        file: SpillFile,
        before_host_draw: Callable[[], None],
        blocks: GatheredBlocks,
        collectives: Collectives,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._barrier = barrier
        self._limit = limit
        self._file = file
        self._before_host_draw = before_host_draw
        self._blocks = blocks
        self._collectives = collectives
        self.recomputation: Recomputation | None = None
        # Is called in place of each operation. As a second mode it would double the dispatches.
        self.around: Callable[[Any, Any, tuple[Any, ...], dict[str, Any], Run], Any] | None = None
        # No mode sees the operations inside a custom operator, and so none could stop a collective.
        self.is_in_custom_operator = False
        self._fresh: ByStorage[bool] = ByStorage()
        limit.tags.append(self._fresh)  # Otherwise the sandbox would keep what comes back.
        self._kept: set[object] = set()
        self._copied = 0
        self._restorers = contextlib.ExitStack()
        # The ids of the script's own tensors that autograd still has a graph for.
        self.in_live_graph: set[int] = set()

    def is_fresh(self, tensor: Tensor) -> bool:
        """Whether the replay allocated the tensor's memory."""
        return bool(self._fresh.get(tensor))

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's wrapper for that is slow under the barrier's hook.

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        compiler = set_eval_frame(None)
        try:
            return self._barrier.paused(self._dispatch, func, types, args, kwargs or {})
        finally:
            set_eval_frame(compiler)

    def _dispatch(
        self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        self._barrier.check()  # raises an earlier refusal again, in case the model caught it
        if is_faking():
            return func(*args, **kwargs)
        run = functools.partial(self._run, func, types, args, kwargs)
        return self.around(func, types, args, kwargs, run) if self.around else run()

    def _run(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        barrier = self._barrier
        try:
            if is_plain_view(func, args):
                self._blocks.gather_for(args[:1])
                return func(*args, **kwargs)
            operands = tensors_in((args, kwargs))
            self._blocks.gather_for(operands)
            record = None
            if is_operator(func):
                written = self._prepare(func, args, kwargs)
                if self.recomputation:
                    record = self.recomputation.begin(func, args, kwargs, written)
            # What a custom or a higher-order operator runs may be the user's Python.
            self.is_in_custom_operator = func.namespace != "aten" and not is_collective(func)
            run = barrier.inspected if self.is_in_custom_operator else barrier.paused
            result = run(self._collectives.run, func, types, args, kwargs)
            results = enumerate(tensors_in(result))
            fresh = [(at, tensor) for at, tensor in results if not shares_memory(tensor, operands)]
            for _, tensor in fresh:
                self._fresh[tensor] = True
            if record:
                record(fresh)
            if self.recomputation and is_collective(func):
                self.recomputation.block_ends()
            return result
        except Refused as reason:
            barrier.refusal = str(reason)
            raise
        finally:
            self.is_in_custom_operator = False

    def _prepare(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """Returns the tensors that the operator is about to write."""
        written = written_by(func, args, kwargs)
        if is_collective(func):
            written += tensors_in(Collective.of(func, args, kwargs).targets)
        if "batch_norm" in func.name():  # it writes its running statistics without declaring that
            written += [tensor for tensor in tensors_in(args[3:5]) if tensor.dim() == 1]
        for tensor in written:
            if torch.is_grad_enabled() and id(tensor) in self.in_live_graph:
                self._barrier.refuse("adds to a tensor that belongs to the step's own graph")
            self.keep(tensor)
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, torch.Generator):
                self.keep_generator(argument)
        if torch.Tag.nondeterministic_seeded in func.tags:
            first = next(iter(tensors_in(args)), None)
            device = kwargs.get("device") or ("cpu" if first is None else first.device)
            if torch.device(device).type == "cpu":
                self._before_host_draw()
        self._limit.before(func, args, kwargs)
        return written

    def keep(self, tensor: Tensor) -> None:
        """Saves the values that a write is about to replace, unless they are the replay's own."""
        if self.is_fresh(tensor) or self._blocks.holds(tensor):
            return
        storage = storage_of(tensor)
        if storage is None or dispatches_itself(tensor) or tensor.is_nested:
            with unseen(tensor):
                self._restorers.callback(_copy_into, tensor.data, tensor.detach().clone())
            return
        if not _has_memory(storage):
            return
        data = bytes_of(tensor)
        if (key := (storage._cdata, data.storage_offset(), len(data))) in self._kept:
            return
        self._kept.add(key)
        if self._copied + len(data) <= _MAX_COPIED_BYTES:
            self._copied += len(data)
            with unseen():
                self._restorers.callback(_copy_into, data, data.clone())
        else:
            self._restorers.callback(self._file.read, write_or_refuse(self._file, data), data)

    def keep_generator(self, generator: torch.Generator) -> None:
        with unseen():
            self._restorers.callback(generator.set_state, generator.get_state())

    def undo(self) -> None:
        with torch.no_grad():
            self._restorers.close()


def _has_memory(storage: torch.UntypedStorage) -> bool:
    """The placeholder for an activation that a checkpoint has dropped has a size, but no memory."""
    try:
        return bool(storage.data_ptr())
    except RuntimeError:
        return False


def _copy_into(target: Tensor, values: Tensor) -> None:
    with unseen(target):
        target.copy_(values)

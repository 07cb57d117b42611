"""Carries out a replay's collectives without the job's process groups.

torch.distributed, DTensor and Megatron all end in the operators that are listed here. Each becomes
one exchange of host tensors between the ranks of its group, and a reduction is then made locally.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..core.torch_internals import TorchDispatchMode, is_faking
from ..isolation.barrier import Refused
from ..observe.measure import all_finite, unseen
from ..observe.nested import tensors_in

# Is given a collective's name, its ranks, and a tensor for each. Returns the tensor from each.
Exchange = Callable[[str, list[int], list[Tensor]], list[Tensor]]

_KINDS = {
    "all_reduce": re.compile("all_?reduce"),
    "all_gather": re.compile("all_?gather(?!_coalesced)"),
    "reduce_scatter": re.compile("reduce_scatter"),
    "all_to_all": re.compile("alltoall|all_to_all"),
    "broadcast": re.compile("broadcast"),
}
_NAMESPACES = ("c10d", "_c10d_functional")
_LOCAL = {"wait_tensor", "wait_tensors", "_wrap_tensor_autograd", "check_for_nan"}
# Libraries whose kernels reach other ranks by themselves.
OTHER_TRANSPORTS = re.compile("c10d|symm_mem|nvshmem|deep_?ep|hybrid_?ep|shard_dim_alltoall")
REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    # In the order of torch's ReduceOp.
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}


@functools.cache
def is_collective(func: Any) -> bool:
    name = str(func.name())
    return bool(OTHER_TRANSPORTS.search(name)) and name.rpartition(":")[2] not in _LOCAL


@dataclass
class Collective:
    """One call of a collective operator. A coalesced one has several items."""

    kind: str
    given: dict[str, Any]  # its arguments, by name
    # For each item: one tensor, or one for each rank. A functional collective has no targets.
    sources: list[list[Tensor]]
    targets: list[list[Tensor]]

    @staticmethod
    def of(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Collective:
        """Raises `Refused` for one that cannot be replayed, such as a send."""
        name = func.overloadpacket.__name__
        kind = next((kind for kind, it in _KINDS.items() if it.search(name)), name)
        if func.namespace not in _NAMESPACES or kind not in (*_KINDS, "barrier"):
            raise Refused(f"the model talks to other ranks by {name.strip('_')}")
        names = [argument.name for argument in func._schema.arguments]
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if kind == "barrier":
            return Collective(kind, given, [], [])
        if func.namespace != "c10d":
            target = args[0] if name.endswith("_") else kwargs.get("out", [])
            return Collective(kind, given, _items(args[0]), _items(target))
        if name == "alltoall_":
            return Collective(kind, given, [args[1]], [args[0]])
        is_in_place = kind in ("all_reduce", "broadcast")
        return Collective(kind, given, _items(args[0 if is_in_place else 1]), _items(args[0]))

    @functools.cached_property
    def ranks(self) -> list[int]:
        distributed: Any = torch.distributed
        group = self.given.get("process_group", self.given.get("group_name"))
        if isinstance(group, str):
            group = distributed.distributed_c10d._resolve_process_group(group)
        elif not isinstance(group, distributed.ProcessGroup):
            group = distributed.ProcessGroup.unbox(group)
        return list(distributed.get_process_group_ranks(group))

    @property
    def sent(self) -> list[Tensor]:
        """The tensors whose values this rank contributes."""
        root = self.given.get("root_rank", self.given.get("src"))
        is_silent = root is not None and self.ranks[root] != torch.distributed.get_rank()
        return [] if is_silent else tensors_in(self.sources)

    @property
    def reduction(self) -> Callable[[Tensor, Tensor], Tensor] | None:
        return REDUCTIONS[self.reduction_name] if "reduce_op" in self.given else None

    @property
    def reduction_name(self) -> str:
        given = self.given["reduce_op"]
        name = given if isinstance(given, str) else dict(enumerate(REDUCTIONS)).get(given.op())
        if name not in REDUCTIONS:
            raise Refused(f"the model's {self.kind} has a reduction that the probe lacks")
        return str(name)

    def outgoing(self, source: list[Tensor]) -> list[Tensor]:
        count, whole = len(self.ranks), source[0]
        if self.kind in ("all_reduce", "all_gather", "broadcast"):
            return [whole.cpu() if self.sent else whole.new_empty(0)] * count
        if len(source) == count:
            return source
        if sizes := self.given.get("input_split_sizes"):
            return list(whole.split(sizes))
        return list(whole.reshape(-1).tensor_split(count))


class Collectives(TorchDispatchMode):
    """Runs operators for the sandbox. It is on as a mode only inside a tensor subclass's code."""

    supports_higher_order_operators = True

    def __init__(self, exchange: Exchange) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._exchange = exchange
        self._is_distributed = (
            torch.distributed.is_available() and torch.distributed.is_initialized()
        )
        self.has_overflowed = False  # The last reduction made an infinity from finite parts.

    def run(self, func: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # An operation on a DTensor may redistribute its operands, which no mode above it sees.
        if self._is_distributed and is_for_subclass(func, types):
            with self:
                return func(*args, **kwargs)
        return self._call(func, args, kwargs)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if is_faking():
            return func(*args, **(kwargs or {}))
        return (
            NotImplemented if is_for_subclass(func, types) else self._call(func, args, kwargs or {})
        )

    def _call(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_collective(func):
            return func(*args, **kwargs)
        collective, self.has_overflowed = Collective.of(func, args, kwargs), False
        with unseen(), torch.no_grad():
            flat = [self._result(collective, source) for source in collective.sources]
            for values, targets in zip(flat, collective.targets, strict=False):
                parts = values.split([target.numel() for target in targets])
                for target, part in zip(targets, parts, strict=True):
                    # Through `data`, since autograd does not count a collective's write either.
                    target.data.copy_(part.view(target.shape))
            if func.namespace == "c10d":
                work = _finished_work(tensors_in(collective.targets))
                return work if len(func._schema.returns) == 1 else (args[0], work)
            pairs = zip(flat, collective.sources, strict=True)
            results = tensors_in(collective.targets) or [
                _shaped(values, source[0], collective.kind) for values, source in pairs
            ]
        return results[0] if isinstance(args[0], Tensor) else results

    def _result(self, collective: Collective, source: list[Tensor]) -> Tensor:
        """Returns this rank's result for one item, flat and on the host."""
        reduction, parts = collective.reduction, collective.outgoing(source)
        if len(parts) > 1:
            name = f"{collective.kind} of {source[0].dtype}"
            parts = self._exchange(name, collective.ranks, parts)
        parts = [part.reshape(-1).cpu() for part in parts]
        if reduction is None:
            return torch.cat(parts)
        if collective.reduction_name == "avg":
            parts = [part / len(parts) for part in parts]
        total = functools.reduce(reduction, parts[1:], parts[0].clone())
        self.has_overflowed |= not all_finite([total]) and all_finite(parts)
        return total


def is_for_subclass(func: Any, types: Any) -> bool:
    """Whether a tensor subclass will turn the operator into others."""
    own = Tensor.__torch_dispatch__
    return any(cls.__torch_dispatch__ != own for cls in types) and hasattr(func, "overloadpacket")


def _items(argument: Any) -> list[list[Tensor]]:
    items = [argument] if isinstance(argument, Tensor) else argument
    return [[item] if isinstance(item, Tensor) else list(item) for item in items]


def _shaped(flat: Tensor, like: Tensor, kind: str) -> Tensor:
    rest = like.shape[1:]
    rows = flat.numel() // max(math.prod(rest), 1)
    shape = like.shape if kind in ("all_reduce", "broadcast") else (rows, *rest)
    # A new tensor, since autograd treats a view that an operator returns as an alias of an input.
    return like.new_empty(shape).copy_(flat.view(shape))


def _finished_work(result: list[Tensor]) -> object:
    future: torch.futures.Future[list[Tensor]] = torch.futures.Future()
    future.set_result(result)
    bindings: Any = torch._C._distributed_c10d
    return bindings._create_work_from_future(future).boxed()

"""Runs a sharded model in a replay, with only one block's weights in memory at a time.

Each sharded weight gets a stand-in whose storage is empty until its block is called, in forward or
in backward, or until an operation is given it. The block before is freed at that point.
"""

import contextlib
import functools
import re
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from ..core.frameworks import IN_USE
from ..core.sharding import Block, ShardedWeight, Sharding
from ..core.torch_internals import current_autograd_node
from ..observe.measure import on_gradient, unseen
from ..observe.models import Models
from ..observe.nested import floats_in
from .provenance import ByStorage, is_freed, storage_of

# Returns a shard that is on its way. It may write it straight into the tensor that it is given.
Incoming = Callable[[Tensor], Tensor]
# Is given a weight, the position of one of its holders, and that holder's shard.
Receiver = Callable[[ShardedWeight, int, Tensor | Incoming], None]

_HOOK = "ulpscope"  # the key in a layer's table of hooks
_TORCHS_NODE = re.compile(r"\w+Backward\d|torch::autograd::(AccumulateGrad|Copy\w+)")


def is_torchs_own(node: Any) -> bool:
    """Whether an autograd node reads tensors only by operations, and not in a kernel of its own."""
    return bool(_TORCHS_NODE.fullmatch(node.name()))


def sharding_of(models: Models) -> Sharding:
    """Describes all models at once, since one may call another's layers."""
    whole = Sharding()
    for _, model in models.items():
        for framework in IN_USE:
            if found := framework.sharding(model):
                whole.add(found)
    return whole


class GatheredBlocks:
    def __init__(
        self,
        sharding: Sharding,
        dtype: torch.dtype | None,
        fetch: Callable[[Block, int, Receiver], None],
    ) -> None:
        """`fetch` is given a block and its size, and passes on each shard of each of its weights.

        With `dtype`, floating-point weights are cast to it.
        """
        self._sharding = sharding
        self._dtype = dtype
        self._fetch = fetch
        self._values: dict[ShardedWeight, Tensor] = {}
        self._block_of: ByStorage[Block] = ByStorage()
        self._inside: dict[Block, set[Module]] = {}
        self._gathered: list[Block] = []
        self._partial: set[Block] = set()  # of those, the ones that lack a weight
        self.before_free: Callable[[Tensor], None] = lambda _: None
        self.on_switch: Callable[[], None] | None = None  # is called as one block makes way

    @property
    def is_in_use(self) -> bool:
        return bool(self._values)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Makes the layers as they were before they were sharded, each on a copy of its state."""
        states: dict[Module, dict[str, Any]] = {}

        def state_of(layer: Module) -> dict[str, Any]:
            if layer not in states:
                state = states[layer] = {**vars(layer), **self._sharding.attributes.get(layer, {})}
                # Not by the table's own methods, since ZeRO's gather what is looked up.
                state["_parameters"] = dict(dict.items(state["_parameters"]))
            return states[layer]

        for layer in self._sharding.attributes:
            state_of(layer)
        for block in self._sharding.blocks:
            self._inside[block] = {part for layer in block.layers for part in layer.modules()}
            for weight in block.weights:
                stand_in = self._stand_in(weight, block)
                for layer, name in weight.owners:
                    state_of(layer).pop(name, None)  # FSDP1 keeps a stale view there
                    state_of(layer)["_parameters"][name] = stand_in
        for layer, blocks in self._blocks_by_layer().items():
            state = state_of(layer)
            before, after = (functools.partial(it, blocks) for it in (self._enter, self._leave))
            state["_forward_pre_hooks"] = OrderedDict(
                {_HOOK: before, **state["_forward_pre_hooks"]}
            )
            state["_forward_hooks"] = OrderedDict({**state["_forward_hooks"], _HOOK: after})

        with contextlib.ExitStack() as undo:
            undo.callback(self._values.clear)
            undo.callback(self.free_all)
            for layer, state in states.items():
                undo.callback(object.__setattr__, layer, "__class__", type(layer))
                undo.callback(object.__setattr__, layer, "__dict__", vars(layer))
                object.__setattr__(layer, "__class__", state.pop("__class__", type(layer)))
                object.__setattr__(layer, "__dict__", state)
            yield

    def holds(self, tensor: Tensor) -> bool:
        """Whether the tensor is a stand-in, or a view of one."""
        return self._block_of.get(tensor) is not None

    def gather_for(self, tensors: Iterable[Tensor]) -> None:
        """Gathers the blocks of any stand-ins among the tensors."""
        held = [(it, block) for it in tensors if (block := self._block_of.get(it))]
        if held:
            self._complete([block for it, block in held if is_freed(it)])
            self._gather([block for _, block in held])

    def free_early(self, weight: Tensor) -> None:
        """Frees one weight of a gathered block. An operation that is given it brings all back."""
        block, storage = self._block_of.get(weight), storage_of(weight)
        if block in self._gathered and block and storage is not None:
            self._partial.add(block)
            storage.resize_(0)

    @contextlib.contextmanager
    def interrupted(self) -> Iterator[None]:
        """Brings back the blocks that are gathered now, for a fused kernel's backward."""
        before, node = list(self._gathered), current_autograd_node()
        yield
        if not (node and is_torchs_own(node)):
            self._gather(before)

    def free_all(self) -> None:
        while self._gathered:
            self._free(self._gathered[-1])

    def _blocks_by_layer(self) -> dict[Module, list[Block]]:
        found: dict[Module, list[Block]] = {}
        for block in self._sharding.blocks:
            for layer in block.layers:
                found.setdefault(layer, []).append(block)
        return found

    def _stand_in(self, weight: ShardedWeight, block: Block) -> Parameter:
        dtype = self._dtype if self._dtype and weight.dtype.is_floating_point else weight.dtype
        with unseen():
            values = torch.empty(weight.shape, dtype=dtype, device=block.device)
            # Writes through `data` do not count as changes of what autograd has saved.
            self._values[weight] = values.data
        with torch.no_grad():
            stand_in = Parameter(
                weight.wrap(values) if weight.wrap else values, weight.requires_grad
            )
        self._block_of[values] = block
        values.untyped_storage().resize_(0)
        return stand_in

    # A fused kernel reads weights with no operation that torch sees. These two hooks gather them at
    # the points where the framework does.

    def _enter(self, blocks: list[Block], _layer: Module, _args: object) -> None:
        self._complete(blocks)
        self._gather(blocks)

    def _leave(self, blocks: list[Block], _layer: Module, _args: object, output: object) -> None:
        for tensor in floats_in(output):
            if tensor.grad_fn is not None:
                on_gradient(tensor, lambda _: self._gather(blocks))

    def _complete(self, blocks: list[Block]) -> None:
        """Makes the next gather fetch those again that lack a weight."""
        for block in self._partial.intersection(blocks):
            self._free(block)

    def _gather(self, blocks: list[Block]) -> None:
        missing = [block for block in dict.fromkeys(blocks) if block not in self._gathered]
        if not missing:
            return
        done = [it for it in self._gathered if not any(self._are_nested(it, b) for b in blocks)]
        if done and self.on_switch:
            self.on_switch()
        for other in done:
            self._free(other)
        with unseen(), torch.no_grad():
            for block in missing:
                self._fetch(
                    block, sum(self._values[it].nbytes for it in block.weights), self._receive
                )
                self._gathered.append(block)

    def _are_nested(self, one: Block, other: Block) -> bool:
        pairs = ((one, other), (other, one))
        return any(not self._inside[outer].isdisjoint(inner.layers) for outer, inner in pairs)

    def _receive(self, weight: ShardedWeight, position: int, shard: Tensor | Incoming) -> None:
        values = self._values[weight]
        if not values.untyped_storage().nbytes():
            values.untyped_storage().resize_(values.nbytes)
        whole = values.view(-1) if weight.axis is None else values
        start, length = sum(weight.lengths[:position]), weight.lengths[position]
        part = whole.narrow(weight.axis or 0, start, length)
        if not isinstance(shard, Tensor):
            shard = shard(part)
        if shard is not part and shard.numel():
            part.copy_(shard.to(dtype=weight.dtype).reshape(part.shape))

    def _free(self, block: Block) -> None:
        self._gathered.remove(block)
        self._partial.discard(block)
        with unseen():
            for weight in block.weights:
                self.before_free(self._values[weight])
                self._values[weight].untyped_storage().resize_(0)

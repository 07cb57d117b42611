"""Runs a sharded model in a replay, with only one block's weights in memory at a time.

Each sharded weight gets a stand-in whose storage is empty until its block is called, in forward or
in backward, or until an operation is given it. The block before is freed at that point.

A search holds even less of a block: see `split`.
"""

import contextlib
import functools
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Linear, Module, Parameter, functional

from ..core.frameworks import IN_USE
from ..core.sharding import Block, ShardedWeight, Sharding
from ..core.torch_internals import current_autograd_node
from ..observe.measure import on_gradient, unseen
from ..observe.models import Models
from ..observe.nested import floats_in
from .provenance import ByStorage

# Returns a shard that is on its way. It may write it straight into the tensor that it is given.
Incoming = Callable[[Tensor], Tensor]
# Is given a weight, the position of one of its holders, and that holder's shard.
Receiver = Callable[[ShardedWeight, int, Tensor | Incoming], None]

_MAX_FETCHES = 3  # of one weight, while its block is gathered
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
        fetch: Callable[[Block, list[ShardedWeight], int, Receiver], None],
    ) -> None:
        """`fetch` is given weights of a block and their size, and passes on each of their shards.

        With `dtype`, floating-point weights are cast to it.
        """
        self._sharding = sharding
        self._dtype = dtype
        self._fetch = fetch
        self._values: dict[ShardedWeight, Tensor] = {}
        self._held: ByStorage[tuple[Block, ShardedWeight]] = ByStorage()
        self._inside: dict[Block, set[Module]] = {}
        self._gathered: dict[Block, set[ShardedWeight]] = {}  # with the weights that are in memory
        # For a weight that waits for an operation: those that are fetched with it.
        self._parts: dict[ShardedWeight, tuple[ShardedWeight, ...]] = {}
        # Since their block was gathered:
        self._fetches: Counter[ShardedWeight] = Counter()
        self._used: set[ShardedWeight] = set()
        self._saved_bytes: Callable[[], int] = int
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

    def split(self, saved_bytes: Callable[[], int]) -> None:
        """Holds about half of a block's linear layers at a time, as operations are given them.

        A block goes back to being whole if other code than torch's reaches one of their weights, if
        it keeps switching between them, or if `saved_bytes` of activations outweigh them anyway.
        """
        self._saved_bytes = saved_bytes
        for block in self._inside:
            half = self._bytes_of(block.weights) / 2
            parts: list[list[ShardedWeight]] = []
            for weight in filter(_is_of_linear_layer, block.weights):
                if not parts or self._bytes_of([*parts[-1], weight]) > half:
                    parts.append([])
                parts[-1].append(weight)
            for part in map(tuple, parts if len(parts) > 1 else ()):
                self._parts.update(dict.fromkeys(part, part))

    def keep_whole(self, tensor: Tensor) -> None:
        """Hears of a tensor that code has reached which could pass it to a kernel."""
        if self._parts and (held := self._held.get(tensor)) and held[1] in self._parts:
            self._join_parts(held[0])

    def holds(self, tensor: Tensor) -> bool:
        """Whether the tensor is a stand-in, or a view of one."""
        return self._held.get(tensor) is not None

    def gather_for(self, tensors: Iterable[Tensor]) -> None:
        """Gathers any stand-ins among the tensors, with their blocks."""
        needed: dict[Block, list[ShardedWeight]] = {}
        for block, weight in filter(None, map(self._held.get, tensors if self._values else ())):
            needed.setdefault(block, []).append(weight)
        if needed:
            self._gather(list(needed))
        for block, weights in needed.items():
            if not self._gathered[block].issuperset(weights):
                self._bring_in(block, weights)
            self._used.update(weights)

    def free_early(self, weight: Tensor) -> None:
        """Frees one weight of a gathered block. An operation that is given it brings it back."""
        if (held := self._held.get(weight)) and held[0] in self._gathered:
            self._free(held[0], [held[1]])

    @contextlib.contextmanager
    def interrupted(self) -> Iterator[None]:
        """Brings back the blocks that are gathered now, for a fused kernel's backward."""
        before, node = list(self._gathered), current_autograd_node()
        yield
        if not (node and is_torchs_own(node)):
            self._gather(before)

    def free_all(self) -> None:
        for block in reversed(list(self._gathered)):
            self._leave_block(block)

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
        self._held[values] = block, weight
        values.untyped_storage().resize_(0)
        return stand_in

    # A fused kernel reads weights with no operation that torch sees. These two hooks gather them at
    # the points where the framework does.

    def _enter(self, blocks: list[Block], _layer: Module, _args: object) -> None:
        self._gather(blocks)
        for block in blocks:
            self._complete(block)

    def _leave(self, blocks: list[Block], _layer: Module, _args: object, output: object) -> None:
        for tensor in floats_in(output):
            if tensor.grad_fn is not None:
                on_gradient(tensor, lambda _: self._gather(blocks))

    def _complete(self, block: Block) -> None:
        """Fetches all that a gathered block lacks, except for weights that wait for operations."""
        self._load(block, [it for it in block.weights if it not in self._parts])

    def _gather(self, blocks: list[Block]) -> None:
        missing = [block for block in dict.fromkeys(blocks) if block not in self._gathered]
        if not missing:
            return
        others = (it for it in self._gathered if it not in blocks)
        done = [it for it in others if not any(self._are_nested(it, b) for b in blocks)]
        if done and self.on_switch:
            self.on_switch()
        for other in done:
            self._leave_block(other)
        for block in missing:
            self._gathered[block] = set()
            self._complete(block)

    def _bring_in(self, block: Block, weights: list[ShardedWeight]) -> None:
        """Fetches weights that an operation needs, in place of the block's other parts."""
        parts = {it for weight in weights for it in self._parts.get(weight, ())}
        wanted, present = (parts - self._used).union(weights), self._gathered[block]
        is_switch = any(it in self._parts for it in wanted - present)
        others = [it for it in present - parts if it in self._parts] if is_switch else []
        is_repeated = any(self._fetches[it] >= _MAX_FETCHES for it in wanted - present)
        if is_switch and (is_repeated or (others and self._saved_bytes() > self._bytes_of(others))):
            self._join_parts(block)
            return
        if others and self.on_switch:
            self.on_switch()
        self._free(block, others)
        self._load(block, [it for it in block.weights if it in wanted])

    def _join_parts(self, block: Block) -> None:
        for weight in block.weights:
            self._parts.pop(weight, None)
        if block in self._gathered:
            self._complete(block)

    def _load(self, block: Block, weights: list[ShardedWeight]) -> None:
        if missing := [it for it in weights if it not in self._gathered[block]]:
            try:
                with unseen(), torch.no_grad():
                    self._fetch(block, missing, self._bytes_of(missing), self._receive)
            except BaseException:
                self._leave_block(block)  # Code that catches the error must not find it gathered.
                raise
            self._gathered[block].update(missing)
            self._fetches.update(missing)

    def _bytes_of(self, weights: list[ShardedWeight]) -> int:
        return sum(self._values[it].nbytes for it in weights)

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

    def _leave_block(self, block: Block) -> None:
        self._free(block, block.weights)
        del self._gathered[block]
        self._used.difference_update(block.weights)
        for weight in block.weights:
            del self._fetches[weight]

    def _free(self, block: Block, weights: list[ShardedWeight]) -> None:
        present = self._gathered[block]
        with unseen():
            for weight in weights:
                if weight in present:
                    self.before_free(self._values[weight])
                    present.remove(weight)
                self._values[weight].untyped_storage().resize_(0)


def _is_of_linear_layer(weight: ShardedWeight) -> bool:
    """Whether only torch's own `Linear.forward` uses it, which hands it straight to an operator."""
    (layer, name), *others = weight.owners
    if others or name != "weight" or not isinstance(layer, Linear):
        return False
    is_own = getattr(layer.forward, "__func__", None) is Linear.forward
    return is_own and str(getattr(functional.linear, "__module__", "")).startswith("torch.")

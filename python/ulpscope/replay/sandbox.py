"""Runs a model again, and undoes its effects on Python objects, tensors and random generators."""

import contextlib
import re
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.nn import Module

from ..core.frameworks import IN_USE, Framework, ask
from ..core.patching import temporarily_replaced
from ..core.sharding import Block, ShardedWeight, Sharding
from ..core.torch_internals import REPLAYS, preserving_version, without_scripts_dispatch_modes
from ..isolation import native
from ..isolation.barrier import Barrier, Refused
from ..isolation.bytecode import Access
from ..observe.compiled import eagerly
from ..observe.measure import unseen
from ..observe.memory import release_host_memory
from ..observe.nested import tensors_in
from . import trust
from .ambient import CPU, RandomState
from .blocks import GatheredBlocks, Receiver
from .collectives import OTHER_TRANSPORTS, Collectives
from .memory_limit import MemoryLimit
from .model_call import ModelCall
from .peers import TALKS, Job, ReplayPeers
from .provenance import ByStorage
from .recompute import Recomputation
from .settings import restoring_settings
from .spill import SpillFile
from .stand_ins import StandIns
from .tracer import Tracer
from .unseen_writes import HANDS_OUT_MEMORY
from .write_guard import WriteGuard

T = TypeVar("T")

_SHARDED = "the model is sharded across ranks"
_HOOKS = [name for name in vars(Module()) if re.fullmatch(r"_(for|back)ward\w*_hooks", name)]


class Sandbox:
    """Runs one replay of `call`. Raises `Refused` if it cannot, or could not undo the effects."""

    trust_in = staticmethod(trust.trust_in)
    is_trusted = staticmethod(trust.is_trusted)

    def __init__(
        self,
        call: ModelCall,
        dtype: torch.dtype | None,
        sharding: Sharding,
        peers: ReplayPeers | None,
        job: Job,
    ) -> None:
        self._call = call
        self._sharding = sharding
        self._peers = peers
        self.blocks = GatheredBlocks(sharding, dtype, self._fetch)
        self.collectives = Collectives(self._exchange)
        self.has_talked = False  # to other ranks, by a collective
        self._spills = job.limits_memory and call.can_spill
        self._may_recompute = self._spills and job.is_traced
        self._file = SpillFile()
        self._stand_ins = StandIns(call, dtype)
        self.barrier = Barrier(self, force=job.is_forced)
        self.limit = MemoryLimit(
            self._file, self.barrier.journal.prune, is_enforced=job.limits_memory
        )
        self._guard = WriteGuard(
            self.barrier,
            self.limit,
            self._file,
            self.uses_host_generator,
            self.blocks,
            self.collectives,
        )
        self._undo = contextlib.ExitStack()
        self._weights: ByStorage[bool] = ByStorage()
        self._reached: dict[int, Tensor] = {}  # the script's own tensors, by id
        self._unsaved: list[Tensor] = []  # of those, the ones that a kernel could still overwrite
        self._rewound: set[int] = set()
        # Called with tensors whose memory is passed to code that torch cannot see.
        self.on_exposure: Callable[[list[Tensor]], None] = lambda _: None

    def _drop_parts(self) -> None:
        """Frees all but the barrier's outcome, since the parts and this object refer to each other.

        Until a full collection they would keep the batch, and thousands of small blocks between
        which the trainer's own tensors would be scattered. That slowed later steps by 5%.
        """
        self.barrier.detach()
        vars(self).update(dict.fromkeys(vars(self).keys() - {"barrier"}))

    def run(self, work: Callable[[Module], T], part: Module | None = None) -> T:
        """Calls `work` with the model, or with `part` of it, in its state from before the call."""
        call = self._call
        module = call.module if part is None else part
        if REPLAYS.missing:
            raise Refused(f"this version of torch lacks {REPLAYS.missing[0]}")
        if module is None:
            raise Refused("the model no longer exists")

        def guarded() -> T:
            self.barrier.paused(self.barrier.reach.follow, [module], Access())
            saving = self.limit.spilling(self._guard.is_fresh, self.barrier)
            with self._guard, saving if self._spills else contextlib.nullcontext():
                return work(module)

        with self._undo as undo:
            undo.callback(self._drop_parts)
            undo.callback(self._file.close)
            undo.callback(self.limit.close)
            undo.enter_context(without_scripts_dispatch_modes())  # such as a count of FLOPs
            undo.callback(self._stop_recomputing)
            if self._is_sharded(module):
                undo.enter_context(self.blocks.installed())
                if self.blocks.is_in_use:
                    self._start_recomputing()
            for framework in IN_USE:
                undo.enter_context(framework.unsharded(module))
            undo.callback(RandomState(call.devices).restore_torch, call.devices)
            call.random.restore_torch(call.devices)
            undo.enter_context(restoring_settings())
            undo.enter_context(torch.autograd.set_detect_anomaly(False))
            # On a device's own thread, backward would run the user's code unseen.
            undo.enter_context(torch.autograd.set_multithreading_enabled(False))
            undo.enter_context(eagerly())
            reentrant = torch.utils.checkpoint.CheckpointFunction
            apply = staticmethod(_non_reentrant_checkpoint)
            undo.enter_context(temporarily_replaced(reentrant, "apply", apply))
            undo.callback(self._stand_ins.restorers.close)
            undo.callback(self._guard.undo)
            return self.barrier.run(guarded)

    @contextlib.contextmanager
    def traced_by(self, tracer: Tracer) -> Iterator[None]:
        """Shows the tracer each operation in this block, and then closes it."""
        self._guard.around, self.on_exposure = tracer.operation, tracer.unseen.exposed
        self.limit.tags += tracer.tags
        try:
            yield
        finally:
            self._guard.around = None
            tracer.close()

    def make_way(self) -> None:
        """Frees what a replay that is about to end by an exception no longer needs.

        Unwinding autograd's engine reads megabytes of torch's libraries into memory.
        """
        if self.limit.holds_one_block:
            self.blocks.free_all()
            release_host_memory()

    def _start_recomputing(self) -> None:
        """Keeps only one block's activations from here on, in a model that spans ranks."""
        guard, blocks = self._guard, self.blocks
        if self._may_recompute and guard.recomputation is None:
            guard.recomputation = Recomputation(self.limit, blocks, guard.is_fresh)
            blocks.on_switch, self.limit.holds_one_block = guard.recomputation.block_ends, True
            blocks.split(self.limit.recent_bytes)

    def _stop_recomputing(self) -> None:
        self._guard.recomputation = self.blocks.on_switch = None  # They refer to each other.

    def _is_sharded(self, module: Module) -> bool:
        """Raises `Refused` up front, since a framework's hooks change state before a collective."""
        sharding, layers = self._sharding, set(module.modules())
        if any(ask(Framework.is_sharded, it) for it in layers - sharding.attributes.keys()):
            raise Refused(_SHARDED)
        weights = (weight for block in sharding.blocks for weight in block.weights)
        owners = {layer for weight in weights for layer, _ in weight.owners}
        if layers.isdisjoint(owners) and layers.isdisjoint(sharding.attributes):
            return False
        if sharding.obstacle:
            raise Refused(sharding.obstacle)
        if self._peers is None and any(len(block.holders) > 1 for block in sharding.blocks):
            raise Refused(_SHARDED)
        return True

    def _fetch(
        self, block: Block, weights: list[ShardedWeight], size: int, receive: Receiver
    ) -> None:
        try:
            self.barrier.check()
            self.limit.make_room(block.device, size)
            own = block.holders.index(torch.distributed.get_rank())
            for weight in weights:
                receive(weight, own, weight.shard)
            if self._peers and len(block.holders) > 1:
                self._peers.fetch(block, weights, receive)
                self._call.was_joint = True
        except Refused as reason:  # Autograd's engine may turn it into another error.
            self.barrier.refusal = str(reason)
            raise

    def _exchange(self, name: str, ranks: list[int], outgoing: list[Tensor]) -> list[Tensor]:
        self._call.has_collectives = True
        if self._peers is None:
            raise Refused(TALKS)
        try:
            received = self._peers.exchange(name, ranks, outgoing)
        except Refused:  # as when the replay of a partner has found the fault
            self.make_way()
            raise
        self._call.was_joint = self.has_talked = True
        self._start_recomputing()
        return received

    def _refuse_transport(self, name: str) -> None:
        self._call.has_collectives = True
        self.barrier.refusal = f"the model talks to other ranks in {name}"
        self.barrier.check()

    # The methods of the barrier's `Framework` protocol

    def claims(self, value: object) -> bool:
        if issubclass(type(value), Tensor):
            return self._reach_tensor(value)  # type: ignore[arg-type]
        if issubclass(type(value), Module) and "_modules" in native.attributes_of(value):
            self._reach_module(value)  # type: ignore[arg-type]
        elif type(value) is torch.Generator and id(value) not in self._rewound:
            if value is torch.default_generator:
                self.uses_host_generator()
            self._guard.keep_generator(value)
        elif self._guard.recomputation and issubclass(type(value), BackwardCFunction):
            self._guard.recomputation.stashes.contexts.add(value)
        return False

    def keeps_state(self, value: object) -> bool:
        """A quasirandom engine does, for one. Modules and tensors are restored in other ways."""
        classes = type(value).__mro__
        is_torchs = any(str(cls.__module__).startswith("torch.") for cls in classes)
        return is_torchs and Module not in classes and Tensor not in classes

    def generator_saved(self, generator: object) -> None:
        if id(generator) not in self._rewound:
            self._rewound.add(id(generator))
            self._call.random.restore_if_global(generator)

    def collective_call(self) -> None:
        if self._guard.is_in_custom_operator:
            self._refuse_transport("a custom operator")

    def native_call(self, function: Any, frame: FrameType) -> None:
        owner = function.__self__
        if function.__name__ in HANDS_OUT_MEMORY and issubclass(type(owner), Tensor):
            self.blocks.gather_for([owner])
            self._keep_from_kernel([owner], frame)
            self.on_exposure([owner])
        elif native.is_kernel(function) and not str(function.__module__).startswith("torch."):
            if OTHER_TRANSPORTS.search(str(function.__module__)):
                self._refuse_transport(function.__module__)
            self.kernel_call(frame)

    def kernel_call(self, frame: FrameType) -> None:
        held = [t for value in list(frame.f_locals.values()) for t in tensors_in(value, depth=1)]
        self.blocks.gather_for(held)
        self._keep_from_kernel([*self._unsaved, *held], frame)
        self._unsaved.clear()
        self.on_exposure(held)

    def _keep_from_kernel(self, tensors: list[Tensor], caller: FrameType) -> None:
        # No kernel of a forward or a backward writes to a weight.
        writable = [tensor for tensor in tensors if not self._weights.get(tensor)]
        for tensor in writable:
            self._guard.keep(tensor)
        if self._guard.recomputation:
            self._guard.recomputation.kernel_gets(writable, caller)

    def _reach_module(self, module: Module) -> None:
        for layer in self._stand_ins.isolate(module):
            weights = list(layer.parameters(recurse=False))
            for weight in weights:
                self._weights[weight] = True
            # torch calls the hooks, and `ctx.saved_tensors` gives a weight with its `main_grad`,
            # so no name in the user's code need lead to these.
            hooks = [hook for table in _HOOKS for hook in vars(layer).get(table, {}).values()]
            attached = [it for weight in weights for it in vars(weight).values()]
            self.barrier.reach.follow([*hooks, *tensors_in(attached, depth=1)], Access())

    def _reach_tensor(self, tensor: Tensor) -> bool:
        """Saves a tensor's state. Returns False if the user's attributes on it must be followed."""
        self.blocks.keep_whole(tensor)
        if id(tensor) not in self._reached and not self._guard.is_fresh(tensor):
            self._reached[id(tensor)] = tensor
            self._unsaved.append(tensor)
            if id(tensor) not in self._stand_ins.made:
                self._undo.enter_context(_restoring(tensor))
                if not tensor.is_leaf:
                    self._guard.in_live_graph.add(id(tensor))
        return id(tensor) not in self._reached

    def uses_host_generator(self) -> None:
        """Rewinds the CPU generator only on first use, since a data loader may be using it."""
        if id(torch.default_generator) not in self._rewound:
            self._rewound.add(id(torch.default_generator))
            self._guard.keep_generator(torch.default_generator)
            with unseen():
                self._call.random.restore_torch([CPU])


@contextlib.contextmanager
def _restoring(tensor: Tensor) -> Iterator[None]:
    """Restores a tensor's storage, gradient, hooks and version on exit, but not its values."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_inference():
        yield
        return
    with unseen():
        data, was_leaf, required = tensor.data, tensor.is_leaf, tensor.requires_grad
        gradient = tensor.grad if was_leaf else None
        hooks = dict(tensor._backward_hooks or {})
    try:
        with preserving_version(tensor):
            yield
    finally:
        with unseen():
            if was_leaf and tensor._base is None and not tensor.is_leaf:
                tensor.detach_()
            is_dense = tensor.layout is torch.strided and not tensor.is_nested
            if is_dense and not (tensor.is_meta or tensor.is_set_to(data)):
                tensor.data = data
            if was_leaf and _is_leaf(tensor):
                tensor.requires_grad_(required).grad = gradient
            table = tensor._backward_hooks or {}
            for key in table.keys() - hooks.keys():
                del table[key]


def _is_leaf(tensor: Tensor) -> bool:
    """torch raises for a custom function's output if it is a view whose version has changed."""
    try:
        return tensor.is_leaf
    except RuntimeError:
        return False


def _non_reentrant_checkpoint(function: Callable[..., Any], preserve_rng: bool, *args: Any) -> Any:
    """Replaces a reentrant checkpoint, which needs `backward()` and would write real gradients."""
    return torch.utils.checkpoint.checkpoint(
        function, *args, use_reentrant=False, preserve_rng_state=preserve_rng
    )

"""Which weights are sharded, and which other ranks must hold the same ones.

Only what the script has declared counts, through DDP or a hybrid FSDP2 mesh. Ranks that merely look
alike may be tensor-parallel, or train models of their own.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from ..diagnose.reduction import spans_job
from ..observe.models import Models, is_fsdp2, layers_of
from ..observe.optimizers import Optimizers, parameters_of
from ..observe.source import Frame
from .unsharded import Shards, fsdp_groups, ranks_along

# torch's communication hooks give every replica the same gradients, save these.
_TORCH_HOOKS = "torch.distributed.algorithms"
_LOCAL_HOOKS = ("post_localSGD_hook", "noop_hook")


@dataclass
class Replicated:
    """Parameters that the same ranks hold."""

    ranks: tuple[int, ...]
    group: Any  # the process group that averages their gradients
    parameters: set[int] = field(default_factory=set)  # by id


class Layout:
    def __init__(self, models: Models, optimizers: Optimizers) -> None:
        self.models = models
        self._optimizers = optimizers
        self.wrappers: weakref.WeakSet[Any] = weakref.WeakSet()

    def find_wrappers(self) -> None:
        """Those that were built before the probe started."""
        everything = gc.get_objects()
        self.wrappers |= {o for o in everything if issubclass(type(o), DistributedDataParallel)}

    @property
    def is_data_parallel(self) -> bool:
        return bool(self.wrappers) or bool(self.sharded_blocks())

    def is_trained_by_all(self, optimizer: Optimizer) -> bool:
        """Whether it holds a weight whose gradient takes a collective of every rank."""
        wrappers = (wrapper for wrapper in self.wrappers if spans_job(wrapper.process_group))
        averaged = {id(p) for wrapper in wrappers for p in wrapper.parameters()}
        return any(
            id(p) in averaged or (hasattr(p, "device_mesh") and spans_job(p.device_mesh))
            for p in parameters_of(optimizer)
        )

    def shards(self) -> Shards:
        return Shards([model for _, model in self.models.items()])

    def sharded_blocks(self) -> list[Module]:
        layers = (layer for _, model in self.models.items() for layer in model.modules())
        return [m for m in layers if is_fsdp2(m) or type(m).__name__ == "FullyShardedDataParallel"]

    def gradient_sharers(self) -> tuple[int, ...] | None:
        """The ranks whose shards make up the whole model, where that is one list for all of it."""
        parameters: list[Any] = [parameter for _, parameter in self.trained()]
        lines = set()
        for parameter in parameters:
            placements = getattr(parameter, "placements", ())
            split = [index for index, it in enumerate(placements) if not it.is_replicate()]
            lines.add(ranks_along(parameter, split[0]) if len(split) == 1 else None)
        return lines.pop() if len(lines) == 1 else None

    def trained(self) -> Iterator[tuple[Frame, Tensor]]:
        """The parameters that only an optimizer changes, each once."""
        for wrapper in self.wrappers:  # a compiled one's calls are not seen
            if not isinstance(wrapper.module, torch.nn.ParameterList):
                self.models.find(wrapper.module)
        held = {id(p) for optimizer in self._optimizers.built() for p in parameters_of(optimizer)}
        for _, model in self.models.items():
            for _, layer in layers_of(model):
                if vars(layer).get("max_norm") is not None:  # forward rescales the rows it reads
                    held -= set(map(id, layer.parameters(recurse=False)))
        for label, tensor in self.models.tensors():
            if id(tensor) in held and tensor.requires_grad:
                held.remove(id(tensor))
                yield label, tensor

    def replicated(self) -> list[Replicated]:
        found: dict[tuple[int, ...], Replicated] = {}

        def add(group: Any, parameters: list[Tensor]) -> None:
            if group in torch.distributed.distributed_c10d._world.pg_map and group.size() > 1:
                ranks = tuple(torch.distributed.get_process_group_ranks(group))
                entry = found.setdefault(ranks, Replicated(ranks, group))
                entry.parameters.update(map(id, parameters))

        for wrapper in self.wrappers:
            add(wrapper.process_group, wrapper._module_parameters)
        for group in self._hybrid_groups():
            shards = [parameter.sharded_param for parameter in group.fsdp_params]
            add(group.mesh_info.replicate_process_group, shards)
        return list(found.values())

    def keeps_gradients_local(self) -> bool:
        """Whether the script has set the averaging aside, or put code of its own in its place."""
        hooks = [hook for wrapper in self.wrappers for hook, _ in wrapper._comm_hooks]
        return any(
            getattr(hook, "__name__", "") in _LOCAL_HOOKS
            or not str(getattr(hook, "__module__", "")).startswith(_TORCH_HOOKS)
            for hook in hooks
        ) or not all(group.all_reduce_grads for group in self._hybrid_groups())

    def _hybrid_groups(self) -> list[Any]:
        groups = (group for _, model in self.models.items() for group in fsdp_groups(model))
        return [group for group in groups if group.mesh_info.replicate_mesh_dim is not None]

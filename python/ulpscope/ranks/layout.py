"""Which weights are sharded, and which other ranks must hold the same ones.

Only what the script has declared to a framework counts. Ranks that merely look alike may be
tensor-parallel, or train models of their own.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from ..core import frameworks
from ..core.frameworks import Framework
from ..observe.measure import unseen
from ..observe.models import is_sharded
from ..observe.optimizers import parameters_of
from ..observe.trained import trained_weights
from ..step.context import Context


@dataclass
class Replicated:
    """Parameters that are replicated on the same set of ranks."""

    ranks: tuple[int, ...]
    group: Any  # the process group that averages their gradients
    parameters: set[int] = field(default_factory=set)  # by id


class Layout:
    def __init__(self, context: Context) -> None:
        self.context = context

    @property
    def is_sharded(self) -> bool:
        return any(is_sharded(model) for _, model in self.context.models.items())

    @property
    def is_data_parallel(self) -> bool:
        return bool(frameworks.collect(Framework.replicated_models)) or self.is_sharded

    def is_trained_by_all(self, optimizer: Optimizer) -> bool:
        """Returns whether it holds a weight whose gradient takes a collective of every rank."""
        groups = frameworks.collect(Framework.replica_groups)
        averaged = {id(p) for group, held in groups if spans_job(group) for p in held}
        return any(
            id(p) in averaged or (hasattr(p, "device_mesh") and spans_job(p.device_mesh))
            for p in parameters_of(optimizer)
        )

    def gradient_sharers(self) -> tuple[int, ...] | None:
        """Returns the ranks whose shards make up the model, if they are the same for all of it."""
        lines = set()
        for parameter in trained_weights(self.context.models, self.context.optimizers).values():
            placements = getattr(parameter, "placements", ())
            split = [index for index, it in enumerate(placements) if not it.is_replicate()]
            lines.add(ranks_along(parameter, split[0]) if len(split) == 1 else None)
        return lines.pop() if len(lines) == 1 else None

    def replicated(self) -> list[Replicated]:
        found: dict[tuple[int, ...], Replicated] = {}
        for group, parameters in frameworks.collect(Framework.replica_groups):
            if group in torch.distributed.distributed_c10d._world.pg_map and group.size() > 1:
                ranks = tuple(torch.distributed.get_process_group_ranks(group))
                entry = found.setdefault(ranks, Replicated(ranks, group))
                entry.parameters.update(map(id, parameters))
        return list(found.values())


def spans_job(group: Any) -> bool:
    distributed = torch.distributed
    return distributed.is_initialized() and bool(group.size() == distributed.get_world_size())


def ranks_along(tensor: Any, dimension: int) -> tuple[int, ...]:
    """Returns this rank and its neighbours along one dimension of a DTensor's mesh."""
    index = tensor.device_mesh.get_coordinate()
    with unseen():
        line = tensor.device_mesh.mesh[(*index[:dimension], slice(None), *index[dimension + 1 :])]
        return tuple(line.tolist())

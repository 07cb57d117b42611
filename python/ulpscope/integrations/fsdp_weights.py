"""Lets a model that FSDP2 has sharded be replayed, on weights that are gathered from all ranks.

The shards travel over a gloo group that is made for the purpose, with a timeout of its own. The
training group is never used, so a rank that does not come costs time and nothing else.
"""

import contextlib
import datetime
import functools
import math
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.utils.weak import WeakIdKeyDictionary

from ..core.frameworks import has_class
from ..core.torch_internals import tree_map_only
from ..observe.measure import unseen
from ..observe.shards import local_shard
from ..ranks.layout import ranks_along

MAX_BYTES = 2 << 30  # of whole weights, on the host of every rank


def is_fsdp2(module: Module) -> bool:
    return has_class(module, ("FSDPModule",))


def parameter_groups(model: Module) -> list[Any]:
    """Returns FSDP2's records of the parameters that it gathers together."""
    states = (layer._get_fsdp_state() for layer in model.modules() if is_fsdp2(layer))  # type: ignore[operator]
    groups = (
        group
        for state in states
        for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    )
    return list({id(group): group for group in groups if group}.values())


class Shards:
    """The sharded parameters of some models, each with the dtype that it computes in."""

    def __init__(self, groups: list[Any]) -> None:
        held = [p for group in groups for p in group.fsdp_params]
        self._shards = [
            (p.sharded_param, p.mp_policy.param_dtype or p.sharded_param.dtype) for p in held
        ]
        self._axes = [p.fsdp_placement.dim for p in held]
        lines = set(map(_holders_of, held))
        size = sum(shard.numel() * dtype.itemsize for shard, dtype in self._shards)
        # The ranks that hold the shards. It is empty if those cannot be gathered.
        self.ranks = lines.pop() if len(lines) == 1 and size <= MAX_BYTES else ()

    def if_whole(self) -> list[tuple[Tensor, Tensor]]:
        """Returns what `gather` would, if this rank holds every shard."""
        shards = self._shards if len(self.ranks) == 1 else []
        with unseen(), torch.no_grad():
            return [(shard, local_shard(shard).to(dtype)) for shard, dtype in shards]

    def gather(self, store: Any, occasion: str, seconds: float) -> list[tuple[Tensor, Tensor]]:
        """Returns each shard with its whole value. It raises RuntimeError if a rank is late."""
        distributed: Any = torch.distributed
        ranks = self.ranks
        group = distributed.ProcessGroupGloo(
            distributed.PrefixStore(f"{occasion}/{ranks[0]}", store),
            ranks.index(distributed.get_rank()),
            len(ranks),
            datetime.timedelta(seconds=seconds),
        )

        def gather(own: Tensor) -> list[Tensor]:
            parts = [torch.empty_like(own) for _ in ranks]
            as_bytes = [part.view(-1).view(torch.uint8) for part in (own, *parts)]
            group.allgather([as_bytes[1:]], as_bytes[:1]).wait()
            return parts

        with unseen(), torch.no_grad():
            # Gloo ends the process over tensors of unequal size, so the plans are compared first.
            plan = zlib.crc32(repr([(s.shape, s.placements, d) for s, d in self._shards]).encode())
            if any(other != plan for other in gather(torch.tensor([plan], device="cpu"))):
                return []
            gathered = []
            for (shard, dtype), axis in zip(self._shards, self._axes, strict=True):
                local = local_shard(shard)
                shape = list(shard.shape)
                shape[axis] = -(-shape[axis] // len(ranks))  # the last shards may be short
                padded = torch.zeros(shape, dtype=dtype, device="cpu")
                if local.numel():
                    padded.narrow(axis, 0, local.shape[axis]).copy_(local)
                joined = torch.cat(gather(padded), axis).narrow(axis, 0, shard.shape[axis])
                gathered.append((shard, joined.contiguous()))
        return gathered


def _holders_of(parameter: Any) -> tuple[int, ...]:
    """Returns the ranks whose shards make up a parameter, or none if a replay cannot use it."""
    shard = parameter.sharded_param
    if type(local_shard(shard)) is not Tensor:  # as a float8 shard is not
        return ()
    if not parameter.is_dtensor:
        return ranks_along(shard, shard.device_mesh.ndim - 1)
    # Under `spmd_types` a parameter is stored on the whole mesh, but computes as a plain tensor.
    # Tensor parallelism would split it further, and call collectives in the replay.
    group = getattr(parameter.mesh_info, "shard_process_group", None)
    if group is None or not getattr(parameter, "is_spmd_types", False):
        return ()
    sizes = zip(shard.placements, shard.device_mesh.shape, strict=True)
    pieces = math.prod(size for placement, size in sizes if not placement.is_replicate())
    return tuple(torch.distributed.get_process_group_ranks(group)) if pieces == group.size() else ()


@contextlib.contextmanager
def unsharded(module: Module, gathered: WeakIdKeyDictionary) -> Iterator[None]:
    """Makes the module as it was before `fully_shard`, with the gathered weights."""
    plain: dict[int, Parameter] = {}

    def whole(parameter: Any) -> Any:
        if parameter is None or parameter not in gathered:
            return parameter
        if id(parameter) not in plain:
            value = gathered[parameter].to(device)
            plain[id(parameter)] = Parameter(value, parameter.requires_grad)
        return plain[id(parameter)]

    units = [layer._get_fsdp_state() for layer in module.modules() if is_fsdp2(layer)]  # type: ignore[operator]
    # With CPU offload the shards are not where the model computes.
    device = units[0]._device if units else next((p.device for p in module.parameters()), None)
    with contextlib.ExitStack() as undo:
        for layer in list(module.modules()):
            state = dict(vars(layer))
            state["_parameters"] = {key: whole(p) for key, p in layer._parameters.items()}
            if is_fsdp2(layer):
                _replace_hooks(state, layer._get_fsdp_state()._mp_policy, device)  # type: ignore[operator]
                undo.callback(object.__setattr__, layer, "__class__", type(layer))
                object.__setattr__(layer, "__class__", type(layer).__bases__[-1])
            undo.callback(object.__setattr__, layer, "__dict__", vars(layer))
            object.__setattr__(layer, "__dict__", state)
        yield


def _replace_hooks(state: dict[str, Any], policy: Any, device: torch.device | None) -> None:
    """Replaces FSDP's hooks with ones that only cast the inputs and outputs."""
    inputs = policy.param_dtype if policy.cast_forward_inputs else None

    def cast(dtype: torch.dtype | None, tensor: Tensor) -> Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    def before(_module: Module, args: Any, kwargs: Any) -> Any:
        return tree_map_only(Tensor, functools.partial(cast, inputs), (args, kwargs))

    def after(_module: Module, _args: Any, output: Any) -> Any:
        if policy.output_dtype is None:
            return None
        return tree_map_only(Tensor, functools.partial(cast, policy.output_dtype), output)

    for hooks, replacement in (("_forward_pre_hooks", before), ("_forward_hooks", after)):
        state[hooks] = OrderedDict(
            (key, replacement if _is_fsdp_hook(hook) else hook)
            for key, hook in state[hooks].items()
        )


def _is_fsdp_hook(hook: object) -> bool:
    return str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")

"""Describes the shards of FSDP2 and FSDP1, and the casts that they make around a block."""

import functools
import itertools
import math
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..core.frameworks import has_class
from ..core.sharding import Block, ShardedWeight, Sharding, chunk_lengths
from ..core.torch_internals import tree_map_only
from ..observe.measure import unseen
from ..observe.shards import local_shard, stored_values

# A float8 layer that is given the unquantized weight casts it as the all-gather would have.
_CAST_BY_ITS_LAYER = ("WeightWithDynamicFloat8CastTensor",)


def is_fsdp2(module: Module) -> bool:
    return has_class(module, ("FSDPModule",))


def parameter_groups(model: Module) -> list[Any]:
    """Returns FSDP2's records of the parameters that it gathers together."""
    states = (layer._get_fsdp_state() for layer in model.modules() if is_fsdp2(layer))  # type: ignore[operator]
    return list({id(group): group for state in states for group in _groups_of(state)}.values())


def _groups_of(state: Any) -> list[Any]:
    groups = getattr(state, "_fsdp_param_groups", None)
    return list(filter(None, [state._fsdp_param_group] if groups is None else groups))


def first_trained(model: Module) -> Any:
    """Returns FSDP2's record of a weight in the model's first trained layer, if there is one."""
    order = {id(layer): at for at, layer in enumerate(model.modules())}
    records = (it for group in parameter_groups(model) for it in group.fsdp_params)
    trained = (it for it in records if it.sharded_param.requires_grad)
    return min(trained, key=lambda it: order.get(id(it._module_info.module), 0), default=None)


def unreduced_gradient(record: Any) -> Tensor | None:
    """Returns the gradient that FSDP2 keeps whole under `set_requires_gradient_sync(False)`."""
    gradient: Tensor | None = record.unsharded_accumulated_grad
    if gradient is None and hasattr(record, "_unsharded_param"):
        return record._unsharded_param.grad  # type: ignore[no-any-return]
    return gradient


def fsdp2_sharding(model: Module) -> Sharding:
    sharding = Sharding()
    for layer in filter(is_fsdp2, model.modules()):
        sharding.attributes[layer] = _without_fsdp2(layer, layer._get_fsdp_state())  # type: ignore[operator]
    for group in parameter_groups(model):
        blocks: dict[tuple[int, ...], Block] = {}  # Experts may be spread over other ranks.
        for parameter in group.fsdp_params:
            holders = _ranks_of(getattr(parameter.mesh_info, "shard_process_group", None))
            block = blocks.setdefault(
                holders, Block(list(group.modules), holders, [], group.device)
            )
            shard = local_shard(parameter.sharded_param)
            if type(shard) is not Tensor and not has_class(shard, _CAST_BY_ITS_LAYER):
                sharding.obstacle = f"its shards are of the class {type(shard).__name__}"
            block.weights.append(_fsdp2_weight(parameter, shard, len(holders)))
        sharding.blocks += blocks.values()
    return sharding


def _fsdp2_weight(parameter: Any, shard: Tensor, count: int) -> ShardedWeight:
    info, shape, axis = parameter._module_info, parameter._orig_size, parameter.fsdp_placement.dim
    owners = [(info.module, info.param_name)]
    owners += zip(info.shared_modules, info.shared_param_names, strict=True)
    dtype = getattr(parameter, "param_dtype", None) if type(shard) is Tensor else None
    # Under `spmd_types` a parameter is stored as a DTensor, but computes as a plain tensor.
    wrap = None
    if parameter.is_dtensor and not getattr(parameter, "is_spmd_types", False):
        spec = getattr(parameter, "_tp_spec", None) or parameter._unsharded_dtensor_spec
        wrap = functools.partial(_as_dtensor, type(parameter.sharded_param), spec)
    return ShardedWeight(
        owners,
        stored_values(shard),
        shape,
        dtype or shard.dtype,
        parameter.sharded_param.requires_grad,
        axis,
        chunk_lengths(shape[axis], count),
        wrap,
    )


def _as_dtensor(cls: Any, spec: Any, local: Tensor) -> Tensor:
    whole: Tensor = cls.from_local(
        local, spec.mesh, spec.placements, run_check=False, shape=spec.shape, stride=spec.stride
    )
    return whole


def _without_fsdp2(layer: Module, state: Any) -> dict[str, Any]:
    """Replaces FSDP2's hooks with ones that only cast the inputs and outputs."""
    policy, device = state._mp_policy, state._device
    inputs = policy.param_dtype if policy.cast_forward_inputs else None

    def before(_module: Module, args: Any, kwargs: Any) -> Any:
        return _cast((args, kwargs), inputs, device)

    def after(_module: Module, _args: Any, output: Any) -> Any:
        return policy.output_dtype and _cast(output, policy.output_dtype, device)

    attributes: dict[str, Any] = {"__class__": type(layer).__bases__[-1]}
    for table, replacement in (("_forward_pre_hooks", before), ("_forward_hooks", after)):
        attributes[table] = OrderedDict(
            (key, replacement if is_hook_of(hook, "torch.distributed.fsdp") else hook)
            for key, hook in list(vars(layer)[table].items())
        )
    return attributes


def is_hook_of(hook: object, packages: str | tuple[str, ...]) -> bool:
    return str(getattr(hook, "__module__", "")).startswith(packages)


def fsdp1_sharding(wrappers: list[Any]) -> Sharding:
    sharding = Sharding()
    for wrapper in wrappers:
        inner, handle, policy = wrapper.module, wrapper._handle, wrapper.mixed_precision
        casts = policy.cast_root_forward_inputs and wrapper._is_root
        dtype = policy.param_dtype if casts or (policy.cast_forward_inputs and handle) else None
        sharding.attributes[wrapper] = {"forward": inner.__call__}
        sharding.attributes[inner] = _without_fsdp1(inner, dtype, wrapper.compute_device)
        if handle:
            holders = _ranks_of(handle.process_group if handle.uses_sharded_strategy else None)
            weights = _fsdp1_weights(handle, holders)
            sharding.blocks.append(Block([inner], holders, weights, wrapper.compute_device))
    return sharding


def _without_fsdp1(
    layer: Module, dtype: torch.dtype | None, device: torch.device
) -> dict[str, Any]:
    """Moves the wrapper's cast into the layer, since a replay calls the root unwrapped."""

    def before(_module: Module, args: Any, kwargs: Any) -> Any:
        return _cast((args, kwargs), dtype, device)

    parameters = dict(layer._parameters)
    parameters.pop("_flat_param", None)
    return {
        "_parameters": parameters,
        "_forward_pre_hooks": OrderedDict({"cast": before, **vars(layer)["_forward_pre_hooks"]}),
        "_forward_pre_hooks_with_kwargs": {"cast": True, **layer._forward_pre_hooks_with_kwargs},
    }


def _fsdp1_weights(handle: Any, holders: tuple[int, ...]) -> list[ShardedWeight]:
    """Cuts this rank's shard of the flat parameter into the weights that it overlaps."""
    flat, position = handle.flat_param, holders.index(torch.distributed.get_rank())
    sizes, shard = flat._numels_with_padding, flat._local_shard
    offsets = zip(itertools.accumulate(sizes, initial=0), flat._is_padding_mask, strict=False)
    starts = [start for start, is_padding in offsets if not is_padding]
    trained = [it.requires_grad for it in flat._params or [flat] * len(starts)]
    weights = {}
    for info, shape, start, requires_grad in zip(
        flat._param_infos, flat._shapes, starts, trained, strict=True
    ):
        total = len(shard) * len(holders)
        lengths = chunk_lengths(total, len(holders), start, start + math.prod(shape))
        first = max(start - position * len(shard), 0)
        with unseen():
            own = shard.detach()[first : first + lengths[position]]
        owner, dtype = (info.module, info.param_name), handle._fwd_bwd_param_dtype
        weights[owner] = ShardedWeight([owner], own, shape, dtype, requires_grad, None, lengths)
    for it in flat._shared_param_infos:
        weights[it.prim_module, it.prim_param_name].owners.append((it.module, it.param_name))
    return list(weights.values())


def _ranks_of(group: Any) -> tuple[int, ...]:
    if group is None:
        return (torch.distributed.get_rank(),)
    return tuple(torch.distributed.get_process_group_ranks(group))


def _cast(value: object, dtype: torch.dtype | None, device: torch.device) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    return tree_map_only(Tensor, cast, value)

"""Finds the layers that FSDP or FSDP2 has sharded, and measures each block's output."""

import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..core.by_identity import ByIdentity
from ..core.frames import Frame
from ..core.frameworks import has_class
from ..core.gaps import STEPS
from ..core.patching import Call, argument
from ..core.sharding import Sharding
from ..core.torch_internals import current_autograd_node, get_eval_frame_callback
from ..observe.measure import Reading
from ..observe.models import unwrap
from ..observe.nested import floats_in
from ..observe.operations import is_being_recorded
from ..observe.source import calling_line
from .fsdp_weights import (
    first_trained,
    fsdp1_sharding,
    fsdp2_sharding,
    is_fsdp2,
    parameter_groups,
    unreduced_gradient,
)
from .integration import Integration, Probe

_MAX_READINGS = 8192
_FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel"
_FSDP2 = "torch.distributed.fsdp._fully_shard._fsdp_param_group"
_GATHERING = "gathering FSDP's weights"
_MICRO_BATCHES = "telling FSDP's micro-batches apart"


class FSDP(Integration):
    part = "the blocks of a sharded model"
    starts_active = False
    wrappers = ("FullyShardedDataParallel",)

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self._labels: dict[int, Frame] = {}  # of the blocks, by id
        # FSDP1's wrappers, by the id of the layer inside. The root is known only as that layer.
        self._wrappers: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()
        self._first_trained: ByIdentity[Callable[[], Any]] = ByIdentity()  # by model

    def install(self) -> None:
        self.patch_later(_FSDP1, "FullyShardedDataParallel.clip_grad_norm_", self._clip)
        self.patch_later(_FSDP1, "FullyShardedDataParallel.forward", self._fsdp1_forward)
        self.patch_later(_FSDP2, "FSDPParamGroup.post_forward", self._fsdp2_post_forward)

    def _clip(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        norm = original(*args, **kwargs)
        self.guard.run(STEPS, self.steps.norm_taken, norm)
        return norm

    def is_sharded(self, layer: Module) -> bool:
        return has_class(layer, ("FSDPModule", *self.wrappers)) or id(layer) in self._wrappers

    def original_class(self, module: Module) -> type | None:
        return type(module).__bases__[-1] if is_fsdp2(module) else None

    def replica_groups(self) -> list[tuple[Any, Iterable[Tensor]]]:
        return [
            (group.mesh_info.replicate_process_group, [p.sharded_param for p in group.fsdp_params])
            for group in self._hybrid_groups()
        ]

    def keeps_gradients_local(self) -> bool:
        return not all(group.all_reduce_grads for group in self._hybrid_groups())

    def unreduced_gradient(self, model: Module) -> Tensor | None:
        def find() -> Tensor | None:
            if (first := self._first_trained.get(model)) is None:
                found = first_trained(model)
                first = self._first_trained.set(model, weakref.ref(found) if found else type(None))
            return unreduced_gradient(record) if (record := first()) else None

        return self.context.gaps.attempt(_MICRO_BATCHES, find) if _FSDP2 in sys.modules else None

    def sharding(self, model: Module) -> Sharding | None:
        def describe() -> Sharding:
            found = fsdp2_sharding(model)
            wrappers = (self._wrappers.get(id(layer)) for layer in model.modules())
            found.add(fsdp1_sharding([it for it in wrappers if it is not None]))
            return found

        is_imported = "torch.distributed.fsdp" in sys.modules
        return self.context.gaps.attempt(_GATHERING, describe) if is_imported else None

    def first_joint_update(self) -> None:
        """Finds the blocks. A model that cannot be replayed still shows which of them failed."""
        models = self.context.models
        layers = (layer for _, model in models.items() for layer in model.modules())
        for block in filter(self.is_sharded, layers):
            # The model's own output says nothing that the loss does not.
            if (label := models.label(unwrap(block))) and label.module:
                self._labels.setdefault(id(block), label)

    def _groups(self) -> list[Any]:
        return [it for _, model in self.context.models.items() for it in parameter_groups(model)]

    def _hybrid_groups(self) -> list[Any]:
        return [it for it in self._groups() if it.mesh_info.replicate_mesh_dim is not None]

    def _fsdp1_forward(self, original: Call, wrapper: Module, *args: Any, **kwargs: Any) -> Any:
        self._wrappers[id(wrapper.module)] = wrapper
        output = original(wrapper, *args, **kwargs)
        if not get_eval_frame_callback():
            self._leave(wrapper, output)
        return output

    def _fsdp2_post_forward(self, original: Call, group: Any, *args: Any, **kwargs: Any) -> Any:
        self._leave(argument(args, kwargs, 0, "module"), argument(args, kwargs, 2, "output"))
        return original(group, *args, **kwargs)

    def _leave(self, module: Module, output: object) -> None:
        if id(module) in self._labels and len(self.context.step.block_outputs) < _MAX_READINGS:
            self.context.gaps.attempt(self.part, self._read, id(module), output)

    def _read(self, key: int, output: object) -> None:
        # A block that is computed again in backward would upset the order.
        is_forward = torch.is_grad_enabled() and current_autograd_node() is None
        for tensor in floats_in(output)[:1] if is_forward and not is_being_recorded() else ():
            if self._labels[key].file is None:
                self._labels[key] = self._labels[key].at(Frame("", **calling_line()))
            self.steps.begin().block_outputs.append((self._labels[key], Reading(tensor)))

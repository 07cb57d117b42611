"""Finds the layers that FSDP or FSDP2 has sharded, and measures each block's output."""

import contextlib
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.weak import WeakIdKeyDictionary

from ..core.frames import Frame
from ..core.frameworks import has_class
from ..core.gaps import STEPS
from ..core.patching import Call, on_undo
from ..core.torch_internals import current_autograd_node, get_eval_frame_callback
from ..observe.measure import Reading
from ..observe.models import unwrap
from ..observe.nested import floats_in
from ..observe.operations import is_being_recorded
from ..observe.source import calling_line
from ..step.step import Update
from .fsdp_weights import Shards, is_fsdp2, parameter_groups, unsharded
from .integration import Integration, Probe

_MAX_READINGS = 8192
_FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel"


class FSDP(Integration):
    part = "the blocks of a sharded model"
    is_active = False
    wrappers = ("FullyShardedDataParallel",)

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self._gathered = WeakIdKeyDictionary()  # by shard: its whole value, on a step that failed
        self._labels: dict[int, Frame] = {}  # of the blocks, by id
        self._hook: object = None

    def install(self) -> None:
        self.patch_later(_FSDP1, "FullyShardedDataParallel.clip_grad_norm_", self._clip)

    def _clip(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        norm = original(*args, **kwargs)
        self.guard.run(STEPS, self.steps.norm_taken, norm)
        return norm

    def is_sharded(self, layer: Module) -> bool:
        return has_class(layer, ("FSDPModule", *self.wrappers))

    def original_class(self, module: Module) -> type | None:
        return type(module).__bases__[-1] if is_fsdp2(module) else None

    def replica_groups(self) -> list[tuple[Any, Iterable[Tensor]]]:
        return [
            (group.mesh_info.replicate_process_group, [p.sharded_param for p in group.fsdp_params])
            for group in self._hybrid_groups()
        ]

    def keeps_gradients_local(self) -> bool:
        return not all(group.all_reduce_grads for group in self._hybrid_groups())

    def can_gather(self) -> bool:
        return bool(Shards(self._groups()).ranks)

    def gather(self, store: Any, name: str, seconds: float) -> None:
        self.is_active = True
        self._gathered.update(Shards(self._groups()).gather(store, name, seconds))

    def unsharded(self, model: Module) -> contextlib.AbstractContextManager[object]:
        undo = contextlib.ExitStack()

        def unshard() -> None:
            weights = self._gathered
            # Trainers use FSDP2 on one device too, for its mixed precision.
            if not weights and self.context.identity.world_size == 1:
                weights = WeakIdKeyDictionary()
                weights.update(Shards(parameter_groups(model)).if_whole())
            if weights:
                undo.enter_context(unsharded(model, weights))

        if self._gathered or "torch.distributed.fsdp" in sys.modules:
            self.context.gaps.attempt(self.part, unshard)
        return undo

    def first_joint_update(self) -> None:
        """Finds the blocks. A model that cannot be replayed still shows which of them failed."""
        models = self.context.models
        layers = (layer for _, model in models.items() for layer in model.modules())
        for block in filter(self.is_sharded, layers):
            # The model's own output says nothing that the loss does not.
            if (label := models.label(unwrap(block))) and label.module:
                self._labels.setdefault(id(block), label)
        if self._labels and not self._hook:
            self._hook = register_module_forward_hook(self._leave)
            on_undo(self._hook.remove)

    def after_update(self, update: Update) -> None:
        self._gathered.clear()
        self.is_active = False

    def _groups(self) -> list[Any]:
        return [it for _, model in self.context.models.items() for it in parameter_groups(model)]

    def _hybrid_groups(self) -> list[Any]:
        return [it for it in self._groups() if it.mesh_info.replicate_mesh_dim is not None]

    def _leave(self, module: Module, _args: object, output: object) -> None:
        if torch.compiler.is_compiling() or get_eval_frame_callback():
            return
        if id(module) in self._labels and len(self.context.step.block_outputs) < _MAX_READINGS:
            self.context.gaps.attempt(self.part, self._read, id(module), output)

    def _read(self, key: int, output: object) -> None:
        # A block that is computed again in backward would upset the order.
        is_forward = torch.is_grad_enabled() and current_autograd_node() is None
        for tensor in floats_in(output)[:1] if is_forward and not is_being_recorded() else ():
            if self._labels[key].file is None:
                self._labels[key] = self._labels[key].at(Frame("", **calling_line()))
            self.steps.begin().block_outputs.append((self._labels[key], Reading(tensor)))

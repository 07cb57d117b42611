"""Checks whether DDP averaged a step's gradients, and measures them before it does."""

import functools
import gc
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel

from ..core.clock import now
from ..core.patching import patch
from ..core.torch_internals import (
    REDUCTIONS,
    after_this_backward,
    current_backward_id,
    foreach_norm,
)
from ..observe.collective_count import world_size
from ..observe.gradient_shares import norm_of
from ..observe.measure import backward_hook, on_gradient, unseen
from ..observe.models import unwrap
from ..observe.nested import floats_in
from ..ranks.job import RANKS
from ..ranks.layout import spans_job
from ..replay.model_call import ModelCall
from ..step.step import MissedAveraging, Update
from .integration import Integration, Probe

# torch's communication hooks give every replica the same gradients, except for these two.
_TORCH_HOOKS = "torch.distributed.algorithms"
_LOCAL_HOOKS = ("post_localSGD_hook", "noop_hook")
_NEVER_SYNCED = (
    "The optimizer steps on gradients from no_sync(), and the weights are never averaged."
)
_NO_SYNC_FIX = "Run the last micro-batch before each optimizer step outside no_sync()."


class DDP(Integration):
    part = "following DistributedDataParallel"
    wrappers = ("DistributedDataParallel",)
    starts_active = False

    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self._wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
        # Whether DDP was to average each call's gradients. A call that bypassed it is absent.
        self._synced: weakref.WeakKeyDictionary[ModelCall, bool] = weakref.WeakKeyDictionary()
        self._counted_pass = self._measured_pass = -1  # the ids of backward passes

    def install(self) -> None:
        patch(DistributedDataParallel, "__init__", self.then(self._add, RANKS))
        if world_size():
            for built in gc.get_objects():  # before the probe started
                if issubclass(type(built), DistributedDataParallel):
                    self._add(built)

    def _add(self, wrapper: Module) -> None:
        self._wrappers.add(wrapper)
        self.is_active = True
        if group := self.probe.ranks.group:
            group.ticks.layout_changed()

    def only_forwards(self, module: Module) -> bool:
        return isinstance(module, DistributedDataParallel)

    def replicated_models(self) -> list[Module]:
        return [wrapper.module for wrapper in self._wrappers]

    def replica_groups(self) -> list[tuple[Any, Iterable[Tensor]]]:
        return [(wrapper.process_group, wrapper._module_parameters) for wrapper in self._wrappers]

    def keeps_gradients_local(self) -> bool:
        return any(
            getattr(hook, "__name__", "") in _LOCAL_HOOKS
            or not str(getattr(hook, "__module__", "")).startswith(_TORCH_HOOKS)
            for wrapper in self._wrappers
            for hook, _ in wrapper._comm_hooks
        )

    def call_ended(self, call: ModelCall, output: object) -> None:
        wrapper: Any = None if REDUCTIONS.missing else DistributedDataParallel._active_ddp_module
        if wrapper is None or not call.grad_enabled:
            return
        self._synced[call] = syncs = wrapper.require_backward_grad_sync
        if syncs and wrapper.process_group.size() > 1:
            for tensor in floats_in(output):
                if tensor.grad_fn is not None:
                    on_gradient(tensor, backward_hook(self._backward_began, weakref.proxy(wrapper)))

    def _backward_began(self, wrapper: Any, _: object) -> None:
        this_pass = current_backward_id()
        if this_pass != self._counted_pass and spans_job(wrapper.process_group):
            self._counted_pass = this_pass
            self.reductions += 1
        # DDP copies the averages back in a callback too. It queues that later than this one.
        if this_pass != self._measured_pass:
            self._measured_pass = this_pass
            after_this_backward(backward_hook(self._measure, wrapper))

    def _measure(self, wrapper: Any) -> None:
        step = self.context.step
        step.gradients_ready_at = now()
        # Gradients that are views of DDP's buckets are overwritten while backward still runs.
        if wrapper.gradient_as_bucket_view:
            return
        with unseen():
            plain = (p for p in wrapper._module_parameters if type(p.grad) is Tensor)
            dense = [p for p in plain if not p.grad.is_sparse]
            gradients = [parameter.grad for parameter in dense]
            if gradients and gradients[0].is_cpu and gradients[0].element_size() == 2:
                norms = list(map(norm_of, gradients))  # All at once would copy each in full.
            else:
                norms = foreach_norm(gradients, 2, torch.float32)
            step.unreduced = (list(map(weakref.ref, dense)), torch.stack(norms))

    def before_update(self, update: Update) -> None:
        synced, compiled = self._synced, self.context.models.compiled
        calls = [call for call in update.step.trace.calls if call.had_backward]
        through = [call for call in calls if call in synced]
        wrapped = [unwrap(wrapper) for wrapper in self._wrappers if wrapper not in compiled]
        bypassing = [call for call in calls if any(call.module is model for model in wrapped)]
        missed = functools.partial(MissedAveraging, update.step.number)
        if bypassing and not through:
            update.missed_averaging = missed(
                bypassing[0].stack,
                "The module inside DistributedDataParallel was called directly, so its gradients "
                "were not averaged.",
                "Call the DDP wrapper, not its .module, whenever the result is trained on.",
            )
        elif through and not synced[through[-1]] and any(synced[call] for call in through):
            why = "The last micro-batch ran under no_sync(), so its gradients were not averaged."
            update.missed_averaging = missed(through[-1].stack, why, _NO_SYNC_FIX)
        # The calls of a compiled wrapper are not seen, but it notes whether the last one synced.
        elif not (
            synced[through[-1]]
            if through
            else all(it.require_forward_param_sync for it in self._wrappers)
        ):
            stack = through[-1].stack if through else update.stack
            update.missed_averaging = missed(
                stack, _NEVER_SYNCED, _NO_SYNC_FIX, may_be_intended=True
            )

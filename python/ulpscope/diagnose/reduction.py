"""How a step's gradients went through DDP, and what they were before its all-reduce."""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from ..clock import now
from ..observe.measure import on_gradient, unseen
from ..observe.nested import floats_in
from ..observe.vitals import fetch
from ..torch_internals import REDUCTIONS, after_this_backward, current_backward_id, foreach_norm
from .model_call import ModelCall


class Reduction:
    # Whether DDP was to average each call's gradients. A call that bypassed it is absent. Steps
    # share this, since a GAN's generator is called in one and gets its gradient in the next.
    synced: ClassVar[weakref.WeakKeyDictionary[ModelCall, bool]] = weakref.WeakKeyDictionary()
    # Backward passes so far in which every rank of the job took part, and the last one's id.
    made_by_all: ClassVar[int] = 0
    _last_pass: ClassVar[int | None] = None
    # When this rank last had its own gradients, and so began to wait for the others'.
    computed_at: ClassVar[float] = 0.0

    def __init__(self) -> None:
        self._is_queued = False
        self._parameters: list[weakref.ref[Tensor]] = []
        self._norms: list[Tensor] = []

    def model_ran(self, call: ModelCall, output: object) -> None:
        wrapper: Any = None if REDUCTIONS.missing else DistributedDataParallel._active_ddp_module
        if wrapper is None or not call.grad_enabled:
            return
        self.synced[call] = syncs = wrapper.require_backward_grad_sync
        if syncs and wrapper.process_group.size() > 1:
            self._is_queued = False
            hook = functools.partial(_backward_began, weakref.ref(self), weakref.ref(wrapper))
            for tensor in floats_in(output):
                if tensor.grad_fn is not None:
                    on_gradient(tensor, hook)

    def first_bad(self) -> weakref.ref[Tensor] | None:
        """The parameter nearest the loss whose gradient was not finite on this very rank."""
        (norms,) = fetch(self._norms)
        bad = [
            p for p, norm in zip(self._parameters, norms, strict=True) if not math.isfinite(norm)
        ]
        return bad[-1] if bad else None

    def _measure(self, wrapper: Any) -> None:
        Reduction.computed_at = now()
        # Gradients that are views of DDP's buckets are overwritten while backward still runs.
        if wrapper.gradient_as_bucket_view:
            return
        with contextlib.suppress(Exception), unseen():  # it runs inside the user's backward
            dense = [
                (p, p.grad)
                for p in wrapper.parameters()
                if type(p.grad) is Tensor and not p.grad.is_sparse
            ]
            norms = foreach_norm([gradient for _, gradient in dense], 2, torch.float32)
            self._norms = [torch.stack(norms)]
            self._parameters = [weakref.ref(parameter) for parameter, _ in dense]


def spans_job(group: Any) -> bool:
    distributed = torch.distributed
    return distributed.is_initialized() and bool(group.size() == distributed.get_world_size())


def _backward_began(own: weakref.ref[Reduction], of: weakref.ref[Any], _: object) -> None:
    if (wrapper := of()) is None:
        return
    with contextlib.suppress(Exception):  # it runs inside the user's backward
        this_pass = current_backward_id()
        if this_pass != Reduction._last_pass and spans_job(wrapper.process_group):
            Reduction._last_pass = this_pass
            Reduction.made_by_all += 1
        # DDP copies the averages back in a callback too, which it queues later, so this runs first.
        if (reduction := own()) and not reduction._is_queued:
            reduction._is_queued = True
            after_this_backward(functools.partial(reduction._measure, wrapper))

"""Weights and buffers that `to_empty` allocated, and that nothing wrote before training began."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ..core.findings import Explanation, Finding, listed
from ..core.frames import Stack
from ..core.kinds import Kind
from ..core.patching import Call, patch
from ..core.torch_internals import version_of
from ..observe.measure import unseen
from ..observe.source import script_stack
from ..step.context import Context
from ..step.listener import Listener
from ..step.step import Update

UNINITIALIZED = Kind(
    "uninitialized",
    "warning",
    "A weight or a buffer that to_empty() allocated still holds whatever was in that memory when "
    "the first update comes. A checkpoint does not restore a buffer with persistent=False.",
    "After to_empty(), initialize or load every parameter and buffer, and compute tables such as "
    "rotary frequencies again.",
)

_VALUES = 64


class _Allocation(NamedTuple):
    tensor: weakref.ref[Tensor]
    version: int | None
    contents: Tensor
    is_saved: bool  # whether a checkpoint would hold it
    stack: Stack


class Uninitialized(Listener):
    part = "the check for uninitialized tensors"
    is_active = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._allocations: list[_Allocation] = []
        if context.options.audits:
            patch(Module, "to_empty", self._to_empty)

    def before_update(self, update: Update) -> None:
        allocations, self._allocations, self.is_active = self._allocations, [], False
        called = {call.label.model for call in update.step.trace.calls}
        labels = {
            id(it): label for label, it in self.context.models.tensors() if label.model in called
        }
        with unseen():
            untouched = [
                it for it in allocations if id(it.tensor()) in labels and _is_untouched(it)
            ]
        if not untouched:
            return
        found = [labels[id(it.tensor())] for it in untouched]
        names = listed([label.name for label in found])
        message = f"Nothing has written {names} since to_empty() allocated the memory."
        explanation = Explanation(UNINITIALIZED, message)
        step, stack = update.step.number, untouched[0].stack
        self.context.findings.report(Finding(explanation, "forward", step, stack, found[0]))

    def _to_empty(self, original: Call, model: Module, *args: Any, **kwargs: Any) -> Any:
        result = original(model, *args, **kwargs)
        self.context.gaps.attempt(self.part, self._remember, model, kwargs.get("recurse", True))
        return result

    def _remember(self, model: Module, recurse: bool) -> None:
        stack = script_stack()
        with unseen():
            for layer in model.modules() if recurse else [model]:
                for name, tensor in (*layer._parameters.items(), *layer._buffers.items()):
                    if tensor is not None and _is_readable(tensor):
                        is_saved = name not in layer._non_persistent_buffers_set
                        facts = version_of(tensor), _first_bytes(tensor), is_saved, stack
                        self._allocations.append(_Allocation(weakref.ref(tensor), *facts))
        self.is_active = True


def _is_readable(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided
    if not is_plain or tensor.is_meta or not tensor.is_contiguous():
        return False
    return tensor.is_floating_point() and tensor.untyped_storage().nbytes() > 0


def _first_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().view(-1)[:_VALUES].to("cpu", copy=True).view(torch.uint8)


def _is_untouched(allocation: _Allocation) -> bool:
    """A write through `.data` leaves the version alone, so the contents have to tell.

    They cannot if the write may have put back what the memory held: zeros, or the values of a
    tensor that was freed before. So a tensor that is loaded or initialized as a rule counts only if
    it holds values that neither would give.
    """
    tensor = allocation.tensor()
    if tensor is None or not _is_readable(tensor) or version_of(tensor) != allocation.version:
        return False
    if not torch.equal(_first_bytes(tensor), allocation.contents):
        return False
    sizes = allocation.contents.view(tensor.dtype).double().abs()
    return not allocation.is_saved or bool(
        (~(sizes < 1e12) | ((sizes > 0) & (sizes < 1e-30))).any()
    )

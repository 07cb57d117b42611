"""Weights and buffers that were allocated, and that nothing wrote before training used them."""

from __future__ import annotations

import ast
import contextlib
import linecache
import sys
import weakref
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as modules

from ..core.findings import Explanation, Finding, listed
from ..core.frames import Stack
from ..core.kinds import Kind
from ..core.patching import Call as Original
from ..core.patching import on_undo, patch
from ..core.torch_internals import version_of
from ..observe.measure import unseen
from ..observe.models import layers_of
from ..observe.operations import CASTS
from ..observe.source import Owner, owner_of, script_stack
from ..step.context import Context
from ..step.listener import Listener
from ..step.step import Step, Update
from . import calls
from .calls import Call, Finisher, is_plain, tensors_of

UNINITIALIZED = Kind(
    "uninitialized",
    "warning",
    "A weight or a buffer from torch.empty(), torch.Tensor(size) or to_empty() still holds "
    "whatever was in that memory when the first step uses it. A checkpoint does not restore a "
    "buffer with persistent=False.",
    "Initialize or load every parameter and buffer. After to_empty(), compute tables such as "
    "rotary frequencies again.",
)

_BYTES = 256
_COPIES = frozenset({*CASTS, "clone", "contiguous", "cpu", "cuda"})
_CONSTRUCTORS = ("Tensor", "FloatTensor", "HalfTensor", "BFloat16Tensor")


@dataclass
class _Allocation:
    by: str
    stack: Stack
    contents: Tensor
    is_followed: bool  # Every write to it would have been seen.
    version: int | None = None  # of the tensor that holds it, if that is known
    is_read: bool = False


class Uninitialized(Listener):
    part = "the check for uninitialized tensors"
    starts_active = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._allocations: weakref.WeakKeyDictionary[Any, _Allocation] = weakref.WeakKeyDictionary()
        self._hooks = contextlib.ExitStack()
        self._is_following = False
        if context.options.audits:
            patch(Module, "to_empty", self._to_empty)

    def setup_begins(self) -> None:
        """From now on, `operation` hears of every torch function."""
        self._is_following = self.context.options.audits
        if self._is_following:
            hook = self._registered
            self._hooks.enter_context(modules.register_module_parameter_registration_hook(hook))
            self._hooks.enter_context(modules.register_module_buffer_registration_hook(hook))
            on_undo(self._hooks.close)

    def setup_ends(self, *, saw_all: bool) -> None:
        self._is_following = False
        self._hooks.close()
        for allocation in self._allocations.values():
            allocation.is_followed &= saw_all
        self.is_active = bool(self._allocations)

    def needs(self, name: str) -> bool:
        """Whether a function of this name may allocate a tensor, or write one that is followed."""
        return self._is_following and ("empty" in name or bool(self._allocations))

    def operation(self, call: Call) -> Finisher | None:
        if not self._is_following:
            return None
        if "empty" in call.raw_name:
            return lambda result: self._add(result, f"torch.{call.name}()", script_stack())
        self._note_writes(call)
        source = call.args[0] if call.args and call.name in _COPIES else None
        if isinstance(source, Tensor) and (known := self._untouched(source)):
            return lambda result: self._add(result, known.by, known.stack)
        return None

    def step_begins(self, step: Step) -> None:
        if step.is_audited:
            step.model_hooks.append(self._used)

    def before_update(self, update: Update) -> None:
        called = {call.label.model for call in update.step.trace.calls}
        unsaved = {
            id(layer._buffers.get(name))
            for _, model in self.context.models.items()
            for _, layer in layers_of(model)
            for name in layer._non_persistent_buffers_set
        }
        with unseen():
            found = [
                (label, allocation)
                for label, tensor in self.context.models.tensors()
                if label.model in called
                and (allocation := self._untouched(tensor))
                and _is_certain(allocation, tensor, is_saved=id(tensor) not in unsaved)
            ]
        self._allocations.clear()
        self.is_active = False
        if found:
            label, first = found[0]
            names = listed([label.name for label, _ in found])
            message = f"Nothing has written {names} since {first.by} allocated the memory."
            explanation = Explanation(UNINITIALIZED, message)
            step = update.step.number
            self.context.findings.report(Finding(explanation, "forward", step, first.stack, label))

    def _used(self, name: str, args: tuple[Any, ...], kwargs: Any) -> Finisher | None:
        if name in calls.QUERIES or name.endswith("like") or name.startswith("new_"):
            return None
        call = Call(_nothing, name, args, kwargs)
        with unseen():
            self._note_writes(call)
            operands = args[:1] if call.name in CASTS else (args, kwargs)
            storages = [it.untyped_storage() for it in tensors_of(operands) if is_plain(it)]
        read = [it for it in storages if it in self._allocations]

        def finish(result: Any) -> None:
            with unseen():
                made = [it.untyped_storage() for it in tensors_of(result) if is_plain(it)]
            for storage in read:
                if made and not any(it is storage for it in made):  # A view reads nothing.
                    self._allocations[storage].is_read = True

        return finish if read else None

    def _note_writes(self, call: Call) -> None:
        is_foreign = call.function is not _nothing and not calls.is_torchs_own(call.function)
        hands_out = call.name in ("numpy", "array", "dlpack")
        everything = is_foreign or hands_out or calls.writes_lists(call)
        for tensor in tensors_of((call.args, call.kwargs) if everything else call.target):
            if is_plain(tensor):
                self._allocations.pop(tensor.untyped_storage(), None)

    def _to_empty(self, original: Original, model: Module, *args: Any, **kwargs: Any) -> Any:
        result = original(model, *args, **kwargs)
        self.context.gaps.attempt(self.part, self._emptied, model, kwargs.get("recurse", True))
        return result

    def _emptied(self, model: Module, recurse: bool) -> None:
        stack = script_stack()
        with unseen():
            for tensor in (*model.parameters(recurse), *model.buffers(recurse)):
                self._add(tensor, "to_empty()", stack)
                if known := self._untouched(tensor):
                    known.version = version_of(tensor)
        self.is_active = True

    def _registered(self, _layer: Module, _name: str, tensor: object) -> None:
        """No function mode hears of `torch.Tensor(size)`, so it is read from the source."""
        with contextlib.suppress(Exception), unseen():
            frame = sys._getframe(1)
            while frame.f_back and owner_of(frame.f_code.co_filename) is Owner.PLUMBING:
                frame = frame.f_back
            if isinstance(tensor, Tensor) and not version_of(tensor) and _allocates(frame):
                self._add(tensor, "torch.Tensor(size)", script_stack())

    def _add(self, tensor: object, by: str, stack: Stack) -> None:
        if isinstance(tensor, Tensor) and _is_readable(tensor):
            allocation = _Allocation(by, stack, _first_bytes(tensor), self._is_following)
            self._allocations[tensor.untyped_storage()] = allocation

    def _untouched(self, tensor: Tensor) -> _Allocation | None:
        known = self._allocations.get(tensor.untyped_storage()) if _is_readable(tensor) else None
        if known is None or (version_of(tensor) or 0) != (known.version or 0):
            return None
        return known if torch.equal(_first_bytes(tensor), known.contents) else None


def _nothing() -> None:
    """Stands for a function of which only the name is known."""


def _is_readable(tensor: Tensor) -> bool:
    is_whole = is_plain(tensor) and tensor.is_contiguous() and not tensor.storage_offset()
    return is_whole and tensor.is_floating_point() and tensor.numel() > 0


def _first_bytes(tensor: Tensor) -> Tensor:
    first = tensor.detach().view(-1)[: _BYTES // tensor.element_size()]
    return first.to("cpu", copy=True).view(torch.uint8)


def _is_certain(allocation: _Allocation, tensor: Tensor, *, is_saved: bool) -> bool:
    """Whether it was used as it is. A cache or an unused head may well start empty.

    A write that was not followed may have put back what the memory held: zeros, or the values of
    a tensor that was freed before. Then only values that neither would give are proof.
    """
    if allocation.is_followed and (allocation.is_read or tensor.grad is not None):
        return True
    sizes = allocation.contents.view(tensor.dtype).double().abs()
    is_garbage = bool((~(sizes < 1e12) | ((sizes > 0) & (sizes < 1e-30))).any())
    return allocation.by == "to_empty()" and (is_garbage or not is_saved)


def _allocates(frame: FrameType) -> bool:
    """Whether this line gives sizes, and not values, to a constructor and leaves it at that."""
    source = linecache.getline(frame.f_code.co_filename, frame.f_lineno).strip()
    if "Tensor(" not in source:
        return False
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and _called(node) in ("Parameter", "register_buffer"):
            made = (it for it in node.args if isinstance(it, ast.Call))
            call = next((it for it in made if _called(it) in _CONSTRUCTORS), None)
            if call and call.args:
                return len(call.args) > 1 or type(_value_of(call.args[0], frame)) is int
    return False


def _called(call: ast.Call) -> str | None:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", None)


def _value_of(node: ast.expr, frame: FrameType) -> object:
    """The value of a constant, a variable or a plain attribute. It runs none of the user's code."""
    if isinstance(node, ast.Name):
        return frame.f_locals.get(node.id, frame.f_globals.get(node.id))
    if isinstance(node, ast.Attribute):
        return getattr(_value_of(node.value, frame), "__dict__", {}).get(node.attr)
    return node.value if isinstance(node, ast.Constant) else None

"""The probe's two global module hooks, which are removed wherever they are not needed.

While any global hook exists, torch sends every layer's call down a slower path. So on an ordinary
step they are removed as a model's call begins, and a temporary hook on that model puts them back.
"""

import sys
import traceback
import warnings
from dataclasses import dataclass
from types import FrameType, ModuleType
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules import module as modules

from ..core.imports import when_imported
from ..core.patching import Call, patch
from ..core.torch_internals import MODULE_HOOKS
from ..step.forward import FUSED_IN_EVALUATION

_COMPILER = "torch._dynamo.convert_frame"
_OTHER_HOOKS = ("_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# A class that overrides one of these could copy the temporary hook.
_COPYING = ("__getstate__", "__reduce__", "__reduce_ex__", "__copy__", "__deepcopy__")


class ModuleHooks:
    def __init__(self, enter: Call, leave: Call) -> None:
        self._leave = leave
        first = modules.register_module_forward_pre_hook(enter)
        last = modules.register_module_forward_hook(leave, with_kwargs=True, always_call=True)
        self._entries: list[tuple[Any, int, Call]] = [
            (first.hooks_dict_ref(), first.id, enter),
            (last.hooks_dict_ref(), last.id, leave),
        ]
        # The temporary hook has this id too, so that torch passes it the keyword arguments.
        self._id = last.id
        self._model: Module | None = None  # which has the temporary hook
        self._call: FrameType | None = None  # of torch's `_call_impl`, for that model
        patch(Module, "__getstate__", self._state_without_hook)
        if not MODULE_HOOKS.missing:
            patch(Module, "register_forward_hook", self._register)
        when_imported(_COMPILER, self._patch_export)
        warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")

    def remove_inside(self, model: Module, hook_caller: FrameType) -> None:
        """Removes the global hooks until this call of the model returns."""
        self.restore()
        if _may_take_hook(model) and not _has_compiled() and self._remove():
            self._model, self._call = model, hook_caller.f_back
            model._forward_hooks_always_called[self._id] = True
            model._forward_hooks[self._id] = self._model_returned
            model._forward_hooks.move_to_end(self._id, last=False)  # type: ignore[attr-defined]

    def call_without(self, work: Call, *args: Any, **kwargs: Any) -> Any:
        is_removed = self._remove()
        try:
            return work(*args, **kwargs)
        finally:
            if is_removed:
                self._put_back()

    def restore(self) -> None:
        if (model := self._model) is not None:
            self._put_back()
            self._model = self._call = None
            model._forward_hooks.pop(self._id, None)
            model._forward_hooks_always_called.pop(self._id, None)

    def _model_returned(self, model: Module, args: tuple[Any, ...], *rest: Any) -> None:
        if torch.compiler.is_compiling():
            return
        caller = sys._getframe(1)
        if caller is self._call:
            # The model has raised. torch is iterating over its hooks, so this one is removed later.
            self._put_back()
            self._call = None
        elif caller.f_back is self._call:
            self.restore()
        else:
            return  # The model has called itself, or another thread has called it.
        self._leave(model, args, *rest)

    def _remove(self) -> bool:
        """Does nothing if there are other global hooks, which keep the slow path on anyway."""
        are_alone = all(len(table) == 1 and key in table for table, key, _ in self._entries)
        for table, key, _ in self._entries if are_alone else ():
            del table[key]
        return are_alone

    def _put_back(self) -> None:
        for table, key, hook in self._entries:
            table[key] = hook

    def _state_without_hook(self, original: Call, module: Module) -> Any:
        state = original(module)
        if module is self._model:
            for name in ("_forward_hooks", "_forward_hooks_always_called"):
                state[name] = state[name].copy()
                state[name].pop(self._id, None)
        return state

    def _register(self, original: Call, module: Module, *args: Any, **kwargs: Any) -> Any:
        """Delays a hook that a module with no hooks gets in its own forward, until its next call.

        torch's fast path, which that call would have taken without the probe, runs no hook.
        """
        handle = original(module, *args, **kwargs)
        hooks = handle.hooks_dict_ref()
        others = [it for key, it in hooks.items() if key not in (handle.id, self._id)]
        others += [it for name in _OTHER_HOOKS for it in getattr(module, name).values()]
        others += [it for table, own, _ in self._entries for key, it in table.items() if key != own]
        if all(isinstance(hook, _Delayed) for hook in others) and _is_on_slow_path(module):
            hooks[handle.id] = _Delayed(hooks, handle.id, hooks[handle.id])
        return handle

    def _patch_export(self, library: ModuleType) -> None:
        # A strict export starts from `__call__` if there is any global hook, and then fails.
        if hasattr(library, "get_traced_fn"):
            patch(library, "get_traced_fn", self.call_without, in_compiler=True)

    def backward(self, work: Call, *args: Any, **kwargs: Any) -> None:
        """Runs a backward pass, in which checkpointed layers are called again."""
        if _has_compiled():
            work(*args, **kwargs)
        else:
            self.call_without(work, *args, **kwargs)


@dataclass
class _Delayed:
    hooks: dict[int, Call]
    key: int
    hook: Call

    def __call__(self, *_: object) -> None:
        if self.key in self.hooks:
            self.hooks[self.key] = self.hook


def _is_on_slow_path(module: Module) -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_globals is vars(modules))
    return any(it.f_code.co_name == "inner" and it.f_locals.get("self") is module for it in frames)


def _has_compiled() -> bool:
    """Compiled code checks that the global hooks are as they were, and is compiled again if not."""
    return _COMPILER in sys.modules and bool(getattr(sys.modules[_COMPILER], "FRAME_COUNTER", 1))


def _may_take_hook(model: Module) -> bool:
    cls = type(model)
    is_plain = all(getattr(cls, name, None) is getattr(Module, name, None) for name in _COPYING)
    # These give up their fused path when they have a hook.
    return is_plain and not (isinstance(model, FUSED_IN_EVALUATION) or MODULE_HOOKS.missing)

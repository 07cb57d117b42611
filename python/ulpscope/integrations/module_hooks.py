"""Installs the probe's three global module hooks, and removes them where they are not needed.

While any global hook exists, torch sends every layer's call down a slower path. So on an ordinary
step they are removed for the length of the model's `forward`, and again during backward. They stay
once any code is compiled, since a change of the global hooks would recompile it.
"""

import functools
import traceback
import warnings
from dataclasses import dataclass
from types import FrameType, ModuleType
from typing import Any

from torch.nn import Module
from torch.nn.modules import module as modules

from ..core.imports import when_imported
from ..core.patching import Call, on_undo, patch
from ..core.torch_internals import MODULE_HOOKS, has_compiled

_COMPILER = "torch._dynamo.convert_frame"
_OTHER_HOOKS = ("_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class ModuleHooks:
    def __init__(self, enter: Call, leave: Call, add_child: Call) -> None:
        first = modules.register_module_forward_pre_hook(enter)
        last = modules.register_module_forward_hook(leave, with_kwargs=True, always_call=True)
        # `self.layers[:n]` calls it for each layer. One that is built meanwhile is named later.
        child = modules.register_module_module_registration_hook(add_child)
        self._entries: list[tuple[Any, int, Call]] = []
        for handle, hook in ((first, enter), (last, leave), (child, add_child)):
            on_undo(handle.remove)
            self._entries.append((handle.hooks_dict_ref(), handle.id, hook))
        if not MODULE_HOOKS.missing:
            patch(Module, "register_forward_hook", self._register)
        when_imported(_COMPILER, self._patch_export)
        warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")

    def remove_during_forward(self, hook_caller: FrameType) -> None:
        """Makes the module call whose pre-hook is running do its `forward` without the hooks.

        No hook can wrap a `forward`, and anything set on the module could be seen or saved. So this
        replaces the local variable in which torch keeps the method for this one call. If a version
        of torch has no such variable, the hooks stay, which only costs time.
        """
        inner = hook_caller.f_back and hook_caller.f_back.f_locals.get("inner")
        names = hook_caller.f_code.co_freevars
        if inner and "forward_call" in names and not has_compiled():
            cell = inner.__closure__[names.index("forward_call")]
            cell.cell_contents = functools.partial(self._call_without, cell.cell_contents)

    def remove_during_backward(self, backward: Call) -> Call:
        """Wraps a backward pass, in which checkpointed layers are called again."""
        return backward if has_compiled() else functools.partial(self._call_without, backward)

    def _call_without(self, work: Call, /, *args: Any, **kwargs: Any) -> Any:
        # Other global hooks keep the slow path on anyway, and their order must not change.
        for table, key, _ in self._entries:
            if len(table) != 1 or key not in table:
                return work(*args, **kwargs)
        try:
            for table, key, _ in self._entries:
                del table[key]
            return work(*args, **kwargs)
        finally:
            for table, key, hook in self._entries:
                table[key] = hook

    def _register(self, original: Call, module: Module, *args: Any, **kwargs: Any) -> Any:
        """Delays a hook that a module with no hooks gets in its own forward, until its next call.

        torch's fast path, which that call would have taken without the probe, runs no hook.
        """
        handle = original(module, *args, **kwargs)
        hooks = handle.hooks_dict_ref()
        others = [it for key, it in hooks.items() if key != handle.id]
        others += [it for name in _OTHER_HOOKS for it in getattr(module, name).values()]
        for table, own, _ in self._entries[:2]:  # The third is not about calls.
            others += [it for key, it in table.items() if key != own]
        if all(isinstance(hook, _Delayed) for hook in others) and _is_on_slow_path(module):
            hooks[handle.id] = _Delayed(hooks, handle.id, hooks[handle.id])
        return handle

    def _patch_export(self, library: ModuleType) -> None:
        # A strict export starts from `__call__` if there is any global hook, and then fails.
        if hasattr(library, "get_traced_fn"):
            patch(library, "get_traced_fn", self._call_without, in_compiler=True)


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

"""Module calls and backward."""

from __future__ import annotations

import warnings
from types import ModuleType
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules import module as modules

from ..imports import when_imported
from ..observe.models import is_compiled
from ..patching import Call, patch
from ..torch_internals import get_eval_frame_callback
from ..training import Training
from .gate import CALLS, Gate


class ForwardHooks:
    def __init__(self, training: Training, gate: Gate) -> None:
        self._models = training.models
        self._forward = training.forward
        self._gate = gate

    def install(self) -> None:
        self._handles: list[Any] = [
            modules.register_module_forward_pre_hook(self._enter),
            modules.register_module_forward_hook(self._leave, with_kwargs=True, always_call=True),
        ]
        modules.register_module_module_registration_hook(self._register_child)
        warnings.filterwarnings("ignore", "Using `torch.compile.module.` when there are global")
        patch(torch.autograd, "backward", self._backward)
        when_imported("torch._dynamo.convert_frame", self._patch_export)

    def _patch_export(self, library: ModuleType) -> None:
        if hasattr(library, "get_traced_fn"):
            patch(library, "get_traced_fn", self._without_hooks, in_compiler=True)

    def _without_hooks(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        """A strict export starts from `__call__` if there is any global hook, and then fails."""
        tables = [(handle.hooks_dict_ref(), handle.id) for handle in self._handles]
        # If the script has such hooks too, the probe's make no difference.
        own = [(table, key, table[key]) for table, key in tables if list(table or ()) == [key]]
        for table, key, _ in own:
            del table[key]
        try:
            return original(*args, **kwargs)
        finally:
            for table, key, hook in own:
                table[key] = hook

    # Inside a compiled region these two must be empty, or they would break its graph.

    def _enter(self, module: Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or get_eval_frame_callback():
            return
        if self._matters(module):
            self._gate.run(CALLS, self._forward.enter, module, args)

    def _leave(self, module: Module, args: tuple[Any, ...], *rest: Any) -> None:
        if torch.compiler.is_compiling() or get_eval_frame_callback():
            return
        if self._matters(module):
            # After an exception torch passes neither keyword arguments nor a result.
            kwargs, output = rest if len(rest) == 2 else ({}, None)
            self._gate.run(CALLS, self._forward.leave, module, kwargs, output)

    def _matters(self, module: Module) -> bool:
        model = self._forward.unheard
        return model is None or model is module or is_compiled(module)

    def _register_child(self, parent: Module, _name: str, child: Module | None) -> None:
        if child is not None and not torch.compiler.is_compiling():
            self._gate.run_on_any_thread("naming layers", self._models.note_child, parent, child)

    def _backward(self, original: Call, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if not self._gate.is_open or self._forward.is_inside_model:
            original(tensors, *args, **kwargs)
            return
        self._gate.run(CALLS, self._forward.before_backward, tensors)
        with self._gate.deaf():  # checkpointed blocks run again in here
            original(tensors, *args, **kwargs)
        self._gate.run(CALLS, self._forward.after_backward)

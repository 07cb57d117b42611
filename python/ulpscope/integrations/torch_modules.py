"""Follows torch's module calls and backward."""

import contextlib
import sys
import traceback
from types import FrameType
from typing import Any

import torch
from torch.nn import Module

from ..core.patching import Call, patch
from ..core.torch_internals import get_eval_frame_callback
from ..observe.models import is_compiled
from ..step.guard import CALLS
from .integration import Integration
from .module_hooks import ModuleHooks


class TorchModules(Integration):
    part = CALLS
    wrappers = ("OptimizedModule", "DataParallel", "ActivationWrapper")

    def install(self) -> None:
        self._forward = self.steps.forward
        self._caller: object = None  # identifies torch's frame for the outermost call
        self._hooks = ModuleHooks(self._enter, self._leave, self._register_child)
        patch(torch.autograd, "backward", self.backward)

    @classmethod
    def hooks(cls) -> list[Call]:
        return [cls._enter, cls._leave]

    # Inside a compiled region these two must be empty, or they would break its graph.

    def _enter(self, module: Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or get_eval_frame_callback():
            return
        model = self._forward.unobserved
        if capture := self.guard.capture:
            self.guard.run_in_capture(capture.enter, module, args)
        elif model is None or model is module or is_compiled(module):
            self.guard.run(CALLS, self._enter_module, module, args, sys._getframe(1))

    def _leave(self, module: Module, args: tuple[Any, ...], *rest: Any) -> None:
        if torch.compiler.is_compiling() or get_eval_frame_callback():
            return
        model = self._forward.unobserved
        if model is None or model is module or is_compiled(module):
            # After an exception torch passes neither keyword arguments nor a result.
            kwargs, output = rest if len(rest) == 2 else ({}, None)
            if capture := self.guard.capture:
                self.guard.run_in_capture(capture.leave, module, kwargs, output)
            self.guard.run(CALLS, self._forward.leave, module, kwargs, output)

    def _enter_module(self, module: Module, args: tuple[Any, ...], caller: FrameType) -> None:
        forward = self._forward
        if module is forward.outermost:
            self._forget_interrupted_call(caller)
        is_outermost = forward.outermost is None
        forward.enter(module, args)
        if is_outermost and forward.outermost is not None:
            self._caller = id(caller), caller.f_code
            # The first step is left alone, since that is where code is compiled.
            if forward.unobserved is module and self.context.optimizers.has_stepped:
                self._hooks.remove_during_forward(caller)

    def _forget_interrupted_call(self, caller: FrameType | None = None) -> None:
        """Ends a model call that is no longer on the stack. No hook reports Ctrl+C in one."""
        frames = (frame for frame, _ in traceback.walk_stack(None) if frame is not caller)
        if not any((id(frame), frame.f_code) == self._caller for frame in frames):
            self._forward.abandon_call()

    def save_begins(self) -> None:
        if self.steps.operations.after_update.is_installed:
            self.steps.operations.after_update.stop()

    def _register_child(self, parent: Module, _name: str, child: Module | None) -> None:
        models = self.context.models
        if not (child is None or torch.compiler.is_compiling() or models.is_slice(parent, child)):
            self.guard.run_on_any_thread("naming layers", models.note_child, parent, child)

    def backward(self, original: Call, tensors: Any, *args: Any, **kwargs: Any) -> None:
        """The patch for any function that runs a backward pass from `tensors`."""
        if self._forward.outermost is not None:
            self.guard.run(CALLS, self._forget_interrupted_call)
        if not self.guard.is_open() or self._forward.outermost is not None:
            capture = self.guard.capture
            with capture.backward(tensors) if capture else contextlib.nullcontext():
                original(tensors, *args, **kwargs)
            return
        self.guard.run(CALLS, self.steps.backward.begins, tensors)
        # Checkpointed blocks run again in here, and are no new calls of the model.
        self.guard.is_busy = True
        try:
            self._hooks.remove_during_backward(original)(tensors, *args, **kwargs)
        finally:
            self.guard.is_busy = False
        self.guard.run(CALLS, self.steps.backward.ended)

"""Every place where the probe attaches to torch.

The hooks are global and nothing is set on the user's objects, so a model that is pickled or copied
carries no trace of the probe.
"""

from __future__ import annotations

import functools
import itertools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Mapping
from types import FrameType, ModuleType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback, set_eval_frame
from torch.nn import Module
from torch.nn.modules import module as modules
from torch.optim import Optimizer
from torch.optim import optimizer as optimizers

from .gaps import Gaps
from .imports import when_imported
from .training import Training

Call = Callable[..., Any]

_STEPS = "the checks on each step"
_CALLS = "following the model"
_FILES = "checkpoint events"


class Hooks:
    def __init__(self, training: Training, gaps: Gaps) -> None:
        self._training = training
        self._forward = training.forward
        self._gaps = gaps
        self._thread = threading.get_ident()
        # True in backward, and in the probe's own code, whose replays call modules.
        self._deaf = False
        self._forked = False
        self._update_frame: FrameType | None = None

    def install(self) -> None:
        modules.register_module_forward_pre_hook(self._enter_module)
        modules.register_module_forward_hook(self._leave_module, with_kwargs=True, always_call=True)
        modules.register_module_module_registration_hook(self._register_child)
        warnings.filterwarnings(
            "ignore", "Using `torch.compile.module.` when there are global hooks"
        )
        optimizers.register_optimizer_step_pre_hook(self._before_step)
        optimizers.register_optimizer_step_post_hook(self._after_step)
        _patch(Optimizer, "__init__", self._build_optimizer)
        _patch(torch.autograd, "backward", self._backward)
        _patch(torch.amp.GradScaler, "scale", self._scale)
        _patch(torch.amp.GradScaler, "step", self._scaler_step)
        _patch(torch.nn.utils, "clip_grad_norm_", self._clip)
        _patch(torch, "save", self._save)
        _patch(torch, "load", self._load)
        when_imported("safetensors.torch", self._patch_safetensors)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._after_fork)

    def run(self, part: str, work: Call, *args: Any, **kwargs: Any) -> None:
        """Runs the probe's code: uncompiled, unheard by its own hooks, and never raising."""
        if self._deaf or not self._is_trainer():
            return
        compiler = set_eval_frame(None)
        self._deaf = True
        try:
            self._gaps.attempt(part, work, *args, **kwargs)
        finally:
            self._deaf = False
            set_eval_frame(compiler)

    def _is_trainer(self) -> bool:
        return threading.get_ident() == self._thread and not (
            self._forked or self._gaps.is_off(_STEPS)
        )

    def _after_fork(self) -> None:
        self._forked = True
        self._forward.stop_following()

    # Modules. Inside a compiled region the hooks must be empty, or they would break its graph.

    def _enter_module(self, module: Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or get_eval_frame_callback():
            return
        self.run(_CALLS, self._forward.enter, module, args)

    def _leave_module(self, module: Module, args: tuple[Any, ...], *rest: Any) -> None:
        if torch.compiler.is_compiling() or get_eval_frame_callback():
            return
        # After an exception torch passes neither keyword arguments nor a result.
        kwargs, output = rest if len(rest) == 2 else ({}, None)
        self.run(_CALLS, self._forward.leave, module, kwargs, output)

    def _register_child(self, parent: Module, _name: str, child: Module | None) -> None:
        if child is not None and not torch.compiler.is_compiling():
            self._gaps.attempt("naming layers", self._training.models.note_child, parent, child)

    # Backward and the scaler

    def _backward(self, original: Call, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if self._deaf or self._forward.is_inside_model or not self._is_trainer():
            return original(tensors, *args, **kwargs)
        self.run(_CALLS, self._forward.before_backward, tensors)
        self._deaf = True  # checkpointed blocks run again in here
        try:
            original(tensors, *args, **kwargs)
        finally:
            self._deaf = False
        self.run(_CALLS, self._forward.after_backward)
        return None

    def _scale(self, original: Call, scaler: Any, outputs: Any) -> Any:
        scaled = original(scaler, outputs)
        self.run(_CALLS, self._forward.scaled, outputs, scaled)
        return scaled

    def _clip(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        self.run(_CALLS, self._forward.stop_following)
        norm = original(*args, **kwargs)
        if type(norm) is torch.Tensor:
            self.run(_STEPS, self._forward.trace.clip_norms.append, norm)
        return norm

    # The update

    def _build_optimizer(self, original: Call, optimizer: Optimizer, *args: Any, **kw: Any) -> None:
        original(optimizer, *args, **kw)
        self.run(_STEPS, self._training.optimizers.add, optimizer, just_built=True)

    def _scaler_step(
        self, original: Call, scaler: Any, optimizer: Any, *args: Any, **kw: Any
    ) -> Any:
        # The optimizer's own hooks do not fire on a skipped step, unless it is fused.
        if getattr(scaler, "_scale", None) is None or not self._claim_update(sys._getframe()):
            return original(scaler, optimizer, *args, **kw)
        try:
            self.run(_STEPS, self._training.before_update, optimizer, scaler)
            result = original(scaler, optimizer, *args, **kw)
            self.run(_STEPS, self._training.after_update, optimizer)
            return result
        finally:
            self._update_frame = None

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self._claim_update(sys._getframe(1)):
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self.run(_STEPS, self._training.before_update, optimizer, None)
            return None
        checked = self._checked_after(closure, optimizer)
        if "closure" in kwargs:
            return args, {**kwargs, "closure": checked}
        return (args[0], checked, *args[2:]), kwargs

    def _checked_after(self, closure: Call, optimizer: Optimizer) -> Call:
        """With a closure, as in Lightning or L-BFGS, forward and backward run inside `step`."""
        calls = itertools.count()

        def checked(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            if next(calls) == 0:
                self.run(_STEPS, self._training.before_update, optimizer, None)
            else:
                self.run(_STEPS, self._forward.end_step)
            return loss

        return checked

    def _after_step(self, optimizer: Optimizer, _args: object, _kwargs: object) -> None:
        if not torch.compiler.is_compiling() and self._update_frame is sys._getframe(1):
            self._update_frame = None
            self.run(_STEPS, self._training.after_update, optimizer)

    def _claim_update(self, caller: FrameType) -> bool:
        """False inside another update, as when one optimizer wraps another.

        A flag would not do: no hook tells of a step that ended in an exception.
        """
        frame = caller if self._update_frame else None
        while frame and frame is not self._update_frame:
            frame = frame.f_back
        if frame or self._deaf:
            return False
        self._update_frame, self._thread = caller, threading.get_ident()
        return True

    # Checkpoints, which may be written from any thread

    def _patch_safetensors(self, library: ModuleType) -> None:
        # What `save_file` and `load_file` call, since the script may have imported those already.
        for name, around in (("serialize_file", self._save), ("safe_open", self._open_safetensors)):
            self._gaps.attempt(_FILES, _patch, library, name, around)

    def _save(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        target = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename"))
        self._note_file(self._training.checkpoints.saved, target)
        return result

    def _load(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        content = original(*args, **kwargs)
        if isinstance(content, Mapping | Module):
            self._note_file(self._training.checkpoints.loaded, args[0] if args else kwargs.get("f"))
        return content

    def _open_safetensors(self, original: Call, filename: Any, *args: Any, **kwargs: Any) -> Any:
        opened = original(filename, *args, **kwargs)
        self._note_file(self._training.checkpoints.loaded, filename)
        return opened

    def _note_file(self, note: Call, target: object) -> None:
        if not self._forked:
            self._gaps.attempt(_FILES, note, target)


def _patch(owner: object, name: str, around: Call) -> None:
    original = getattr(owner, name)

    @functools.wraps(original, updated=())
    def patched(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return original(*args, **kwargs)
        return around(original, *args, **kwargs)

    setattr(owner, name, patched)

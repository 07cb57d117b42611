"""Runs chosen layers in a wider dtype: in a what-if, or in training on the user's command.

The hooks are global, and are registered only while some layer is promoted. They also apply to
replays, and to checkpointed blocks that backward recomputes.
"""

from __future__ import annotations

import contextlib
import json
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as modules
from torch.utils.hooks import RemovableHandle
from torch.utils.weak import WeakIdKeyDictionary

from ..core.torch_internals import (
    PROMOTIONS,
    current_backward_id,
    get_eval_frame_callback,
    tree_map_only,
)
from ..link.refusal import Refusal
from ..observe.measure import dtype_name
from ..observe.models import Models, unwrap
from ..observe.nested import floats_in
from ..observe.operations import autocast_dtype
from ..observe.widening import Widening

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype
    # Without autocast, the layers that follow can take only the dtype that they had before.
    casts_back: bool = True


def described(chosen: Mapping[Module, Precision], models: Models) -> str:
    labels = [(models.label(unwrap(layer)), it) for layer, it in chosen.items()]
    rows = [(at.model, at.module, dtype_name(it.dtype), it.casts_back) for at, it in labels if at]
    return json.dumps(rows)


class Promotions:
    def __init__(self) -> None:
        self._chosen = WeakIdKeyDictionary()
        self._inside = WeakIdKeyDictionary()
        self._hooks: list[RemovableHandle] = []
        self._thread = _OpenCalls()

    @property
    def chosen(self) -> dict[Module, Precision]:
        return dict(self._chosen.items())

    def set(self, chosen: Mapping[Module, Precision]) -> None:
        if chosen and PROMOTIONS.missing:
            raise Refusal("unsupported", PROMOTIONS.absence)
        self._chosen = WeakIdKeyDictionary(chosen)
        self._inside = WeakIdKeyDictionary(
            {part: precision for layer, precision in chosen.items() for part in layer.modules()}
        )
        if chosen and not self._hooks:
            registry: Any = modules  # its types do not let a hook return anything
            after = registry.register_module_forward_hook(self._leave, always_call=True)
            self._hooks = [registry.register_module_forward_pre_hook(self._enter), after]
            # First, so that every other hook sees the output that the next layer will.
            registry._global_forward_hooks.move_to_end(after.id, last=False)
        while self._hooks and not chosen:
            self._hooks.pop().remove()

    @contextlib.contextmanager
    def trying(self, models: Models, description: str) -> Iterator[None]:
        """Adds the promotions that `described` has written, on this rank or on another."""
        before = self.chosen
        more = {
            layer: Precision(DTYPES[dtype], casts_back)
            for model, path, dtype, casts_back in json.loads(description)
            if (layer := models.layer(model, path)) is not None
        }
        self.set({**before, **more})
        try:
            yield
        finally:
            self.set(before)

    def _enter(self, module: Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if torch.compiler.is_compiling() or get_eval_frame_callback():
            return None
        precision = self._chosen.get(module)
        if precision is None and current_backward_id() != -1 and not self._thread.calls:
            precision = self._inside.get(module)  # a checkpointed block of a promoted layer
        if precision is None:
            return None
        tensors = (*floats_in(args), *module.parameters())
        narrow = next(
            (t.dtype for t in tensors if t.dtype in (torch.float16, torch.bfloat16)), None
        )
        mode = Widening(precision.dtype)
        args = tuple(mode.widen(arg) if isinstance(arg, Tensor) else arg for arg in args)
        self._thread.calls.append((module, mode, narrow))
        mode.__enter__()  # type: ignore[no-untyped-call]
        return args

    def _leave(self, module: Module, _args: object, output: object) -> object:
        if torch.compiler.is_compiling() or get_eval_frame_callback():
            return None
        calls = self._thread.calls
        if not calls or calls[-1][0] is not module:
            return None
        _, mode, narrow = calls.pop()
        mode.stop()
        precision = self._chosen.get(module)
        if precision is None or not precision.casts_back:
            return None

        def cast_back(tensor: Tensor) -> Tensor:
            if tensor.dtype != precision.dtype:
                return tensor
            if autocast := autocast_dtype(tensor.device.type):
                # Autocast takes float32 anywhere, but refuses to mix the two 16-bit dtypes.
                return tensor if tensor.dtype == autocast else tensor.float()
            return tensor.to(narrow or tensor.dtype)

        return tree_map_only(Tensor, cast_back, output)


class _OpenCalls(threading.local):
    """The promoted calls in progress. On a GPU, backward has a thread of its own."""

    def __init__(self) -> None:
        self.calls: list[tuple[Module, Widening, torch.dtype | None]] = []

"""The output of each block of a sharded model, on every step, since it may not be replayable."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_hook

from ..gaps import Gaps
from ..observe.measure import Reading, resolve
from ..observe.models import Models, unwrap
from ..observe.nested import floats_in
from ..observe.operations import is_being_recorded
from ..observe.source import Frame, calling_line
from ..torch_internals import current_autograd_node, get_eval_frame_callback

_MAX_READINGS = 8192


class Blocks:
    def __init__(self, models: Models, gaps: Gaps) -> None:
        self._models = models
        self._gaps = gaps
        self._labels: dict[int, Frame] = {}
        self._readings: list[tuple[int, Reading]] = []
        self._hook: Any = None

    def watch(self, blocks: list[Module]) -> None:
        labels = ((id(block), self._models.label(unwrap(block))) for block in blocks)
        # The model's own output says nothing that the loss does not.
        self._labels = {key: label for key, label in labels if label and label.module}
        if self._labels and not self._hook:
            self._hook = register_module_forward_hook(self._leave)

    def stop(self) -> None:
        if self._hook:
            self._hook.remove()

    def step_ends(self) -> None:
        self._readings.clear()

    def first_to_fail(self) -> Frame | None:
        resolve(reading for _, reading in self._readings)
        bad = (key for key, r in self._readings if not (r.is_finite or r.looks_like_mask))
        return next((self._labels.get(key) for key in bad), None)

    def _leave(self, module: Module, _args: object, output: object) -> None:
        if torch.compiler.is_compiling() or get_eval_frame_callback():
            return
        if id(module) in self._labels and len(self._readings) < _MAX_READINGS:
            self._gaps.attempt("the blocks of a sharded model", self._read, id(module), output)

    def _read(self, key: int, output: object) -> None:
        # A block that is computed again in backward would upset the order.
        is_forward = torch.is_grad_enabled() and current_autograd_node() is None
        for tensor in floats_in(output)[:1] if is_forward and not is_being_recorded() else ():
            self._readings.append((key, Reading(tensor)))
            if self._labels[key].file is None:
                self._labels[key] = self._labels[key].at(Frame("", **calling_line()))

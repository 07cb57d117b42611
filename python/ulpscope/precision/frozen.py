"""Finds frozen weights, and the statistics of frozen layers, that change.

A script's own writes to them are taken as meant, as for an average or a codebook, and are only
listed. The others are faults: an optimizer's, a layer's side effect, and unseen rounding.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..core.findings import Explanation, listed
from ..core.frames import Frame
from ..core.kinds import Kind
from ..observe.measure import dtype_name
from ..observe.models import Models, join, layers_of
from ..observe.optimizers import parameters_of
from . import calls
from .calls import Call, is_plain, tensors_of
from .lapse import Lapse
from .places import Places
from .profile import Json
from .tape import Place, is_narrow, sample
from .verdicts import STATE_DRIFT

FROZEN_CHANGED = Kind(
    "frozen-changed",
    "warning",
    "In two profiled steps, an optimizer moved a weight that has requires_grad=False, or a frozen "
    "layer changed its own statistics. Averages of trained weights do not count, and nor does "
    "what the script writes itself.",
    "Call eval() on the frozen part, again after each model.train(). requires_grad_(False) and "
    "no_grad do not stop a layer from updating its statistics.",
)
_STILL_STEPPED = "Set its grad to None when you freeze it, or take it out of the optimizer."
_SAMPLE = 128
_MAX_TENSORS = 2048
_MAX_LISTED = 20


@dataclass
class _Watched:
    label: Frame
    tensor: Tensor
    start: Tensor
    weights: list[Tensor]  # the frozen ones that it belongs with
    gradient: Tensor | None  # a sample, at the start of the step
    writer: Place | None = None
    is_side_effect: bool = False


class Frozen:
    """Lasts for the run. `begin` and `end` enclose one step."""

    def __init__(self, models: Models) -> None:
        self._models = models
        self._places = Places(models.label)
        self._watched: dict[tuple[int, int], _Watched] = {}
        self._last = WeakIdKeyDictionary()  # each 16-bit weight's sample at the last `end`

    def begin(self) -> None:
        self._watched = {}
        for name, model in self._models.items():
            layers = dict(layers_of(model))
            for path, layer in layers.items():
                tables: dict[str, Any] = {**layer._parameters}
                parent = layers.get(path.rpartition(".")[0], layer)
                weights: list[Tensor] = [*parent.parameters()] if layer._buffers else []
                own = [it for it in tables.values() if it is not None] or weights
                is_frozen = not any(it.requires_grad for it in own)
                weights = [it for it in weights if is_frozen and not it.requires_grad]
                tables.update(layer._buffers if weights else {})
                for key, tensor in tables.items():
                    if _is_watchable(tensor) and len(self._watched) < _MAX_TENSORS:
                        label = Frame(join(path, key), model=name, module=join(path, key))
                        group = weights if key in layer._buffers else [tensor]
                        old = tensor.grad
                        old = sample(old, _SAMPLE) if old is not None and is_plain(old) else None
                        watched = _Watched(label, tensor, sample(tensor, _SAMPLE), group, old)
                        self._watched[_key(tensor)] = watched

    def operation(self, call: Call) -> None:
        if not self._watched:
            return
        is_side_effect = calls.updates_operands(call.name, call.kwargs)
        written = call.args[1:3] if is_side_effect else call.target
        for tensor in tensors_of(call.args[0] if calls.writes_lists(call) else written):
            if is_plain(tensor) and (it := self._watched.get(_key(tensor))):
                it.writer, it.is_side_effect = self._places.here(), is_side_effect

    def cancel(self) -> None:
        self._watched = {}

    def end(self, optimizers: list[Any]) -> tuple[list[Json], list[Lapse]]:
        """Lists what changed in this step, and what of that is a fault."""
        watched, self._watched = list(self._watched.values()), {}
        watched = [it for it in watched if _is_watchable(it.tensor)]
        changed = [it for it in watched if _differ(it.start, sample(it.tensor, _SAMPLE))]
        held = [it for optimizer in optimizers for it in parameters_of(optimizer)]
        trained = [it for it in held if it.requires_grad and is_plain(it)]
        in_optimizers = set(map(id, held))
        lapses = []
        stepped = [it for it in changed if id(it.tensor) in in_optimizers]
        if stepped := [it for it in stepped if self._has_stale_gradient(it)]:
            message = f"The optimizer moves {_names(stepped)}, which has requires_grad=False."
            explanation = Explanation(FROZEN_CHANGED, message, _STILL_STEPPED)
            lapses.append(Lapse(explanation, "optimizer", None, stepped[0].label))
        moved = {id(it.tensor) for it in changed if not it.is_side_effect}
        effects = [it for it in changed if it.is_side_effect]
        effects = [it for it in effects if moved.isdisjoint(map(id, it.weights))]
        if effects := [it for it in effects if not _follows(it.weights, trained)]:
            message = f"A frozen layer changes {_names(effects)} each time it is called."
            explanation = Explanation(FROZEN_CHANGED, message)
            lapses.append(Lapse(explanation, "forward", effects[0].writer, effects[0].label))
        lapses += self._drift([it for it in watched if it.writer is None], trained)
        return [_to_json(it) for it in changed[:_MAX_LISTED]], lapses

    @staticmethod
    def _has_stale_gradient(it: _Watched) -> bool:
        """A script that sets the gradient itself, as for evolution strategies, means it to move."""
        gradient = it.tensor.grad
        if gradient is None or it.gradient is None or not is_plain(gradient):
            return False
        return not gradient.any() or not _differ(it.gradient, sample(gradient, _SAMPLE))

    def _drift(self, watched: list[_Watched], trained: list[Tensor]) -> list[Lapse]:
        """Weights that moved by about one rounding since the last profile, unseen."""
        drifted = []
        for it in watched:
            if is_narrow(it.start.dtype) and isinstance(it.tensor, torch.nn.Parameter):
                last, self._last[it.tensor] = self._last.get(it.tensor), it.start
                if last is not None and _differ(last, it.start):
                    size = torch.finfo(last.dtype).eps * last.float().norm()
                    is_small = (last.float() - it.start.float()).norm() <= size
                    drifted += [it] if is_small and not _follows([it.tensor], trained) else []
        if not drifted:
            return []
        message = (
            f"The frozen {_names(drifted)} has moved by roundings of "
            f"{dtype_name(drifted[0].start.dtype)} since the last profiled step. Look for code "
            "that changes it now and then and undoes that, such as a merge for evaluation."
        )
        return [Lapse(Explanation(STATE_DRIFT, message), "optimizer", None, drifted[0].label)]


def _is_watchable(tensor: Tensor | None) -> bool:
    if tensor is None or tensor.requires_grad or not is_plain(tensor):
        return False
    return tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() > 0


def _key(tensor: Tensor) -> tuple[int, int]:
    return tensor.untyped_storage().data_ptr(), int(tensor.storage_offset())


def _differ(old: Tensor, new: Tensor) -> bool:
    if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
        return False
    return not torch.equal(old.nan_to_num(), new.nan_to_num())


def _follows(weights: list[Tensor], trained: list[Tensor]) -> bool:
    """Whether they are near trained weights, as an average or a target network is."""
    largest = max(weights, key=Tensor.numel)
    if not _is_watchable(largest):
        return False
    ours = sample(largest, _SAMPLE).float()
    twins = (sample(it, _SAMPLE).to(ours) for it in trained if it.shape == largest.shape)
    return any((ours - it).norm() < ours.norm() / 2 for it in twins)


def _names(watched: list[_Watched]) -> str:
    return listed([it.label.name for it in watched])


def _to_json(it: _Watched) -> Json:
    file, line = it.writer.line if it.writer else (None, None)
    return {"name": it.label.name, "file": file, "line": line}

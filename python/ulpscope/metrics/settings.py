"""Writes the `settings` events: everything at the first update, and later what has changed."""

import itertools
import math
from collections import Counter
from collections.abc import Hashable, Iterable

import torch

from ..core.log import Json
from ..observe import settings
from ..observe.measure import dtype_name, unseen
from ..observe.models import layers_of
from ..observe.optimizers import parameters_of
from ..step.context import Context
from ..step.step import Update

_VARIES = "varies"  # It stands for a counter or a schedule, which is followed no further.
_MAX_VALUES = 4  # of one setting
_MAX_LAYERS = 2048


class SettingEvents:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._known: dict[Hashable, Json] = {}
        self._counts = Counter[Hashable]()
        self._read_at: dict[int, int] = {}  # the latest step, by the optimizer's position

    def record(self, update: Update, clips: Iterable[tuple[str, object]]) -> None:
        step, position = update.step.number, update.position
        since, self._read_at[position] = self._read_at.get(position), step
        with unseen():
            flags = settings.of_optimizer(update.optimizer, position, clips)
            first = next(iter(parameters_of(update.optimizer)), None)
            device = torch.device("cpu") if first is None else first.device
        event: Json = {}
        if not position:
            flags.update(settings.flags(device))
            if since is None:
                flags.update(settings.at_start(device))
                event["versions"] = settings.versions()
            if call := next((it for it in update.step.trace.calls if it.had_backward), None):
                autocast = call.autocast.get(device.type)
                flags["autocast"] = dtype_name(autocast) if autocast else "off"
                flags["compiled"] = call.is_compiled
            event["layers"] = self._changed_layers()
        event["flags"] = self._changed(position, flags)
        if event := {name: part for name, part in event.items() if part}:
            since = None if since is None else min(since + 1, step)
            self._context.log.emit("settings", step=step, since=since, **event)

    def _changed_layers(self) -> list[Json]:
        if self._context.identity.rank:  # The ranks run the same code, and their records are small.
            return []
        models = self._context.models.items()
        layers = ((name, *it) for name, model in models for it in layers_of(model))
        return [
            {"model": name, "module": path, "values": values}
            for name, path, layer in itertools.islice(layers, _MAX_LAYERS)
            if (values := self._changed((name, path), settings.of_layer(layer)))
        ]

    def _changed(self, owner: Hashable, values: Json) -> Json:
        known, self._known[owner] = self._known.get(owner, {}), values
        changed = {}
        for name, value in () if values == known else values.items():
            is_nan = isinstance(value, float) and math.isnan(value)
            if known.get(name) != value and not is_nan and self._counts[owner, name] <= _MAX_VALUES:
                self._counts[owner, name] += 1
                changed[name] = value if self._counts[owner, name] <= _MAX_VALUES else _VARIES
        return changed

"""Each layer's amax and routing on recent audited steps, for delayed scaling and MoE charts."""

import math
from collections.abc import Iterable

from ..core.log import Json

_WINDOW = 1024  # steps; TransformerEngine's default
_MAX_ENTRIES = 128  # for each layer


class History:
    def __init__(self) -> None:
        self._layers: dict[tuple[str, str], list[Json]] = {}

    def add(self, step: int, events: Iterable[Json]) -> None:
        """Records a step from its `layers` events, with no further measurement."""
        for event in events:
            for layer in event["layers"]:
                if entry := _entry(layer):
                    key = (event["model"], layer["module"])
                    entries = self._layers.setdefault(key, [])
                    if not entries or entries[-1]["step"] != step:
                        entries.append({"step": step, **entry})
                        del entries[:-_MAX_ENTRIES]

    def before(self, step: int, model: str, module: str) -> list[Json]:
        entries = self._layers.get((model, module), ())
        return [entry for entry in entries if step - _WINDOW <= entry["step"] < step]


def _entry(layer: Json) -> Json | None:
    matrices = [it for it in layer.get("parameters") or () if len(it["shape"]) in (2, 3)]
    tokens = layer.get("tokensPerExpert")
    if not matrices and not tokens:
        return None
    summaries = {it["name"]: it for it in (*(layer.get("inputs") or ())[:1], *matrices)}
    summaries["output.grad"] = layer.get("outputGradient") or {}
    amax = {name: _amax(it) for name, it in summaries.items() if "max" in it or it.get("inf")}
    return {"amax": amax, **({"tokensPerExpert": tokens} if tokens else {})}


def _amax(summary: Json) -> float:
    return math.inf if summary.get("inf") else float(max(summary["max"], -summary["min"]))

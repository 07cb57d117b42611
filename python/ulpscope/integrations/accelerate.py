"""Finds where Accelerate has offloaded a weight."""

import os
from typing import Any

from torch.nn import Module

from ..core.log import Json
from .integration import Integration


class Accelerate(Integration):
    part = "following Accelerate"

    def offloaded(self, layer: Module, name: str) -> Json | None:
        """Reads the offload index. No weight is loaded to find out."""
        outer = getattr(layer, "_hf_hook", None)
        for hook in getattr(outer, "hooks", [outer]):
            weights: Any = getattr(hook, "weights_map", None)
            if weights is None:
                continue
            key = getattr(weights, "prefix", "") + name
            store = getattr(weights, "dataset", weights)
            entry = (getattr(store, "index", None) or {}).get(key)
            if entry is None or key in (getattr(store, "state_dict", None) or {}):
                return {"where": "offloaded to CPU memory"}
            if "safetensors_file" in entry:
                return {"where": f"offloaded to {os.path.abspath(entry['safetensors_file'])}"}
            path = os.path.abspath(os.path.join(store.save_folder, f"{key}.dat"))
            return {"where": f"offloaded to {path}", "offloadDtype": entry["dtype"]}
        return None

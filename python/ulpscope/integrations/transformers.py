"""Reads the step number from a checkpoint of transformers' Trainer."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .integration import Integration


class Transformers(Integration):
    part = "following transformers"
    plain_optimizers = ("transformers.",)

    def saved_step(self, parts: list[Mapping[Any, Any]], path: str | None) -> object:
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            if path:
                state = json.loads(Path(path).with_name("trainer_state.json").read_bytes())
                return state["global_step"]
        return None

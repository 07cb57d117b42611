"""transformers' Trainer."""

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
            return (
                path
                and json.loads(Path(path).with_name("trainer_state.json").read_bytes())[
                    "global_step"
                ]
            )
        return None

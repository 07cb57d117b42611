"""Follows saves and loads of safetensors files."""

import sys
from typing import Any

from ..checkpoints.log import LOG
from ..core.patching import Call, argument
from .saving import Saving


class Safetensors(Saving):
    part = "following safetensors"

    def install(self) -> None:
        self.patch_later("safetensors.torch", "save_file", self.save_file)
        self.patch_later("safetensors.torch", "load_file", self._load)

    def _load(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        tensors, file = original(*args, **kwargs), argument(args, kwargs, 0, "filename")
        self.announce("load", file)
        self.guard.run(LOG, self._log_metadata, file)
        return tensors

    def _log_metadata(self, file: object) -> None:
        with sys.modules["safetensors"].safe_open(file, framework="pt") as opened:
            self.probe.checkpoints.file_loaded(file, opened.metadata())

"""Follows the saves of Lightning and Fabric, and their calls through DDP."""

from collections.abc import Mapping
from typing import Any

from torch.nn import Module

from ..core.patching import Call, argument
from .saving import Saving


class Lightning(Saving):
    part = "following Lightning"

    def install(self) -> None:
        for package in ("lightning.fabric", "lightning_fabric"):
            library = f"{package}.plugins.io.torch_io"
            self.patch_later(library, "TorchCheckpointIO.save_checkpoint", self._save)

    def _save(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        """Records the path, which `torch.save` never sees since Lightning saves to a buffer."""
        result = original(*args, **kwargs)
        self.announce("save", argument(args, kwargs, 2, "path"))
        return result

    def only_forwards(self, module: Module) -> bool:
        """Detects the `forward` that Lightning redirects to `training_step`, for DDP's sake."""
        return "_ForwardRedirection" in getattr(vars(module).get("forward"), "__qualname__", "")

    def saved_step(self, parts: list[Mapping[Any, Any]], path: str | None) -> object:
        own = (part for part in parts if "pytorch-lightning_version" in part)
        return next((part.get("global_step") for part in own), None)

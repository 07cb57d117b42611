"""Lightning and Fabric."""

from collections.abc import Mapping
from typing import Any

from torch.nn import Module

from ..core.patching import Call, argument, patch
from .saving import Saving


class Lightning(Saving):
    part = "following Lightning"

    def install(self) -> None:
        for package in ("lightning.fabric", "lightning_fabric"):
            self.when_imported(
                f"{package}.plugins.io.torch_io",
                lambda it: patch(it.TorchCheckpointIO, "save_checkpoint", self._save),
            )

    def _save(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        """Lightning saves into a buffer, so `torch.save` never sees the path."""
        result = original(*args, **kwargs)
        self.announce("save", argument(args, kwargs, 2, "path"))
        return result

    def only_forwards(self, module: Module) -> bool:
        """To get through DDP, Lightning makes `forward` stand for `training_step` for one call."""
        return "_ForwardRedirection" in getattr(vars(module).get("forward"), "__qualname__", "")

    def saved_step(self, parts: list[Mapping[Any, Any]], path: str | None) -> object:
        return next(
            (it.get("global_step") for it in parts if "pytorch-lightning_version" in it), None
        )

"""The part of a DTensor that this rank holds."""

from __future__ import annotations

import torch
from torch import Tensor


def local_shard(tensor: Tensor) -> Tensor:
    """Any other tensor is returned as it is. Gathering the rest would be a collective."""
    if not hasattr(type(tensor), "to_local"):
        return tensor
    with torch.no_grad():
        local: Tensor = tensor.to_local()  # type: ignore[attr-defined]
    return local

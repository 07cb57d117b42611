"""The plain tensors inside subclasses, such as the part of a DTensor that this rank holds."""

import torch
from torch import Tensor

from ..core.frameworks import Framework, ask


def local_shard(tensor: Tensor) -> Tensor:
    """Returns a DTensor's local shard without a collective, or any other tensor unchanged."""
    if not hasattr(type(tensor), "to_local"):
        return tensor
    # Not `to_local` itself, which may run an operation on a shard that is a subclass in turn.
    names, _ = tensor.__tensor_flatten__()  # type: ignore[attr-defined]
    local: Tensor = getattr(tensor, names[0])
    return local


def local_values(tensor: Tensor) -> Tensor:
    """As `local_shard`, and also looks inside a collective's result, without waiting for it."""
    local = local_shard(tensor)
    return local.elem if hasattr(type(local), "trigger_wait") else local  # type: ignore[attr-defined]


def is_distributed(cls: type) -> bool:
    """Whether it is DTensor, or the class of a collective's result that is yet to be awaited."""
    return hasattr(cls, "to_local") or hasattr(cls, "trigger_wait")


def is_partial(tensor: Tensor) -> bool:
    """Whether it is a DTensor of which each rank holds a term of the sum, and not the values."""
    return hasattr(type(tensor), "to_local") and any(it.is_partial() for it in tensor.placements)  # type: ignore[attr-defined]


def is_split(tensor: Tensor) -> bool:
    """Whether it is a DTensor of which the ranks hold different parts."""
    placements = getattr(tensor, "placements", None)
    return bool(placements and not all(it.is_replicate() for it in placements))


def awaited(tensor: Tensor) -> Tensor:
    """Returns the plain result of an asynchronous collective, or any other tensor unchanged.

    The wrapper is left as it was, so the script makes the same operations as it would have.
    """
    if not hasattr(type(tensor), "trigger_wait"):
        return tensor
    result: Tensor = tensor.elem  # type: ignore[attr-defined]
    torch.ops._c10d_functional.wait_tensor(result)
    return result


def stored_values(tensor: Tensor) -> Tensor:
    """Returns the tensor inside a low-precision weight's wrapper, or else the tensor itself."""
    inside = ask(Framework.stored_values, tensor)
    return tensor if inside is None else inside

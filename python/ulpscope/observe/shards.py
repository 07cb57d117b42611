"""The part of a DTensor that this rank holds."""

from torch import Tensor


def local_shard(tensor: Tensor) -> Tensor:
    """Returns a DTensor's local shard without a collective, or any other tensor unchanged."""
    if not hasattr(type(tensor), "to_local"):
        return tensor
    # Not `to_local` itself, which may run an operation on a shard that is a subclass in turn.
    names, _ = tensor.__tensor_flatten__()  # type: ignore[attr-defined]
    local: Tensor = getattr(tensor, names[0])
    return local

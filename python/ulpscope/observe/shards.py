"""The plain tensors inside subclasses, such as the part of a DTensor that this rank holds."""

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


def stored_values(tensor: Tensor) -> Tensor:
    """Returns the tensor inside a low-precision weight's wrapper, or else the tensor itself."""
    inside = ask(Framework.stored_values, tensor)
    return tensor if inside is None else inside

"""What a call of a torch function reads and writes, and whether it is safe to make again."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.torch_internals import has_storage, is_transformed
from ..observe.operations import plain_name
from .tape import Slot

# The commonest of the functions that make and write no tensor.
QUERIES = frozenset(
    {
        *("size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "item", "tolist"),
        *("data_ptr", "untyped_storage", "__len__", "__hash__", "__repr__", "__format__"),
        *("__deepcopy__", "__reduce_ex__"),  # their results count as leaves
    }
)

_PRODUCTS = frozenset(
    {
        *("linear", "bilinear", "matmul", "mm", "bmm", "mv", "dot", "einsum", "tensordot"),
        *("addmm", "addbmm", "baddbmm", "addmv", "grouped_mm", "linalg_matmul"),
        *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell"),
        "multi_head_attention_forward",
    }
)
# They end in an underscore, but change no element.
_METADATA = frozenset(
    {
        *("requires_grad_", "detach_", "share_memory_", "squeeze_", "unsqueeze_", "t_"),
        *("transpose_", "swapaxes_", "swapdims_", "as_strided_", "rename_"),
    }
)
_CONSTANTS = (
    *(numbers.Number, str, type(None), type(Ellipsis), range),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_MAX_ITEMS = 4096  # in one list of arguments
_UNSCALE = "amp_foreach_non_finite_check_and_unscale"
_OVER_LISTS = ("foreach_", "fused_", _UNSCALE)

Finisher = Callable[[Any], None]  # It is given the result of a call.


class Call(NamedTuple):
    function: Callable[..., Any]
    raw_name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def name(self) -> str:
        return plain_name(self.raw_name.partition(".")[0])

    @property
    def target(self) -> Tensor | None:
        """The tensor that it overwrites."""
        if isinstance(out := self.kwargs.get("out"), Tensor):
            return out
        if not (_writes(self.raw_name) or self.kwargs.get("inplace")):
            return None
        first = self.args[0] if self.args else next(iter(self.kwargs.values()), None)
        return first if isinstance(first, Tensor) else None


@functools.cache
def _writes(name: str) -> bool:
    name = name.partition(".")[0]
    if name.startswith("__"):
        operators = ("__iand__", "__ior__", "__ixor__", "__ilshift__", "__irshift__", "__setitem__")
        return name in operators or (name[2] == "i" and plain_name(name) == plain_name(name[3:]))
    return name.endswith("_") and name not in _METADATA


def writes_lists(call: Call) -> bool:
    """Whether it overwrites several tensors at once, as a fused optimizer does."""
    return _writes(call.raw_name) and call.target is None and bool(call.args)


def updates_operands(name: str, kwargs: dict[str, Any]) -> bool:
    """Whether it writes running statistics or renormalizes a table, beside making its result."""
    return name.endswith(("batch_norm", "instance_norm")) or kwargs.get("max_norm") is not None


def is_product(name: str) -> bool:
    return name in _PRODUCTS or name.startswith(("conv", "scaled_dot_product"))


def is_torchs_own(function: Any) -> bool:
    """False for collectives and for other libraries' code, which must not run a second time."""
    owner = getattr(function, "__objclass__", function)
    module = getattr(owner, "__module__", None) or ""
    return module in ("torch", "torch._tensor", "torch.functional") or module.startswith(
        ("torch._C", "torch._ops.aten", "torch.nn.functional", "torch.nn.init")
    )


def is_plain(tensor: Tensor) -> bool:
    """Whether it is a dense tensor whose values can be read from its storage."""
    return is_dense(tensor) and (tensor.numel() == 0 or tensor.untyped_storage().nbytes() > 0)


def is_dense(tensor: Tensor) -> bool:
    """As `is_plain`, but its storage may be empty, as a sharded weight's is after its use."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_quantized)
        and not (tensor.is_conj() or tensor.is_neg() or is_transformed(tensor))
        and has_storage(tensor)
    )


def tensors_of(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_of(item)]
    return []


def template_of(value: Any, operands: list[Tensor]) -> Any:
    """A copy of the arguments with slots for tensors, which are appended to `operands`.

    Raises TypeError for an argument that cannot be copied, such as a function or an array.
    """
    if isinstance(value, Tensor):
        operands.append(value)
        return Slot(len(operands) - 1)
    if isinstance(value, _CONSTANTS):
        return value
    if isinstance(value, tuple | list) and len(value) <= _MAX_ITEMS:
        items = [template_of(item, operands) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: template_of(item, operands) for key, item in value.items()}
    if isinstance(value, slice):
        ends = (value.start, value.stop, value.step)
        return slice(*(None if end is None else int(end) for end in ends))
    raise TypeError(type(value).__name__)


def for_each_part(call: Call, hear: Callable[[Call], Finisher | None]) -> Finisher | None:
    """Splits a call over lists of tensors into one for each, so that few are in memory at once."""
    is_listed = bool(call.args) and isinstance(call.args[0], tuple | list)
    if not (is_listed and call.name.startswith(_OVER_LISTS) and is_torchs_own(call.function)):
        return hear(call)
    if call.name == _UNSCALE:
        parts = [Call(Tensor.mul_, "mul_", (each, call.args[2]), {}) for each in call.args[0]]
    else:
        parts = list(_split(call, len(call.args[0])))
    finishers = [hear(part) for part in parts]

    def finish(result: Any) -> None:
        for index, finisher in enumerate(finishers):
            if finisher:
                finisher(result[index] if result else None)

    return finish


def _split(call: Call, count: int) -> Iterator[Call]:
    def pick(argument: Any, index: int) -> Any:
        is_listed = isinstance(argument, tuple | list) and len(argument) == count
        return [argument[index]] if is_listed else argument

    for index in range(count):
        first, *rest = (pick(argument, index) for argument in call.args)
        kwargs = {key: pick(argument, index) for key, argument in call.kwargs.items()}
        name = call.raw_name.lstrip("_").removeprefix("foreach_")
        yield Call(_on_one(call.function), name, (first[0], *rest), kwargs)


@functools.cache
def _on_one(function: Callable[..., Any]) -> Callable[..., Any]:
    def on_one(first: Tensor, *args: Any, **kwargs: Any) -> Any:
        return function([first], *args, **kwargs)

    on_one.__module__ = "torch"  # so that it counts as the function that it calls
    return on_one


def uses_tf32(name: str, device: torch.device) -> bool:
    """Whether a float32 product of this name rounds its operands to TF32."""
    if device.type != "cuda":
        return False
    backends: Any = torch.backends
    is_cudnn = name.startswith(("conv", "lstm", "gru", "rnn"))
    if hasattr(backends, "fp32_precision"):  # once that has been set, the older flags may raise
        owner = backends.cudnn.conv if is_cudnn else backends.cuda.matmul
        return bool(owner.fp32_precision == "tf32")
    return bool((backends.cudnn if is_cudnn else backends.cuda.matmul).allow_tf32)


def random_state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    state: Tensor = torch.get_device_module(device).get_rng_state(device)
    return state


def set_random_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)

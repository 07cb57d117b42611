"""Ranges of tensors, computed where the tensor lives and read later, many in one sync."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from ..core.autograd_nodes import note_node
from ..core.log import Json
from ..core.torch_internals import (
    count_dispatch_modes,
    is_transformed,
    set_eval_frame,
    without_dispatch_modes,
    without_function_modes,
)
from .memory import HEAP
from .shards import awaited, local_shard, stored_values
from .temporaries import HOST_PIECE, stacked, widened

_PLAIN = (Tensor, torch.nn.Parameter)
_INTEGERS = {torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_INTEGER_OF_SIZE = {it.itemsize: it for it in _INTEGERS - {torch.uint8}}
_COMMON = {torch.float32, torch.bfloat16, torch.float16}
# In values. They bound the temporaries of a measurement, and on a GPU each piece costs launches.
_HOST_PIECE, _DEVICE_PIECE = HOST_PIECE, 1 << 22


class unseen:
    """Hides the probe's operations from torch modes, such as selective checkpointing's op counter.

    It also bypasses subclasses such as DTensor, whose kernels would then read a null pointer. So
    compute only on what `values_of` returns, or pass the tensor as `operand`.
    """

    __slots__ = ("_dispatch", "_functions", "_needs_dispatch")

    def __init__(self, operand: Tensor | None = None) -> None:
        self._needs_dispatch = operand is not None and dispatches_itself(operand)

    def __enter__(self) -> None:
        self._functions = without_function_modes()
        self._functions.__enter__()
        self._dispatch = None if self._needs_dispatch else without_dispatch_modes()
        if self._dispatch:
            self._dispatch.__enter__()

    def __exit__(self, *_: object) -> None:
        if self._dispatch:
            self._dispatch.__exit__(None, None, None)
        self._functions.__exit__(None, None, None)


def unseen_on(*tensors: Tensor) -> AbstractContextManager[object]:
    """As `unseen()` for work on these tensors, but quicker if no Python would dispatch it."""
    for tensor in tensors:
        if type(tensor) not in _PLAIN:
            return unseen()
    return unseen() if count_dispatch_modes() else without_function_modes()


@unserializable_hook
class _Hook(functools.partial[None]):
    """A hook of which torch does not warn when the script saves the tensor."""


def on_gradient(tensor: Tensor, hook: Callable[[Tensor | None], None]) -> RemovableHandle:
    """As `register_hook`, but the hook is neither compiled nor saved with the tensor."""
    own = hook if type(hook) is _Hook else _Hook(uncompiled, False, hook)
    handle: RemovableHandle = tensor.register_hook(own)
    note_node(tensor.grad_fn)
    return handle


def backward_hook(work: Callable[..., object], *bound: object) -> Callable[..., None]:
    """Makes a hook that never raises, since an error in the user's backward would end the job."""
    return _Hook(uncompiled, True, work, *bound)


def uncompiled(ignores_errors: bool, hook: Callable[..., object], *args: object) -> None:
    """Calls a hook. In the backward pass of a compiled step, torch would compile it."""
    compiler = set_eval_frame(None)
    try:
        hook(*args)
    except Exception:
        if not ignores_errors:
            raise
    finally:
        set_eval_frame(compiler)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _is_ordinary(tensor: Tensor) -> bool:
    """Returns whether it is a plain dense float tensor with values, as nearly all are."""
    return (
        type(tensor) in _PLAIN
        and tensor.dtype in _COMMON
        and tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_nested or tensor.is_neg())
        and not is_transformed(tensor)
        and tensor.numel() > 0
        and tensor.untyped_storage().nbytes() > 0  # FSDP frees it between uses
    )


def are_alike(tensors: list[Tensor]) -> bool:
    """Returns whether all are ordinary, with one dtype and device. No Python runs for each."""
    if not (tensors and _is_ordinary(tensors[0]) and set(map(type, tensors)).issubset(_PLAIN)):
        return False
    kinds = (set(map(it, tensors)) for it in (attrgetter("dtype"), Tensor.get_device))
    try:
        return all(len(it) == 1 for it in kinds) and all(map(Tensor.data_ptr, tensors))
    except RuntimeError:  # A sparse tensor has no data pointer.
        return False


def is_opaque(tensor: Tensor) -> bool:
    """Returns whether it is a subclass that stores its values in a form unknown to the probe."""
    local = local_shard(tensor)
    return type(local) not in _PLAIN and dispatches_itself(stored_values(local))


def contents_of(tensor: Tensor) -> Tensor:
    """Returns the floats inside an opaque tensor, such as a jagged batch or unscaled fp8 codes.

    They are not its values, but they are NaN where those are, so a NaN can be followed through.
    """
    if type(tensor) in _PLAIN or not is_opaque(tensor):
        return tensor
    wrapper: Any = stored_values(local_shard(tensor))
    with unseen():
        if (result := awaited(wrapper)) is not wrapper:
            return contents_of(result)
        names = wrapper.__tensor_flatten__()[0] if hasattr(wrapper, "__tensor_flatten__") else ()
        parts = [part for name in names if isinstance(part := getattr(wrapper, name), Tensor)]
        largest = max(parts, key=Tensor.numel, default=None)
        if largest is None or not largest.is_floating_point():
            return tensor
        return contents_of(largest)


def dispatches_itself(tensor: Tensor) -> bool:
    cls = type(tensor)
    return cls not in _PLAIN and cls.__torch_dispatch__ != Tensor.__torch_dispatch__


def values_of(tensor: Tensor, *, widens: bool = True) -> Tensor | None:
    """The real numbers that this process holds for the tensor, or None if it has none to read.

    Few operations take float8, so that comes as a float32 copy unless `widens` is false.
    """
    if _is_ordinary(tensor) or _is_ordinary(tensor := local_shard(tensor)):
        return tensor.detach() if tensor.requires_grad else tensor
    tensor = stored_values(awaited(tensor))
    if dispatches_itself(tensor):
        return None
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized or tensor.numel() == 0:
        return None
    if is_transformed(tensor):
        return None
    if tensor.layout == torch.sparse_coo:
        tensor = tensor.detach().coalesce().values()
    elif tensor.layout != torch.strided or tensor.untyped_storage().nbytes() == 0:
        return None
    tensor = tensor.detach().resolve_neg()  # as in `z.conj().imag`, which some ops refuse
    if tensor.is_complex():
        return torch.view_as_real(tensor.resolve_conj())
    if tensor.is_floating_point() and tensor.element_size() == 1:
        return (tensor.float() if widens else tensor) if "float8" in str(tensor.dtype) else None
    readable = tensor.is_floating_point() or tensor.dtype in _INTEGERS
    return tensor if readable and tensor.numel() else None


class Reading:
    """A tensor's dtype, shape and range. It does not keep the tensor alive.

    A quick reading costs one pass, and shows whether there is a NaN or an infinity. A thorough one
    also counts them, and gives the range of the finite values.
    """

    __slots__ = ("_numbers", "_pending", "dtype", "shape")

    def __init__(self, tensor: Tensor, *, thorough: bool = False) -> None:
        """On a GPU, `thorough` takes ten passes and as many kernels, whatever the tensor holds."""
        # [min, max], then if thorough: [finite min, finite max, NaN count, Inf count].
        self._numbers: list[float] = []
        self._pending: Sequence[Tensor] = ()
        with unseen_on(tensor):
            self.dtype = tensor.dtype
            self.shape = [] if tensor.is_nested else list(tensor.shape)
            values = values_of(tensor, widens=False)
            if values is None:
                return
            counts = thorough and values.is_floating_point()
            if not values.is_cpu:
                self._pending = [*_extremes(values), *(_survey(values) if counts else ())]
                return
            # Here reading costs no sync. It frees the results, and mostly saves the counting.
            if values.dim():
                self._numbers = [it.item() for it in _extremes(values)]
            else:
                self._numbers = [values.item()] * 2
            if counts and not self.is_finite:
                if self.has_nan and _has_one_value(values):  # as most tensors do, after a fault
                    self._numbers += [math.inf, -math.inf, values.numel(), 0]
                else:
                    self._numbers += _survey_on_host(values)
            if values.numel() > _HOST_PIECE:
                HEAP.tensor_read(values.nbytes)

    @property
    def numbers(self) -> list[float]:
        if self._pending:
            resolve([self])
        return self._numbers

    @property
    def is_finite(self) -> bool:
        return all(map(math.isfinite, self.numbers[:2]))

    @property
    def is_known_finite(self) -> bool:
        """As `is_finite`, but false if the answer would have to be fetched from a device."""
        return not self._pending and all(map(math.isfinite, self._numbers[:2]))

    @property
    def lacks_counts(self) -> bool:
        """Whether it found a NaN or an infinity, but did not count them."""
        return len(self.numbers) == 2 and not self.is_finite

    @property
    def has_nan(self) -> bool:
        return any(map(math.isnan, self.numbers[:2]))

    @property
    def looks_like_mask(self) -> bool:
        """Its only non-finite values are -inf."""
        return not self.is_finite and self.numbers[1] < math.inf

    @property
    def is_harmful(self) -> bool:
        """It holds NaN or +inf, which no mask does."""
        return not (self.is_finite or self.looks_like_mask)

    def summary(self, divisor: float = 1.0) -> Json:
        summary: Json = {"dtype": dtype_name(self.dtype), "shape": self.shape}
        if len(self.numbers) > 2:
            low, high, nan, inf = self.numbers[2:]
        elif self.numbers and self.is_finite:
            low, high, nan, inf = *self.numbers, 0, 0
        else:
            return summary
        if low <= high and divisor > 0:
            summary.update(min=_short(low / divisor), max=_short(high / divisor))
        return {**summary, "nan": int(nan), "inf": int(inf)}


def resolve(readings: Iterable[Reading]) -> None:
    """Brings readings to the host together, as one at a time would sync for each."""
    waiting = list({id(reading): reading for reading in readings if reading._pending}.values())
    numbers = iter(to_host([scalar for reading in waiting for scalar in reading._pending]))
    for reading in waiting:
        reading._numbers += [next(numbers) for _ in reading._pending]
        reading._pending = ()


def all_finite(tensors: Iterable[Tensor]) -> bool:
    readings = [Reading(tensor) for tensor in tensors]
    resolve(readings)
    return all(reading.is_finite for reading in readings)


def to_host(scalars: Sequence[Tensor]) -> list[float]:
    groups = defaultdict(list)
    numbers = [math.nan] * len(scalars)
    with unseen():
        for index, scalar in enumerate(scalars):
            groups[scalar.device, scalar.dtype].append(index)
        for indices in groups.values():
            stacked = torch.stack([scalars[index] for index in indices])
            for index, number in zip(indices, stacked.tolist(), strict=True):
                numbers[index] = number
    return numbers


def pieces_of(values: Tensor, like: Tensor | None = None) -> Iterator[Tensor]:
    """Views that cover a tensor, each small enough for temporaries of its size not to matter.

    With `like`, they are split as that tensor would be, even if it is on another device.
    """
    most = _HOST_PIECE if (values if like is None else like).is_cpu else _DEVICE_PIECE
    if values.numel() <= most:
        yield values
        return
    axis = next(axis for axis, length in enumerate(values.shape) if length > 1)
    rows = most * values.shape[axis] // values.numel()
    for part in values.split(max(rows, 1), axis):
        yield from pieces_of(part, like)


def count_nonzero(values: Tensor) -> Tensor:
    """Counts in pieces, since on CUDA torch's own allocates nine bytes for each value."""
    return torch.stack([part.count_nonzero() for part in pieces_of(values)]).sum()


def nearest_zero(values: Tensor) -> Tensor:
    """The smallest magnitude."""
    return stacked(part.abs().amin() for part in pieces_of(values)).amin()


def _extremes(values: Tensor) -> tuple[Tensor, ...]:
    """Returns the min and max. It avoids the copy that `aminmax` makes of a strided tensor."""
    if values.element_size() == 1 and values.is_floating_point():
        ends = torch.stack([end for part in pieces_of(values) for end in widened(part).aminmax()])
        return tuple(ends.aminmax())
    if not values.is_contiguous():
        # Most become contiguous with dimensions in memory order, and broadcast ones dropped.
        layout = zip(values.stride(), values.shape, strict=True)
        dimensions = sorted(((step, n) for step, n in layout if step), reverse=True)
        values = values.as_strided([n for _, n in dimensions], [step for step, _ in dimensions])
    if values.is_contiguous() or values.numel() <= _HOST_PIECE:
        return tuple(torch.aminmax(values))
    return values.amin(), values.amax()


def _has_one_value(values: Tensor) -> bool:
    """Compares bits, in one pass that allocates nothing."""
    low, high = _extremes(values.view(_INTEGER_OF_SIZE[values.element_size()]))
    return low.item() == high.item()


def _survey(values: Tensor) -> list[Tensor]:
    """Returns the finite values' min and max, and the counts of NaN and Inf."""
    rows = [_survey_piece(piece) for piece in pieces_of(values)]
    if len(rows) == 1:
        return list(rows[0])
    lows, highs, nans, infs = (torch.stack(column) for column in zip(*rows, strict=True))
    return [lows.amin(), highs.amax(), nans.sum(), infs.sum()]


def _survey_on_host(values: Tensor) -> list[float]:
    """As `_survey`, but keeps no tensor from one piece to the next. `temporaries` says why."""
    rows = [[it.item() for it in _survey_piece(piece)] for piece in pieces_of(values)]
    lows, highs, nans, infs = zip(*rows, strict=True)
    return [min(lows), max(highs), sum(nans), sum(infs)]


def _survey_piece(piece: Tensor) -> tuple[Tensor, ...]:
    part = widened(piece) if piece.element_size() == 1 else piece
    nans = part.isnan().count_nonzero()
    if part.is_cpu and nans == part.numel():
        return part.new_tensor(math.inf), part.new_tensor(-math.inf), nans, nans * 0
    low = part.nan_to_num(math.inf, math.inf, math.inf).amin()
    high = part.nan_to_num(-math.inf, -math.inf, -math.inf).amax()
    return low, high, nans, part.isinf().count_nonzero()


def _short(number: float) -> float:
    """Rounds to nine digits, which keeps float32 values distinct and halves the record."""
    return number if isinstance(number, int) else float(f"{number:.9g}")

"""Keeps a replay under the peak memory that training has reached by itself.

A replay runs while all gradients are alive, so it has less room than the step had. Before each
operation the size of its result is worked out. If that would pass the limit, activations that
autograd has saved go to a file, and if that is not enough the replay ends.
"""

from __future__ import annotations

import contextlib
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..core.torch_internals import tree_map_only
from ..isolation.barrier import Refused
from ..observe.measure import unseen
from ..observe.memory import release_host_memory, usage
from ..observe.nested import tensors_in
from .provenance import ByStorage, storage_of
from .spill import Extent, SpillFile, bytes_of

NO_ROOM = "it would have needed more memory than training itself has used"

# Over the peak. The rest of 5% is for the probe's own code, and for what kernels allocate.
_HEADROOM = 0.025
_SMALL = 256 << 10  # bytes; smaller results are checked only once they add up to this


class MemoryLimit:
    # By device: the peak that the last replay left behind, and training's own peak before it.
    # Otherwise each replay would raise the limit of the next.
    _raised: ClassVar[dict[torch.device, tuple[int, int]]] = {}

    def __init__(self, file: SpillFile, let_go: Callable[[], None], *, is_enforced: bool) -> None:
        """`let_go` drops the references that the replay's own bookkeeping holds."""
        self._file = file
        self._drop_references = let_go
        self._is_enforced = is_enforced
        self._peaks: dict[torch.device, int] = {}
        self._sizes: dict[object, int] = {}
        self._unchecked = 0
        self._saved: deque[weakref.ref[_Saved]] = deque()  # oldest first, which backward needs last
        self._by_storage: weakref.WeakValueDictionary[int, _Saved] = weakref.WeakValueDictionary()
        self.keeps_spilled = True  # False where no backward is to follow
        # A tensor's entry here is saved when it is spilled, and put back when it is loaded.
        self.tags: ByStorage[Any] = ByStorage()

    def before(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        operands = list(tensors_in((args, kwargs)))
        device = kwargs.get("device") or (operands[0].device if operands else "cpu")
        self.make_room(torch.device(device), self._result_bytes(func, args, kwargs, operands))

    def make_room(self, device: torch.device, size: int) -> None:
        """Frees memory for `size` more bytes, and raises `Refused` if it cannot and must."""
        self._unchecked += size
        if self._unchecked < _SMALL or device.type == "meta":
            return
        self._unchecked = 0
        # Twice the size, since many kernels make a copy of an operand or of their result.
        if self._excess_bytes(device, 2 * size) <= 0:
            return
        self._drop_references()
        if device.type == "cpu":
            release_host_memory()
        while (excess := self._excess_bytes(device, 2 * size)) > 0 and self._spill(device, excess):
            if device.type == "cpu":
                release_host_memory()
        if self._is_enforced and self._excess_bytes(device, size) > 0:
            raise Refused(NO_ROOM)

    def close(self) -> None:
        for device, peak in self._peaks.items():
            if used := usage(device):
                self._raised[device] = (used.peak, peak)

    @contextlib.contextmanager
    def spilling(self, is_fresh: Callable[[Tensor], bool]) -> Iterator[None]:
        """Lets tensors that autograd saves be moved to the file, if the replay created them."""

        def pack(tensor: Tensor) -> object:
            with unseen(tensor):
                storage = storage_of(tensor) if _is_plain(tensor) and is_fresh(tensor) else None
                if storage is None or storage.nbytes() < _SMALL:
                    return tensor.detach()
                saved = self._by_storage.get(storage._cdata)
                if saved is None or saved.data is None:
                    saved = self._by_storage[storage._cdata] = _Saved(tensor)
                    self._saved.append(weakref.ref(saved))
                return saved, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()

        def unpack(packed: Any) -> Tensor:
            if isinstance(packed, Tensor):
                return packed
            saved, dtype, *layout = packed
            data = self._load(saved) if saved.data is None else saved.data
            with unseen():
                return data.new_empty(0, dtype=dtype).set_(data.untyped_storage(), *layout)

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield

    def _excess_bytes(self, device: torch.device, size: int) -> int:
        """Returns by how many bytes an allocation of `size` would exceed the limit."""
        if (used := usage(device)) is None:
            return 0
        if device not in self._peaks:
            left, own = self._raised.get(device, (0, 0))
            self._peaks[device] = own if used.peak == left else used.peak
        return used.now + size - int(self._peaks[device] * (1 + _HEADROOM))

    def _spill(self, device: torch.device, wanted: int) -> bool:
        """Moves about `wanted` bytes of saved tensors to the file. Returns whether any moved."""
        freed = 0
        for reference in list(self._saved):
            saved = reference()
            if freed >= wanted:
                break
            if saved is not None and saved.device != device:
                continue
            self._saved.remove(reference)
            if saved is not None and saved.data is not None:
                if self.keeps_spilled and saved.extent is None:
                    saved.extent = write_or_refuse(self._file, saved.data)
                freed += saved.size
                saved.tag, saved.data = self.tags.get(saved.data), None
        return freed > 0

    def _load(self, saved: _Saved) -> Tensor:
        if saved.extent is None:  # the forward itself takes a gradient
            raise Refused(NO_ROOM)
        self.make_room(saved.device, saved.size)
        with unseen():
            data = torch.empty(saved.size, dtype=torch.uint8, device=saved.device)
        self._file.read(saved.extent, data)
        if saved.tag is not None:
            self.tags[data] = saved.tag
        return data

    def _result_bytes(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], operands: list[Tensor]
    ) -> int:
        """Estimates a result's size by a cached run on meta tensors, or as its largest operand."""
        if func.is_view:
            return 0
        plain = all(map(_is_plain, operands))
        largest = max((t.numel() * t.element_size() for t in operands if plain), default=0)
        # Another library's meta function would run that library's Python outside the barrier.
        if func.namespace != "aten" or not plain:
            return largest
        key = func, _signature(args), _signature(tuple(kwargs.items()))
        if key not in self._sizes:
            try:
                self._sizes[key] = _meta_bytes(func, args, kwargs)
            except Exception:  # its shape depends on the values
                self._sizes[key] = largest
        return self._sizes[key]


class _Saved:
    """The memory of one or more saved tensors. `data` is None while it is in the file."""

    def __init__(self, tensor: Tensor) -> None:
        flat = tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
        self.data: Tensor | None = bytes_of(flat)
        self.device, self.size = tensor.device, len(flat)
        self.extent: Extent | None = None
        self.tag: object = None


def write_or_refuse(file: SpillFile, data: Tensor) -> Extent:
    try:
        return file.write(data)
    except OSError:
        raise Refused(f"{NO_ROOM}, and no temporary file could be written") from None


def _is_plain(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


def _signature(value: object) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return value if isinstance(value, int | str | torch.dtype | None) else type(value)


def _meta_bytes(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    def to_meta(tensor: Tensor) -> Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    with unseen(), torch.no_grad():
        args, kwargs = tree_map_only(Tensor, to_meta, (args, kwargs))
        kwargs.pop("generator", None)
        if any(argument.name == "device" for argument in func._schema.arguments):
            kwargs["device"] = "meta"
        given = set(map(id, tensors_in((args, kwargs))))
        made = (t for t in tensors_in(func(*args, **kwargs)) if id(t) not in given)
        return sum(t.untyped_storage().nbytes() for t in made)

"""Keeps a replay under the peak memory that training has reached by itself.

A replay runs while all gradients are alive, so it has less room than the step had. Before each
operation the size of its result is worked out. If that would pass the limit, activations that
autograd has saved go to a file, and if that is not enough the replay ends.
"""

from __future__ import annotations

import contextlib
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..core.torch_internals import tree_map_only
from ..isolation.barrier import Barrier, Refused
from ..observe.measure import unseen
from ..observe.memory import Usage, release_host_memory, usage
from ..observe.nested import tensors_in
from ..observe.shards import local_shard
from .provenance import ByStorage, storage_of
from .spill import Extent, SpillFile, whole_bytes_of

NO_ROOM = "it would have needed more memory than training itself has used"

# Over the peak. The rest of 5% is for the probe's own code, and for what kernels allocate.
_HEADROOM = 0.025
_SMALL = 256 << 10  # bytes; smaller results are checked only once they add up to this
_SLACK = 4  # times `_SMALL` may stay in the heap unused, since a trim takes a millisecond
_LET_GO_SHARE = 0.05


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
        self._saved: deque[weakref.ref[Saved]] = deque()  # oldest first, which backward needs last
        self._recent: list[weakref.ref[Saved]] = []
        self._by_storage: weakref.WeakValueDictionary[int, Saved] = weakref.WeakValueDictionary()
        self._needed = 0  # the most host memory that an operation has needed, with the heap trimmed
        self.holds_one_block = False  # True where each block's activations are dropped
        self._due = 0.0  # when `let_go` may run again
        self.keeps_spilled = True  # False where no backward is to follow
        # A tensor's entries in these are saved when it is dropped, and put back when it is loaded.
        self.tags: list[ByStorage[Any]] = []

    def before(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        operands = list(tensors_in((args, kwargs)))
        device = kwargs.get("device") or (operands[0].device if operands else "cpu")
        self.make_room(torch.device(device), self._result_bytes(func, args, kwargs, operands))

    def make_room(self, device: torch.device, size: int) -> None:
        """Frees memory for `size` more bytes, and raises `Refused` if it cannot and must."""
        self._unchecked += size
        is_trimmed = self.holds_one_block and device.type == "cpu"
        if self._unchecked < _SMALL * (_SLACK if is_trimmed else 1) or device.type == "meta":
            return
        self._unchecked = 0
        used = usage(device)
        if used and is_trimmed:
            used = self._trimmed(used, device, size)
        # Twice the size, since many kernels make a copy of an operand or of their result.
        if self._excess_bytes(device, 2 * size, used) <= 0:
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
    def spilling(self, is_fresh: Callable[[Tensor], bool], barrier: Barrier) -> Iterator[None]:
        """Lets tensors that autograd saves be dropped, if the replay created them."""

        def pack(tensor: Tensor) -> object:
            with unseen(tensor):
                local = local_shard(tensor)
                storage = storage_of(local) if is_plain(local) and is_fresh(local) else None
                if storage is None or storage.nbytes() < (1 if self.holds_one_block else _SMALL):
                    return tensor.detach()
                if (saved := self._by_storage.get(storage._cdata)) is None:
                    saved = self._by_storage[storage._cdata] = Saved(local)
                    self._saved.append(weakref.ref(saved))
                    self._recent.append(self._saved[-1])
                return saved, Layout.of(local), None if local is tensor else _wrapper_of(tensor)

        def unpack(packed: Any) -> Tensor:
            if isinstance(packed, Tensor):
                return packed
            saved, layout, wrap = packed
            local: Tensor = layout.on(self.load(saved))
            return wrap(local) if wrap else local

        with torch.autograd.graph.saved_tensors_hooks(
            lambda it: barrier.paused(pack, it), lambda it: barrier.paused(unpack, it)
        ):
            yield

    def recent_bytes(self) -> int:
        return sum(saved.size for reference in self._recent if (saved := reference()))

    def take_recent(self) -> list[Saved]:
        """Returns what autograd has saved since the last call."""
        recent, self._recent = self._recent, []
        return [saved for reference in recent if (saved := reference())]

    def let_go(self) -> None:
        """Drops the replay's own references, as often as a small share of its time allows."""
        if (started := time.thread_time()) >= self._due:
            self._drop_references()
            self._due = started + (time.thread_time() - started) / _LET_GO_SHARE

    def write(self, data: Tensor) -> Extent | None:
        """Writes what could also stay in memory. Returns None if the disk has no room to spare."""
        with contextlib.suppress(OSError):
            if self._file.can_spare(len(data)):
                return self._file.write(data)
        return None

    def drop(self, saved: Saved) -> None:
        data, saved.data = saved.bytes, None
        saved.tags = [table.get(data) for table in self.tags]
        # Another storage may get this one's address.
        if self._by_storage.get(key := data.untyped_storage()._cdata) is saved:
            del self._by_storage[key]

    def refill(self, saved: Saved, data: Tensor) -> None:
        saved.data, saved.remake = self._tagged(data, saved), None
        self._saved.append(weakref.ref(saved))

    def load(self, saved: Saved) -> Tensor:
        if self.holds_one_block and saved.data is None:
            self.let_go()
        if saved.remake:
            saved.remake()
        if saved.data is not None:
            return saved.data
        if saved.extent is None:  # the forward itself takes a gradient
            raise Refused(NO_ROOM)
        self.make_room(saved.device, saved.size)
        with unseen():
            data = torch.empty(saved.size, dtype=torch.uint8, device=saved.device)
        self._file.read(saved.extent, data)
        return self._tagged(data, saved)

    def _tagged(self, data: Tensor, saved: Saved) -> Tensor:
        for table, tag in zip(self.tags, saved.tags, strict=True):
            if tag is not None:
                table[data] = tag
        return data

    def _trimmed(self, used: Usage, host: torch.device, size: int) -> Usage:
        """Returns freed pages to the system, if `size` more bytes would be a new high.

        New tensors seldom land on the pages that freed ones have left resident.
        """
        if used.now - used.mapped + size > self._needed + _SMALL * _SLACK:
            release_host_memory()
            used = usage(host) or used
            self._needed = max(self._needed, used.now - used.mapped + size)
        return used

    def _excess_bytes(self, device: torch.device, size: int, used: Usage | None = None) -> int:
        """Returns by how many bytes an allocation of `size` would exceed the limit."""
        if (used := used or usage(device)) is None:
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
                self.drop(saved)
        return freed > 0

    def _result_bytes(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], operands: list[Tensor]
    ) -> int:
        """Estimates a result's size by a cached run on meta tensors, or as its largest operand."""
        if func.is_view:
            return 0
        plain = all(map(is_plain, operands))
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


class Saved:
    """The memory of one or more saved tensors. `data` is None once that has been dropped."""

    def __init__(self, tensor: Tensor) -> None:
        flat = whole_bytes_of(tensor)
        self.data: Tensor | None = flat
        self.device, self.size = tensor.device, len(flat)
        # The two ways to get it back.
        self.extent: Extent | None = None
        self.remake: Callable[[], None] | None = None
        self.tags: list[object] = []

    @property
    def bytes(self) -> Tensor:
        assert self.data is not None
        return self.data


class Layout(NamedTuple):
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @staticmethod
    def of(tensor: Tensor) -> Layout:
        return Layout(tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())

    def on(self, data: Tensor) -> Tensor:
        with unseen():
            view = data.new_empty(0, dtype=self.dtype)
            return view.set_(data.untyped_storage(), self.offset, self.shape, self.stride)


def _wrapper_of(whole: Any) -> Callable[[Tensor], Tensor]:
    """Returns a function that makes a DTensor like this one, and that does not keep its shard."""
    (first, *others), context = whole.detach().__tensor_flatten__()
    rest = {name: getattr(whole, name) for name in others}
    rebuild, shape, stride = type(whole).__tensor_unflatten__, whole.shape, whole.stride()
    return lambda local: rebuild({first: local, **rest}, context, shape, stride)


def write_or_refuse(file: SpillFile, data: Tensor) -> Extent:
    try:
        return file.write(data)
    except OSError:
        raise Refused(f"{NO_ROOM}, and no temporary file could be written") from None


def is_plain(tensor: Tensor) -> bool:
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

"""Accounts for values that no torch operation wrote: those of custom kernels and collectives."""

from collections.abc import Callable

from torch import Tensor

from ..core.frames import Stack
from ..core.torch_internals import next_node_number
from ..observe.measure import Reading, contents_of
from ..observe.nested import floats_in
from .provenance import ByStorage, Operation, Value

# After one of these methods, numpy, ctypes or a Triton kernel can write to the tensor.
HANDS_OUT_MEMORY = {"numpy", "data_ptr", "__array__", "__dlpack__"}
COLLECTIVES = {
    *("all_gather", "all_gather_into_tensor", "all_gather_single", "all_reduce", "all_to_all"),
    *("all_to_all_single", "broadcast", "gather_into_tensor", "irecv", "recv", "reduce"),
    *("reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"),
}


class UnseenWrites:
    """Attributes tensors to the custom kernel or collective that may have written them.

    A kernel is assumed to read every tensor passed to it, and to write any of them. It has not run
    yet when they are passed, so each is read again at its next use.
    """

    def __init__(self, value_of: Callable[[Tensor], Value], stack: Callable[[], Stack]) -> None:
        self._value_of = value_of
        self._stack = stack
        self.writers: ByStorage[Operation | None] = ByStorage()
        self._kernel: Operation | None = None  # the one whose tensors are being handed over
        self._place: object = None

    def allocated(self, tensor: Tensor) -> None:
        """Records a tensor from `empty`. Its values mean nothing until a kernel writes them."""
        self.writers[tensor] = self._open_kernel()

    def exposed(self, tensors: list[Tensor]) -> None:
        kernel = self._open_kernel()
        for tensor in tensors:
            if tensor.is_floating_point() and self.writers.get(tensor) is not kernel:
                kernel.operands.append(self._value_of(tensor))
                self.writers[tensor] = kernel

    def imported(self, tensor: Tensor) -> None:
        """Records a tensor from `from_numpy` or the like, which is how some kernels return one."""
        if self._kernel and self._kernel.operands:
            self.writers[tensor] = self._kernel

    def exchanged(self, name: str, tensors: list[Tensor]) -> Callable[[object], None]:
        """Records a collective. Returns what to call with its result, which may be a new tensor."""
        # A tensor that only receives the result may be uninitialised, so it is no operand.
        sent = [t for t in tensors if not ((it := self.writers.get(t)) and not it.operands)]
        operands = [self._value_of(tensor) for tensor in sent]
        operation = Operation(name, self._stack(), operands, unseen="collective")

        def finish(result: object) -> None:
            for tensor in floats_in(result) or tensors:
                self.writers[tensor] = operation

        return finish

    def has(self, tensor: Tensor) -> bool:
        return self.writers.get(tensor) is not None

    def overwritten(self, tensor: Tensor) -> None:
        """Records that a traced operation has overwritten the tensor."""
        if self.has(tensor):
            self.writers[tensor] = None

    def value_of(self, tensor: Tensor, *, thorough: bool = False) -> Value | None:
        """Returns the tensor's value if a kernel or a collective wrote it last, or else None."""
        if (writer := self.writers.get(tensor)) is None:
            return None
        if writer is self._kernel:  # its result is in use, so what follows is another kernel
            self._kernel = None
        return Value(Reading(contents_of(tensor), thorough=thorough), writer)

    def _open_kernel(self) -> Operation:
        stack = self._stack()
        # Inside one custom function's `forward`, autograd makes no nodes.
        place = next_node_number(), *((frame.name, frame.file) for frame in stack[:1])
        if self._kernel is None or place != self._place:
            self._kernel, self._place = Operation("kernel", stack, unseen="kernel"), place
        self._kernel.stack = stack  # the last tensor is handed over where the kernel is launched
        return self._kernel

"""Reads a tensor-parallel layer's output once the ranks' partial sums have been added up."""

import re
from collections.abc import Callable

from torch.nn import Module

from .measure import backward_hook
from .nested import tensors_in
from .shards import is_partial

# The modules whose forward hooks redistribute a layer's output: torch's and transformers'.
_PARALLEL_STYLES = re.compile(r"distributed\.tensor|tensor_parallel")


class SummedOutput:
    """A global hook sees a layer's output before the layer's own hook has made the all-reduce.

    Make one as the layer is entered, since torch lists a call's hooks before it runs the first.
    """

    def __init__(self, layer: Module, *, is_compiled: bool = False) -> None:
        """A compiled layer gets no hook, which would make it compile again."""
        self._read: Callable[[object], object] | None = None
        self._handle = None
        self.args: tuple[object, ...] | None = None  # as the layer's own hooks redistributed them
        sources = (str(getattr(it, "__module__", "")) for it in layer._forward_hooks.values())
        if layer._forward_hooks and not is_compiled and any(map(_PARALLEL_STYLES.search, sources)):
            hook = backward_hook(self._after_own_hooks)
            self._handle = layer.register_forward_hook(hook, always_call=True)

    def pass_to(self, read: Callable[[object], object], output: object) -> None:
        """Calls `read` with the output, now or once it is whole. Never if it stays partial."""
        if self._handle:
            self._read = read
        elif not any(map(is_partial, tensors_in(output))):
            read(output)

    def _after_own_hooks(self, _layer: Module, args: tuple[object, ...], output: object) -> None:
        if self._handle:
            self._handle.remove()
        read, self._read, self._handle = self._read, None, None
        if read:
            self.args = args
            self.pass_to(read, output)
            self.args = None

"""Imitates CUDA graphs on a CPU, so that tests which capture one run anywhere.

As on a GPU, a capture changes no existing tensor and fails if a value is read. A replay runs none
of the script's Python, and writes to the tensors that the capture made.
"""

import contextlib
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

import tampering


def _aliases(value):
    """Autograd takes over a gradient only if nothing else holds it, so this holds the memory."""

    def alias(it):
        return it.untyped_storage(), it.dtype, (it.storage_offset(), it.shape, it.stride())

    return tree_map_only(torch.Tensor, lambda it: _Memory(*alias(it)), value)


class _Memory:
    def __init__(self, storage, dtype, layout):
        self.tensor = torch.empty(0, dtype=dtype).set_(storage, *layout)


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        for argument, value in zip(func._schema.arguments, args, strict=False):
            if argument.alias_info and argument.alias_info.is_write:
                for memory in tree_leaves(_aliases(value)):
                    self.overwritten.append((memory.tensor, memory.tensor.clone()))
        result = func(*args, **kwargs)
        if func.namespace == "aten" and not func.is_view:
            self.operations.append((func, *_aliases((args, kwargs, result))))
        return result


class CUDAGraph:
    def capture_begin(self):
        self._recorder, self._undo = _Recorder(), contextlib.ExitStack()
        self._undo.callback(torch.set_rng_state, torch.get_rng_state())
        for module in ("step.guard", "observe.operations"):
            before = tampering.replace(module, "is_capturing_graph", lambda: True)
            self._undo.callback(tampering.replace, module, "is_capturing_graph", before)
        # The probe hides its operations from modes, but could not hide them from a capture.
        hiding = "ulpscope.observe.measure.without_dispatch_modes"
        self._undo.enter_context(mock.patch(hiding, contextlib.nullcontext))
        self._undo.enter_context(self._recorder)

    def capture_end(self):
        self._undo.close()
        for tensor, values in reversed(self._recorder.overwritten):
            tensor.copy_(values)

    def replay(self):
        with torch.no_grad(), _disable_current_modes():
            for func, *recorded in self._recorder.operations:
                args, kwargs, kept = tree_map_only(_Memory, lambda it: it.tensor, recorded)
                results = tree_leaves(func(*args, **kwargs))
                for old, new in zip(tree_leaves(kept), results, strict=True):
                    if isinstance(old, torch.Tensor) and old is not new:
                        old.copy_(new)


@contextlib.contextmanager
def graph(captured):
    captured.capture_begin()
    try:
        yield
    finally:
        captured.capture_end()


def install():
    torch.cuda.CUDAGraph, torch.cuda.graph = CUDAGraph, graph

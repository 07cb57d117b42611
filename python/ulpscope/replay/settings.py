"""Restores torch's process-wide settings, which a `forward` may change as it is replayed."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

_cuda, _cudnn = torch.backends.cuda, torch.backends.cudnn


def _attribute(owner: object, name: str) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    return functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)


# Each with its getter and its setter.
_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], object]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (_cuda.flash_sdp_enabled, _cuda.enable_flash_sdp),
    (_cuda.mem_efficient_sdp_enabled, _cuda.enable_mem_efficient_sdp),
    (_cuda.math_sdp_enabled, _cuda.enable_math_sdp),
    (_cuda.cudnn_sdp_enabled, _cuda.enable_cudnn_sdp),
    _attribute(_cuda.matmul, "fp32_precision"),
    _attribute(_cuda.matmul, "allow_fp16_reduced_precision_reduction"),
    _attribute(_cuda.matmul, "allow_bf16_reduced_precision_reduction"),
    *(_attribute(_cudnn, it) for it in ("enabled", "benchmark", "deterministic", "allow_tf32")),
    _attribute(torch.backends.mkldnn, "enabled"),
]


@contextlib.contextmanager
def restoring_settings() -> Iterator[None]:
    before = [_read(read) for read, _ in _SETTINGS]
    try:
        yield
    finally:
        for (read, write), value in zip(_SETTINGS, before, strict=True):
            if value is not None and _read(read) != value:
                write(value)


def _read(read: Callable[[], Any]) -> Any:
    """Returns None for a setting that this torch lacks, or that was set by another of its APIs."""
    with contextlib.suppress(AttributeError, RuntimeError):
        return read()
    return None

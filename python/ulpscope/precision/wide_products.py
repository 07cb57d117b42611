"""Multiplies by a weight in float32, which is two fifths of a profile's time on a CPU.

torch gives such products to MKL, which on AMD processors takes over twice as long as oneDNN. The
two differ in their last bits, so an operation that runs as it was recorded does not come here.
"""

import os
from typing import Any

import torch
from torch import Tensor

# In multiplications. oneDNN compiles and keeps a kernel for each shape: too much for a small one.
_LARGE = 1 << 24
# With either set, oneDNN may round float32 operands to 16 bits.
_ROUNDING_VARIABLES = ("ONEDNN_DEFAULT_FPMATH_MODE", "DNNL_DEFAULT_FPMATH_MODE")


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `F.linear` of these, without a graph."""
    if not _suits_onednn(x, weight, bias):
        return torch.nn.functional.linear(x, weight, bias)
    result: Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return result


def _suits_onednn(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    plain = [x] if bias is None else [x, bias]
    onednn: Any = torch.backends.mkldnn
    return (
        x.dim() > 1
        and x.numel() * len(weight) >= _LARGE
        and all(it.is_cpu and it.dtype is torch.float32 for it in (*plain, weight))
        and all(it.is_contiguous() for it in plain)
        and (weight.is_contiguous() or weight.t().is_contiguous())
        and onednn.enabled
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and not any(name in os.environ for name in _ROUNDING_VARIABLES)
    )

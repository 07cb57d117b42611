"""Writes the safetensors format, since the trainer need not have that library, or NumPy."""

import json
import struct
from collections.abc import Mapping

import torch
from torch import Tensor

from .measure import unseen

SAFETENSORS_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def safetensors_bytes(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> bytes:
    header: dict[str, object] = {"__metadata__": metadata}
    data = []
    offset = 0
    for name, tensor in tensors.items():
        with unseen():
            data.append(raw_bytes(tensor.detach()))
        span = [offset, offset + len(data[-1])]
        dtype = SAFETENSORS_DTYPES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": span}
        offset = span[1]
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    return b"".join([struct.pack("<Q", len(text)), text, *data])


def raw_bytes(tensor: Tensor) -> bytearray:
    """Copies the values in row-major order. A conjugated or negated view has others in memory."""
    buffer = bytearray(tensor.numel() * tensor.element_size())
    if buffer:
        torch.frombuffer(buffer, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
    return buffer

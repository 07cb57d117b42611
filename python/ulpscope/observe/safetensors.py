"""Writes the safetensors format, since the trainer need not have that library, or NumPy."""

import io
import json
import struct
from collections.abc import Mapping

import torch
from torch import Tensor

from .measure import unseen

_PIECE_VALUES = 1 << 18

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
    offset = 0
    for name, tensor in tensors.items():
        span = [offset, offset + tensor.numel() * tensor.element_size()]
        dtype = SAFETENSORS_DTYPES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": span}
        offset = span[1]
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    # In pieces, and `getvalue` makes no copy, so the values are in memory only once more.
    file = io.BytesIO()
    file.write(struct.pack("<Q", len(text)) + text)
    with unseen():
        for tensor in tensors.values():
            for piece in tensor.detach().reshape(-1).split(_PIECE_VALUES):
                file.write(raw_bytes(piece))
    return file.getvalue()


def raw_bytes(tensor: Tensor) -> bytearray:
    """Copies the values in row-major order. A conjugated or negated view has others in memory."""
    buffer = bytearray(tensor.numel() * tensor.element_size())
    if buffer:
        torch.frombuffer(buffer, dtype=tensor.dtype).view(tensor.shape).copy_(tensor)
    return buffer

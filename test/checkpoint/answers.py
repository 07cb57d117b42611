"""What torch says about tensors, in the shape of `ulpscope inspect --stats --head`."""

import json
import math
from pathlib import Path

import torch

HEAD = 64


def describe(name, tensor):
    dtype = str(tensor.dtype).removeprefix("torch.")
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    values = tensor.detach().double().reshape(-1)
    finite = values[values.isfinite()]
    return {
        "name": name,
        "dtype": dtype,
        "shape": list(tensor.shape),
        "nan": int(values.isnan().sum()),
        "inf": int(values.isinf().sum()),
        "zeros": int((values == 0).sum()),
        "absmax": finite.abs().max().item() if len(finite) else None,
        "sum": finite.sum().item() if len(finite) else None,
        "first": [x if math.isfinite(x) else json.dumps(x) for x in values[:HEAD].tolist()],
    }


def flatten(state, prefix=""):
    if isinstance(state, torch.Tensor):
        return {prefix: state}
    if isinstance(state, list | tuple):
        state = dict(enumerate(state))
    items = state.items() if isinstance(state, dict) else ()
    parts = (flatten(value, f"{prefix}.{key}" if prefix else str(key)) for key, value in items)
    return {name: tensor for part in parts for name, tensor in part.items()}


def answer(path, state):
    """Writes beside a checkpoint what it must be read as."""
    rows = [describe(name, tensor) for name, tensor in flatten(state).items()]
    Path(f"{path}.answer").write_text(json.dumps(rows))

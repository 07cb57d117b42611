"""Reads the versions, flags and hyperparameters that decide a step's numbers. None costs a sync."""

import contextlib
import hashlib
import numbers
import os
import platform
import sys
from collections.abc import Iterable
from operator import attrgetter

import torch
from torch.nn import Module
from torch.optim import Optimizer

from ..core.log import Json
from ..core.redact import redact
from .measure import dtype_name

_LIBRARIES = (
    *("torch", "numpy", "triton", "torchao", "transformers", "accelerate", "deepspeed", "peft"),
    *("trl", "lightning", "flash_attn", "transformer_engine", "bitsandbytes", "megatron.core"),
)
_VARIABLES = (
    *("CUBLAS_WORKSPACE_CONFIG", "NVIDIA_TF32_OVERRIDE", "NCCL_ALGO", "NCCL_PROTO"),
    *("PYTHONHASHSEED", "TORCH_COMPILE_DISABLE"),
)
_BACKEND_FLAGS = (
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cudnn.benchmark",
    "cudnn.deterministic",
)
_NUMBERS = {bool, int, float}
_MAX_GROUPS = 16


def versions() -> Json:
    """Lists those of the libraries that the script has imported."""
    modules = {name: sys.modules.get(name) for name in _LIBRARIES}
    # Not `getattr`, which would make a lazy module import itself.
    found = {name: vars(it).get("__version__") for name, it in modules.items() if it is not None}
    found.update(cuda=torch.version.cuda, hip=torch.version.hip)
    return {name: str(version) for name, version in found.items() if isinstance(version, str)}


def at_start(device: torch.device) -> Json:
    """Reads what lasts for the run. The script's arguments may hold secrets, so are hashed."""
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    elif device.type == "cpu":
        name = f"{platform.machine()} CPU with {torch.backends.cpu.get_cpu_capability()}"
    else:
        name = device.type
    arguments = hashlib.sha256(ascii(redact(repr(sys.argv[1:]))).encode()).hexdigest()[:8]
    return {
        "device": name,
        "arguments": arguments,
        "seed": str(torch.initial_seed()),  # as text, since it may have 64 bits
        **{name: os.environ.get(name, "unset")[:64] for name in _VARIABLES},
    }


def flags(device: torch.device) -> Json:
    found: Json = {"deterministic_algorithms": torch.are_deterministic_algorithms_enabled()}
    if device.type == "cpu":
        found["num_threads"] = torch.get_num_threads()
    # From torch 2.9 on, reading the older switches may warn or raise.
    if hasattr(torch.backends, "fp32_precision"):
        names = ["cuda.matmul.fp32_precision", "cudnn.conv.fp32_precision"]
    else:
        names = ["cuda.matmul.allow_tf32", "cudnn.allow_tf32"]
    for name in (*names, *_BACKEND_FLAGS) if device.type == "cuda" else ():
        with contextlib.suppress(AttributeError, RuntimeError):
            found[name] = _shown(attrgetter(name)(torch.backends))
    return found


def of_optimizer(optimizer: Optimizer, position: int, clips: Iterable[tuple[str, object]]) -> Json:
    """`clips` has the name and the limit of each clipping function that ran before its update."""
    title = f"optimizer {position + 1}" if position else "optimizer"
    found: Json = {title: type(optimizer).__name__}
    limits = dict.fromkeys(_described_clip(*it) for it in clips)
    found[f"{title}: gradient clipping"] = ", ".join(limits) or "none seen"
    for index, group in enumerate(optimizer.param_groups[:_MAX_GROUPS]):
        name = f"{title}, group {index}" if index else title
        found.update({f"{name}: {key}": _shown(it) for key, it in group.items() if key != "params"})
        found[f"{name}: dtype"] = next((dtype_name(it.dtype) for it in group["params"]), None)
    return {name: value for name, value in found.items() if value is not None}


def of_layer(layer: Module) -> Json:
    """Returns its public numbers, such as `eps`, `p` and `training`."""
    own = vars(layer).items()
    return {name: it for name, it in own if type(it) in _NUMBERS and not name.startswith("_")}


def _described_clip(function: str, limit: object) -> str:
    shown = float(limit) if isinstance(limit, numbers.Real) else "given as a tensor"
    return f"{'value' if 'value' in function else 'norm'} {shown}"


def _shown(value: object) -> object:
    """Returns None for text and tensors, which may be long, secret or on a device."""
    if type(value) in _NUMBERS or (type(value) is str and value in ("ieee", "tf32", "none")):
        return value
    if isinstance(value, tuple | list) and len(value) <= 4 and set(map(type, value)) <= _NUMBERS:
        return str(tuple(value))
    return None

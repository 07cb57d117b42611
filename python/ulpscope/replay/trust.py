"""Decides which code a replay inspects before it runs, and which it trusts as torch's own."""

import logging
import os
from types import CodeType, ModuleType

import torch

from ..isolation.barrier import Trust
from ..isolation.native import attributes_of
from ..observe.source import Owner, owner_of
from .unseen_writes import COLLECTIVES

_TORCH = os.path.dirname(torch.__file__)
_PROBE = os.path.dirname(os.path.dirname(__file__))


def _in_torch(*paths: str) -> tuple[str, ...]:
    return tuple(os.path.join(_TORCH, *path.split("/")) for path in paths)


# torch's layers and functions change only modules, tensors and generators, which the sandbox
# covers. These parts of it change other things.
_WRITES_FILES = _in_torch("serialization.py", "hub.py", "utils/tensorboard", "utils/data")
_KEEPS_STATE = _in_torch("optim", "amp/grad_scaler.py", "utils/hooks.py")
# Logging is muted, so what is left of it only reads.
_TRUSTED = (_TORCH + os.sep, _PROBE + os.sep, logging.__file__)
_HANDS_OUT_MEMORY = {"__array__", "__dlpack__", "__cuda_array_interface__"}
_COMMUNICATES = _in_torch("distributed/distributed_c10d.py", "distributed/_functional_collectives")
_TRITON = f"{os.sep}triton{os.sep}runtime{os.sep}"


def trust_in(code: CodeType, module_name: object) -> Trust:
    file = code.co_filename
    if _TRITON in file or (code.co_name in _HANDS_OUT_MEMORY and file.startswith(_TORCH)):
        return Trust.KERNEL
    if file.startswith(_WRITES_FILES):
        return Trust.REFUSED
    if file.startswith(_COMMUNICATES) and code.co_name.startswith(tuple(COLLECTIVES)):
        return Trust.COLLECTIVE
    if file == torch.random.__file__:
        return Trust.RANDOM
    if file.startswith(_KEEPS_STATE):
        return Trust.HELPER
    # A named tuple's constructor changes nothing. To inspect it would undo later changes to what
    # the probe's own tuples hold.
    is_named_tuple = file == "<string>" and str(module_name).startswith("namedtuple_")
    if file.startswith(_TRUSTED) or is_named_tuple:
        return Trust.FRAMEWORK
    owner = owner_of(file)
    if owner is not Owner.PLUMBING:
        return Trust.USER if owner is Owner.USER else Trust.LIBRARY
    # Code from `exec`, `python -c` or a prompt has a name such as <string>, and may be the user's.
    # So has a dataclass's `__init__`, whoever's class it is.
    has_no_file = file.startswith("<") and not file.startswith("<frozen ")
    if has_no_file and (module_name == "__main__" or "." not in str(module_name)):
        return Trust.USER
    return Trust.HELPER


def is_trusted(namespace: ModuleType | type) -> bool:
    if isinstance(namespace, type):
        name: object = namespace.__module__
    else:
        name = attributes_of(namespace).get("__name__")
    return str(name).partition(".")[0] in ("torch", "ulpscope", "logging")

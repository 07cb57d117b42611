"""Moves a script that was written for a CPU onto CUDA, for ULPSCOPE_TEST_DEVICE=cuda.

Data and initial weights are still drawn on the CPU, so a fault comes on the same step. Only the
script's tensors move: one that the probe makes on the wrong device fails as it would for a user.
"""

import functools
import os
import sys

import torch

SCRIPT = ("__main__", "<run_path>")
FACTORIES = "arange empty eye full linspace ones rand randint randn randperm tensor zeros"


def install():
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.allow_tf32 = False
    for name in FACTORIES.split():
        _wrap(torch, name, _make, callers=(*SCRIPT, "torch.nn.modules"))
    for name in ("normal_", "uniform_"):
        _wrap(torch.Tensor, name, _fill, callers=(*SCRIPT, "torch.nn.init"))
    for owner in (torch.autocast, torch.amp.GradScaler):
        _wrap(owner, "__init__", _name_cuda)
    _wrap(torch.Tensor, "numpy", lambda original, tensor: original(tensor.cpu()))
    _wrap(torch, "get_rng_state", lambda cpu: torch.cat([cpu(), torch.cuda.get_rng_state()]))


def _wrap(owner, name, around, callers=SCRIPT):
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*args, **kwargs):
        if not torch.compiler.is_compiling() and _caller().startswith(callers):
            return around(original, *args, **kwargs)
        return original(*args, **kwargs)

    # So that the probe passes over this frame, as it does over torch's own.
    wrapped.__code__ = wrapped.__code__.replace(co_filename="<on_cuda>")
    setattr(owner, name, wrapped)


def _caller():
    return sys._getframe(2).f_globals.get("__name__", "")


def _make(original, *args, device=None, requires_grad=False, **kwargs):
    return original(*args, **kwargs).to(device or "cuda").requires_grad_(requires_grad)


def _fill(original, tensor, *args, **kwargs):
    return tensor.copy_(original(torch.empty_like(tensor, device="cpu"), *args, **kwargs))


def _name_cuda(original, self, _device="cuda", *args, **kwargs):
    original(self, "cuda", *args, **kwargs)


for _function in (_make, _fill):
    _function.__code__ = _function.__code__.replace(co_filename="<on_cuda>")

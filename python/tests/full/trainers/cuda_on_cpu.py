"""Redirects to the CPU the CUDA calls that Megatron-core makes, since it has no CPU support."""

import functools
import sys
from types import SimpleNamespace

import torch


def _on_cpu(function):
    @functools.wraps(function)
    def redirected(*args, **kwargs):
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return function(*args, **kwargs)

    return redirected


def _type(tensor, *args, original=torch.Tensor.type):
    """Megatron wants its weights and gradients to be of a type such as torch.cuda.FloatTensor."""
    is_asked = not args and "megatron" in sys._getframe(1).f_code.co_filename
    return (
        original(tensor).replace("torch.", "torch.cuda.") if is_asked else original(tensor, *args)
    )


for name in ("tensor", "zeros", "ones", "empty", "full"):
    setattr(torch, name, _on_cpu(getattr(torch, name)))
torch.Tensor.cuda = lambda tensor, *_, **__: tensor
torch.Tensor.type = _type
torch.cuda.is_current_stream_capturing = lambda: False
torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = torch.cuda.current_stream = lambda *_: None
torch.cuda.manual_seed = torch.manual_seed
torch.cuda.get_rng_state = torch.cuda.random.get_rng_state = lambda *_, **__: torch.get_rng_state()


def _accumulate(inputs, gradient, main_grad):
    """Adds through numpy, which torch sees no more than it sees the fused kernel."""
    main_grad.numpy()[...] += (gradient.float().T @ inputs.float()).detach().numpy()


sys.modules["fused_weight_gradient_mlp_cuda"] = SimpleNamespace(wgrad_gemm_accum_fp32=_accumulate)

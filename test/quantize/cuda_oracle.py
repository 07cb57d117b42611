"""Real fp8 on a GPU: its casts, torchao's Triton kernels, and products on its tensor cores.

    python test/quantize/cuda_oracle.py test/fixtures/vectors/hopper

The answers are kept as fixtures, so the comparison with them needs no GPU.
"""

import json
import sys
from pathlib import Path

import torch
import torchao
from oracle import FP8, MX, make_inputs, quantize
from products_oracle import capture, products
from safetensors.torch import save_file
from torchao.float8 import Float8LinearConfig
from torchao.float8.float8_linear import Float8Linear
from torchao.prototype.blockwise_fp8_training import kernels
from torchao.prototype.blockwise_fp8_training.linear import Float8BlockwiseLinear


def cases():
    """Each is the input's name, the input, the recipe, and the GPU's codes and scales."""
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16)
    for dtype in (torch.bfloat16, torch.float16):
        x, name = every.view(dtype), f"every_{str(dtype).removeprefix('torch.')}"
        for fp8 in FP8[:2]:
            yield name, x, f"cast:{fp8}", x.cuda().to(getattr(torch, fp8)), torch.empty(0)

    inputs = make_inputs()
    inputs["odd_rows"] = inputs["odd_rows"][:, :20].contiguous()
    del inputs["long_rows"], inputs["blocks"]
    scaled = [f"{family}:{name}" for family in ("tensorwise", "rowwise") for name in FP8[:2]]
    blocks = [f"mx:{name}:{mode}" for name in MX for mode in ("floor", "rceil")] + ["nvfp4"]
    for name, x in inputs.items():
        for recipe in blocks if name.startswith("blocks") else scaled:
            yield name, x, recipe, *quantize(recipe, x.cuda())[:2]

    x = (torch.randn(128, 256) * torch.randn(128, 1).mul(3).exp()).bfloat16()
    x[5] = 0
    for shape, kernel in {
        "1x128": kernels.triton_fp8_blockwise_act_quant_lhs,
        "128x128": kernels.triton_fp8_blockwise_weight_quant_rhs,
    }.items():
        yield "tiles", x, f"blockwise:float8_e4m3fn:{shape}", *kernel(x.cuda())


def write_codes(path):
    tensors = {}
    for name, x, recipe, codes, scales in cases():
        tensors[f"input/{name}"] = x.clone()
        tensors[f"{recipe}/{name}/codes"] = codes.view(torch.uint8).cpu().contiguous()
        tensors[f"{recipe}/{name}/scales"] = scales.flatten().cpu().contiguous()
    made_with = {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "torchao": torchao.__version__,
    }
    save_file(tensors, path, made_with)


def write_products(path):
    m, k, n = 128, 256, 128
    layer = torch.nn.Linear(k, n, bias=False).bfloat16()
    x = (torch.randn(m, k) * torch.randn(k).exp() * torch.randn(m, 1).exp()).bfloat16()
    gradient = (torch.randn(m, n) * torch.randn(m, 1).mul(2).exp()).bfloat16()
    capture(path, layer, gradient, x)
    exact = products(layer.double(), x.double(), gradient.double())

    layer.to("cuda", torch.bfloat16)
    real = {
        recipe: Float8Linear.from_float(layer, Float8LinearConfig.from_recipe_name(recipe))
        for recipe in ("tensorwise", "rowwise")
    }
    real["blockwise"] = Float8BlockwiseLinear.from_float(layer)
    errors = {}
    for recipe, converted in real.items():
        found = products(converted, x.cuda(), gradient.cuda())
        ratios = [a.norm() / (a - b.cpu()).norm() for a, b in zip(exact, found, strict=True)]
        errors[recipe] = [20 * ratio.log10().item() for ratio in ratios]
    path.with_suffix(".json").write_text(json.dumps(errors) + "\n")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    write_codes(folder / "codes.safetensors")
    torch.manual_seed(11)
    write_products(folder / "linear")

"""Quantizes seeded inputs with torchao and ml_dtypes, and writes the answers as safetensors."""

import json
import sys

import ml_dtypes
import numpy as np
import torch
from safetensors.torch import save_file
from torchao.float8.float8_utils import amax_to_scale, to_fp8_saturated
from torchao.prototype.moe_training.utils import torch_to_float8_per_group_colwise
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.kernels import unpack_uint4
from torchao.prototype.mx_formats.mx_tensor import to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

MX = {
    "float8_e4m3fn": torch.float8_e4m3fn,
    "float8_e5m2": torch.float8_e5m2,
    "float6_e2m3fn": "fp6_e2m3",
    "float6_e3m2fn": "fp6_e3m2",
    "float4_e2m1fn": torch.float4_e2m1fn_x2,
}
FP8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"]


def make_inputs() -> dict[str, torch.Tensor]:
    torch.manual_seed(7)
    poisoned = torch.randn(4, 9).half()
    poisoned[1, 2] = float("inf")
    with_nan = poisoned.clone()
    with_nan[2, 0] = float("nan")
    # Its scale is 1023.99994, which a float32 log2 takes up to 1024.
    near_power_of_two = torch.tensor([[0x3EE00001, 0x3C000000]], dtype=torch.int32)
    return {
        "odd_rows": (torch.randn(3, 150, 77) * torch.randn(3, 150, 1).mul(4).exp()).bfloat16(),
        "long_rows": (torch.randn(2, 33001) * torch.tensor([[1e-3], [50.0]])).half(),
        "huge": torch.randn(5, 6) * 1e30,
        "tiny": torch.randn(5, 6) * 1e-30,
        "zero_row": torch.randn(3, 5) * torch.tensor([[1.0], [0.0], [1e-9]]),
        "near_power_of_two": near_power_of_two.view(torch.float32),
        "with_inf": poisoned,
        "with_nan": with_nan,
        "blocks": torch.randn(70, 544) * torch.randn(70, 1).mul(12).exp() * (torch.rand(544) > 0.1),
        "blocks_bf16": (torch.randn(70, 160) * torch.randn(160).mul(2).exp()).bfloat16(),
    }


def quantize(recipe: str, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the codes, the scales and the values read back."""
    family, name, mode = f"{recipe}::".split(":")[:3]
    x = x.float()
    if family == "mx":
        scales, codes = to_mx(x, MX[name], 32, ScaleCalculationMode(mode))
        scales = scales.view(torch.uint8).float().flatten()
        return from_blocks(codes, name, scales, (scales - 127).exp2())
    if family == "nvfp4":
        overall = per_tensor_amax_to_scale(x.abs().max())
        scales, codes = nvfp4_quantize(x, 16, overall)
        scales = scales.float().flatten()
        return from_blocks(codes, "float4_e2m1fn", scales, overall * scales)
    if family == "moe":
        ends = torch.tensor([16, 48, 70])
        codes, scales = torch_to_float8_per_group_colwise(x, ends, round_scales_to_power_of_2=True)
        by_row = scales.view(3, -1).repeat_interleave(torch.tensor([16, 32, 22]), 0)
        return codes.view(torch.uint8), scales, codes.float() / by_row
    if family == "blockwise":
        # torchao's kernels need a GPU, so its scalar functions are applied block by block.
        height, dtype = int(mode.split("x")[0]), getattr(torch, name)
        codes, restored, scales = torch.empty_like(x, dtype=dtype), torch.empty_like(x), []
        for row in range(0, x.shape[0], height):
            for column in range(0, x.shape[1], 128):
                block = slice(row, row + height), slice(column, column + 128)
                scale = amax_to_scale(x[block].abs().max(), dtype)
                codes[block] = to_fp8_saturated(x[block] * scale, dtype)
                scales.append(scale.reciprocal())
                restored[block] = codes[block].float() * scales[-1]
        return codes.view(torch.uint8), torch.stack(scales), restored
    if family == "cast":
        with np.errstate(all="ignore"):
            cast = x.numpy().astype(getattr(ml_dtypes, name, name))
        codes = cast.view(f"u{cast.itemsize}").astype(np.int32)
        return torch.from_numpy(codes), torch.empty(0), torch.from_numpy(cast.astype(np.float32))
    dtype = getattr(torch, name)
    rowwise = family == "rowwise"
    amax = x.abs().amax(-1, keepdim=True) if rowwise else x.abs().max()
    scale = amax_to_scale(amax, dtype, round_scales_to_power_of_2=rowwise)
    quantized = to_fp8_saturated(x * scale, dtype)
    return quantized.view(torch.uint8), scale.flatten(), quantized.float() / scale


def from_blocks(codes, name, scales, factors):
    codes, factors = codes.view(torch.uint8).cpu(), factors.cpu()
    codes = unpack_uint4(codes) if name == "float4_e2m1fn" else codes
    values = torch.from_numpy(codes.numpy().view(getattr(ml_dtypes, name)).astype(np.float32))
    return codes, scales, (values.view(len(factors), -1) * factors[:, None]).view(codes.shape)


def measure(recipe: str, x: torch.Tensor) -> dict[str, str]:
    x = x.float().nan_to_num(0, 0, 0)
    restored = quantize(recipe, x)[2].double()
    error = (restored - x.double()).abs().nan_to_num(torch.inf, torch.inf)
    measures = {
        "sqnrDb": 20 * torch.log10(x.double().norm() / error.norm()),
        "worstError": error.max(),
        "bias": restored.abs().sum() / x.double().abs().sum() - 1,
        "underflow": (restored[x != 0] == 0).double().mean(),
    }
    return {name: json.dumps(value.item()) for name, value in measures.items()}


def main(path: str) -> None:
    recipes = ["cast:bfloat16", "cast:float16"]
    recipes += [f"{family}:{name}" for family in ("cast", "tensorwise", "rowwise") for name in FP8]
    blocks = [f"mx:{name}:{mode}" for name in MX for mode in ("floor", "ceil", "even", "rceil")]
    blocks += ["nvfp4", "moe:float8_e4m3fn"]
    blocks += [f"blockwise:float8_e4m3fn:{shape}" for shape in ("1x128", "128x128")]
    tensors, metadata = {}, {}
    for name, x in make_inputs().items():
        tensors[f"input/{name}"] = x
        for recipe in blocks if name.startswith("blocks") else recipes:
            codes, scales, _ = quantize(recipe, x)
            tensors[f"{recipe}/{name}/codes"] = codes
            tensors[f"{recipe}/{name}/scales"] = scales
            metadata[f"{recipe}/{name}"] = json.dumps(measure(recipe, x))
    save_file(tensors, path, metadata)


if __name__ == "__main__":
    main(sys.argv[1])

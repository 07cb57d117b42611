"""Quantizes seeded inputs with torchao and ml_dtypes, and writes the answers as safetensors."""

import json
import sys

import ml_dtypes
import numpy as np
import torch
from safetensors.torch import save_file
from torchao.float8.float8_utils import amax_to_scale, to_fp8_saturated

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
    }


def quantize(recipe: str, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the codes, the scales and the values read back."""
    family, name = recipe.split(":")
    x = x.float()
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


def measure(recipe: str, x: torch.Tensor) -> dict[str, str]:
    x = x.float().nan_to_num(0, 0, 0)
    restored = quantize(recipe, x)[2].double()
    error = (restored - x.double()).abs().nan_to_num(torch.inf, torch.inf)
    measures = {
        "sqnrDb": 20 * torch.log10(x.double().norm() / error.norm()),
        "worstError": error.max(),
        "underflow": (restored[x != 0] == 0).double().mean(),
    }
    return {name: json.dumps(value.item()) for name, value in measures.items()}


def main(path: str) -> None:
    recipes = ["cast:bfloat16", "cast:float16"]
    recipes += [f"{family}:{name}" for family in ("cast", "tensorwise", "rowwise") for name in FP8]
    tensors, metadata = {}, {}
    for name, x in make_inputs().items():
        tensors[f"input/{name}"] = x
        for recipe in recipes:
            codes, scales, _ = quantize(recipe, x)
            tensors[f"{recipe}/{name}/codes"] = codes
            tensors[f"{recipe}/{name}/scales"] = scales
            metadata[f"{recipe}/{name}"] = json.dumps(measure(recipe, x))
    save_file(tensors, path, metadata)


if __name__ == "__main__":
    main(sys.argv[1])

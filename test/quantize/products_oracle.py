"""Captures layers as the probe does, beside the error of torchao's emulated Float8Linear."""

import dataclasses
import json
import sys
from pathlib import Path
from unittest import mock

import torch
from torchao.float8 import Float8LinearConfig
from torchao.float8.float8_linear import Float8Linear
from torchao.prototype.moe_training.mxfp8_linear import MXFP8Linear
from torchao.quantization.quantize_.common import KernelPreference

from ulpscope.core import frameworks
from ulpscope.integrations.torchao import Torchao
from ulpscope.integrations.transformers import Transformers
from ulpscope.observe.capture import Capture
from ulpscope.observe.optimizers import Optimizers

frameworks.add(Torchao(mock.Mock()))
frameworks.add(Transformers(mock.Mock()))


def products(layer, x, gradient):
    x = x.detach().requires_grad_()
    output = layer(x)
    return output, *torch.autograd.grad(output, [x, layer.weight], gradient)


def capture(path, layer, gradient, *args, autocast=False):
    observer = Capture(layer)
    with torch.autocast("cpu", enabled=autocast):
        observer.enter(layer, args)
        output = layer(*args)
        observer.leave(layer, {}, output)
    # In place, as a ReLU may be: a view of the product then loses its hooks.
    output.mul_(1).backward(gradient)
    facts = {"module": path.name, "history": []}
    path.write_bytes(observer.to_bytes(0, Optimizers(), None, facts))


def errors(recipe, groups):
    """The SQNR of each product, over groups of (input, gradient, weight)."""
    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    signal, noise = torch.zeros(3), torch.zeros(3)
    for x, gradient, weight in groups:
        plain = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
        plain.weight.data = weight.detach().contiguous()
        exact = products(plain, x, gradient)
        found = products(Float8Linear.from_float(plain, config), x, gradient)
        signal += torch.stack([it.square().sum() for it in exact])
        noise += torch.stack([(a - b).square().sum() for a, b in zip(exact, found, strict=True)])
    return (10 * (signal / noise).log10()).clamp(max=100).tolist()


def write(path, layer, x, gradient, weight, autocast=False):
    capture(path, layer, gradient, x, autocast=autocast)
    if autocast:  # torchao does this only on a GPU
        x, gradient = x.bfloat16().float(), gradient.bfloat16().float()
    recipes = ("tensorwise", "rowwise", "rowwise_with_gw_hp")
    found = {recipe: errors(recipe, [(x, gradient, weight)]) for recipe in recipes}
    path.with_suffix(".json").write_text(json.dumps(found))


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(4, 48, 32))

    def forward(self, x, offsets):
        return torch._grouped_mm(x, self.weight.transpose(-2, -1), offs=offsets)


def write_experts(path):
    sizes, layer = [16, 0, 21, 40], Experts()
    x, gradient = torch.randn(77, 32) * torch.randn(77, 1).mul(3).exp(), torch.randn(77, 48)
    capture(path, layer, gradient, x, torch.tensor(sizes).cumsum(0).int())
    groups = zip(x.split(sizes), gradient.split(sizes), layer.weight, strict=True)
    found = errors("rowwise", [group for group in groups if len(group[0])])
    path.with_suffix(".json").write_text(json.dumps({"moe": found}))


def write_mx(path):
    layer = MXFP8Linear(96, 64, bias=False, kernel_preference=KernelPreference.EMULATED).bfloat16()
    x = (torch.randn(128, 96) * torch.randn(96).mul(2).exp()).bfloat16()
    gradient = (torch.randn(128, 64) * torch.randn(128, 1).mul(2).exp()).bfloat16()
    found = products(layer, x, gradient)
    plain = torch.nn.Linear(96, 64, bias=False)
    plain.weight.data = layer.weight.detach().float()
    exact = products(plain, x.float(), gradient.float())
    ratios = [it.norm() / (it - other).norm() for it, other in zip(exact, found, strict=True)]
    layer.register_forward_hook(lambda _, args, output: output.clone())  # it forbids in-place
    capture(path, layer, gradient, x)
    errors = [20 * ratio.log10().item() for ratio in ratios]
    path.with_suffix(".json").write_text(json.dumps({"mxfp8": errors}))


def seeded(folder):
    for name, (m, k, n) in {
        "odd": (7, 41, 10),
        "small": (96, 160, 48),
        "large": (768, 1024, 896),
    }.items():
        layer = torch.nn.Linear(k, n)
        x = torch.randn(m, k) * torch.randn(k).exp() * torch.randn(m, 1).exp()
        write(
            folder / name,
            layer,
            x,
            torch.randn(m, n) * torch.randn(m, 1).mul(2).exp(),
            layer.weight,
        )
    write_experts(folder / "experts")
    write_mx(folder / "mx")

    layer = torch.nn.Linear(64, 48)
    x, gradient = torch.randn(2, 16, 64), torch.randn(2, 16, 48)
    write(folder / "autocast", layer, x, gradient, layer.weight, autocast=True)

    layer = torch.nn.Linear(256, 512)
    x, gradient = torch.randn(4, 256, 256) * torch.randn(256).exp(), torch.randn(4, 256, 512)
    with mock.patch("ulpscope.observe.linear_maps.MAX_VALUES", 1 << 16):
        write(folder / "sampled", layer, x, gradient, layer.weight)


def distilgpt2(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    text = Path(__file__).read_text()
    ids = AutoTokenizer.from_pretrained("distilbert/distilgpt2")(
        text, return_tensors="pt"
    ).input_ids[:, :256]
    block = model.transformer.h[2]
    layers = {"c_attn": block.attn.c_attn, "c_fc": block.mlp.c_fc, "c_proj": block.mlp.c_proj}
    seen = {}
    for layer in layers.values():
        layer.register_forward_hook(lambda it, args, output: seen.update({it: (args[0], output)}))
    loss = model(ids, labels=ids).loss
    gradients = torch.autograd.grad(loss, [seen[layer][1] for layer in layers.values()])
    for (name, layer), gradient in zip(layers.items(), gradients, strict=True):
        write(folder / name, layer, seen[layer][0].detach(), gradient, layer.weight.t())


if __name__ == "__main__":
    torch.manual_seed(11)
    {"seeded": seeded, "distilgpt2": distilgpt2}[sys.argv[1]](Path(sys.argv[2]))

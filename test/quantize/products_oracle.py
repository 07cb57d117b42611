"""Captures layers as the probe does, beside the error of torchao's emulated Float8Linear."""

import dataclasses
import json
import sys
from pathlib import Path

import torch
from torchao.float8 import Float8LinearConfig
from torchao.float8.float8_linear import Float8Linear

from ulpscope.observe.capture import Capture
from ulpscope.observe.optimizers import Optimizers


def products(layer, x, gradient):
    x = x.detach().requires_grad_()
    output = layer(x)
    return output, *torch.autograd.grad(output, [x, layer.weight], gradient)


def capture(path, layer, gradient, *args):
    observer = Capture(layer)
    observer.enter(layer, args)
    output = layer(*args)
    observer.leave(layer, {}, output)
    output.backward(gradient)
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


def write(path, layer, x, gradient, weight):
    capture(path, layer, gradient, x)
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

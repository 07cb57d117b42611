"""What torchao's emulated float8 training does to a model's loss and gradients."""

import copy
import dataclasses

import torch
from torch import nn
from torchao.float8 import Float8LinearConfig, convert_to_float8_training


def step_of(model, loss_of):
    """Returns the loss and the flat gradients. `loss_of` yields each micro-batch's loss."""
    model.zero_grad()
    total = 0.0
    for loss in loss_of(model):
        loss.backward()
        total += loss.item()
    trained = [it for it in model.parameters() if it.requires_grad]
    return total, [torch.zeros_like(it) if it.grad is None else it.grad for it in trained]


def effect(exact, rounded):
    squares = sum((a - b).norm() ** 2 for a, b in zip(exact[1], rounded[1], strict=True))
    error = (squares / sum(it.norm() ** 2 for it in exact[1])).sqrt().item()
    return {"gradientError": error, "lossChange": rounded[0] - exact[0]}


def converted(model, names, recipe):
    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    return convert_to_float8_training(
        copy.deepcopy(model), config=config, module_filter_fn=lambda _, name: name in names
    )


def with_linear_layers(model):
    """Swaps transformers' Conv1D for nn.Linear, which is all that torchao converts."""
    for name, layer in list(model.named_modules()):
        if type(layer).__name__ == "Conv1D":
            linear = nn.Linear(*layer.weight.shape, device="meta")
            linear.weight = nn.Parameter(layer.weight.detach().T.contiguous())
            linear.bias = layer.bias
            model.set_submodule(name, linear)
    return model

"""Runs each generated configuration on a fresh model, and prints the recipes that it then has."""

import json
import sys

from products_oracle import Experts
from torch import nn
from torchao.float8 import convert_to_float8_training

from ulpscope.integrations.torchao import recipe_of


def recipes_after(code):
    layers = {"small": nn.Linear(160, 48), "odd": nn.Linear(41, 10), "head": nn.Linear(48, 10)}
    model = nn.ModuleDict({**layers, "experts": Experts()})
    scope = {"model": model}
    exec(code, scope)
    if "may_convert" in scope:
        convert_to_float8_training(model, module_filter_fn=scope["may_convert"])
    return {name: recipe for name, layer in model.items() if (recipe := recipe_of(layer))}


if __name__ == "__main__":
    print(json.dumps([recipes_after(code) for code in json.load(sys.stdin)]))

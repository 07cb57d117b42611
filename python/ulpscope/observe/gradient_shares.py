"""Splits the gradient norm among a model's layers."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from .measure import pieces_of, to_host, unseen, values_of
from .models import Models
from .optimizers import gradient_of
from .temporaries import norm_of_piece

_BLOCK = re.compile(r"(.*?(?:^|\.)\d+)\.")


def norm_of(values: Tensor) -> Tensor:
    """Returns the L2 norm in float32, on the tensor's device, with no large temporary."""
    norms = [norm_of_piece(it).float() for it in pieces_of(values)]
    return norms[0] if len(norms) == 1 else torch.stack(norms).square().sum().sqrt()


def gradient_shares(models: Models, parameters: Iterable[Tensor]) -> dict[str, float]:
    """Returns each layer's share of the squared norm, in the model's order. It costs a sync.

    A numbered block, such as `layers.3`, counts as one layer. Of shards, this rank's are measured.
    """
    wanted = set(map(id, parameters))
    found = []
    with unseen():
        for label, parameter in models.tensors():
            if id(parameter) in wanted and (gradient := gradient_of(parameter)) is not None:
                wanted.remove(id(parameter))
                if (values := values_of(gradient)) is not None:
                    found.append((label, norm_of(values)))
    has_several = len({label.model for label, _ in found}) > 1
    squares: dict[str, float] = defaultdict(float)
    for (label, _), norm in zip(found, to_host([norm for _, norm in found]), strict=True):
        layer = layer_of(label.name)
        squares[f"{label.model}: {layer}" if has_several else layer] += norm * norm
    total = sum(squares.values())
    return {name: it / total for name, it in squares.items()} if 0 < total < math.inf else {}


def layer_of(parameter: str) -> str:
    block = _BLOCK.match(parameter)
    return block[1] if block else parameter.rpartition(".")[0] or parameter

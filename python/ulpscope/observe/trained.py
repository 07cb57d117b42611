"""The tensors that are fingerprinted, under names that mean the same in another process."""

import torch
from torch import Tensor

from ..core import frameworks
from ..core.findings import Finding
from ..core.frames import Frame
from ..core.frameworks import Framework
from .models import Models
from .optimizers import Optimizers, parameters_of

_SEPARATOR = "\t"


def trained_weights(models: Models, optimizers: Optimizers) -> dict[str, Tensor]:
    """Returns the parameters that only an optimizer changes, each once."""
    for model in frameworks.collect(Framework.replicated_models):
        if not isinstance(model, torch.nn.ParameterList):
            models.find(model)  # Its calls are not seen if it is compiled.
    held = {id(p) for optimizer in optimizers.built() for p in parameters_of(optimizer)}
    for _, model in models.items():
        for layer in model.modules():
            if vars(layer).get("max_norm") is not None:  # Its forward rescales the rows it reads.
                held -= set(map(id, layer.parameters(recurse=False)))
    weights = {}
    for label, tensor in models.tensors():
        if id(tensor) in held and tensor.requires_grad:
            held.remove(id(tensor))
            weights[f"{label.model}{_SEPARATOR}{label.name}"] = tensor
    return weights


def state_named(weights: dict[str, Tensor], optimizers: Optimizers) -> dict[str, Tensor]:
    states = {id(p): state for o in optimizers.built() for p, state in o.state.items() if state}
    return {
        f"{name}{_SEPARATOR}{key}": value
        for name, weight in weights.items()
        if isinstance(state := states.get(id(weight)), dict)
        for key, value in state.items()
        if isinstance(value, Tensor)
    }


def parameter_of(name: str) -> Frame:
    model, path, *_ = name.split(_SEPARATOR)
    return Frame(path, model=model, module=path)


def display_name(name: str) -> str:
    """Formats a name for a message, as in `head.weight` or `head.weight's exp_avg`."""
    return "'s ".join(name.split(_SEPARATOR)[1:])


def blame_parameters(names: list[str], finding: Finding) -> Finding:
    """Makes the first name's parameter the finding's subject, and lists the others on it."""
    finding.subject = parameter_of(names[0])
    finding.also_concerns = list({parameter_of(name).name: None for name in names})[1:]
    return finding

"""Reads an optimizer's learning rates without a sync."""

import math

from torch import Tensor
from torch.optim import Optimizer


def learning_rates(optimizer: Optimizer) -> list[float]:
    """Returns each parameter group's. It is NaN where there is none, or it is on a device."""
    rates = []
    for group in optimizer.param_groups:
        rate = group.get("lr")
        rates.append(rate if type(rate) is float else _number(rate))
    return rates


def _number(rate: object) -> float:
    is_on_host = type(rate) is Tensor and rate.is_cpu and rate.numel() == 1
    return float(rate) if is_on_host or isinstance(rate, int | float) else math.nan  # type: ignore[arg-type]

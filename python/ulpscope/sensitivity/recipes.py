"""torchao's float8 training recipes: how each rounds the operands of a layer's three products."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

_MIN_AMAX = 1e-12


@dataclass(frozen=True)
class Cast:
    dtype: torch.dtype
    is_rowwise: bool  # Otherwise the whole tensor has one scale.
    has_power_of_two_scales: bool

    def scales(self, matrix: Tensor, summed: int) -> Tensor:
        """Returns the multipliers, in the matrix's shape. The product sums over `summed`."""
        dims = (summed,) if self.is_rowwise else (0, 1)
        amax = torch.maximum(matrix.amax(dims, keepdim=True), -matrix.amin(dims, keepdim=True))
        scales = (torch.finfo(self.dtype).max / amax.double().clamp(min=_MIN_AMAX)).float()
        if self.has_power_of_two_scales:
            scales = scales.log2().floor().exp2()
        return scales.expand(matrix.shape)

    def rounded(self, values: Tensor, scales: Tensor) -> Tensor:
        """Returns in float32 what the values read back as."""
        limit = torch.finfo(self.dtype).max
        return (values.float() * scales).clamp_(-limit, limit).to(self.dtype).float().div_(scales)


@dataclass(frozen=True)
class Recipe:
    output: tuple[Cast, Cast]  # of the input and the weight
    input_gradient: tuple[Cast, Cast]  # of the output's gradient and the weight
    weight_gradient: tuple[Cast, Cast] | None  # of the output's gradient and the input


_E4M3 = Cast(torch.float8_e4m3fn, is_rowwise=False, has_power_of_two_scales=False)
_E5M2 = Cast(torch.float8_e5m2, is_rowwise=False, has_power_of_two_scales=False)
_ROWS = Cast(torch.float8_e4m3fn, is_rowwise=True, has_power_of_two_scales=True)
_WHOLE = Cast(torch.float8_e4m3fn, is_rowwise=False, has_power_of_two_scales=True)

RECIPES = {
    "tensorwise": Recipe((_E4M3, _E4M3), (_E5M2, _E4M3), (_E5M2, _E4M3)),
    "rowwise": Recipe((_ROWS, _ROWS), (_ROWS, _ROWS), (_ROWS, _ROWS)),
    "rowwise_with_gw_hp": Recipe((_ROWS, _ROWS), (_ROWS, _WHOLE), None),
}
# torchao has one float8 recipe for grouped products. Within each expert, it is rowwise.
FOR_EXPERTS = RECIPES["rowwise"]

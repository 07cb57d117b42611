"""Matrix products that run a recipe as torchao's emulation does, and sketch their gradients."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..observe.measure import unseen
from .recipes import Cast, Recipe
from .sketch import Sketch, row_spans


@dataclass(frozen=True)
class Destination:
    """The parameter whose sketch takes a product's weight gradient."""

    sketch: Sketch
    key: Hashable
    parameter: Tensor
    is_transposed: bool  # It is stored as [inputs, outputs].


@dataclass(frozen=True)
class Plan:
    recipe: Recipe | None  # None leaves the operands as they are.
    # None where the weight is computed from parameters, so that autograd needs all of its gradient.
    destination: Destination | None
    sizes: list[int] | None = None  # each expert's rows


class Product(torch.autograd.Function):
    """Takes x [tokens, inputs] through a weight [outputs, inputs], or through a stack of them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.plan = plan
        if plan.recipe is None and plan.sizes is None:
            return torch.nn.functional.linear(x, weight, bias)
        output = x.new_zeros(len(x), weight.shape[-2])
        with torch.autocast(x.device.type, enabled=False):
            for _, rows, matrix in _groups(plan, weight):
                casts = plan.recipe.output if plan.recipe else None
                _multiply(x[rows], matrix, casts, output[rows])
        return output if bias is None else output.add_(bias.to(output.dtype))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (x, weight) = gradients, ctx.saved_tensors
        plan: Plan = ctx.plan
        recipe, destination = plan.recipe, plan.destination
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        of_x = torch.zeros_like(x, memory_format=torch.contiguous_format) if needs_x else None
        of_weight = torch.zeros_like(weight) if needs_weight and not destination else None
        for expert, rows, matrix in _groups(plan, weight):
            if of_x is not None:
                casts = recipe.input_gradient if recipe else None
                _multiply(gradient[rows], matrix.T, casts, of_x[rows])
            casts = recipe.weight_gradient if recipe else None
            if of_weight is not None:
                own = of_weight if plan.sizes is None else of_weight[expert]
                _multiply(gradient[rows].T, x[rows].T, casts, own)
            elif needs_weight and destination:
                with unseen():
                    _sketch(gradient[rows], x[rows], casts, destination, expert)
        return of_x, of_weight, gradient.sum(0) if needs_bias else None, None


class Lookup(torch.autograd.Function):
    """An embedding whose gradient, which is mostly zeros, is sketched without being made."""

    @staticmethod
    def forward(
        ctx: Any, table: Tensor, ids: Tensor, padding: int | None, to: Destination
    ) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.padding, ctx.to = padding, to
        return torch.embedding(table, ids)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, ...]:
        to: Destination = ctx.to
        ids = ctx.saved_tensors[0].reshape(-1)
        gradient = gradients[0].reshape(len(ids), -1)
        with unseen():
            rows, columns = to.sketch.folds.of(to.key, to.parameter)
            for span in row_spans(gradient):
                folded = columns.columns(gradient[span])
                if ctx.padding is not None:
                    folded *= (ids[span] != ctx.padding % len(to.parameter))[:, None]
                to.sketch.add(to.key, rows.rows_at(folded, ids[span]))
        return None, None, None, None


def _groups(plan: Plan, weight: Tensor) -> list[tuple[int, slice, Tensor]]:
    """Lists each expert that has tokens, with its rows and its matrix."""
    if plan.sizes is None:
        return [(0, slice(None), weight)]
    spans = enumerate(itertools.pairwise(itertools.accumulate(plan.sizes, initial=0)))
    return [(at, slice(start, end), weight[at]) for at, (start, end) in spans if end > start]


def _multiply(left: Tensor, right: Tensor, casts: tuple[Cast, Cast] | None, out: Tensor) -> None:
    """Writes left·rightᵀ to `out`. Only the smaller operand is ever whole in float32."""
    if casts is None:
        # Not with `out=`, which passes over a kernel that the script has registered for `mm`.
        out.copy_(left @ right.to(left.dtype).T)
        return
    if left.numel() > right.numel():
        left, right, casts, out = right, left, (casts[1], casts[0]), out.T
    whole = left.new_empty(left.shape, dtype=torch.float32)  # The replay's memory limit sees this.
    with unseen():
        scales = casts[0].scales(left, 1)
        for span in row_spans(left):
            whole[span] = casts[0].rounded(left[span], scales[span])
        scales = casts[1].scales(right, 1)
        for span in row_spans(right):
            out[:, span] = whole @ casts[1].rounded(right[span], scales[span]).T


def _sketch(
    gradient: Tensor, x: Tensor, casts: tuple[Cast, Cast] | None, to: Destination, expert: int
) -> None:
    """Adds the sketch of gradientᵀ·x."""
    operands = list(zip((gradient, x), casts or (None, None), strict=True))
    if to.is_transposed:
        operands.reverse()
    firsts = expert * operands[0][0].shape[1], 0
    folded = []
    folds = to.sketch.folds.of(to.key, to.parameter)
    for (matrix, cast), fold, first in zip(operands, folds, firsts, strict=True):
        spans = list(row_spans(matrix))
        pieces = (matrix[span] for span in spans)
        if cast:
            scales = cast.scales(matrix, 0)
            pieces = (cast.rounded(matrix[span], scales[span]) for span in spans)
        folded.append(torch.cat([fold.columns(piece, first) for piece in pieces]))
    to.sketch.add(to.key, folded[0].float().T @ folded[1].float())

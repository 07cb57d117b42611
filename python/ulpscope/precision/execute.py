"""Runs one recorded operation, or its backward, as recorded or in float32.

A rounding belongs to the operation that makes the value. So one that runs as recorded, but is given
a float32 operand in place of a 16-bit one, computes in float32 and rounds only its result.
Products are the exception, since the hardware rounds their operands too.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..observe.operations import CASTS
from . import wide_products
from .calls import set_random_state, tensors_of, updates_operands
from .tape import Op, Ref, Slot, is_narrow, substitute

# They return values and the indices of those values, with this default dimension.
_SELECTS = {"topk": (2, -1), "sort": (1, -1), "max": (1, None), "min": (1, None)}
_SUMS_AND_PRODUCTS = (Tensor.add, Tensor.mul, torch.add, torch.mul)
# They round nothing but a constant, such as a mask's -1e9, though their backward may.
MOVES = frozenset(
    {
        *("cat", "concat", "stack", "clone", "contiguous", "reshape", "flatten", "repeat", "roll"),
        *("repeat_interleave", "getitem", "index_select", "gather", "embedding", "flip", "pad"),
        *("where", "masked_fill", "neg", "relu", "abs", "max", "min", "amax", "amin", "topk"),
        *("all_gather", "all_to_all", "broadcast"),
    }
)


def widen(tensor: Tensor) -> Tensor:
    return tensor.float() if is_narrow(tensor.dtype) else tensor


def forward(op: Op, operands: list[Tensor], wide: bool) -> list[Tensor]:
    """The results, with the decisions that these operands lead to."""
    with torch.no_grad():
        inputs, computes_wide = _prepare(op, operands, wide)
        return _call(op, inputs, computes_wide, wide)


def backward(
    op: Op, operands: list[Tensor], wide: bool, gradients: list[Tensor | None], wanted: list[int]
) -> list[Tensor | None]:
    """The gradients of the `wanted` operands. It runs the operation again to get them."""
    inputs, computes_wide = _prepare(op, operands, wide)
    if _is_plain_linear(op) and gradients[0] is not None:
        dtype = inputs[0].dtype if computes_wide else op.results[0].value.dtype
        sent = _linear_backward(inputs, gradients[0].to(dtype), wanted, computes_wide)
        return [
            _at_most(it.to(inputs[position].dtype), operands[position].dtype)
            for it, position in zip(sent, wanted, strict=True)
        ]
    if _is_plain_sum_or_product(op) and gradients[0] is not None:
        arrived = gradients[0].to(_result_dtype(op, op.results[0], computes_wide, wide))
        sent = _elementwise_backward(op, inputs, arrived, wanted)
        return [_at_most(it, operands[at].dtype) for it, at in zip(sent, wanted, strict=True)]
    for position in wanted:
        inputs[position] = inputs[position].detach().requires_grad_()
    with torch.enable_grad():
        results = _call(op, inputs, computes_wide, wide)
    pairs = [
        (result, gradient.to(result.dtype))
        for result, gradient in zip(results, gradients, strict=True)
        if gradient is not None and result.requires_grad
    ]
    if not pairs:
        return [None] * len(wanted)
    outputs, seeds = zip(*pairs, strict=True)
    leaves = [inputs[position] for position in wanted]
    found = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
    return [
        it if it is None else _at_most(it.to_dense(), operands[position].dtype)
        for it, position in zip(found, wanted, strict=True)
    ]


def _is_plain_linear(op: Op) -> bool:
    is_linear = op.function is torch.nn.functional.linear and not op.kwargs
    is_real = not any(ref.is_complex or not ref.numel for ref in op.operands)
    return is_linear and is_real and len(op.operands[1].shape) == 2 and _has_flat_bias(op)


def _has_flat_bias(op: Op) -> bool:
    return all(ref.shape == op.operands[1].shape[:1] for ref in op.operands[2:])


def _linear_backward(
    inputs: list[Tensor], gradient: Tensor, wanted: list[int], computes_wide: bool
) -> Iterator[Tensor]:
    """Makes autograd's products, without the forward one, which is a third of a model's time."""
    rows, dtype = gradient.reshape(-1, gradient.shape[-1]), gradient.dtype
    for position in wanted:
        if position == 0 and computes_wide:
            yield wide_products.linear(rows, inputs[1].to(dtype).t()).view(inputs[0].shape)
        elif position == 0:
            yield rows.mm(inputs[1].to(dtype)).view(inputs[0].shape)
        elif position == 1:
            yield rows.t().mm(inputs[0].to(dtype).reshape(len(rows), -1))
        else:
            yield rows.sum(0)


def _is_plain_sum_or_product(op: Op) -> bool:
    if op.function not in _SUMS_AND_PRODUCTS or op.kwargs or op.args != (Slot(0), Slot(1)):
        return False
    return all(
        ref.value.dtype.is_floating_point and ref.value.device == op.device and not ref.is_complex
        for ref in op.operands
    )


def _elementwise_backward(
    op: Op, inputs: list[Tensor], gradient: Tensor, wanted: list[int]
) -> Iterator[Tensor]:
    """Takes autograd's steps for `a + b` or `a * b`, without computing the result again."""
    gradient = gradient.to(torch.result_type(*inputs))
    for position in wanted:
        sent = gradient * inputs[1 - position] if op.name == "mul" else gradient
        yield sent.sum_to_size(inputs[position].shape).to(inputs[position].dtype)


def internal_bytes(op: Op) -> int:
    """An estimate of what an operation allocates beside its results and gradients."""
    if "attention" in op.name and (op.random_state is not None or "multi_head" in op.name):
        query, key = op.operands[:2]  # such a call keeps the whole matrix of scores
        return 20 * query.numel // max(query.shape[-1], 1) * max(key.shape[:-1])
    if op.whole and op.is_product:
        return 6 * sum(ref.numel for ref in op.operands)
    if op.name == "cross_entropy" or op.name.startswith("conv"):
        return 8 * op.operands[0].numel
    return 0


def _at_most(gradient: Tensor, dtype: torch.dtype) -> Tensor:
    """Undoes the float64 that stands in for float32 under TF32."""
    return gradient.float() if gradient.dtype == torch.float64 != dtype else gradient


def _prepare(op: Op, operands: list[Tensor], wide: bool) -> tuple[list[Tensor], bool]:
    """The operands in the dtypes to compute in, and whether those are wider than recorded."""
    pairs = list(zip(operands, op.operands, strict=True))
    if op.is_fixed or not op.rounds or (op.is_product and not wide):
        return [tensor.to(ref.value.dtype) for tensor, ref in pairs], False
    if not wide and all(tensor.dtype == ref.value.dtype for tensor, ref in pairs):
        return list(operands), False
    if op.uses_tf32:  # turning TF32 off instead would change a setting that other threads read
        return [it.double() if it.is_floating_point() else it for it in operands], True
    return [widen(tensor) for tensor in operands], True


def _call(op: Op, inputs: list[Tensor], computes_wide: bool, wide: bool) -> list[Tensor]:
    operands = [
        torch.view_as_complex(tensor) if ref.is_complex else tensor
        for tensor, ref in zip(inputs, op.operands, strict=True)
    ]
    if op.written is not None:
        operands[op.written] = operands[op.written].clone()
    if updates_operands(op.name, op.kwargs):
        operands[1:] = [tensor.clone() for tensor in operands[1:]]
    if op.random_state is not None:
        set_random_state(op.device, op.random_state)
    args, kwargs = substitute((op.args, op.kwargs), operands, computes_wide)
    # A custom function's forward may use `out=`, which autograd cannot differentiate.
    lacks_out = "out" in kwargs and any(it.requires_grad for it in operands)
    kwargs = {key: it for key, it in kwargs.items() if key != "out"} if lacks_out else kwargs
    with _autocast(op, computes_wide):
        if computes_wide and op.name in CASTS and is_narrow(op.results[0].value.dtype):
            result = operands[0].to(op.device, torch.float32)
        elif computes_wide and _is_plain_linear(op):
            result = wide_products.linear(*args)
        else:
            result = op.function(*args, **kwargs)
    results = tensors_of(result) if op.written is None or lacks_out else [operands[op.written]]
    if op.decisions and op.name in _SELECTS and len(results) == 2:
        results[0] = _selected(op, operands[0])
    outputs = []
    for tensor, ref in zip(results, op.results, strict=True):
        tensor = torch.view_as_real(tensor.resolve_conj()) if ref.is_complex else tensor
        outputs.append(tensor.to(ref.value.device, _result_dtype(op, ref, computes_wide, wide)))
    return outputs


def _result_dtype(op: Op, result: Ref, computes_wide: bool, wide: bool) -> torch.dtype:
    keeps_width = computes_wide and (wide or op.is_exact)
    return torch.float32 if keeps_width and is_narrow(result.value.dtype) else result.value.dtype


def _autocast(op: Op, computes_wide: bool) -> contextlib.AbstractContextManager[Any]:
    if op.autocast is None or computes_wide:
        return contextlib.nullcontext()
    return torch.autocast(op.device.type, op.autocast, cache_enabled=False)


def _selected(op: Op, source: Tensor) -> Tensor:
    """The values at the live step's indices, with which every run goes on."""
    assert op.decisions
    position, default = _SELECTS[op.name]
    dim: Any = op.args[position] if len(op.args) > position else op.kwargs.get("dim", default)
    dim = op.kwargs.get("axis", dim)
    indices = op.results[1].window(op.decisions[1].get())
    if indices.dim() < source.dim():
        return source.gather(dim, indices.unsqueeze(dim)).squeeze(dim)
    return source.gather(dim, indices)

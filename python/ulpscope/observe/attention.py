"""Finds a step's largest attention logit, from the torch functions that its models call."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..core.frames import Frame
from ..core.torch_internals import is_in_transform
from .measure import to_host, unseen
from .operations import Finisher, plain_name

_PRODUCTS = {"matmul", "bmm", "baddbmm", "einsum"}
_MAX_LOGITS = 1 << 17  # that are computed for one fused attention
_MAX_CALLS = 256


class AttentionLogits:
    """Reads a softmax's input where that comes from a product of two activations.

    Fused attention does not show its logits, so they are computed for its first sequences and
    tokens. Attention in a kernel of another library is not seen.
    """

    def __init__(self, layer: Callable[[], Frame | None]) -> None:
        """`layer` returns the layer that is running."""
        self._layer = layer
        self._product_size = 0
        self._found: list[tuple[Frame | None, Tensor]] = []

    def operation(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Finisher | None:
        name = plain_name(name)
        if name in _PRODUCTS and not any(isinstance(it, torch.nn.Parameter) for it in args):
            return self._product_made
        read = _READERS.get(name)
        if read is None or len(self._found) >= _MAX_CALLS or is_in_transform():
            return None
        with unseen(), torch.no_grad():
            first: Any = args[0] if args else kwargs.get("query", kwargs.get("input"))
            if not _is_dense(first) or (name == "softmax" and first.numel() != self._product_size):
                return None
            self._product_size = 0
            # The script's autocast would round the logits, and cache the casts.
            with torch.autocast(first.device.type, enabled=False):
                logits = read(*args, **kwargs)
            if logits is not None:
                self._found.append((self._layer(), logits.amax()))
        return None

    def largest(self) -> tuple[float, Frame | None] | None:
        """Returns the largest finite logit and its layer. It costs a sync."""
        pairs = zip(to_host([it for _, it in self._found]), self._found, strict=True)
        finite = [(logit, layer) for logit, (layer, _) in pairs if math.isfinite(logit)]
        return max(finite, key=lambda it: it[0], default=None)

    def _product_made(self, result: object) -> None:
        with unseen():
            if isinstance(result, Tensor) and _is_dense(result) and result.dim() >= 3:
                self._product_size = result.numel()


def _is_dense(tensor: Any) -> bool:
    return type(tensor) is Tensor and not (tensor.is_nested or tensor.is_meta or not tensor.numel())


def _of_softmax(input: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
    return input


def _of_fused(
    query: Tensor,
    key: Tensor,
    value: object = None,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    **_kwargs: Any,
) -> Tensor | None:
    if not _is_dense(key) or query.dim() != key.dim() or query.dim() not in (3, 4):
        return None
    heads = max(query.shape[1], key.shape[1]) if query.dim() == 4 else 1
    tokens = max(math.isqrt(_MAX_LOGITS // heads), 1)
    longest = min(max(query.shape[-2], key.shape[-2], query.shape[-1]), tokens)
    rows = max(_MAX_LOGITS // (heads * longest**2), 1)
    queries, keys = (it[:rows, ..., :tokens, :].float() for it in (query, key))
    if queries.dim() == 4 and 1 < keys.shape[1] < heads:  # grouped-query attention
        keys = keys.repeat_interleave(heads // keys.shape[1], 1)
    logits = queries @ keys.transpose(-1, -2)
    logits *= query.shape[-1] ** -0.5 if scale is None else scale
    if is_causal:
        logits.masked_fill_(logits.new_ones(logits.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    if type(attn_mask) is Tensor and attn_mask.dim() >= 2:
        mask = attn_mask[:rows] if attn_mask.dim() == logits.dim() else attn_mask
        mask = mask[..., :tokens, :tokens]
        return logits.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else logits + mask
    return logits


def _of_multi_head(*args: Any, **kwargs: Any) -> Tensor | None:
    """Projects the inputs of `nn.MultiheadAttention`. Of its masks, only the causal one counts."""
    if len(args) < 7 or args[5] is None or args[0].dim() != 3 or not _is_dense(args[1]):
        return None
    query, key, _, width, heads, weight, bias = args[:7]
    if type(weight) not in (Tensor, torch.nn.Parameter):
        return None
    tokens = max(math.isqrt(_MAX_LOGITS // heads), 1)
    rows = max(_MAX_LOGITS // (max(heads * len(key), width) * len(query)), 1)

    def projected(source: Tensor, start: int) -> Tensor:
        part = slice(start, start + width)
        offset = None if bias is None else bias[part]
        result = functional.linear(source[:tokens, :rows].to(weight.dtype), weight[part], offset)
        return result.unflatten(-1, (heads, -1)).permute(1, 2, 0, 3)  # type: ignore[no-any-return]

    is_causal = bool(kwargs.get("is_causal"))
    return _of_fused(projected(query, 0), projected(key, width), is_causal=is_causal)


_READERS: dict[str, Callable[..., Tensor | None]] = {
    "softmax": _of_softmax,
    "scaled_dot_product_attention": _of_fused,
    "multi_head_attention_forward": _of_multi_head,
}

"""Function modes for a rerun: one that looks inside it, and one that changes its precision."""

import functools
import weakref
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ..core.frames import Frame
from ..core.torch_internals import tree_map_only
from ..observe.attention import AttentionLogits
from ..observe.nested import floats_in
from ..observe.operations import Finisher, OperationWatch, plain_name
from ..observe.widening import NOT_ARITHMETIC, Widening

Line = tuple[str | None, int | None]

_MAX_REDUCTIONS = 16
_MAX_TERMS = 1 << 20


@dataclass
class Rounding:
    """The results of one source line that have fewer than 32 bits."""

    places: dict[Frame, None] = field(default_factory=dict)  # an ordered set
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)  # by the function's name


class Inside(OperationWatch):
    """Notes the lines that round, the terms of each scalar, and the attention logits."""

    def __init__(self, place: Callable[[], Frame]) -> None:
        # By a weak proxy, so that the rerun's tensors are freed without the garbage collector.
        super().__init__(functools.partial(Inside._operation, weakref.proxy(self)))
        self._place = place
        self.attention = AttentionLogits(place)
        self.lines: dict[Line, Rounding] = {}  # in the order of their first results
        self.reductions: list[tuple[Tensor, Tensor]] = []  # each scalar, and its terms

    def _operation(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Finisher:
        function, multiplied = self.function, self.attention.operation(name, args, kwargs)

        def finish(result: object) -> None:
            if multiplied:
                multiplied(result)
            for tensor in floats_in(result)[:1]:
                if tensor.element_size() < 4 and name not in NOT_ARITHMETIC:
                    place = self._place()
                    rounding = self.lines.setdefault((place.file, place.line), Rounding())
                    rounding.places[place], rounding.dtypes[name] = None, tensor.dtype
                is_loss_term = tensor.dim() == 0 and tensor.requires_grad
                if is_loss_term and len(self.reductions) < _MAX_REDUCTIONS:
                    terms = _terms(function, plain_name(name), args, kwargs)
                    if terms is not None and 1 < terms.numel() <= _MAX_TERMS:
                        self.reductions.append((tensor, terms.detach().float()))

        return finish


def _terms(function: Any, name: str, args: tuple[Any, ...], kwargs: Any) -> Tensor | None:
    if name in ("mean", "sum"):
        return next(iter(floats_in((args, kwargs))), None)
    if kwargs.get("reduction") not in ("mean", "sum", "batchmean"):
        return None
    with torch.no_grad():
        terms: Tensor = function(*args, **{**kwargs, "reduction": "none"})
    return terms


class Float32(Widening):
    """Runs everything in float32, and rounds on the chosen lines as the step did."""

    def __init__(
        self, place: Callable[[], Frame], lines: dict[Line, Rounding], chosen: Container[Line]
    ) -> None:
        super().__init__(torch.float32)
        self._place = place
        self._lines = {line: it for line, it in lines.items() if line in chosen}
        self._names = {name for it in self._lines.values() for name in it.dtypes}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name, dtype = getattr(func, "__name__", "").partition(".")[0], None
        if name in self._names:
            place = self._place()
            rounding = self._lines.get((place.file, place.line))
            dtype = rounding.dtypes.get(name) if rounding else None
        if dtype is None:
            return super().__torch_function__(func, types, args, kwargs)

        def rounded(tensor: Tensor) -> Tensor:
            return tensor.to(dtype).float() if tensor.dtype == torch.float32 else tensor

        if name == "__setitem__" or (name.endswith("_") and name[-2:] != "__") or name[:3] == "__i":
            result = super().__torch_function__(func, types, args, kwargs)
            args[0].data.copy_(rounded(args[0].data))
            return result
        result = super().__torch_function__(
            func, types, tree_map_only(Tensor, rounded, args), kwargs
        )
        return tree_map_only(Tensor, rounded, result)

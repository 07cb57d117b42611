"""Sends the tapes of the ranks that share a replay's collectives to the one that profiles it.

A tape goes as JSON, and then its leaves go one at a time. A function is only ever looked up among
those that the receiver has called itself, so nothing that arrives is executed.
"""

from __future__ import annotations

import json
import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..replay.collectives import Exchange
from .distributed import exchanged
from .plan import needed
from .store import Abandoned, Held, Store
from .tape import Accumulation, Backward, Gradient, Line, Op, Place, Ref, Seed, Slot, Tape, Value

_NAME = "exchange of tapes"
_NAMED = (torch.dtype, torch.layout, torch.memory_format)
_FLAGS = ("written", "is_product", "uses_tf32", "rounds", "is_fixed", "is_in_floor")
_ATEN = torch.ops.aten
# It may be that only a rank whose shard is short calls these.
_UNEVEN: tuple[Callable[..., Any], ...] = (
    *(torch.nn.functional.pad, _ATEN.pad.default, _ATEN.constant_pad_nd.default),
    *(Tensor.contiguous, _ATEN.contiguous.default, Tensor.clone, _ATEN.clone.default),
)


def gather_tapes(
    tape: Tape, store: Store, exchange: Exchange, ranks: list[int], receiver: int
) -> list[Tape]:
    """Returns each rank's tape on the receiver, and no tape on the others."""
    nothing, own = torch.empty(0, dtype=torch.uint8, device="cpu"), torch.distributed.get_rank()

    def send(data: Tensor) -> list[Tensor]:
        return exchange(_NAME, ranks, [data if it == receiver else nothing for it in ranks])

    writer = _Writer()
    text = json.dumps(None if own == receiver else writer.tape(tape)).encode()
    texts = send(torch.frombuffer(bytearray(text), dtype=torch.uint8))
    count = torch.tensor([len(writer.data)], device="cpu")
    counts = [int(it) for it in exchange(_NAME, ranks, [count] * len(ranks))]
    data: list[list[Held]] = [[] for _ in ranks]
    device = next(ref.value.device for _, ref in tape.gradients)
    for index in range(max(counts)):
        mine = writer.data[index : index + 1]
        parts = send(_bytes_of(mine[0].get()) if mine else nothing)
        for kept, part, total in zip(data, parts, counts, strict=True):
            kept += [store.snapshot(part)] if own == receiver and index < total else []
    if own != receiver:
        return []
    functions = [*_UNEVEN, *(it.function for it in tape.entries if isinstance(it, Op))]
    known = {name_of(it): it for it in functions}
    return [
        tape if rank == own else _Reader(kept, known, device).tape(json.loads(bytes(it.tolist())))
        for rank, it, kept in zip(ranks, texts, data, strict=True)
    ]


def name_of(function: Callable[..., Any]) -> str:
    return " ".join(
        str(getattr(function, f"__{it}__", "")) for it in ("module", "qualname", "name")
    )


def described(argument: Any) -> Any:
    """Returns an operation's argument as JSON, in which a list is a kind and its contents."""
    if type(argument) is Slot:
        return ["slot", argument.position]
    if isinstance(argument, tuple | list):
        return ["list" if isinstance(argument, list) else "tuple", *map(described, argument)]
    if isinstance(argument, dict):
        return ["dict", *map(described, argument.items())]
    if isinstance(argument, slice | range):
        return [type(argument).__name__, argument.start, argument.stop, argument.step]
    if isinstance(argument, _NAMED):
        return ["torch", str(argument).removeprefix("torch.")]
    if isinstance(argument, torch.device):
        return ["device", argument.type]
    if argument is None or isinstance(argument, bool | str):
        return argument
    if isinstance(argument, numbers.Real):
        return int(argument) if isinstance(argument, numbers.Integral) else float(argument)
    return ["..."] if argument is ... else ["complex", argument.real, argument.imag]


def _bytes_of(flat: Tensor) -> Tensor:
    return flat.as_strided([len(flat)], [1]).view(torch.uint8)


class _Writer:
    def __init__(self) -> None:
        self.data: list[Held] = []
        self._values: dict[Value, int] = {}

    def tape(self, tape: Tape) -> Any:
        sent = (it for it in tape.entries if isinstance(it, Op) and it.function is exchanged)
        ends = [*(it.results[0].value for it in sent), *(ref.value for _, ref in tape.gradients)]
        entries = [
            self._op(it) if isinstance(it, Op) else self._backward(it)
            for it in needed(tape.entries, ends)
        ]
        gradients = [[name, self._ref(ref)] for name, ref in tape.gradients]
        return list(map(self._value, self._values)), entries, gradients, sorted(tape.derived)

    def _value(self, it: Value) -> Any:
        kind = map(described, (it.dtype, it.device))
        return [it.size, *kind, self._held(it.data), it.is_active, it.is_weight, it.name]

    def _op(self, op: Op) -> Any:
        state = None if op.random_state is None else Held(op.random_state)
        return {
            "function": [name_of(op.function), op.name],
            "arguments": described((op.args, op.kwargs, op.autocast)),
            "operands": list(map(self._ref, op.operands)),
            "results": list(map(self._ref, op.results)),
            "place": op.place,
            "random": self._held(state),
            "decisions": [[at, self._held(it)] for at, it in (op.decisions or {}).items()],
            "flags": [getattr(op, name) for name in _FLAGS],
        }

    def _backward(self, entry: Backward) -> Any:
        return {
            "losses": [self._ref(it.receiver) for it in entry.seeds],
            "weights": [[self._ref(it.weight), self._ref(it.after)] for it in entry.accumulations],
        }

    def _ref(self, ref: Ref) -> Any:
        return [self._values.setdefault(ref.value, len(self._values)), *ref[1:]]

    def _held(self, held: Held | None) -> Any:
        if held is None:
            return None
        self.data.append(held)
        return [len(self.data) - 1, described(held.dtype), described(held.device)]


class _Reader:
    def __init__(
        self, data: list[Held], functions: dict[str, Callable[..., Any]], device: torch.device
    ) -> None:
        """`device` is this rank's own, which stands in for the sender's."""
        self._data = data
        self._functions = functions
        self._device = device
        self._values: list[Value] = []

    def tape(self, written: Any) -> Tape:
        values, entries, gradients, derived = written
        self._values = [
            Value(size, self._argument(dtype), self._argument(at), 0, self._held(data), *flags)
            for size, dtype, at, data, *flags in values
        ]
        return Tape(
            [self._op(it) if "function" in it else self._backward(it) for it in entries],
            [Gradient(name, self._ref(ref)) for name, ref in gradients],
            derived=set(derived),
        )

    def _op(self, written: Any) -> Op:
        (function, name), (line, *owner) = written["function"], written["place"]
        if function not in self._functions:
            raise Abandoned(f"another rank calls {name}, and this one does not")
        args, kwargs, autocast = self._argument(written["arguments"])
        operands, results = (list(map(self._ref, written[it])) for it in ("operands", "results"))
        place, state = Place(Line(*line), *owner), self._held(written["random"])
        op = Op(self._functions[function], name, args, kwargs, operands, results, place, autocast)
        op.random_state = state.get() if state else None
        op.decisions = {at: held for at, it in written["decisions"] if (held := self._held(it))}
        for flag, value in zip(_FLAGS, written["flags"], strict=True):
            setattr(op, flag, value)
        return op

    def _backward(self, written: Any) -> Backward:
        pairs = ((self._ref(weight), self._ref(after)) for weight, after in written["weights"])
        return Backward(
            [Seed(self._ref(it), None, is_loss=True) for it in written["losses"]],
            [Accumulation(weight, None, after, None, 1) for weight, after in pairs],
        )

    def _ref(self, written: Any) -> Ref:
        index, shape, stride, *rest = written
        return Ref(self._values[index], tuple(shape), tuple(stride), *rest)

    def _held(self, written: Any) -> Held | None:
        if written is None:
            return None
        held: Held = self._data[written[0]]
        return held.read_as(*map(self._argument, written[1:]))

    def _argument(self, written: Any) -> Any:
        if not isinstance(written, list):
            return written
        kind, *items = written
        if kind == "torch" and isinstance(named := vars(torch).get(items[0]), _NAMED):
            return named
        if kind == "device":
            return self._device if items[0] == self._device.type else torch.device(items[0])
        if kind in ("list", "tuple", "dict"):
            return {"list": list, "tuple": tuple, "dict": dict}[kind](map(self._argument, items))
        makers: Any = {"slot": Slot, "slice": slice, "range": range, "complex": complex}
        return ... if kind == "..." else makers[kind](*items)

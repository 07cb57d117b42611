"""Writes the torch functions that a live step calls onto a tape.

It only reads the step's tensors. An operation is left off the tape if nothing narrower than
float32 and no gradient can reach it, and its result becomes a leaf where the tape first uses it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..core.torch_internals import version_of
from ..observe.operations import CASTS, OperationWatch
from . import calls
from .backward import BackwardRecorder
from .calls import Call, Finisher, is_plain, tensors_of, updates_operands
from .casts import Original
from .places import Places
from .store import Abandoned, Store
from .tape import Gradient, Op, Place, Ref, Slot, Tape, Value, is_narrow
from .values import Values

# On leaves these round nothing, and the leaf may be a whole data set.
_SELECTIONS = frozenset({"getitem", "index_select", "clone", "stack", "cat", "contiguous"})
# Their draws only mask or perturb an operand. Other random results are kept as leaves.
_RANDOM_LAYERS = ("dropout", "attention", "rrelu", "lstm", "gru", "rnn")
_FINITENESS = frozenset({"isnan", "isinf", "isfinite", "isposinf", "isneginf"})


class Recorder:
    def __init__(
        self, store: Store, places: Places, max_operations: int, inner: OperationWatch | None = None
    ) -> None:
        """`inner` is the mode to switch on inside the backward of a custom function."""
        self.tape = Tape()
        self._store = store
        self._places = places
        self._max_operations = max_operations
        self.values = Values(store)
        self.backward = BackwardRecorder(self.tape, self.values, store, inner)
        self.detached_at: dict[Value, Place] = {}
        # Below autograd, where no tensor asks for a gradient: whether an operand passes one on.
        self.passes: Callable[[Tensor], bool] | None = None

    def rounded_earlier(self, buffer: Tensor, original: Original, place: Place) -> None:
        """Puts the cast that rounded a buffer on the tape, as if it were part of this step."""
        flat = original.values.to(buffer.device).flatten()
        source = Value(len(flat), flat.dtype, flat.device, data=self._store.snapshot(flat))
        result = self.values.made(buffer, is_active=False)
        operand = Ref(source, result.shape, result.stride, 0)
        is_bfloat16 = torch.equal(flat.bfloat16().to(buffer.dtype), buffer.flatten())
        args = (Slot(0), torch.bfloat16 if is_bfloat16 else torch.float16)
        name = f"the cast of {original.name}"
        op = Op(Tensor.to, name, args, {}, [operand], [result], place, rounds=True)
        self.tape.entries.append(op)

    def before(self, call: Call) -> Finisher | None:
        """Hears of a call, and returns what to call with its result."""
        if self.backward.gives_up_on(call):
            return None
        if call.raw_name == "backward":
            return self.backward.before(call)
        if call.function is torch.autograd.grad:
            self.note_unseen("the gradients that torch.autograd.grad returns")
            return None
        if call.name.startswith("fused_"):
            return self._before(call)
        return calls.for_each_part(call, self._before)

    def add(self, call: Call, result: Tensor) -> None:
        """Adds a call that has been made, whether or not this rank's own gradients need it."""
        tensors = tensors_of(call.args)
        op = self._operation(call, tensors, None)
        assert op
        self._add(op, tensors, [result], None)

    def differentiate(self, loss: Tensor) -> None:
        self.backward.assume(loss)

    def finish(self, weights: Iterable[tuple[str, Tensor]]) -> Tape:
        """Ends the tape with the gradients that the optimizers are about to use."""
        self.close()
        self.values.check_weights()
        for name, weight in weights:
            gradient = weight.grad
            if calls.is_dense(weight) and (value := self.values.find(weight)):
                value.name = name
            if self.backward.is_assumed:
                ref = self.backward.gradient_of(weight)
                self.tape.gradients += [Gradient(name, ref)] if ref else []
            elif gradient is None:
                self.tape.without_gradient += [name] if weight.requires_grad else []
            elif is_plain(gradient) and self.values.is_computed(gradient):
                self.tape.gradients.append(Gradient(name, self.values.read(gradient, False)))
            elif ref := self.backward.gradient_of(weight):
                self.tape.gradients.append(Gradient(name, ref))
                self.tape.unseen.setdefault("what changed the gradients after backward", None)
        return self.tape

    def close(self) -> None:
        self.backward.remove_hooks()

    def _before(self, call: Call) -> Finisher | None:
        tensors = tensors_of((call.args, call.kwargs))
        target = call.target
        is_foreign = not calls.is_torchs_own(call.function)
        if is_foreign or calls.writes_lists(call) or not all(map(is_plain, tensors)):
            return self._unrecorded(call, tensors, is_foreign)
        if "empty" in call.raw_name:
            return None
        operands = None
        if target is not None:
            self.values.will_write(target)
            is_needed = any(map(self.values.is_computed, tensors)) or self._has_graph(tensors)
            if not is_needed or call.name in ("set", "resize", "resize_as"):
                self.values.forget(target)
                return None
            operands = self._read(tensors)
            self.values.will_write(target)  # It may have become a leaf only now.
        elif updates_operands(call.name, call.kwargs):
            operands = self._read(tensors)
            if call.kwargs.get("max_norm") is not None:
                self.values.will_write(tensors[1])
        elif tensors and not self._may_be_needed(call, tensors):
            return None
        device = torch.device(
            call.kwargs.get("device") or (tensors[0].device if tensors else "cpu")
        )
        state = calls.random_state(device) if device.type != "meta" else None
        versions = [version_of(tensor) for tensor in tensors]
        return functools.partial(self._after, call, tensors, operands, versions, device, state)

    def _after(
        self,
        call: Call,
        tensors: list[Tensor],
        operands: list[Ref] | None,
        versions: list[int | None],
        device: torch.device,
        state: Tensor | None,
        result: Any,
    ) -> None:
        target = call.target
        results = tensors_of(result) if target is None else [target]
        if not results or state is None or not all(map(is_plain, results)):
            return
        if target is None:
            pairs = zip(tensors, versions, strict=True)
            changed = [tensor for tensor, version in pairs if version_of(tensor) != version]
            if changed and operands is None:  # To run it again could write to a live weight.
                for tensor in changed:
                    self.values.forget(tensor)
                self.note_unseen(f"the inside of {call.name}")
                return
            storages = [tensor.untyped_storage() for tensor in tensors]
            if any(it.untyped_storage() is other for it in results for other in storages):
                self.backward.viewed(tensors, results)
                if call.name == "detach" and (value := self.values.find(results[0])):
                    self.detached_at[value] = self._places.here()
                return
        draws = call.kwargs.get("generator") or not torch.equal(state, calls.random_state(device))
        is_layer = any(word in call.name for word in _RANDOM_LAYERS) or results[0].requires_grad
        op = None
        if (is_layer or not draws) and self._is_needed(call, tensors, results):
            has_graph = any(it.requires_grad for it in results) or not torch.is_grad_enabled()
            if operands is None and not has_graph:
                operands = [self.values.read(tensor, False) for tensor in tensors]
            op = self._operation(call, tensors, operands)
        if op is None:
            if target is not None:
                self.values.forget(target)
            return
        op.random_state = state if draws else None
        self._add(op, tensors, results, target)

    def _may_be_needed(self, call: Call, tensors: list[Tensor]) -> bool:
        """A quick test that spares float32 code without a gradient, such as generation."""
        if call.name in CASTS or calls.is_product(call.name) or "dtype" in call.kwargs:
            return True
        if any(is_narrow(it.dtype) for it in tensors) or self._has_graph(tensors):
            return True
        return any(map(self.values.is_computed, tensors))

    def _is_needed(self, call: Call, tensors: list[Tensor], results: list[Tensor]) -> bool:
        if self._has_graph(tensors) or any(map(self.values.is_computed, tensors)):
            return True
        if call.name in _SELECTIONS:
            return False
        is_tf32 = calls.is_product(call.name) and calls.uses_tf32(call.name, results[0].device)
        return is_tf32 or any(is_narrow(tensor.dtype) for tensor in results)

    def _operation(self, call: Call, tensors: list[Tensor], refs: list[Ref] | None) -> Op | None:
        try:
            args, kwargs = calls.template_of((call.args, call.kwargs), [])
        except TypeError:
            if any(map(self.values.is_computed, tensors)):
                self.note_unseen(f"the inside of {call.name}")
            return None
        if len(self.tape.entries) >= self._max_operations:
            raise Abandoned(f"it has more than {self._max_operations:,} operations")
        refs = self._read(tensors) if refs is None else refs
        return Op(call.function, call.name, args, kwargs, refs, [], self._places.here())

    def _add(
        self, op: Op, tensors: list[Tensor], results: list[Tensor], target: Tensor | None
    ) -> None:
        if target is None:
            has_graph = op.flows and (results[0].requires_grad or not torch.is_grad_enabled())
            op.results = [
                self.values.made(it, is_active=has_graph and _is_inexact(it)) for it in results
            ]
            if not any(ref.value.is_active for ref in op.results):
                op.operands = [ref._replace(flows=False) for ref in op.operands]
        else:
            op.written = max(index for index, it in enumerate(tensors) if it is target)
            if "out" not in op.kwargs:
                op.written = next(index for index, it in enumerate(tensors) if it is target)
            old = op.operands[op.written].value
            is_active = (op.flows and _is_inexact(target)) or old.is_active
            op.results = [self.values.overwritten(target, old, is_active=is_active)]
        kind = op.device.type
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            op.autocast = torch.get_autocast_dtype(kind)
        dtypes = {tensor.dtype for tensor in (*tensors, *results)}
        op.is_product = calls.is_product(op.name)
        op.uses_tf32 = op.is_product and calls.uses_tf32(op.name, op.device)
        op.rounds = op.uses_tf32 or any(map(is_narrow, dtypes))
        op.is_in_floor = op.is_product and op.rounds and self.backward.is_inside_custom
        if any(dtype.is_floating_point and dtype.itemsize == 1 for dtype in dtypes):
            op.is_fixed = True
            self.note_unseen("the rounding to 8 bits, which the float32 step has too")
        self._hold_decisions(op, tensors, results)
        self.backward.made(results, op.results)
        self.tape.entries.append(op)

    def _hold_decisions(self, op: Op, tensors: list[Tensor], results: list[Tensor]) -> None:
        """Later shapes may depend on them, so every run goes on with the live step's."""
        inputs = tensors[:1] if op.name in CASTS else tensors
        if op.name in _FINITENESS or not any(tensor.is_floating_point() for tensor in inputs):
            return
        if op.written is None and not op.name.endswith("like") and not op.name.startswith("new_"):
            op.decisions = {
                index: self._store.snapshot(ref.flatten(result))
                for index, (ref, result) in enumerate(zip(op.results, results, strict=True))
                if not _is_inexact(result)
            } or None

    def _has_graph(self, tensors: list[Tensor]) -> bool:
        if self.passes:
            return any(map(self.passes, tensors))
        if torch.is_grad_enabled():
            return any(tensor.requires_grad for tensor in tensors)
        return self.backward.is_in_derived_function()

    def _read(self, tensors: list[Tensor]) -> list[Ref]:
        if self.passes:
            return [self.values.read(tensor, self.passes(tensor)) for tensor in tensors]
        if not torch.is_grad_enabled():
            return self.backward.read_without_graph(tensors)
        return [self.backward.read(tensor) for tensor in tensors]

    def _unrecorded(self, call: Call, tensors: list[Tensor], is_foreign: bool) -> Finisher | None:
        """A collective or a custom operator may write any operand, without raising its version."""
        plain = list(filter(is_plain, tensors))
        is_known = any(map(self.values.is_computed, plain))
        is_collective = "distributed" in (getattr(call.function, "__module__", None) or "")
        schema = getattr(call.function, "_schema", None)
        may_write = (
            is_collective or calls.writes_lists(call) or getattr(schema, "is_mutable", False)
        )
        for tensor in plain if may_write else filter(is_plain, tensors_of(call.target)):
            self.values.will_write(tensor)
            self.values.forget(tensor)

        def finish(result: Any) -> None:
            if may_write or tensors_of(result):
                on = "" if is_foreign or may_write else " on a sparse tensor or a tensor subclass"
                self.note_unseen(f"the inside of {call.name}{on}")

        return finish if is_known else None

    def note_unseen(self, what: str) -> None:
        if what not in self.tape.unseen:
            self.tape.unseen[what] = self._places.here()


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()

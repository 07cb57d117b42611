"""Records a call of `backward()`: where it starts, and the `.grad` tensors that it fills.

A run differentiates the tape by itself. The backward of a custom autograd function is the script's
Python, so its operations go on the tape too, with the live gradient that it is given as a leaf.
A joint replay has no such gradient, so there a run differentiates the function's forward instead.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from ..core.autograd_nodes import edges_of, note_node
from ..core.torch_internals import is_forward_grad_enabled
from ..observe.measure import unseen
from ..observe.operations import OperationWatch
from ..observe.shards import is_partial, local_values
from ..replay.loss_tape import nodes_behind
from .calls import Call, is_dense, is_plain, tensors_of
from .store import Abandoned, Held, Store
from .tape import Accumulation, Backward, Ref, Seed, Tape, Value, sample, sample_stride
from .values import Values, real_view

COMPILED = "the inside of compiled code"
_GIVEN = "the error of the gradient that backward was given, as by a later stage of a pipeline"
_OF_OPERATOR = "GeneratedBackwardFor_"  # torch.library's name for an operator's custom function
SAMPLE = 256  # values of each weight's gradient
# Custom functions whose gradient is that of the operations in their forward.
_TRANSPARENT = frozenset(
    {
        *("CheckpointFunctionBackward", "BackwardHookFunctionBackward", "DDPSinkBackward"),
        *("ToTorchTensorBackward", "FromTorchTensorBackward", "RedistributeBackward"),
    }
)


def _is_transparent(node: Any) -> bool:
    return type(node).__name__.lstrip("_") in _TRANSPARENT


def _is_custom(node: Any) -> bool:
    return isinstance(node, BackwardCFunction) and not _is_transparent(node)


def _name_of(node: Any) -> str:
    name = type(node).__name__.removesuffix("Backward")
    if name.startswith(_OF_OPERATOR):
        return name.removeprefix(_OF_OPERATOR).removesuffix("default").strip("_")
    return name


def is_in_custom_function() -> bool:
    return not is_forward_grad_enabled()  # They are off inside any custom function.


def _is_in_transparent_function() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        code = frame.f_code
        if code.co_name == "forward" and code.co_varnames[:1] == ("ctx",):
            return _is_transparent(frame.f_locals.get("ctx"))
        frame = frame.f_back
    return False


def _arguments_of_custom_function() -> list[Tensor]:
    """Returns the tensors that were given to the outermost custom function that is running."""
    given, apply = (), getattr(torch.autograd.Function.apply, "__code__", None)
    frame: FrameType | None = sys._getframe(1)
    while frame:
        given = frame.f_locals.get("args", ()) if frame.f_code is apply else given
        frame = frame.f_back
    return list(filter(is_plain, tensors_of(given)))


class BackwardRecorder:
    def __init__(
        self, tape: Tape, values: Values, store: Store, inner: OperationWatch | None
    ) -> None:
        self._inner = inner
        self.is_inside_custom = self.is_assumed = False
        self.derives_custom = False  # functions' gradients from their forward
        self._tape = tape
        self._values = values
        self._store = store
        # By the number of an autograd node and the position of its output.
        self._outputs: dict[tuple[int, int], Ref] = {}
        self._views_of_custom: set[int] = set()
        self._unrecorded: set[int] = set()  # nodes whose results the tape has only as leaves
        self._gradients: dict[Value, Ref] = {}  # by weight
        self._hooks: list[Any] = []

    def made(self, tensors: list[Tensor], refs: list[Ref]) -> None:
        if not torch.is_grad_enabled():
            return  # Asking a view for its node can make one, and the order of nodes matters.
        for tensor, ref in zip(tensors, refs, strict=True):
            if (node := tensor.grad_fn) is not None:
                self._outputs[node._sequence_nr(), tensor.output_nr] = ref
                note_node(node)

    def viewed(self, sources: list[Tensor], views: list[Tensor]) -> None:
        for view in views:
            node: Any = view.grad_fn
            if node is None or any(view is source for source in sources):
                continue
            note_node(node)
            if self.passes(sources[0]) and self.read(sources[0]).flows:
                self._outputs[node._sequence_nr(), view.output_nr] = self._values.read(view, True)
            else:
                self._views_of_custom.add(node._sequence_nr())

    def passes(self, tensor: Tensor) -> bool:
        """Whether a gradient for this tensor goes to whatever wrote its memory."""
        node: Any = tensor.grad_fn
        if node is None:
            return tensor.requires_grad
        is_opaque = _is_custom(node) and not self.derives_custom
        return not is_opaque and node._sequence_nr() not in self._views_of_custom

    def is_in_derived_function(self) -> bool:
        """Whether the caller runs without a graph, but will get gradients as if it had one."""
        return is_in_custom_function() and (self.derives_custom or _is_in_transparent_function())

    def read_without_graph(self, tensors: list[Tensor]) -> list[Ref]:
        """The operands of an operation that autograd does not follow."""
        flows = self.is_in_derived_function()
        refs = [self._values.read(tensor, flows) for tensor in tensors]
        if not (flows and self.derives_custom):
            return refs
        given = [(it, self._values.find(it)) for it in _arguments_of_custom_function()]
        detached = {it for _, it in given} - {it for tensor, it in given if tensor.requires_grad}
        return [ref._replace(flows=False) if ref.value in detached else ref for ref in refs]

    def read(self, tensor: Tensor) -> Ref:
        """An operand of an operation that autograd follows."""
        passes = self.passes(tensor)
        ref = self._values.read(tensor, passes)
        if passes and ref.value.data and not ref.flows and tensor.grad_fn is not None:
            self._unrecorded.add(tensor.grad_fn._sequence_nr())
        return ref

    def gradient_of(self, weight: Tensor) -> Ref | None:
        value = self._values.find(weight) if is_dense(weight) else None
        return self._gradients.get(value) if value else None

    def gives_up_on(self, call: Call) -> bool:
        """A custom backward that runs autograd again, as a checkpoint does, is not followed."""
        if self.is_inside_custom and (torch.is_grad_enabled() or call.name in ("backward", "grad")):
            self._leave_custom()
            return True
        return False

    def before(self, call: Call) -> Callable[[Any], None]:
        self.remove_hooks()
        entry = Backward()
        ends = tensors_of(call.args[0])
        given = call.kwargs.get("gradient", call.kwargs.get("grad_tensors"))
        seeds = given if isinstance(given, tuple | list) else [given] * len(ends)
        for end, seed in zip(ends, seeds, strict=True):
            if seed is not None and end.numel() > 1:
                self._tape.unseen.setdefault(_GIVEN, None)
            if is_plain(end) and self.passes(end) and self._values.is_computed(end):
                held = None if seed is None else self._snapshot(seed)
                is_loss = seed is None and end.numel() == 1
                entry.seeds.append(Seed(self._values.read(end, True), held, is_loss=is_loss))
            elif end.grad_fn is not None and self.passes(end):
                self._unrecorded.add(end.grad_fn._sequence_nr())
        self._hook_unrecorded_nodes(ends, entry)
        samples: dict[Value, Tensor] = {}
        before: dict[Value, Ref] = {}
        for value, (reference, _) in self._values.weights.items():
            weight = reference()
            if weight is None or not weight.requires_grad or not torch.is_grad_enabled():
                continue
            node = torch.autograd.graph.get_gradient_edge(weight).node
            hook = node.register_prehook(functools.partial(_add_sample, samples, value))
            self._hooks.append((hook, node))  # the node lives only while something refers to it
            old = weight.grad
            if old is not None and is_plain(old) and self._values.is_computed(old):
                before[value] = self._values.read(old, False)
        return lambda _: self._after(entry, samples, before)

    def assume(self, loss: Tensor) -> None:
        """Adds the backward pass from a replayed loss, for which autograd does not run."""
        if is_partial(loss):
            raise Abandoned("each rank has only a term of its loss")
        own = local_values(loss)
        receiver = self.read(loss) if own is loss else self._values.read(own, True)
        entry = Backward([Seed(receiver, None, is_loss=True)])
        if self.derives_custom:
            self._tape.derived.update(map(_name_of, filter(_is_custom, nodes_behind([loss]))))
        self._hook_unrecorded_nodes([loss], entry)
        is_recorded = not self._hooks and self._values.is_computed(own)
        self.remove_hooks()
        if not is_recorded:
            raise Abandoned("only a live backward pass shows the gradients of its custom code")
        for value, (_, ref) in self._values.weights.items():
            after = ref._replace(value=Value(value.size, value.dtype, value.device))
            before, self._gradients[value] = self._gradients.get(value), after
            entry.accumulations.append(Accumulation(ref, before, after, None, 1))
        self._tape.entries.append(entry)
        self.is_assumed = True

    def remove_hooks(self) -> None:
        for hook, _ in self._hooks:
            hook.remove()
        self._hooks = []
        self._leave_custom()

    def _after(
        self, entry: Backward, samples: dict[Value, Tensor], before: dict[Value, Ref]
    ) -> None:
        self.remove_hooks()
        for value, live_sample in samples.items():
            reference, ref = self._values.weights[value]
            weight = reference()
            if weight is not None and weight.grad is not None and is_plain(weight.grad):
                after = self._gradients[value] = self._values.made(weight.grad, is_active=False)
                stride = sample_stride(ref.numel, SAMPLE)
                entry.accumulations.append(
                    Accumulation(ref, before.get(value), after, live_sample, stride)
                )
        self._tape.entries.append(entry)

    def _hook_unrecorded_nodes(self, ends: list[Tensor], entry: Backward) -> None:
        """Hooks the nodes that send a gradient to the tape from outside it."""
        waiting: list[tuple[Any, bool]] = [(end.grad_fn, False) for end in ends]
        seen, hooked = set(), set()
        while waiting:
            node, is_outside = waiting.pop()
            if node is None or (node, is_outside) in seen or hasattr(node, "variable"):
                continue
            seen.add((node, is_outside))
            is_outside |= _is_custom(node) and not self.derives_custom
            is_outside |= node._sequence_nr() in self._unrecorded
            edges = edges_of(node)
            receivers = [self._receiver(*edge) if is_outside else None for edge in edges]
            pairs = zip(edges, receivers, strict=True)
            waiting += [(earlier, is_outside and ref is None) for (earlier, _), ref in pairs]
            if not is_outside or node in hooked:
                continue
            hooked.add(node)
            name = _name_of(node)
            if name == "CompiledFunction":
                self._tape.unseen.setdefault(COMPILED, None)
            elif _is_custom(node):
                what = f"the error of the gradient that goes into the backward of {name}"
                self._tape.unseen.setdefault(what, None)
                self._hooks.append((node.register_prehook(self._enter_custom), None))
            elif not self._tape.unseen:
                self._tape.unseen["code that was not recorded, such as TorchScript"] = None
            if _is_custom(node) or any(receivers):
                hook = node.register_hook(functools.partial(self._add_seeds, entry, receivers))
                self._hooks.append((hook, None))

    def _enter_custom(self, _gradients: Any) -> None:
        if self._inner:
            self.is_inside_custom = True
            self._inner.start()

    def _leave_custom(self) -> None:
        self.is_inside_custom = False
        if self._inner:
            self._inner.stop()

    def _receiver(self, node: Any, position: int) -> Ref | None:
        if node is None:
            return None
        if isinstance(weight := getattr(node, "variable", None), Tensor):
            return self._values.read(weight, True) if is_plain(weight) else None
        return self._outputs.get((node._sequence_nr(), position))

    def _add_seeds(self, entry: Backward, receivers: list[Ref | None], sent: Any, _: Any) -> None:
        # This runs inside the script's backward. A lost seed shows as a step that does not repeat.
        was_followed = self.is_inside_custom
        self._leave_custom()
        with contextlib.suppress(Exception), unseen():
            for ref, gradient in zip(receivers, sent, strict=True):
                if ref and ref.value.is_active and gradient is not None and is_plain(gradient):
                    seed = Seed(ref, self._snapshot(gradient))
                    if was_followed and self._values.is_computed(gradient):
                        computed = self._values.read(gradient, False)
                        seed.computed = computed if computed.shape == ref.shape else None
                    entry.seeds.append(seed)

    def _snapshot(self, gradient: Tensor) -> Held:
        return self._store.snapshot(real_view(gradient).detach().contiguous().view(-1))


def _add_sample(samples: dict[Value, Tensor], weight: Value, gradients: Any) -> None:
    with contextlib.suppress(Exception), unseen():
        if gradients[0] is not None and is_plain(gradients[0]):
            new = sample(real_view(gradients[0]), SAMPLE).float()
            samples[weight] = samples[weight] + new if weight in samples else new

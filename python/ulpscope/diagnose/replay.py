"""Makes a model call again, in the sandbox, to look inside it."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.nn import Module
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from ..gaps import describe
from ..observe.audit import Audit
from ..observe.measure import Reading, contents_of, dispatches_itself, resolve, unseen
from ..observe.models import Models, join
from ..observe.nested import floats_in
from ..observe.operations import OperationWatch
from ..observe.source import Frame
from ..torch_internals import TorchDispatchMode, tree_map_only
from .ambient import autocast_as
from .model_call import Argument, ModelCall
from .provenance import Operation, Value
from .sandbox import CannotReplay, sandbox
from .scratch import Scratch
from .tracer import Tracer


class Observer(Protocol):
    def enter(self, module: Module, args: tuple[Any, ...]) -> None: ...
    def leave(self, module: Module, kwargs: dict[str, Any], output: object) -> None: ...


@dataclass
class Outcome:
    outputs: list[Value] = field(default_factory=list)
    # The first that backward made, of a parameter or an input. The replay ends there.
    bad_gradients: list[Value] = field(default_factory=list)
    absorbed: list[Operation] = field(default_factory=list)


class _Found(Exception):
    """Ends a backward that has shown what it was run for."""


class Replayer:
    def __init__(self, models: Models) -> None:
        self._models = models
        self._audits: dict[tuple[ModelCall | None, bool], Audit] | None = None

    @contextlib.contextmanager
    def auditing(self, is_wanted: bool) -> Iterator[dict[tuple[ModelCall | None, bool], Audit]]:
        """Meanwhile a trace also measures the layers, which spares a stop a second replay.

        The audits are by call, and by whether the replay went through backward.
        """
        audits: dict[tuple[ModelCall | None, bool], Audit] = {}
        self._audits = audits if is_wanted else None
        try:
            yield audits
        finally:
            self._audits = None

    def trace(self, call: ModelCall, seeds: dict[int, Tensor] | None = None) -> Outcome | None:
        """Follows every operation. None if it cannot, with the reason in `call.failure`.

        With `seeds`, the gradients of the outputs, it goes on through backward. If there are none
        it sends small random ones, which meet the same singularities but do not overflow.
        """
        outcome = Outcome()
        is_as_it_was = seeds is None or (seeds is call.gradients and bool(seeds))
        audit = Audit(self._models) if self._audits is not None and is_as_it_was else None
        innocent = _with_finite_gradients(call.module) if seeds is call.gradients else set()
        with _noting_failure(call), sandbox(call) as module:
            tracer = Tracer(sys._getframe(), call.stack, self._models.label)
            self._name_stored_tensors(module, tracer)
            args, kwargs, leaves = _arguments(call, tracer)
            with tracer:
                with _observed_by(audit) if audit else contextlib.nullcontext():
                    outputs = _forward(module, call, args, kwargs)
                outcome.outputs = [tracer.value_of(output) for output in outputs]

                def check(gradient: Tensor) -> None:
                    if not (outcome.bad_gradients or Reading(contents_of(gradient)).is_finite):
                        outcome.bad_gradients.append(tracer.value_of(gradient))
                        # Another device's thread would run on, after the sandbox had gone.
                        if len({leaf.device for leaf in leaves}) == 1:
                            raise _Found

                if seeds is not None:
                    leaves += (p for name, p in module.named_parameters() if name not in innocent)
                    with contextlib.suppress(_Found):
                        _backward(call, outputs, seeds or _small_seeds(outputs), leaves, check)
            outcome.absorbed = tracer.absorbed
            if audit and self._audits is not None:
                self._audits[call, seeds is not None] = audit
        return None if call.failure else outcome

    def observe(self, call: ModelCall, observer: Observer, *, backward: bool) -> None:
        """An observer that is a dispatch mode also hears each operation.

        There is no backward if that would give only a share of the true gradients.
        """
        mode = observer if isinstance(observer, TorchDispatchMode) else contextlib.nullcontext()
        with _noting_failure(call), sandbox(call) as module, mode:
            args, kwargs, leaves = _arguments(call, None)
            with _observed_by(observer):
                outputs = _forward(module, call, args, kwargs)
            if backward and not call.unkept_gradients:
                leaves += module.parameters()
                _backward(call, outputs, call.gradients, leaves, lambda _: None)

    def attempt(
        self, call: ModelCall, seeds: dict[int, Tensor] | None, dtype: torch.dtype | None = None
    ) -> tuple[list[Reading], list[Reading]] | None:
        """Only the outputs and the gradients, which is far quicker than `trace`.

        With `dtype`, weights and inputs are held in that, and so their gradients are too.
        """
        gradients: list[Reading] = []

        def read(gradient: Tensor) -> None:
            gradients.append(Reading(contents_of(gradient)))

        with _noting_failure(call), sandbox(call, dtype=dtype) as module:
            args, kwargs, leaves = _arguments(call, None, dtype)
            outputs = _forward(module, call, args, kwargs)
            readings = [Reading(contents_of(output)) for output in outputs]
            if seeds is not None:
                leaves += module.parameters()
                seeds = seeds or _small_seeds(outputs)
                _backward(call, outputs, seeds, leaves, read)
            resolve([*readings, *gradients])
        return None if call.failure else (readings, gradients)

    def in_float32(
        self, call: ModelCall, layer: Module, arguments: tuple[tuple[Any, ...], dict[str, Any]]
    ) -> object:
        """What one layer gives for these arguments in float32, or None if it cannot say."""
        with contextlib.suppress(Exception), sandbox(call, layer, torch.float32):
            args, kwargs = tree_map_only(Tensor, _widened, arguments)
            with torch.no_grad(), autocast_as(dict.fromkeys(call.autocast)):
                return layer(*args, **kwargs)
        return None

    def _name_stored_tensors(self, module: Module, tracer: Tracer) -> None:
        for layer in module.modules():
            if not (owner := self._models.label(layer)):
                continue
            for role, tensors in (("parameter", layer._parameters), ("buffer", layer._buffers)):
                for name, tensor in tensors.items():
                    if tensor is not None:
                        path = join(owner.module or "", name)
                        label = Frame(path, model=owner.model, module=path)
                        tracer.outside[tensor] = functools.partial(Value, role=role, label=label)  # type: ignore[arg-type]


@contextlib.contextmanager
def _noting_failure(call: ModelCall) -> Iterator[None]:
    call.failure = None
    try:
        yield
    except CannotReplay as reason:
        call.failure = str(reason)
    except Exception as error:  # the model's own, or out of memory
        call.failure = f"it raised {describe(error)}"


def _with_finite_gradients(model: Module | None) -> set[str]:
    """Parameters whose gradients need not be made again. A shard does not speak for the whole."""
    parameters = () if model is None else model.named_parameters()
    readings = {name: Reading(p.grad) for name, p in parameters if type(p.grad) is Tensor}
    resolve(readings.values())
    return {name for name, reading in readings.items() if reading.is_finite}


def _arguments(
    call: ModelCall, tracer: Tracer | None, dtype: torch.dtype | None = None
) -> tuple[Any, Any, list[Tensor]]:
    leaves: list[Tensor] = []
    copies: dict[int, Tensor] = {}  # attention takes another path when `query is key`
    scratch = Scratch()

    def rebuild(leaf: object) -> object:
        if not isinstance(leaf, Argument):
            return scratch.copy(leaf)
        if id(leaf.tensor) not in copies:
            tensor = leaf.tensor.detach()
            if dtype and tensor.is_floating_point():
                tensor = tensor.to(dtype)
            if leaf.requires_grad:
                leaves.append(tensor.requires_grad_())
            with torch.enable_grad():
                copies[id(leaf.tensor)] = copy = tensor.clone()
            if tracer:
                earlier = leaf.earlier
                tracer.outside[copy] = functools.partial(
                    Value, role="input", label=call.label, same_as=lambda: earlier
                )
        return copies[id(leaf.tensor)]

    args, kwargs = call.arguments(rebuild)
    return args, kwargs, leaves


def _forward(module: Module, call: ModelCall, args: Any, kwargs: Any) -> list[Tensor]:
    # The probe saw the output, and kept its gradient, before the model's own hooks replaced it.
    unhooked: list[object] = []
    with contextlib.ExitStack() as hooks:
        if not (call.is_wrapped or isinstance(module, torch.jit.ScriptModule)):
            keep = lambda _module, _args, output: unhooked.append(output)  # noqa: E731
            hooks.enter_context(module.register_forward_hook(keep, prepend=True))
        with torch.set_grad_enabled(call.grad_enabled), autocast_as(call.autocast):
            returned = module(*args, **kwargs)
    outputs = floats_in(unhooked[-1] if unhooked else returned)
    if call.unkept_gradients:
        # A model that returns its loss and its logits makes the logits' gradient again.
        behind = _nodes_behind([it for index, it in enumerate(outputs) if index in call.gradients])
        call.unkept_gradients -= {index for index, it in enumerate(outputs) if it.grad_fn in behind}
    return outputs


def _nodes_behind(tensors: list[Tensor]) -> set[Node]:
    found: set[Node] = set()
    waiting = [tensor.grad_fn for tensor in tensors]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += (earlier for earlier, _ in node.next_functions)
    return found


def _small_seeds(outputs: list[Tensor]) -> dict[int, Tensor]:
    return {index: torch.randn_like(output) / 1024 for index, output in enumerate(outputs)}


def _backward(
    call: ModelCall,
    outputs: list[Tensor],
    seeds: dict[int, Tensor],
    leaves: list[Tensor],
    check: Callable[[Tensor], None],
) -> None:
    # A promoted layer's output is wider than the gradient that was kept for it.
    pairs = [(o, seeds[i].to(o.dtype)) for i, o in enumerate(outputs) if i in seeds and o.grad_fn]
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    if not pairs or not leaves:
        return

    def discard(gradient: Tensor | None) -> Tensor | None:
        """Swaps each gradient for one that takes no memory."""
        if gradient is None or gradient.is_sparse:
            return None
        check(gradient)
        if dispatches_itself(gradient):  # autograd wants one of the same class
            return None
        with unseen():
            return gradient.new_zeros(()).expand_as(gradient)

    with contextlib.ExitStack() as hooks, autocast_as(dict.fromkeys(call.autocast)):
        for leaf in leaves:
            hooks.callback(leaf.register_hook(discard).remove)
        for output, seed in pairs:
            # A kept gradient is the total: the logits' already has the share from the model's loss.
            output.register_hook(lambda _, seed=seed: seed.clone())
        ends, gradients = zip(*pairs, strict=True)
        torch.autograd.grad(ends, leaves, gradients, allow_unused=True)


def _widened(tensor: Tensor) -> Tensor:
    return tensor.detach().to(
        torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True
    )


@contextlib.contextmanager
def _observed_by(observer: Observer) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        hooks.enter_context(register_module_forward_pre_hook(observer.enter))
        leave = lambda module, _args, kwargs, output: observer.leave(module, kwargs, output)  # noqa: E731
        handle = hooks.enter_context(register_module_forward_hook(leave, with_kwargs=True))
        hooks.callback(
            torch.nn.modules.module._global_forward_hooks_with_kwargs.pop, handle.id, None
        )
        if isinstance(observer, Audit):
            operations = OperationWatch(observer.operation)
            operations.start()
            hooks.callback(operations.stop)
        yield

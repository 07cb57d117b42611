"""The forward and the backward pass of one replay."""

import contextlib
import functools
from collections.abc import Callable, Container
from typing import Any, Literal, cast

import torch
from torch import Tensor
from torch.nn import Module

from ..core.torch_internals import version_of
from ..observe.measure import all_finite, dispatches_itself, unseen
from ..observe.nested import floats_in, held_tensors
from ..observe.shards import local_shard
from .ambient import autocast_as
from .blocks import GatheredBlocks
from .kept_inputs import Argument, Held
from .loss_tape import nodes_behind
from .model_call import ModelCall
from .provenance import Value
from .tracer import Tracer
from .weight_gradients import WeightGradients

# The gradients that backward starts from: those of the step, or small ones, which meet the same
# singularities but do not overflow.
Seeds = Literal["own", "small"]

_MAX_COPIED_BYTES = 1 << 20  # of one input


class Passes:
    def __init__(
        self,
        call: ModelCall,
        module: Module,
        tracer: Tracer | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._call = call
        self._module = module
        self._tracer = tracer
        self._dtype = dtype
        self._inputs: dict[int, Tensor] = {}  # attention takes another path when `query is key`
        self._leaves: list[Tensor] = []
        self.outputs: dict[int, Tensor] = {}
        self.blocks: GatheredBlocks | None = None  # for code that refers to weights after their use
        self.run: Callable[..., Any] = lambda work, *args: work(*args)  # calls the probe's own code

    def forward(self) -> None:
        call, module = self._call, self._module
        args, kwargs = call.arguments(self._rebuild)
        versions = [version_of(tensor) for tensor in self._inputs.values()]
        # The probe saw the output, and kept its gradient, before the model's own hooks replaced it.
        unhooked: list[object] = []
        with contextlib.ExitStack() as hooks:
            if not (call.is_wrapped or isinstance(module, torch.jit.ScriptModule)):
                keep = lambda _module, _args, output: unhooked.append(output)  # noqa: E731
                hooks.enter_context(module.register_forward_hook(keep, prepend=True))
            with torch.set_grad_enabled(call.grad_enabled), autocast_as(call.autocast):
                returned = module(*args, **kwargs)
        self.outputs = dict(enumerate(floats_in(unhooked.pop() if unhooked else returned)))
        call.changes_inputs |= versions != [version_of(tensor) for tensor in self._inputs.values()]
        if not call.has_own_gradients:
            # A model that returns its loss and its logits makes the logits' gradient again.
            upstream = nodes_behind([self.outputs[index] for index in call.gradients])
            call.unkept_gradients -= {
                at for at, it in self.outputs.items() if it.grad_fn in upstream
            }

    def backward(
        self,
        seeds: Seeds,
        check: Callable[[Tensor], None],
        without: Container[str] = (),
        sparing: GatheredBlocks | None = None,
    ) -> None:
        """Runs backward, and calls `check` on each input's and parameter's gradient.

        Parameters that are named in `without` are skipped. With `sparing`, a model that spans
        ranks gets zeros for a weight's gradient that is sure to be finite.
        """
        parameters = [p for name, p in self._module.named_parameters() if name not in without]
        with torch.enable_grad():
            ends = self._ends(seeds)
        if sparing and self._tracer and (sparing.is_in_use or self._call.has_collectives):
            starts = [end for end, _ in ends]
            self._tracer.shortcut = self.run(WeightGradients, starts, sparing, check).result_of
        self._run_backward(ends, [*self._leaves, *parameters], check)

    def backward_from(self, loss: Tensor, check: Callable[[Tensor], None]) -> None:
        """Runs backward from a loss, and calls `check` on each parameter's gradient."""
        self._run_backward([(loss, None)], list(self._module.parameters()), check)

    def _run_backward(
        self,
        ends: list[tuple[Tensor, Tensor | None]],
        leaves: list[Tensor],
        check: Callable[[Tensor], None],
    ) -> None:
        leaves = [leaf for leaf in leaves if leaf.requires_grad]
        self.outputs.clear()  # the script may still hold its own, and logits are large
        if not ends or not leaves:
            return

        def discard(gradient: Tensor | None) -> Tensor | None:
            """Swaps each gradient for one that takes no memory."""
            if gradient is None or gradient.is_sparse:
                return None
            check(gradient)
            return _without_memory(gradient)

        with contextlib.ExitStack() as hooks, autocast_as(dict.fromkeys(self._call.autocast)):
            for leaf in leaves:
                hooks.callback(leaf.register_hook(functools.partial(self.run, discard)).remove)
            starts, gradients = zip(*ends, strict=True)
            torch.autograd.grad(starts, leaves, gradients, allow_unused=True)

    def _ends(self, seeds: Seeds) -> list[tuple[Tensor, Tensor | None]]:
        """Returns the tensors that backward starts from, each with its gradient."""
        call, tape = self._call, self._call.tape
        if seeds == "own" and call.unkept_gradients and tape and tape.is_complete:
            loss = tape.run(self.outputs)
            return [(loss, None)] if loss.grad_fn else []
        outputs = {at: output for at, output in self.outputs.items() if output.grad_fn}
        if seeds == "small" or not call.gradients:
            used = call.gradients.keys() | call.unkept_gradients
            return [_small_end(it) for at, it in outputs.items() if at in used or not used]
        # A kept gradient is a total. For a hidden state that the model also returns, it includes
        # the share from later layers. If it is not finite, backward recomputes it from those.
        kept = {at: seed for at, seed in call.gradients.items() if at in outputs}
        finite = {at: seed for at, seed in kept.items() if all_finite([seed])}
        upstream = nodes_behind([outputs[at] for at in finite])
        ends: list[tuple[Tensor, Tensor | None]] = []
        for at, seed in kept.items():
            if at in finite or outputs[at].grad_fn not in upstream:
                # A promoted layer's output is wider than the gradient that was kept for it.
                seed = seed.to(outputs[at].dtype)
                if self._tracer:
                    self._tracer.came_from(seed, functools.partial(Value, role="gradient"))
                outputs[at].register_hook(lambda _total, seed=seed: seed)
                ends.append((outputs[at], seed))
        return ends

    def _rebuild(self, held: Held) -> object:
        call, tracer, value = self._call, self._tracer, held.value
        as_input = functools.partial(Value, role="input", label=call.label)
        if not isinstance(held, Argument):
            if tracer:
                for tensor in held_tensors(value):
                    tracer.came_from(tensor, as_input)
            return value
        if id(value) not in self._inputs:
            call.changes_inputs |= held.has_changed
            tensor = value.data  # shares the memory, but has its own version counter
            if self._dtype and tensor.is_floating_point():
                tensor = tensor.to(self._dtype)
            if held.requires_grad:
                self._leaves.append(tensor.requires_grad_())
            # The model may write to it, which the sandbox undoes, but autograd forbids on a leaf.
            if held.requires_grad or tensor.numel() * tensor.element_size() <= _MAX_COPIED_BYTES:
                with torch.enable_grad():
                    tensor = tensor.clone()
            self._inputs[id(value)] = tensor
            if tracer:
                earlier = held.earlier
                tracer.came_from(tensor, functools.partial(as_input, same_as=lambda: earlier))
        return self._inputs[id(value)]


def _without_memory(gradient: Any) -> Tensor | None:
    """Returns zeros of the gradient's own class, as autograd wants, or None to keep it."""
    local = local_shard(gradient)
    if dispatches_itself(local) or (local is not gradient and not any(local.stride())):
        return None
    with unseen():
        zeros = local.new_zeros(()).expand_as(local)
    if local is gradient:
        return zeros
    layout = {"shape": gradient.shape, "stride": gradient.stride(), "run_check": False}
    return cast(
        Tensor, gradient.from_local(zeros, gradient.device_mesh, gradient.placements, **layout)
    )


def _small_end(output: Tensor) -> tuple[Tensor, Tensor | None]:
    """Returns a start for backward that gives `output` a small gradient, and lets it be freed."""
    if dispatches_itself(output) or output.is_nested or output.is_complex() or not output.dim():
        return output, torch.full_like(output, 2.0**-10)
    columns = output.sum(list(range(output.dim() - 1))) if output.dim() > 1 else output
    # Uneven, since the gradient of a softmax or a norm is zero where all of a row's are equal.
    weights = torch.arange(output.shape[-1], device=output.device).add(1).sin() / 1024
    return columns, weights.to(output.dtype)

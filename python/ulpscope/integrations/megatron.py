"""Follows Megatron-core, which has its own DDP, backward call, loss scale, clipping and skips."""

import contextlib
import sys
import weakref
from collections.abc import Iterator
from dataclasses import is_dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ..core.frameworks import IN_USE, has_class
from ..core.gaps import STEPS
from ..core.patching import Call, argument, patch, temporarily_replaced
from ..observe.measure import unseen
from ..observe.vitals import UpdateAccount
from ..ranks.layout import spans_job
from ..step.guard import CALLS
from .integration import Integration
from .torch_modules import TorchModules

# With these set, a layer's backward adds to `main_grad` in a kernel that torch does not see.
_FUSIONS = ("gradient_accumulation_fusion", "fuse_wgrad_accumulation")


class Megatron(Integration):
    part = "following Megatron"
    wrappers = ("_BaseDataParallel", "Float16Module")

    def install(self) -> None:
        self._wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
        # By a stage's output, which a pipeline frees before backward: its value, if it is a loss.
        self._losses = WeakIdKeyDictionary()
        self._tokens: list[Tensor] = []  # of this step's micro-batches, if their losses are sums
        self._counted_in = 0  # the number of that step
        self._mean_tokens: Tensor | None = None  # over the ranks, once Megatron has added them up
        self._patched: weakref.WeakSet[type] = weakref.WeakSet()
        self._is_updating = False
        self._scale: float | None = None
        self.patch_later(
            "megatron.core.distributed.distributed_data_parallel",
            "DistributedDataParallel.__init__",
            self.then(self._wrappers.add),
        )
        self.patch_later(
            "megatron.core.distributed.finalize_model_grads", "finalize_model_grads", self._finalize
        )
        self.when_imported("megatron.core.pipeline_parallel.schedules", self._patch_schedules)
        self.when_imported("megatron.core.optimizer.optimizer", self._patch_optimizers)

    def only_forwards(self, module: Module) -> bool:
        return bool(self._wrappers) and has_class(module, self.wrappers)

    def is_parallel_linear(self, layer: Module) -> bool:
        is_megatrons = "megatron.core" in sys.modules
        return is_megatrons and has_class(layer, ("ColumnParallelLinear", "RowParallelLinear"))

    def replicated_models(self) -> list[Module]:
        groups = ((it, getattr(it, "dp_cp_group", None)) for it in self._wrappers)
        return [wrapper.module for wrapper, group in groups if group and spans_job(group)]

    @contextlib.contextmanager
    def unsharded(self, model: Module) -> Iterator[None]:
        """Keeps a replay from gathering the weights again, and from adding to `main_grad`."""
        with contextlib.ExitStack() as undo:

            def replace(owner: object, name: str, value: object) -> None:
                if before := vars(owner).get(name):
                    undo.callback(vars(owner).__setitem__, name, before)
                    vars(owner)[name] = value

            for wrapper in self._wrappers:
                replace(wrapper, "param_to_bucket_group", {})
                for layer in wrapper.modules():
                    for name in _FUSIONS:
                        replace(layer, name, False)
                        if is_dataclass(config := vars(layer).get("config")):  # An embedding's.
                            replace(config, name, False)
            # Its own checkpoint calls `backward()`, which a replay must not.
            if library := sys.modules.get("megatron.core.tensor_parallel.random"):
                apply = staticmethod(_checkpoint)
                undo.enter_context(temporarily_replaced(library.CheckpointFunction, "apply", apply))
            yield

    # The loss

    def _patch_schedules(self, library: ModuleType) -> None:
        modules = next(it for it in IN_USE if isinstance(it, TorchModules))
        patch(library, "custom_backward", modules.backward)  # It calls the engine itself.
        patch(library, "backward_step", self._backward_step)
        patch(library, "forward_step_calc_loss", self._compute_loss)

    def _compute_loss(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        def keep() -> None:
            output, tokens = result
            if isinstance(output, Tensor) and output.requires_grad and output.numel() == 1:
                with unseen():
                    self._losses[output] = output.detach()
                if argument(args, kwargs, 3, "config").calculate_per_token_loss:
                    # With an optimizer that is not Megatron's, no update takes the counts.
                    if self._counted_in != self.context.step_number:
                        self._tokens, self._counted_in = [], self.context.step_number
                    self._tokens.append(tokens)

        result = original(*args, **kwargs)
        self.guard.run(self.part, keep)
        return result

    def _finalize(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        """Reads the count of tokens, which this function sums over the ranks in place."""

        def keep() -> None:
            if groups := argument(args, kwargs, 2, "pg_collection"):
                ranks = (getattr(groups, "dp_cp_gtp_remat", None) or groups.dp_cp).size()
            else:
                state = sys.modules["megatron.core.parallel_state"]
                ranks = state.get_data_parallel_world_size(with_context_parallel=True)
            with unseen():
                self._mean_tokens = tokens.clamp(min=1) / ranks

        result = original(*args, **kwargs)
        if (tokens := argument(args, kwargs, 1, "num_tokens")) is not None:
            self.guard.run(self.part, keep)
        return result

    def _backward_step(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        def declare() -> None:
            output = _first(argument(args, kwargs, 1, "output_tensor"))
            if output.requires_grad:
                self.steps.backward.declare_loss(self._losses.pop(output, None), 1)

        self.guard.run(CALLS, declare)
        return original(*args, **kwargs)

    # The update

    def _patch_optimizers(self, library: ModuleType) -> None:
        for cls in (
            library.MixedPrecisionOptimizer,
            library.FP32Optimizer,
            library.ChainedOptimizer,
        ):
            patch(cls, "step", self._step)

    def _step(self, original: Call, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Lets the hooks of the optimizers inside follow the update, with Megatron's figures."""
        if self._is_updating:
            return original(optimizer, *args, **kwargs)
        self._is_updating = True
        try:
            self.guard.run(self.part, self._begin_update, optimizer)
            result = original(optimizer, *args, **kwargs)
            self.guard.run(STEPS, self._end_update, optimizer, result)
            return result
        finally:
            self._is_updating, self.steps.account = False, None

    def _begin_update(self, optimizer: Any) -> None:
        self.steps.operations.stop()
        if (cls := type(optimizer)) not in self._patched:  # Some subclasses have their own norm.
            self._patched.add(cls)
            patch(cls, "get_grad_norm", self._take_norm)
        step, tokens, self._tokens = self.context.step, self._tokens, []
        count, self._mean_tokens = self._mean_tokens, None
        with unseen():
            if tokens and (losses := [it.tensor for it in step.trace.losses]):
                # Each rank has its share, scaled so that their mean is the logged loss.
                count = torch.stack(tokens).sum().clamp(min=1) if count is None else count
                step.stated_loss = torch.stack(losses).sum() / count
            # The scale changes before the optimizers inside step.
            is_scaled = any(getattr(it, "grad_scaler", None) for it in _parts_of(optimizer))
            self._scale = float(optimizer.get_loss_scale()) if is_scaled else None
        self.steps.account = UpdateAccount("Megatron", None, self._scale, skipped=False)

    def _take_norm(self, original: Call, *args: Any, **kwargs: Any) -> Any:
        def keep() -> None:
            self.steps.account = UpdateAccount("Megatron", float(norm), self._scale, skipped=False)

        norm = original(*args, **kwargs)
        if self._is_updating and norm is not None:
            self.guard.run(self.part, keep)
        return norm

    def _end_update(self, optimizer: Any, result: tuple[Any, ...]) -> None:
        """Records a skip, on which none of the optimizers inside has stepped."""
        if result[0]:
            return
        norm = None if result[1] is None else float(result[1])
        account = UpdateAccount("Megatron", norm, self._scale, skipped=True)
        for part in _parts_of(optimizer):
            if isinstance(part.optimizer, Optimizer):
                self.steps.before_update(part.optimizer, None, account)
                self.steps.after_update()


def _checkpoint(function: Call, _distributes_input: bool, *args: Any) -> Any:
    """Keeps the activations instead. A recomputation would draw anew from Megatron's generators."""
    return function(*args)


def _parts_of(optimizer: Any) -> list[Any]:
    chained = getattr(optimizer, "chained_optimizers", None)
    return [optimizer] if chained is None else [it for part in chained for it in _parts_of(part)]


def _first(tensors: Any) -> Any:
    return tensors[0] if isinstance(tensors, list) else tensors

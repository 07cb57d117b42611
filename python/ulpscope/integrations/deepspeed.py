"""Follows DeepSpeed, which scales the loss, skips steps, and steps its optimizer in pieces."""

import math
import sys
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch.nn import Module
from torch.optim import Optimizer

from ..core.frameworks import has_class
from ..core.gaps import STEPS
from ..core.patching import Call, argument, patch
from ..core.private_names import Feature
from ..core.sharding import Block, ShardedWeight, Sharding, chunk_lengths
from ..observe.measure import unseen
from ..observe.vitals import UpdateAccount
from ..step.guard import CALLS
from .counted_steps import CountedSteps
from .fsdp_weights import is_hook_of

# Without this hook its steps would be miscounted, and its routine skips taken for faults.
_UPDATES = Feature(STEPS, "Training under DeepSpeed is not watched.")
_NORMS = Feature("DeepSpeed's norm", "Gradients are checked only in part, and have no norm.")


class DeepSpeed(CountedSteps):
    part = "following DeepSpeed"
    wrappers = ("DeepSpeedEngine",)
    trainer_name, counter = "DeepSpeed", "global_steps"

    def install(self) -> None:
        self.when_imported("deepspeed.runtime.engine", self._patch)

    def only_forwards(self, module: Module) -> bool:
        return has_class(module, self.wrappers)

    def changes_nothing(self, node: object) -> bool:
        return has_class(node, ("PreBackwardFunctionForModuleBackward",))

    def is_sharded(self, layer: Module) -> bool:
        # ZeRO's own table gathers a weight when it is read. A scripted layer's is no dict.
        table = layer._parameters
        return isinstance(table, dict) and any(hasattr(it, "ds_id") for it in dict.values(table))

    def sharding(self, model: Module) -> Sharding | None:
        if "deepspeed" not in sys.modules or not any(map(self.is_sharded, model.modules())):
            return None
        return self.context.gaps.attempt("gathering ZeRO's weights", _zero3_sharding, model)

    def saved_step(self, parts: list[Mapping[Any, Any]], path: str | None) -> object:
        return next((part.get("global_steps") for part in parts if "ds_version" in part), None)

    def _patch(self, library: ModuleType) -> None:
        patch(library.DeepSpeedEngine, "__init__", self.then(self._built))
        patch(library.DeepSpeedEngine, "backward", self._backward)
        _UPDATES.expect(library.DeepSpeedEngine, "_take_model_step")
        if not _UPDATES.missing:
            patch(library.DeepSpeedEngine, "_take_model_step", self._update)

    def _built(self, engine: Any) -> None:
        if engine.optimizer is not None:  # A reference model or a teacher has an engine too.
            self.follow(engine)

    def _backward(self, original: Call, engine: Any, *args: Any, **kwargs: Any) -> Any:
        def declare() -> None:
            is_averaged = args[2] if len(args) > 2 else kwargs.get("scale_wrt_gas", True)
            divisor = engine.gradient_accumulation_steps() if is_averaged else 1
            self.steps.backward.declare_loss(argument(args, kwargs, 0, "loss"), divisor)

        _UPDATES.check(self.context.gaps)
        self.guard.run(CALLS, declare)
        return original(engine, *args, **kwargs)

    def _update(self, original: Call, engine: Any, *args: Any, **kwargs: Any) -> Any:
        inner = vars(engine.optimizer).get("optimizer")
        if not isinstance(inner, Optimizer):
            return original(engine, *args, **kwargs)  # It is a plain optimizer, which has hooks.
        update, run = _EngineUpdate(self, engine, inner), self.guard.run
        if not self.guard.claim_update(sys._getframe(), lambda: run(STEPS, update.before_piece)):
            return original(engine, *args, **kwargs)
        try:
            run(STEPS, update.begin)
            result = original(engine, *args, **kwargs)
            run(STEPS, update.end)
            return result
        finally:
            self.guard.release_update(sys._getframe())


def _zero3_sharding(model: Module) -> Sharding:
    """ZeRO-3 splits each flattened weight evenly, and gathers a layer's own when it is called."""
    sharding, seen = Sharding(), dict[int, tuple[Block, ShardedWeight]]()
    device = torch.device(sys.modules["deepspeed"].get_accelerator().current_device_name())
    for layer in model.modules():
        sharding.attributes[layer] = {
            table: OrderedDict(
                (key, hook)
                for key, hook in list(vars(layer)[table].items())
                if not is_hook_of(hook, ("deepspeed.runtime.zero", "deepspeed.utils.nvtx"))
            )
            for table in ("_forward_pre_hooks", "_forward_hooks")
        }
        blocks: dict[tuple[int, ...], Block] = {}
        parameter: Any
        for name, parameter in list(dict.items(layer._parameters)):
            if id(parameter) in seen:  # It is tied.
                seen[id(parameter)][0].layers.append(layer)
                seen[id(parameter)][1].owners.append((layer, name))
            elif hasattr(parameter, "ds_id"):
                holders = tuple(
                    torch.distributed.get_process_group_ranks(parameter.ds_process_group)
                )
                block = blocks.setdefault(holders, Block([layer], holders, [], device))
                lengths = chunk_lengths(parameter.ds_numel, len(holders))
                length = lengths[holders.index(torch.distributed.get_rank())]
                with unseen():
                    shard = parameter.ds_tensor.detach().view(-1)[:length]
                if len(shard) < length or shard.dtype != parameter.dtype:
                    sharding.obstacle = "ZeRO keeps its weights on disk, or quantized"
                facts = (parameter.ds_shape, parameter.dtype, parameter.requires_grad)
                block.weights.append(ShardedWeight([(layer, name)], shard, *facts, None, lengths))
                seen[id(parameter)] = block, block.weights[-1]
        sharding.blocks += blocks.values()
    return sharding


@dataclass
class _EngineUpdate:
    integration: DeepSpeed
    engine: Any
    inner: Optimizer
    scale: float | None = None
    has_torchs_scaler: bool = False
    is_judged: bool = False

    def begin(self) -> None:
        wrapper = self.engine.optimizer
        # With `torch_autocast` in its config, ZeRO steps through a GradScaler of its own.
        if scaler := getattr(wrapper, "torch_autocast_gradscaler", None):
            self.scale, self.has_torchs_scaler = scaler.get_scale(), True
        elif self.engine.fp16_enabled():
            self.scale = float(getattr(wrapper, "loss_scale_config", wrapper).cur_scale)

    def before_piece(self) -> None:
        """Checks the step by DeepSpeed's own norm, since the gradients here are only a shard."""
        if not self.is_judged:
            norm = self._norm()
            # A fused optimizer is called on a skipped step too.
            self._judge(norm, skipped=self.has_torchs_scaler and not math.isfinite(norm or 0))

    def end(self) -> None:
        if not self.is_judged:
            self._judge(None, skipped=True)
        self.integration.steps.after_update()

    def _norm(self) -> float | None:
        wrapper = self.engine.optimizer
        _NORMS.expect(wrapper, "_global_grad_norm")
        if not _NORMS.check(self.integration.context.gaps) or wrapper._global_grad_norm is None:
            return None
        holds_scale = self.has_torchs_scaler or type(wrapper).__name__ == "FP16_UnfusedOptimizer"
        return float(wrapper._global_grad_norm) / ((holds_scale and self.scale) or 1)

    def _judge(self, norm: float | None, *, skipped: bool) -> None:
        self.is_judged = True
        account = UpdateAccount("DeepSpeed", norm, self.scale, skipped)
        self.integration.steps.before_update(self.inner, None, account)

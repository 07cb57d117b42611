"""Under torchrun: a ZeRO checkpoint of each stage, with DeepSpeed's own reading as the answer."""

import os
import shutil
import sys
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"
os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]

import deepspeed
import torch
from answers import answer
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

# It would compile a C++ extension, which gloo can do without.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
deepspeed.init_distributed("gloo")


def merged_moments(folder):
    """DeepSpeed merges only masters, so in a copy the first moments take their place."""
    copy = shutil.copytree(folder, f"{folder}_moments")
    for path in Path(copy).glob("*/*optim_states.pt"):
        saved = torch.load(path, weights_only=False)
        zero = saved["optimizer_state_dict"]
        inner = zero.get("base_optimizer_state") or zero["optimizer_state_dict"]
        flat = [group["exp_avg"] for group in inner["state"].values()]
        zero.update(single_partition_of_fp32_groups=flat, fp32_flat_groups=flat)
        torch.save(saved, path)
    return get_fp32_state_dict_from_zero_checkpoint(copy)


for stage in (1, 2, 3):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 3), torch.nn.Linear(3, 3))
    model[2].bias.requires_grad_(False)
    frozen = {"2.bias": model[2].bias.detach().bfloat16()}
    trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
    groups = [{"params": [p for p in trainable.values() if p.dim() == rank]} for rank in (2, 1)]
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
    }
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(groups), config=config
    )
    engine.backward(engine(torch.randn(2, 5).bfloat16()).square().mean())
    engine.step()
    engine.save_checkpoint(f"stage{stage}")
    if torch.distributed.get_rank() == 0:
        full = get_fp32_state_dict_from_zero_checkpoint(f"stage{stage}")
        masters = {name: full[name] for name in trainable}
        merged = merged_moments(f"stage{stage}")
        moments = {name: {"exp_avg": merged[name]} for name in trainable}
        answer(f"stage{stage}", {"master": masters, "optimizer.state": moments, **frozen})
    engine.backward(engine(torch.randn(2, 5).bfloat16()).square().mean())
    engine.step()
    engine.save_checkpoint(f"later{stage}")

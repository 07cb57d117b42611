"""ZeRO stage 2 in bfloat16, with accumulation and clipping."""

import sys

import common
import deepspeed
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 4)

    def forward(self, x):
        return self.down(self.up(common.unit_length(x)).relu())


sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # It would compile C++.
torch.manual_seed(0)
torch.distributed.init_process_group("gloo")
model = Net()
config = {
    "train_micro_batch_size_per_gpu": 4,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.1,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 2, "reduce_bucket_size": 1000},
}
optimizer = torch.optim.AdamW(model.parameters())
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
for step in range(common.STEPS):
    total = 0.0
    for part in range(2):
        x = torch.randn(4, 16).bfloat16()
        if (step, part) == (common.BAD_STEP, 1):
            x[0] = 0
        loss = nn.functional.cross_entropy(engine(x).float(), torch.randint(4, (4,)))
        total += loss.item() / 2
        engine.backward(loss)
        engine.step()
    common.log(engine.global_steps, total, engine.get_global_grad_norm())

"""Megatron-core's parallel linear layers in each of their modes, and the same layers unsharded.

It trains from when the file `go` exists until `end` does.
Rank 0 writes the unsharded layers' operands to `whole.pt`.
"""

import os
import time

import cuda_on_cpu  # noqa: F401
import torch
from megatron.core import ModelParallelConfig, parallel_state
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, mappings
from torch import nn

torch.distributed.init_process_group("gloo")
rank = torch.distributed.get_rank()
parallel_state.initialize_model_parallel(2)
torch.manual_seed(0)


def layer(cls, inputs, outputs, is_sequence_parallel=False, **options):
    config = ModelParallelConfig(
        tensor_model_parallel_size=2,
        use_cpu_initialization=True,
        sequence_parallel=is_sequence_parallel,
    )
    options |= {"config": config, "init_method": lambda it: nn.init.normal_(it, std=0.3)}
    options = {"bias": True, "skip_bias_add": False, **options}
    return cls(inputs, outputs, keep_master_weight_for_test=True, **options)


class Parallel(nn.Module):
    def __init__(self):
        super().__init__()
        self.column = layer(ColumnParallelLinear, 8, 16)
        self.row = layer(RowParallelLinear, 16, 8, input_is_parallel=True)
        self.sequence_column = layer(ColumnParallelLinear, 8, 16, True)
        self.sequence_row = layer(RowParallelLinear, 16, 8, True, input_is_parallel=True)
        self.gathering_column = layer(ColumnParallelLinear, 8, 16, gather_output=True, bias=False)
        self.scattering_row = layer(RowParallelLinear, 16, 8, input_is_parallel=False)

    def forward(self, x):
        for name, child in self.named_children():
            if name == "sequence_column":
                x = mappings.scatter_to_sequence_parallel_region(x)
            x = child(x)[0].tanh()
            if name == "sequence_row":
                x = mappings.gather_from_sequence_parallel_region(x, False)
        return x


def unsharded_operands(x):
    found = {}
    for name, child in model.named_children():
        weight = child.master_weight.requires_grad_()
        product = x @ weight.T
        found[name], x = (x, weight, product), product.tanh()
    gradients = torch.autograd.grad(x.square().sum(), [it[2] for it in found.values()])
    pairs = zip(found.items(), gradients, strict=True)
    return {name: [it.detach() for it in (*own[:2], last)] for (name, own), last in pairs}


model, batch = Parallel(), torch.randn(6, 2, 8)
if rank == 0:
    torch.save(unsharded_operands(batch), "whole.pt")
optimizer = torch.optim.SGD(model.parameters(), lr=0)
while not os.path.exists("go"):
    time.sleep(0.02)
is_over = torch.zeros(1)
while not is_over:
    model(batch).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    time.sleep(0.05)
    torch.distributed.all_reduce(is_over.fill_(os.path.exists("end")))
torch.distributed.barrier()

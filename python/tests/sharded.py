"""A small transformer-like model with faults to switch on, and the ways to spread it over ranks."""

import textwrap

from ranks import ranks_of, workers

MODEL = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy
from torch.distributed.fsdp import fully_shard, wrap
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel, PrepareModuleOutput, RowwiseParallel, SequenceParallel, parallelize_module,
)
from torch.utils.checkpoint import checkpoint

class Layer(nn.Module):
    def __init__(self, width=16, hidden=32):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def forward(self, x, divisor, gain):
        hidden = self.up(self.norm(x))
        hidden = hidden / divisor  # forward
        hidden = (hidden.square().add(1) * gain).sqrt()  # backward
        return x + self.down(hidden)

class Net(nn.Module):
    def __init__(self, layer=Layer, run=lambda layer, *args: layer(*args)):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Embedding(21, 16), nn.Linear(16, 21, bias=False)
        self.head.weight = self.embed.weight
        self.layers, self.run = nn.ModuleList(layer() for _ in range(3)), run

    def forward(self, tokens, fault=None):
        x = F.dropout(self.embed(tokens), 0.1)
        for index, layer in enumerate(self.layers):
            factors = (float((index, fault) != (1, it)) for it in ("forward", "backward"))
            x = self.run(layer, x, *factors)
        return self.head(x)

def mesh_of(*shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[-len(shape):])

def fsdp2(model, mesh=None, **options):
    mesh = mesh or init_device_mesh("cpu", (dist.get_world_size(),))
    for part in (*model.layers, model):
        fully_shard(part, mesh=mesh, **options)
    return model

def fsdp1(model, **options):
    policy = wrap.ModuleWrapPolicy([Layer])
    cpu = torch.device("cpu")
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=cpu, **options)

def tensor_parallel(model, mesh):
    for layer in model.layers:
        parallelize_module(layer, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model

def sequence_parallel(model, mesh):
    plan = {
        "layers.*.norm": SequenceParallel(),
        "layers.*.up": ColwiseParallel(input_layouts=Shard(1)),
        "layers.*.down": RowwiseParallel(output_layouts=Shard(1)),
    }
    return parallelize_module(model, mesh, plan)

def run(model, fault, at_rank, replica=None, skips=False, check=lambda loss: None):
    \"\"\"Trains for 5 steps, of which the 4th fails. Ranks of one replica get the same data.\"\"\"
    rank = dist.get_rank()
    torch.manual_seed(rank if replica is None else replica)
    opt = torch.optim.SGD(model.parameters(), lr=1e-3, foreach=False)
    for step in range(5):
        planted = fault if (rank, step) == (at_rank, 3) else None
        loss = model(torch.randint(21, (2, 4)), planted).float().square().mean()
        check(loss)
        loss.backward()
        if not (skips and step == 3):
            opt.step()
        opt.zero_grad()
    tell(model)
"""


def job(body, count=2, **options):
    script = workers(textwrap.dedent(body), count, **options)
    return script.replace("def worker(", f"{MODEL}\ndef worker(", 1)


def assert_one_origin(run, phase, rank, module="layers.1", marker=None):
    """Checks that one rank has the only finding of its own, and that only it has printed one."""
    findings = [it for record in ranks_of(run) for it in record.findings]
    own = [it for it in findings if "fromRank" not in it]
    places = [(it["step"], it["rank"], it["phase"], it["module"], it["line"]) for it in own]
    assert places == [(3, rank, phase, module, run.line_of(marker or f"# {phase}"))], run.stderr
    assert {it["fromRank"] for it in findings if it not in own} <= {rank}
    assert run.stderr.count("error at step") == 1, run.stderr
    return own[0]

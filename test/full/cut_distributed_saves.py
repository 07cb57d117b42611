"""Under torchrun: cuts short the saves of DeepSpeed and of torch.distributed.checkpoint."""

import os
import sys
from pathlib import Path

os.environ["DS_ACCELERATOR"] = "cpu"
os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]

import deepspeed
import torch
import torch.distributed.checkpoint as dcp
import transformers
from answers import answer
from cuts import cutting, is_first_rank, judge, same
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

# It would compile a C++ extension, which gloo can do without.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
deepspeed.init_distributed("gloo")


def fail_together(path):
    """Raises on both ranks where one would fail to load its file and leave the other waiting."""
    for kind in ("model", "optim"):
        if len(list(Path(path).glob(f"*/zero_pp_rank_*_{kind}_states.pt"))) == 1:
            raise FileNotFoundError(kind)
    for file in Path(path).glob("*/*.pt"):
        torch.load(file, weights_only=False)


def deepspeed_case(stage):
    def start():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Linear(7, 3))
        zero = {"stage": stage, "reduce_bucket_size": 1000, "allgather_bucket_size": 1000}
        config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero}
        optimizer = torch.optim.AdamW(model.parameters())
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def train(engine):
        for _ in range(2):
            engine.backward(engine(torch.ones(2, 5)).square().mean())
            engine.step()
        return [engine(torch.ones(2, 5))]

    def resumes(path):
        fail_together(path)
        engine = start()
        engine.load_checkpoint(path)
        return same(final, train(engine))

    case, engine = f"deepspeed {stage}", start()
    train(engine)
    with cutting(case, f"stage{stage}"):
        engine.save_checkpoint(f"stage{stage}")
    final = train(engine)
    judge(case, resumes)


def sharded(seed):
    torch.manual_seed(seed)
    whole = {"rows.weight": torch.randn(5, 4), "columns.weight": torch.randn(4, 7)}
    mesh = init_device_mesh("cpu", (2,))
    parts = {k: distribute_tensor(v, mesh, [Shard(i)]) for i, (k, v) in enumerate(whole.items())}
    return whole, parts


def distributed_cases():
    whole, parts = sharded(0)

    def loads(path):
        fresh = sharded(1)[1]
        dcp.load(fresh, checkpoint_id=path)
        return same(whole.values(), [it.full_tensor() for it in fresh.values()])

    with cutting("distributed", "distributed"):
        dcp.save(parts, checkpoint_id="distributed")
    judge("distributed", loads)

    writers = {
        "safetensors": dcp.FileSystemWriter(
            "safetensors", serialization_format=SerializationFormat.SAFETENSORS
        ),
        "for_the_hub": dcp.HuggingFaceStorageWriter("for_the_hub", save_distributed=True),
    }
    for name, writer in writers.items():
        dcp.save(parts, storage_writer=writer)
        if is_first_rank():
            answer(name, whole)
    if is_first_rank():
        torch.save(parts, "one_rank.pt")


def trainer_case(case, **options):
    """It is not resumed, since the ranks would fail apart."""

    class Cut(transformers.Trainer):
        def _save_checkpoint(self, *args):
            with cutting(case, f"{case}/checkpoint-1"):
                super()._save_checkpoint(*args)

    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=64, n_positions=8)
    arguments = transformers.TrainingArguments(case, max_steps=1, report_to=[], **options)
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 16
    Cut(transformers.GPT2LMHeadModel(config), arguments, train_dataset=data).train()


for stage in (0, 2, 3):
    deepspeed_case(stage)
distributed_cases()
trainer_case("two ranks", use_cpu=True)

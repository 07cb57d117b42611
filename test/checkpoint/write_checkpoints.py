"""Has the installed libraries write checkpoints into the working folder: sound ones with their
answers, and others with one fault each."""

import argparse
import collections
import json
import os
import shutil
import zipfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
import transformers
from accelerate import Accelerator, disk_offload
from answers import answer
from safetensors.torch import save_file

torch.manual_seed(0)
NAN, INF = float("nan"), float("inf")
Pair = collections.namedtuple("Pair", "first second")


class Hostile:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def trained(dtype=torch.float32, gradient=1.0):
    """Most rows of its embedding never get a gradient."""
    model = torch.nn.Sequential(
        torch.nn.Embedding(50, 16), torch.nn.LayerNorm(16), torch.nn.Linear(16, 16)
    ).to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)
    (model(torch.arange(5)).float().square().mean() * gradient).backward()
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 1}


def save(name, state, **options):
    torch.save(state, name, **options)
    answer(name, state)


def formats():
    base = torch.randn(6, 5, 4)
    state = {
        "permuted": base.permute(2, 0, 1),
        "gapped": base[1::2, :, 1:3],
        "negated": torch.randn(4, dtype=torch.complex64).conj().imag,
        "nested": [Pair(base.bfloat16(), (base.half(), {3: base.double()}))],
        "parameter": torch.nn.Parameter(base.clone()),
        "integers": torch.arange(-9, 9, dtype=torch.int32),
        "repeated": torch.sparse_coo_tensor([[0, 0, 2], [1, 1, 0]], [1.0, 2.0, 4.0], (3, 2)),
        "columns": torch.randn(4, 3).relu().to_sparse_csc(),
        "hostile": Hostile(),
    }
    save("legacy.bin", state, _use_new_zipfile_serialization=False)
    state["fp8"] = base.to(torch.float8_e4m3fn)[2:].transpose(0, 1)
    for protocol in (2, 5):
        save(f"protocol{protocol}.pt", state, pickle_protocol=protocol)
    with (
        zipfile.ZipFile("protocol2.pt") as stored,
        zipfile.ZipFile("deflated.pt", "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in stored.namelist():
            packed.writestr(name, stored.read(name))
    answer("deflated.pt", state)
    save("bare.pt", base)
    script = torch.jit.script(torch.nn.Sequential(torch.nn.Linear(3, 2)))
    script.save("script.pt")
    answer("script.pt", script.state_dict())
    dcp.save(trained(), checkpoint_id="distributed", no_dist=True)
    answer("distributed", dcp_loaded())

    # Each spans several slabs and pieces, and the copy holds the same values in plain order.
    large = {
        "transposed": torch.randn(2100, 4100).bfloat16().t(),
        "permuted": torch.randn(3, 1500, 1500).permute(0, 2, 1),
    }
    large["transposed"][77, 5] = NAN
    save("large.pt", large)
    save_file({name: tensor.contiguous() for name, tensor in large.items()}, "large.safetensors")


def dcp_loaded():
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save("distributed", "converted.pt")
    return torch.load("converted.pt")


def libraries():
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=64, n_positions=8)
    model = transformers.GPT2LMHeadModel(config)
    arguments = transformers.TrainingArguments(
        "trainer", max_steps=2, save_steps=1, use_cpu=True, report_to=[]
    )
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 4
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    weights = {name: it for name, it in model.state_dict().items() if name != "lm_head.weight"}
    answer("trainer/checkpoint-2", {**weights, "optimizer": trainer.optimizer.state_dict()})
    model.save_pretrained("sharded", max_shard_size="5KB")
    answer("sharded", weights)

    accelerator = Accelerator(cpu=True)
    linear = torch.nn.Linear(4, 4)
    linear, _ = accelerator.prepare(linear, torch.optim.SGD(linear.parameters()))
    accelerator.save_state("accelerate")
    answer("accelerate", linear.state_dict())

    model.bfloat16().save_pretrained("bf16_model")
    answer("offload", model.state_dict())
    disk_offload(model, "offload", execution_device="cpu")
    torch.save(model.state_dict(), "meta.pt")

    def spoil(name, change):
        shutil.copytree("offload", name)
        index = json.loads(Path(name, "index.json").read_text())
        change(index, Path(name, "lm_head.weight.dat"))
        Path(name, "index.json").write_text(json.dumps(index))

    spoil("offload_fp16", lambda index, _: index["lm_head.weight"].update(dtype="float16"))
    spoil("offload_short", lambda _, dat: dat.write_bytes(dat.read_bytes()[:-2]))
    spoil("offload_long", lambda _, dat: dat.write_bytes(dat.read_bytes() * 2))
    spoil("offload_missing", lambda _, dat: dat.unlink())
    spoil("offload_unlisted", lambda index, _: index.pop("lm_head.weight"))
    spoil(
        "offload_stale",
        lambda _, d: d.with_name("transformer.wpe.weight.dat").write_bytes(bytes(256)),
    )


def audits():
    def spoiled(name, change, **options):
        state = trained(**options)
        change(state)
        torch.save(state, f"{name}.pt")

    def moments(state):
        return state["optimizer"]["state"][3]

    scaler = torch.amp.GradScaler("cpu").state_dict()
    harmless = {
        "attention.mask": torch.full((8, 8), -INF).triu(1),
        "attention.bias": torch.full((1, 1, 8, 8), -INF).triu(1),
        "observer.min_val": torch.tensor(INF),
        "norm.weight": torch.ones(64),
        "norm.bias": torch.zeros(64),
        "positions": torch.arange(200.0),
    }
    spoiled("healthy", lambda s: (s["model"].update(harmless), s.update(best=torch.tensor(INF))))
    spoiled("history", lambda s: s.update(val_losses=torch.tensor([INF, 2, 1])))
    spoiled("data_scaler", lambda s: s.update(scaler={"mean": 0.1, "scale": 0.3}))
    spoiled("healthy_bf16", lambda s: None, dtype=torch.bfloat16)
    save_file({"opt_proj.weight": torch.randn(8, 8).half()}, "exported_fp16.safetensors")
    spoiled("nan_weight", lambda s: s["model"]["2.weight"][0].fill_(NAN))
    spoiled("minus_inf_weight", lambda s: s["model"]["2.weight"][0].fill_(-INF))
    spoiled("inf_buffer", lambda s: s["model"].update({"bn.running_var": torch.tensor([INF, 1])}))
    spoiled("inf_moment", lambda s: moments(s)["exp_avg_sq"].fill_(INF))
    spoiled("flushed", lambda s: s.update(scaler=scaler), dtype=torch.float16, gradient=1e-3)

    def forget(state):
        state["optimizer"]["param_groups"][0]["betas"] = (0.9, 0.0)
        moments(state)["exp_avg_sq"].zero_()  # as after a step whose gradient was zero

    spoiled("beta2_zero", forget)
    amp = argparse.Namespace(fp16=True)
    spoiled("no_scaler", lambda s: s.update(args=amp))
    spoiled("with_scaler", lambda s: s.update(args=amp, scaler=scaler))
    spoiled("zero_loss_scale", lambda s: s.update(scaler={**scaler, "scale": 0.0}))
    spoiled("upcast", lambda s: [it.copy_(it.bfloat16()) for it in s["model"].values()])

    weight = (torch.randn(192, 256) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = torch.tensor([[1.0, 2.0], [3.0, 0.0]])
    save_file({"a.weight": weight}, "no_scale.safetensors")
    save_file({"a.weight": weight, "a.weight_scale_inv": scales}, "zero_scale.safetensors")
    weight.view(torch.uint8)[128:, 128:] = 0
    save_file({"a.weight": weight, "a.weight_scale_inv": scales}, "zero_block.safetensors")
    real = weight.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:192]
    save_file({"a.weight": real}, "dequantized.safetensors")
    columns = torch.rand(128)
    tall = weight.t()[:, :128].contiguous()
    save_file({"a.weight": tall, "a.weight_scale": columns}, "by_column.safetensors")
    save_file({"a.weight": tall.float() * columns}, "by_column_real.safetensors")

    Path("series").mkdir()
    for step in (0, 9, 10, 11):
        values = torch.full((4,), NAN if step == 11 else 1.0, dtype=torch.float16)
        save_file({"weight": values}, f"series/step-{step}.safetensors")
    Path("series/step-12.safetensors").touch()


def diffs():
    a = {"w.weight": torch.randn(64, 64), "frozen.weight": torch.randn(8), "n": torch.tensor(3)}
    a["causal"] = torch.full((4, 4), -INF).triu(1)
    torch.save(a, "a.pt")
    rounded = {name: it.bfloat16() if it.is_floating_point() else it for name, it in a.items()}
    save_file({f"module.{name}": it for name, it in rounded.items()}, "rounded.safetensors")
    torch.save({name: it.to(a[name].dtype) for name, it in rounded.items()}, "in_place.pt")
    chopped = (a["w.weight"].view(torch.int32) & -65536).view(torch.float32).bfloat16()
    torch.save({**rounded, "w.weight": chopped}, "chopped.pt")
    moved = a["w.weight"].clone()
    moved.view(torch.int32)[0, :4] += 3
    b = {"w.weight": moved, "frozen.weight": a["frozen.weight"], "new": torch.ones(1)}
    torch.save({**b, "causal": a["causal"]}, "b.pt")


formats()
libraries()
audits()
diffs()

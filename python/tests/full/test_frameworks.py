"""Lightning, DeepSpeed, and a real pretrained model under Trainer."""

import textwrap

import pytest

from renamed import probe_without, under
from stacks import MODEL, check_stack


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_lightning(train, dtype):
    loop = f"""
        import lightning
        from lightning.pytorch.plugins import MixedPrecision

        class Task(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = model

            def training_step(self, batch):
                return self.net(**batch)["loss"]

            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())

        if {dtype == "float16"}:
            precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
        else:
            precision = MixedPrecision("bf16-mixed", "cpu")
        lightning.Trainer(
            accelerator="cpu", max_epochs=1, accumulate_grad_batches=2, gradient_clip_val=1.0,
            plugins=[precision], logger=False, enable_progress_bar=False,
        ).fit(Task(), batches)
    """
    (model,) = check_stack(train, loop, dtype).events("model")
    assert "net.head" in [layer["module"] for layer in model["layers"]]


DEEPSPEED = """
    import os, sys
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK="0", RANK="0", WORLD_SIZE="1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    import deepspeed
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile C++
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    store = torch.distributed.FileStore("store", 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    groups = [dict(params=list(part.parameters())) for part in (model.stem, model.head)]
    config = dict(
        train_micro_batch_size_per_gpu=4, gradient_accumulation_steps=2, gradient_clipping=1.0,
        zero_optimization=dict(stage={stage}), **{precision},
    )
    opt = torch.optim.AdamW(groups)
    engine, *_ = deepspeed.initialize(model=model, optimizer=opt, config=config)
    for batch in batches:
        engine.backward(engine(**batch)["loss"])
        engine.step()
    print("skipped", engine.skipped_steps)
"""


@pytest.mark.parametrize(
    ("stage", "dtype"), [(0, "float32"), (0, "float16"), (1, "bfloat16"), (2, "float16")]
)
def test_deepspeed(train, stage, dtype):
    precision = {
        "float32": {},
        "bfloat16": {"bf16": {"enabled": True}},
        "float16": {"fp16": {"enabled": True, "initial_scale_power": 22, "hysteresis": 1}},
    }[dtype]
    run = check_stack(train, DEEPSPEED.format(stage=stage, precision=precision), dtype)
    steps = run.events("step")
    skipped = sum(event.get("skipped", False) for event in steps)
    assert f"skipped {skipped}" in run.stdout
    assert steps[0].get("lossScale") == (2**22 if dtype == "float16" else None)
    # Without ZeRO, DeepSpeed 0.20.3 divides the gradients by a scale that it never applied.
    never_scaled = (stage, dtype) == (0, "float16")
    assert bool(skipped) == (dtype == "float16" and not never_scaled)
    norm = steps[-1]["gradNorm" if dtype == "float32" else "unclippedGradNorm"]
    assert 0.3 < norm * (2**22 if never_scaled else 1) < 3


def test_zero_with_torchs_autocast_and_scaler(train):
    precision = {"torch_autocast": {"enabled": True, "dtype": "float16"}}
    # DeepSpeed 0.20.3 skips a step without telling this scaler, which so never backs off.
    loop = DEEPSPEED.format(stage=1, precision=precision).replace(
        "        engine.step()",
        """        engine.step()
        if engine.skipped_steps: engine.optimizer.torch_autocast_gradscaler.update(256.0)""",
    )
    loop = loop.replace(
        "    for batch in",
        "    engine.optimizer.torch_autocast_gradscaler._init_scale = 2.0**20\n    for batch in",
    )
    steps = check_stack(train, loop, "float16").events("step")
    assert (steps[0]["lossScale"], steps[0]["skipped"]) == (2**20, True)
    assert 0.3 < steps[-1]["unclippedGradNorm"] < 3


@pytest.mark.parametrize("name", ["_take_model_step", "_global_grad_norm"])
def test_deepspeed_without_a_private_name(start, train, tmp_path, name):
    precision = {"fp16": {"enabled": True, "initial_scale_power": 22, "hysteresis": 1}}
    loop = textwrap.dedent(DEEPSPEED.format(stage=2, precision=precision))
    weights = "print([p.sum().item() for p in model.parameters()])"
    plain = train(f"BROKEN, BAD_STEP = False, 0\n{MODEL}{loop}{weights}", None)
    run = train(under(probe_without(name, tmp_path), plain.script), None)
    assert run.stdout.splitlines()[-2:] == plain.stdout.splitlines()[-2:]
    assert name in run.events("gap")[0]["message"]
    assert run.findings == []
    assert not any("unclippedGradNorm" in step for step in run.events("step"))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_fine_tuning_distilgpt2_gives_no_warning(start, dtype):
    script = f"""
        from pydoc_data.topics import topics
        from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

        name = "distilbert/distilgpt2"
        model = AutoModelForCausalLM.from_pretrained(name)
        ids = AutoTokenizer.from_pretrained(name)(" ".join(topics["assignment"].split())).input_ids
        rows = [dict(input_ids=ids[i:i + 12], labels=ids[i:i + 12]) for i in range(0, 240, 12)]

        class Mixed(Trainer):
            def compute_loss(self, *args, **kwargs):
                with torch.autocast("cpu", dtype=torch.{dtype}):
                    return super().compute_loss(*args, **kwargs)

        arguments = TrainingArguments(
            "out", per_device_train_batch_size=1, max_steps=14, use_cpu=True, save_strategy="no",
            max_grad_norm=0 if {dtype == "float16"} else 1,
        )
        trainer = Mixed(model, arguments, train_dataset=rows)
        if {dtype == "float16"}:  # on a CPU, fp16=True would run float32 with no scaler
            trainer.accelerator.scaler = torch.amp.GradScaler("cpu")
        trainer.train()
    """
    run = start(script)
    run.process.join(1200)  # float16 is very slow on most processors
    assert run.finish().exit_code == 0, run.stderr
    assert [found for found in run.findings if found["severity"] != "info"] == []
    assert run.events("gap") == []
    steps = run.events("step")
    assert len(steps) == 14
    assert ("lossScale" in steps[0]) == (dtype == "float16")
    assert not steps[-1].get("skipped")
    layers = {layer["module"]: layer for layer in run.events("layers")[0]["layers"]}
    assert layers["transformer.h.0.mlp.c_fc"]["compute"] == dtype

"""Several ranks under the real frameworks, and the less usual ways to set a job up."""

import socket

import pytest

from ranks import findings_of, ranks_of, records_of, workers
from stacks import BAD_STEP, MODEL

ADAM = "opt = torch.optim.AdamW(model.parameters())"
FAILS = "gain=lambda step: float((rank, step) != (1, 3))"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def origins(run):
    own = (found for found in findings_of(run) if "fromRank" not in found)
    return [(found["kind"], found["rank"], found["step"]) for found in own]


def test_lightning_launches_its_ranks_under_the_probe(train):
    loop = """
import os, lightning as L
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
class Task(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = model
    def training_step(self, batch):
        return self.model(**batch)["loss"]
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
sampler = torch.utils.data.DistributedSampler(rows, 2, int(os.environ.get("LOCAL_RANK", 0)), False)
L.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_steps=6, logger=False,
    enable_checkpointing=False, enable_progress_bar=False,
).fit(Task(), torch.utils.data.DataLoader(rows, batch_size=4, sampler=sampler))
"""
    run = train(f"BROKEN, BAD_STEP = True, {BAD_STEP}\n{MODEL}{loop}")
    records = records_of(run.run_dir)
    assert sorted(record.events("layout")[0]["rank"] for record in records) == [0, 1]
    assert origins(run) == [("invalid-operation", 1, BAD_STEP)]


def test_a_resume_of_trainer_on_two_ranks_is_verified(train):
    body = """
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
        os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
        # On several CPU ranks, Trainer loads to "cpu:0", which torch does not know.
        torch.serialization.register_package(0, lambda _: None, lambda storage, _: storage)
        from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
        rows = [dict(input_ids=ids, labels=ids) for ids in torch.arange(256).reshape(64, 4) % 16]
        def trainer(steps):
            config = LlamaConfig(
                vocab_size=16, hidden_size=16, intermediate_size=16, num_hidden_layers=1,
                num_attention_heads=2, tie_word_embeddings=True,
            )
            arguments = TrainingArguments(
                "out", per_device_train_batch_size=2, gradient_accumulation_steps=2, use_cpu=True,
                max_steps=steps, save_steps=3, disable_tqdm=True, ddp_backend="gloo",
            )
            return Trainer(LlamaForCausalLM(config), arguments, train_dataset=rows)
        trainer(3).train()
        dist.barrier()
        import gc; gc.collect()
        trainer(5).train(resume_from_checkpoint=True)
    """
    run = train(workers(body))
    assert findings_of(run) == []
    for rank in ranks_of(run):
        assert rank.recoveries == [("saved", "same"), ("replicas", "same")]


@pytest.mark.parametrize(
    "wrap",
    [
        "model = DDP(model, gradient_as_bucket_view=True)",
        "model = DDP(model, static_graph=True)",
        "model = DDP(model, find_unused_parameters=True)",
        "model = DDP(torch.compile(model, backend='aot_eager'))",
        "import torch.distributed._composable as it; it.checkpoint(model.second); shard(model)",
        "import torch.distributed.algorithms._checkpoint.checkpoint_wrapper as it; "
        "model.second = it.checkpoint_wrapper(model.second); shard(model, "
        "reshard_after_forward=False)",
    ],
)
def test_the_origin_is_found_however_the_model_is_wrapped(train, wrap):
    run = train(workers(f"{wrap}; {ADAM}; fit(model, opt, range(6), {FAILS})"))
    assert origins(run) == [("invalid-operation", 1, 3)]


def test_local_steps_under_a_compiled_wrapper_are_no_drift(train):
    body = f"""
        inner = DDP(model); model = torch.compile(inner, backend="aot_eager"); {ADAM}
        fit(model, opt, range(3))
        for _ in range(2):
            with inner.no_sync(): fit(model, opt, range(20))
            for p in model.parameters(): dist.all_reduce(p.data); p.data /= 2
    """
    run = train(workers(body))
    assert findings_of(run) == []
    assert ranks_of(run)[1].events("verification")[0]["outcome"] == "same"


def test_a_singular_gradient_in_a_sharded_model_is_found_on_its_rank(train):
    body = f"""
        class Root(nn.Linear):
            def forward(self, x, gain):
                return (super().forward(x).square() * gain).sqrt()  # singular
        model.second = Root(8, 8)
        shard(model); {ADAM}; fit(model, opt, range(6), {FAILS})
    """
    run = train(workers(body))
    assert origins(run) == [("singular-gradient", 1, 3)]


@pytest.mark.parametrize("watchers", [(0, 1), (0,)])
def test_workers_that_call_watch_share_a_folder(train, watchers):
    body = f"""
        model = DDP(model); {ADAM}
        if rank in {watchers}: import ulpscope; ulpscope.watch(model, opt)
        fit(model, opt, range(6), gain=lambda step: float((rank, step) != (0, 3)))
    """
    run = train(workers(body), None)
    (folder,) = (run.folder / ".ulpscope" / "runs").iterdir()
    found = [(f["rank"], f.get("fromRank")) for r in records_of(folder) for f in r.findings]
    assert found == [(0, None), (1, 0)][: len(watchers)]


def test_ranks_meet_in_rank_0s_store_when_the_folder_cannot_be_written(start):
    script = workers(f"model = DDP(model); {ADAM}; fit(model, opt, range(6), {FAILS})").replace(
        "'file://' + os.path.abspath('store')", f"'tcp://127.0.0.1:{free_port()}'"
    )
    run = start(script, ["--dir", "train.py/run"]).finish()
    assert run.exit_code == 0
    assert "No optimizer step" not in run.stderr
    assert run.stderr.count("error at step") == 1
    assert "error at step 3, rank 1" in run.stderr
    assert "frame #" not in run.stderr  # as torch logs a lost store


def test_ranks_that_the_script_launches_as_new_pythons_are_watched(train):
    run = train("""
        import os, subprocess, sys
        if "LOCAL_RANK" not in os.environ:
            subprocess.run([sys.executable, "-c", "print('a helper')"], check=True)
            env = dict(os.environ, LOCAL_RANK="1", RANK="1", WORLD_SIZE="2")
            subprocess.run([sys.executable, __file__], env=env, check=True)
        model = nn.Linear(2, 2)
        model(torch.ones(2)).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    """)
    records = records_of(run.run_dir)
    assert [(r.start["rank"], len(r.events("step"))) for r in records] == [(0, 1), (1, 1)]


def test_eight_ranks_agree_on_where_a_nan_began(train):
    body = f"""
        model = DDP(model); {ADAM}
        fit(model, opt, range(6), gain=lambda step: float((rank, step) != (6, 3)))
    """
    run = train(workers(body, 8))
    findings = sorted(findings_of(run), key=lambda it: it["rank"])
    assert [it.get("fromRank") for it in findings] == [6, 6, 6, 6, 6, 6, None, 6]
    assert (findings[6]["step"], findings[6]["line"]) == (3, run.line_of("# origin"))

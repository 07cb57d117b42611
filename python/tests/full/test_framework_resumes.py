"""Lightning's and DeepSpeed's own checkpoints, in a job that is killed and started again."""

import shutil

import pytest

from attempts import Job, gist

# With plain SGD and accumulation, only the framework's counter can tell the step.
LIGHTNING = """
    import os, signal, lightning
    attempt = int(os.environ["ATTEMPT"])

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(4, 1)

        def training_step(self, batch):
            if (attempt, self.global_step) == (0, 13):
                os.kill(os.getpid(), signal.SIGKILL)
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    saver = lightning.pytorch.callbacks.ModelCheckpoint("../out", "kept", every_n_train_steps=5)
    batches = torch.utils.data.DataLoader(torch.randn(10, 4))
    lightning.Trainer(
        accelerator="cpu", max_steps=14, accumulate_grad_batches=2, callbacks=[saver],
        logger=False, enable_progress_bar=False,
    ).fit(Task(), batches, ckpt_path="../out/kept.ckpt" if attempt else None)
"""

DEEPSPEED = """
    import os, signal, sys
    attempt = int(os.environ["ATTEMPT"])
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK="0", GLOO_SOCKET_IFNAME="lo")
    import deepspeed
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None  # it would compile C++
    store = torch.distributed.FileStore("store", 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    model = nn.Linear(4, 1)
    config = dict(
        train_micro_batch_size_per_gpu=8, gradient_accumulation_steps=2,
        zero_optimization=dict(stage={stage}), zero_allow_untested_optimizer=True,
    )
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=opt, config=config)
    if attempt:
        engine.load_checkpoint("../out")
    while engine.global_steps < 14:
        if (attempt, engine.global_steps) == (0, 13):
            os.kill(os.getpid(), signal.SIGKILL)
        for _ in range(2):
            engine.backward(engine(torch.randn(8, 4)).square().mean())
            engine.step()
        if engine.global_steps % 5 == 0:
            engine.save_checkpoint("../out", tag="kept")
"""

SCRIPTS = {
    "Lightning": LIGHTNING,
    "DeepSpeed": DEEPSPEED.format(stage=0),
    "ZeRO 2": DEEPSPEED.format(stage=2),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_steps_go_on_from_the_checkpoint(tmp_path, name):
    job = Job(tmp_path)
    job.run(SCRIPTS[name])
    shutil.copytree(job.run_dir, tmp_path / "unseen", ignore=shutil.ignore_patterns("saves.*"))
    for run_dir in (job.run_dir, tmp_path / "unseen"):
        job.run_dir = run_dir
        assert job.run() == [0], job.stderr
        assert [event["step"] for event in job.events("step")] == [10, 11, 12, 13]
        assert gist(job.incident()) == ("killed", 0, 13, 3, True)
        assert job.report()["findings"] == []

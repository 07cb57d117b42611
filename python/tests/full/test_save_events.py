"""Saves whose path torch.save never sees."""


def test_lightning_and_distributed_saves_are_reported(train):
    run = train("""
        import lightning
        import torch.distributed.checkpoint as dcp

        class Task(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = nn.Linear(2, 2)

            def training_step(self, batch):
                return self.net(batch).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        task = Task()
        saver = lightning.pytorch.callbacks.ModelCheckpoint("saves", "auto")
        trainer = lightning.Trainer(
            accelerator="cpu", max_epochs=1, callbacks=[saver], logger=False,
            enable_progress_bar=False,
        )
        trainer.fit(task, torch.utils.data.DataLoader(torch.ones(3, 2)))
        trainer.save_checkpoint("by_hand.ckpt")
        dcp.save(task.state_dict(), checkpoint_id="now", no_dist=True)
        dcp.async_save(task.state_dict(), checkpoint_id="later", no_dist=True).result()
    """)
    assert run.events("gap") == []
    assert [(e["action"], e["path"], e["step"]) for e in run.events("checkpoint")] == [
        ("save", str(run.folder / name), 3)
        for name in ("saves/auto.ckpt", "by_hand.ckpt", "now", "later")
    ]

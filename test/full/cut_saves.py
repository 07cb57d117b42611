"""Cuts short the saves of the Trainer, PEFT, Accelerate, Lightning and diffusers."""

import shutil
from pathlib import Path

import diffusers
import lightning
import peft
import torch
import transformers
from accelerate import Accelerator
from cuts import cutting, judge, same
from lightning.pytorch.strategies import ModelParallelStrategy
from safetensors.torch import load_file, save_file
from torch.distributed.fsdp import fully_shard

TOKENS = torch.randint(64, (16, 8), generator=torch.Generator().manual_seed(0))


def gpt2():
    """Its dropout makes the random state matter."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=64, n_positions=8)
    return transformers.GPT2LMHeadModel(config)


def lora():
    return peft.get_peft_model(gpt2(), peft.LoraConfig(r=2, fan_in_fan_out=True))


def trainer_case(case, build, **options):
    def train(kind, resume=None, **more):
        arguments = transformers.TrainingArguments(
            case, max_steps=4, use_cpu=True, report_to=[], disable_tqdm=True, **options, **more
        )
        trainer = kind(build(), arguments, train_dataset=data)
        trainer.train(resume)
        return list(trainer.model.parameters())

    class Cut(transformers.Trainer):
        def _save_checkpoint(self, *args):
            if self.state.global_step == 2:
                with cutting(case, f"{case}/checkpoint-2"):
                    super()._save_checkpoint(*args)

    data = [{"input_ids": it, "labels": it} for it in TOKENS]
    final = train(Cut, save_steps=2)
    judge(case, lambda path: same(final, train(transformers.Trainer, path, save_strategy="no")))


def adapter_case():
    model = lora()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_()
    with cutting("peft", "adapter"):
        model.save_pretrained("adapter")

    def loads(path):
        return same(model.parameters(), peft.PeftModel.from_pretrained(gpt2(), path).parameters())

    judge("peft", loads)


def shards_case():
    model = gpt2()
    with cutting("shards", "sharded"):
        model.save_pretrained("sharded", max_shard_size="8KB")

    def loads(path):
        loaded = transformers.GPT2LMHeadModel.from_pretrained(path, config=model.config)
        return same(model.parameters(), loaded.parameters())

    judge("shards", loads)


def accelerate_case(case, folder, *, counts=False):
    """With `counts`, it registers an object, which only the save before can vouch for."""

    def start():
        torch.manual_seed(0)
        accelerator = Accelerator(cpu=True)
        model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout())
        optimizer = torch.optim.Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        if counts:
            accelerator.register_for_checkpointing(torch.nn.BatchNorm1d(1))

        def train():
            for _ in range(2):
                accelerator.backward(model(torch.randn(4, 8)).square().mean())
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            return list(model.parameters())

        return accelerator, train

    def resumes(path):
        accelerator, train = start()
        accelerator.load_state(path)
        return same(final, train())

    accelerator, train = start()
    accelerator.save_state("step_0")
    train()
    with cutting(case, folder):
        accelerator.save_state(folder)
    final = train()
    judge(case, resumes)
    for cut in Path("cuts", case).iterdir() if counts else ():
        shutil.copytree("step_0", cut / "step_0")


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(8, 8)

    def configure_model(self):
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            fully_shard(self.layer, mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def lightning_case(case, strategy, **options):
    def fit(steps, path=None):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(
            accelerator="cpu", devices=1, strategy=strategy(), max_steps=steps, **quiet
        )
        trainer.fit(Regression(), torch.utils.data.DataLoader(torch.ones(1, 8)), ckpt_path=path)
        return trainer

    final = list(fit(4).model.parameters())
    trainer = fit(2)
    with cutting(case, case):
        trainer.save_checkpoint(f"{case}/last.ckpt", **options)
    judge(case, lambda path: same(final, fit(4, f"{path}/last.ckpt").model.parameters()))


def diffusers_case():
    torch.manual_seed(0)
    sizes = {"block_out_channels": (8,), "norm_num_groups": 2, "layers_per_block": 1}
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    pipeline = diffusers.LDMPipeline(
        diffusers.VQModel(**sizes),
        diffusers.UNet2DModel(**sizes, **blocks),
        diffusers.DDIMScheduler(),
    )
    with cutting("diffusers", "pipeline"):
        pipeline.save_pretrained("pipeline")

    def loads(path):
        loaded = diffusers.DiffusionPipeline.from_pretrained(path)
        return same(pipeline.unet.parameters(), loaded.unet.parameters())

    judge("diffusers", loads)

    shutil.copytree("pipeline", "variants")
    pipeline.to(torch.float16).save_pretrained("variants", variant="fp16", max_shard_size="20KB")
    shutil.copytree("variants", "spoiled_variant")
    shard = sorted(Path("spoiled_variant/unet").glob("*fp16*.safetensors"))[-1]
    save_file({name: it / 0 for name, it in load_file(shard).items()}, shard.with_suffix(".new"))
    shard.with_suffix(".new").replace(shard)


trainer_case("trainer", gpt2)
trainer_case("trainer with peft", lora)
trainer_case("save_only_model", gpt2, save_only_model=True)
adapter_case()
shards_case()
accelerate_case("accelerate", "state")
accelerate_case("accelerate with an object", "step_2", counts=True)
diffusers_case()
lightning_case("lightning", lambda: "auto")
lightning_case("save_weights_only", lambda: "auto", weights_only=True)
lightning_case("lightning sharded", ModelParallelStrategy)

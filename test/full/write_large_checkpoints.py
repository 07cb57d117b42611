"""A Lightning checkpoint, a sparse torch.save past 4 GiB, and answers for two Hub models."""

import zipfile
from pathlib import Path

import lightning
import torch
from answers import answer
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file


class Model(lightning.LightningModule):
    def __init__(self, width=4):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(width, width)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


trainer = lightning.Trainer(max_steps=3, accelerator="cpu", logger=False, precision="bf16-mixed")
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=2))
trainer.save_checkpoint("lightning.ckpt")
answer("lightning.ckpt", torch.load("lightning.ckpt", weights_only=False))

# torch leaves holes for the values, and the last of each tensor is then written in place.
with torch.serialization.skip_data():
    big = torch.empty(2**31 + 8, dtype=torch.bfloat16)
    torch.save({"big": big, "after": torch.empty(4, dtype=torch.bfloat16)}, "sparse.pt")
with zipfile.ZipFile("sparse.pt") as archive, Path("sparse.pt").open("r+b") as file:
    for key, code in (("0", b"\xc0\x7f"), ("1", b"\x40\x40")):
        entry = archive.getinfo(f"sparse/data/{key}")
        file.seek(entry.header_offset + 26)
        lengths = sum(int.from_bytes(file.read(2), "little") for _ in range(2))
        file.seek(lengths + entry.file_size - 2, 1)
        file.write(code)

for repo in ("openai-community/gpt2", "google-t5/t5-small"):
    link = Path(repo.split("/")[1])
    link.symlink_to(hf_hub_download(repo, "model.safetensors"))
    answer(link, load_file(link))

"""Writes what training scripts save by hand. All in `sound/` can be resumed from. Each other
folder is named after the one finding that its checkpoints must get."""

import argparse
import copy
import os
import shutil
import time
from pathlib import Path

import torch
from huggingface_hub import save_torch_state_dict
from torch import nn, optim

torch.manual_seed(0)


def network(width=32):
    return nn.Sequential(nn.Linear(16, width), nn.BatchNorm1d(width), nn.Linear(width, 16))


def trained(kind=optim.AdamW, width=32, dtype=torch.float32, **settings):
    model = network(width).to(dtype)
    optimizer = kind(model.parameters(), lr=0.01, **settings)
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(8, 16, dtype=dtype)).square().mean().backward()
        optimizer.step()
    return model, optimizer


def state_of(model, optimizer):
    return copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})


def place(folder, name):
    Path(folder).mkdir(exist_ok=True)
    return Path(folder, name)


def save(folder, name, state):
    path = place(folder, f"{name}.pt")
    torch.save(state, path)
    return path


def signs():
    for kind, key, dtype in [
        (optim.Adam, "exp_avg_sq", torch.float32),
        (optim.AdamW, "exp_avg_sq", torch.bfloat16),
        (optim.NAdam, "exp_avg_sq", torch.float64),
        (optim.RMSprop, "square_avg", torch.float32),
        (optim.Adadelta, "acc_delta", torch.float32),
        (optim.Adagrad, "sum", torch.float32),
        (optim.Adafactor, "row_var", torch.float32),
    ]:
        state = state_of(*trained(kind, width=33, dtype=dtype))
        save("sound", kind.__name__, state)
        state["optimizer"]["state"][0][key].view(-1)[-1] = -1e-9
        save("negative-variance", kind.__name__, state)
    state = state_of(*trained(torch.optim.Adam, width=33))
    del state["optimizer"]["state"][1]["exp_avg_sq"]
    save("missing-part", "moment", state)
    for folder, value in {"sound": -1e-9, "negative-variance": -0.5}.items():
        model = network(33).bfloat16()
        model[1].running_var[-1] = value
        save(folder, "norm", model.state_dict())
    for folder, name in {"sound": "2.bias", "huge-weights": "2.weight"}.items():
        state = network().state_dict()
        state[name][0] = -1e30
        save(folder, name, state)


def parts():
    model, optimizer = trained()
    critic, critics = trained(width=48)
    weights, state = model.state_dict(), state_of(model, optimizer)
    gan = {"G": weights, "D": critic.state_dict()}
    optimizers = {"optG": optimizer.state_dict(), "optD": critics.state_dict()}
    save("sound", "gan", gan | optimizers)
    save("sound", "objects", {"model": model, "optimizer": optimizer})
    save("sound", "only the average", state | {"model": None, "ema": weights})
    settings = {"cfg": {"model": {}}, "args": argparse.Namespace(encoder={}), "model_args": {}}
    save("sound", "settings", state | settings | {"criterion": nn.MSELoss().state_dict()})
    halves = dict(zip(("q.weight", "k.weight"), weights["0.weight"].chunk(2), strict=True))
    rest = {name: value for name, value in weights.items() if name != "0.weight"}
    save("sound", "split by a hook", state | {"model": rest | halves})

    save("missing-part", "empty", gan | {"D": {}})
    save("missing-part", "nested", {"nets": gan | {"text_encoder": nn.Module().state_dict()}})
    save("missing-part", "none", gan | optimizers | {"D": None})
    save("missing-part", "generator twice", gan | optimizers | {"D": weights})
    save("missing-part", "a layer", state | {"model": rest})
    save("missing-part", "other optimizer", state | {"optimizer": critics.state_dict()})

    down, up = {"q.lora_A.weight": torch.randn(4, 16)}, torch.zeros(16, 4)
    save("sound", "new adapter", {"model": down | {"q.lora_B.weight": up}, "step": 1})
    save("sound", "adapter", {"model": down | {"q.lora_B.weight": up + 0.1}, "step": 500})
    save("missing-part", "untrained", {"model": down | {"q.lora_B.weight": up}, "step": 500})
    save("missing-part", "half an adapter", down)

    scheduler = optim.lr_scheduler.StepLR(optimizer, 1)
    save("uncalled-method", "alone", model.state_dict)
    for key, owner in {"model": model, "optimizer": optimizer, "scheduler": scheduler}.items():
        save("uncalled-method", f"its {key}", state | {key: owner.state_dict})


def averages():
    model, optimizer = trained()
    average = optim.swa_utils.AveragedModel(model)
    average.update_parameters(model)
    state = state_of(model, optimizer) | {"step": 500}
    weights = state["model"]
    save("sound", "averaged", state | {"swa": average.state_dict()})
    save("sound", "shadows", state | {"ema": {"shadow_params": list(model.parameters())}})
    from_zero = {name: value * 1e-4 for name, value in weights.items()}
    save("sound", "average from zero", state | {"ema": from_zero})
    save("sound", "new teacher", {"model": weights, "ema": network().state_dict(), "step": 0})
    critic = {"model": network(48).state_dict(), "generator": weights}
    save("sound", "average of another", critic | {"generator_ema": weights})

    def beside(folder, name, junk):
        save(folder, f"{name} beside an average", {"model": junk, "ema": weights, "step": 500})

    def each(change):
        return {name: change(it) if it.dim() > 1 else it for name, it in weights.items()}

    beside("non-finite-weights", "NaN", each(lambda it: it * torch.nan))
    beside("non-finite-weights", "Inf", each(lambda it: it.abs() * -torch.inf))
    beside("missing-part", "text", "junk")
    beside("missing-part", "a stray tensor", {"junk": torch.ones(3)})
    beside("missing-part", "one layer", {"0.weight": weights["0.weight"]})
    beside("missing-part", "other shapes", network(8).state_dict())
    beside("unlike-average", "noise", each(lambda it: torch.randn_like(it) * 100))
    beside("unlike-average", "new weights", network().state_dict())
    replaced = {"model": network().state_dict(), "ema": weights}
    save("unlike-average", "new weights early in a run", replaced | {"step": 10})
    save("unlike-average", "new weights with no count", replaced)
    beside("unlike-average", "zeros", each(torch.zeros_like))
    beside("unlike-average", "a huge layer", weights | {"2.weight": weights["2.weight"] * 1e9})


def holes():
    weight = torch.randn(701, 501)
    pruned = {"0.weight": weight * (weight > 0), "1.weight": weight[:9].half().relu()}
    save("sound", "pruned", pruned)
    torch.serialization.set_crc32_options(False)
    save("sound", "no checksums", pruned)
    torch.serialization.set_crc32_options(True)
    with save("checksum-mismatch", "hole", {"0.weight": weight}).open("r+b") as file:
        file.seek(2**20)
        file.write(bytes(4096))


def shards():
    def sharded(folder, name, age=0):
        path = place(folder, name)
        path.mkdir(exist_ok=True)
        layers = {f"{i}.weight": torch.randn(16, 16) for i in range(3)}
        save_torch_state_dict(layers, path, max_shard_size=1024)
        for file in path.iterdir():
            aged(file, age)
        return path

    def aged(file, seconds):
        os.utime(file, (time.time() - seconds,) * 2)

    first = "model-00001-of-00003.safetensors"
    fresh = sharded("sound", "shards")
    aged(sharded("sound", "download") / "model.safetensors.index.json", 3600)
    for folder, age in {"sound": 5, "mixed-saves": 3600}.items():
        stopped = sharded(folder, "stopped", age)
        aged(stopped / "model.safetensors.index.json", age - 1)
        shutil.copy(fresh / first, stopped)
        single = sharded(folder, "shadowed") / "model.safetensors"
        aged(shutil.copy(fresh / first, single), age)


signs()
parts()
averages()
holes()
shards()

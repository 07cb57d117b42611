"""Writes checkpoints that only look sound, each beside a twin that is.

`hidden/PLACE.pt` has a NaN in that place, and `sound/PLACE.pt` has none."""

import argparse
import collections
import dataclasses
import functools
import io
import pickle
import shutil
import types
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from answers import answer
from safetensors.torch import save_file
from torch.distributed.checkpoint.filesystem import SerializationFormat

torch.manual_seed(0)
NAN = float("nan")


@dataclasses.dataclass
class TrainState:
    step: int
    model: dict


class Slotted:
    __slots__ = ("weight",)

    def __init__(self, weight):
        self.weight = weight


class TupleState(Slotted):
    def __getstate__(self):
        return 1, "version", self.weight


class Reduced(Slotted):
    def __reduce__(self):
        return Reduced, (self.weight,)


class Keyworded(Slotted):
    def __getnewargs_ex__(self):
        return (), {"weight": self.weight}

    def __getstate__(self):
        return None


class Config(dict):
    pass


def with_attribute(owner, value):
    owner.ema = value
    return owner


def stepped(value):
    """A model and its optimizer, with `value` in a moment."""
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.Adam(model.named_parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    optimizer.state[model.weight]["exp_avg"][0, 0] = value
    return model, optimizer


def quantized(value):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    model[0].bias.data[0] = value
    return torch.ao.quantization.quantize_dynamic(model)


def saved_bytes(value):
    stream = io.BytesIO()
    torch.save(value, stream)
    return stream


def transient(weight):
    model = torch.nn.Linear(4, 4)
    model.register_buffer("table", weight, persistent=False)
    return model


def chain(weight):
    return functools.reduce(lambda rest, _: types.SimpleNamespace(rest=rest), range(100), weight)


def hidden_places(value):
    weight = torch.randn(4, 4)
    weight[1, 2] = value
    array = weight.numpy()
    model, optimizer = stepped(value)
    fast = stepped(1.0)[1].state_dict()
    fast["param_groups"][0]["lr"] = value
    objects = np.empty(1, object)
    objects[0] = {"weight": weight}
    return {
        "optimizer object": {"optimizer": optimizer, "model": model},
        "scheduler object": {"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1)},
        "learning rate": {"optimizer": fast},
        "dataclass": TrainState(7, {"weight": weight}),
        "namespace": argparse.Namespace(weight=weight),
        "slots": Slotted(weight),
        "tuple state": TupleState(weight),
        "constructor": Reduced(weight),
        "keywords": Keyworded(weight),
        "chain of objects": chain(weight),
        "deque": collections.deque([weight]),
        "set": {weight},
        "key": {weight: 1},
        "partial": functools.partial(torch.add, weight),
        "attribute of a dict": with_attribute(Config(a=1), weight),
        "attribute of an empty dict": with_attribute(Config(), weight),
        "attribute of a module": with_attribute(torch.nn.Linear(4, 4), weight),
        "attribute of a tensor": with_attribute(torch.ones(2), weight),
        "attribute of a parameter": with_attribute(torch.nn.Parameter(torch.ones(2)), weight),
        "transient buffer": transient(weight),
        "storage": weight.storage(),
        "numpy": {"weight": array},
        "masked numpy": np.ma.masked_array(array),
        "numpy objects": objects,
        "list": {"weight": weight.tolist()},
        "quantized module": quantized(value),
        "quantized state": quantized(value).state_dict(),
        "quantizer's scale": torch._make_per_tensor_quantized_tensor(weight.char(), value, 0),
        "nested save": saved_bytes({"weight": weight}),
        "nested pickle": pickle.dumps({"weight": weight}),
    }


def named_like_records(values):
    return {
        "callback's average": {"callbacks": {"EMA": {"ema_weights": [values]}}},
        "loss's parameter": {"model": {"loss.temperature": values[0, 0]}},
        "schedule": {"lr_scheduler": {"base_lrs": values[0].tolist()}},
    }


def in_a_model(value):
    """A learned value that is named like a record, with no key such as "model" above it."""
    model = torch.nn.Linear(4, 4)
    model.loss = torch.nn.ParameterDict({"log_sigma": torch.nn.Parameter(torch.tensor(value))})
    state = model.state_dict()
    return {"module": model, "state dict": state, "plain dict": dict(state), "net": {"net": state}}


def hidden():
    for folder, value in {"hidden": NAN, "sound": 0.5}.items():
        Path(folder).mkdir()
        for place, state in hidden_places(value).items():
            torch.save({"head.weight": torch.randn(4, 4), "x": state}, f"{folder}/{place}.pt")
        for place, state in named_like_records(torch.full((2, 2), value)).items():
            torch.save({"head.weight": torch.randn(4, 4)} | state, f"{folder}/{place}.pt")
        torch.save(TrainState(7, {"weight": torch.full((2,), value)}), f"{folder}/root.pt")
        for place, state in in_a_model(value).items():
            torch.save(state, f"{folder}/{place}.pt")
        save_file(in_a_model(value)["plain dict"], f"{folder}/bare.safetensors")
        model = torch.nn.Linear(4, 4).eval()
        model.weight.data[0, 0] = value
        torch.jit.freeze(torch.jit.script(model)).save(f"{folder}/frozen script.pt")


def listed():
    base = np.random.default_rng(0).normal(size=(5, 4, 3))
    arrays = {
        "float32": base.astype("f4"),
        "fortran": np.asfortranarray(base.astype("f2")),
        "permuted": base.transpose(1, 2, 0),
        "big_endian": base.astype(">f4"),
        "integers": np.arange(-9, 9, dtype="i2"),
        "flags": base > 0,
        "scalar": np.array(2.5),
        "empty": np.zeros((0, 3)),
        "several_blocks": np.random.default_rng(1).normal(size=(700, 1000)).astype("f4"),
    }
    tensors = {k: torch.tensor(v.astype(v.dtype.newbyteorder("="))) for k, v in arrays.items()}
    others = {
        "step": np.int64(500),
        "classes": np.array(["cat"] * 500),
        "rng": np.random.get_state(),
    }
    for protocol in (2, 4, 5):
        torch.save(arrays | others, f"numpy{protocol}.pt", pickle_protocol=protocol)
        answer(f"numpy{protocol}.pt", tensors)
    Path("dumped.pkl").write_bytes(pickle.dumps({"weight": tensors["float32"]}))
    answer("dumped.pkl", {"weight": tensors["float32"]})

    model, optimizer = stepped(1.0)
    torch.save({"optimizer": optimizer, "model": model}, "objects.pt")
    state = {"optimizer": optimizer.state_dict(), "model": model.state_dict()}
    answer("objects.pt", state)
    writer = dcp.FileSystemWriter(
        "distributed", serialization_format=SerializationFormat.SAFETENSORS, thread_count=2
    )
    dcp.save(state | {"step": 1}, storage_writer=writer, no_dist=True)
    answer("distributed", state)
    shutil.copytree("distributed", "distributed_short")
    shard = Path("distributed_short/__0_0.distcp")
    shard.write_bytes(shard.read_bytes()[:-1])
    dcp.save({"model": model.state_dict()}, checkpoint_id="export.ckpt", no_dist=True)


def incomplete():
    weights = {"model": torch.nn.Linear(4, 4).state_dict()}
    optimizer = stepped(1.0)[1].state_dict()
    scaler = {"scale": np.float32(0), "growth_factor": 2.0, "backoff_factor": 0.5}
    torch.save(weights | {"scaler": scaler}, "numpy_scale.pt")
    limits = {"clip": float("inf"), "weight_range": [0.0, float("inf")]}
    torch.save(weights | {"loss": NAN, "args": limits}, "nan_loss.pt")
    torch.save(weights | {"blob": np.ones(1000).tobytes()}, "bytes.pt")
    torch.save(weights | {"table": np.zeros(2, "f4,f4")}, "records.pt")
    torch.save({"model": {}, "optimizer": optimizer}, "empty_model.pt")
    torch.save({"model": {}, "table": torch.ones(2, 2)}, "empty_model_and_more.pt")
    torch.save({"optimizer": optimizer, "val": torch.tensor(0.3)}, "no_model.pt")
    vectors = optimizer | {"state": {0: optimizer["state"][1]}}
    torch.save({"optimizer": vectors, "theta": torch.ones(4)}, "unnamed_model.pt")
    torch.save(weights | {"class_iou": np.array([0.5, NAN])}, "nan_score.pt")
    torch.save(optimizer, "adam.pt")
    torch.save(weights | {"optimizer": None}, "stripped.pt")
    for kind, step in (("Adam", 0), ("Adam", 500), ("SGD", 500)):
        fresh = getattr(torch.optim, kind)([torch.ones(1)]).state_dict()
        torch.save(weights | {"optimizer": fresh, "step": step}, f"fresh_{kind}_{step}.pt")
    for setting in ("lr", "max_grad_norm"):
        groups = {"param_groups": [optimizer["param_groups"][0] | {setting: float("inf")}]}
        torch.save(weights | {"optimizer": optimizer | groups}, f"infinite_{setting}.pt")
    torch.save(weights | {"ema": {"weight": [[1.0, float("inf")]]}}, "infinite_list.pt")
    save_file({}, "empty.safetensors", {"format": "pt"})
    save_file({"q.lora_A.weight": torch.empty(0)}, "ungathered.safetensors")
    save_file({"q.lora_A.weight": torch.randn(32)}, "flat.safetensors")
    save_file({"a.weight": torch.empty(0), "b.weight": torch.ones(4)}, "one_ungathered.safetensors")

    Path("series").mkdir()
    shutil.copy("objects.pt", "series/step-1.pt")
    shutil.copy("bytes.pt", "series/step-2.pt")


def zeros():
    def zero_tail(name, count, original="layers.safetensors"):
        Path(name).write_bytes(Path(original).read_bytes()[:-count] + bytes(count))

    layers = {f"{i}.weight": torch.randn(32, 32) for i in range(3)}
    save_file(layers, "layers.safetensors")
    zero_tail("mid_row.safetensors", 1000)
    zero_tail("whole_rows.safetensors", 1024)
    zero_tail("whole_tensor.safetensors", 4096)
    zero_tail("half.safetensors", 6144)
    zero_tail("all.safetensors", 3 * 4096)
    torch.save(layers, "legacy.pt", _use_new_zipfile_serialization=False)
    zero_tail("legacy_tail.pt", 1000, "legacy.pt")
    writer = dcp.FileSystemWriter("chunks", serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save(layers, storage_writer=writer, no_dist=True)
    zero_tail("chunks/__0_0.distcp", 5000, "chunks/__0_0.distcp")
    with torch.serialization.skip_data():
        torch.save(layers, "skipped.pt")

    wide = {f"{i}.weight": torch.randn(96, 200) for i in range(2)}
    save_file(wide, "hole.safetensors")
    with open("hole.safetensors", "r+b") as file:
        file.seek(8192)
        file.write(bytes(4096))
    wide["0.weight"][10:40] = 0
    wide["1.weight"][40:, 150:] = wide["1.weight"][50:60] = 0
    save_file(wide | {"z.weight": torch.randn(8, 8)}, "pruned_rows.safetensors")

    embedding = torch.randn(128, 32)
    embedding[-2:] = 0
    endings = {
        "zero_bias": {"z.bias": torch.zeros(64)},
        "new_adapter": {
            "z.lora_A.weight": torch.randn(4, 32),
            "z.lora_B.weight": torch.zeros(32, 4),
        },
        "zero_norms": {"0.input_layernorm.weight": torch.zeros(32), "norm.weight": torch.zeros(32)},
        "pruned": {"z.weight": torch.randn(32, 32) * (torch.rand(32, 32) < 0.01)},
        "triangle": {"z": torch.ones(32, 32).triu(1)},
        "padded": {"wte.weight": embedding},
    }
    for name, ending in endings.items():
        save_file(layers | ending, f"{name}.safetensors")


hidden()
listed()
incomplete()
zeros()

"""Saves models in the usual ways, has `ulpscope check` judge each file, and runs the offered code.

Prints, for each, the layers that the verdict counts and those that torchao then converted.
Usage: offered_code.py small|hub NODE CLI
"""

import copy
import json
import subprocess
import sys
import warnings

import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torchao.float8.float8_linear import Float8Linear

which, *ulpscope = sys.argv[1:]
torch.manual_seed(0)
outcomes = {}


def run(path, model, output=None):
    """`output` calls the model, to show that it still computes the same."""
    checked = subprocess.run([*ulpscope, "check", path, "--json"], capture_output=True, check=True)
    table = json.loads(checked.stdout)
    before = output and output(model.eval())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*torchao does not convert")
        exec(table["configuration"], {"model": model})
    converted = {name: it for name, it in model.named_modules() if isinstance(it, Float8Linear)}
    outcomes[path] = {
        "counted": [it["module"] for it in table["layers"] if it["decision"] == "convert"],
        "kept": {it["module"]: it.get("reason") for it in table["layers"] if it.get("reason")},
        "converted": list(converted),
    }
    if output:
        # A CPU has no fp8 kernels, and what is tested here is the swap.
        for layer in converted.values():
            layer.__class__ = nn.Linear
        outcomes[path]["drift"] = ((output(model) - before).norm() / before.norm()).item()


def logits(model):
    tokens = torch.arange(16).view(1, 16)
    decoder = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    return model(tokens, **decoder).logits.detach()


class Net(nn.Module):
    """Three layers to convert, among others that have matrices."""

    def __init__(self):
        super().__init__()
        self.items = nn.Embedding(32, 32)
        self.block = nn.TransformerEncoderLayer(32, 2, 64)
        self.conv = nn.Conv1d(32, 32, 16)
        self.gru = nn.GRU(32, 32)
        self.head = nn.Linear(32, 16)
        self.odd = nn.Linear(32, 10)
        self.table = nn.Parameter(torch.randn(16, 32))


def compiled():
    return torch.compile(Net(), backend="eager")


def checkpointed():
    model = Net()
    model.block = checkpoint_wrapper(model.block)
    return model


def small():
    state = Net().state_dict()
    for name, saved, build in [
        ("under_model", {"model": state, "step": 3}, Net),
        ("under_any_key", {"run": {"generator": state}}, Net),
        ("with_average", {"state_dict": state, "model_ema": copy.deepcopy(state)}, Net),
        ("parallel", {"model": nn.DataParallel(Net()).state_dict()}, Net),
        ("compiled", compiled().state_dict(), Net),
        ("into_compiled", state, compiled),
        ("into_checkpointed", state, checkpointed),
    ]:
        torch.save(saved, f"{name}.pt")
        run(f"{name}.pt", build())
    dcp.save({"app": {"model": state}}, checkpoint_id="distributed", no_dist=True)
    run("distributed", Net())

    layer = nn.Linear(16, 16)
    twice = nn.Sequential(nn.Sequential(layer), nn.Sequential(layer))
    torch.save(twice.state_dict(), "used_twice.pt")
    run("used_twice.pt", twice)

    name = '"}\nraise SystemExit  # \\ é 😀'
    marked = nn.ModuleDict({name: nn.Linear(16, 16)})
    save_file(marked.state_dict(), "marked.safetensors")
    run("marked.safetensors", marked)

    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=50, n_positions=16)
    gpt2 = transformers.GPT2LMHeadModel(config)
    gpt2.transformer.save_pretrained("gpt2_body")
    run("gpt2_body", gpt2, logits)

    sizes = {"d_model": 32, "d_kv": 2, "d_ff": 64, "num_heads": 16, "vocab_size": 64}
    t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, num_layers=1))
    t5.save_pretrained("t5")
    run("t5", t5, logits)


def hub():
    from huggingface_hub import hf_hub_download

    for repo, auto in [
        ("distilbert/distilgpt2", transformers.AutoModelForCausalLM),
        ("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM),
    ]:
        path = hf_hub_download(repo, "model.safetensors")
        run(path, auto.from_pretrained(repo), logits)
        outcomes[repo] = outcomes.pop(path)


{"small": small, "hub": hub}[which]()
print(json.dumps(outcomes))

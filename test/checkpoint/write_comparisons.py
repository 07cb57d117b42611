"""Has the installed libraries write pairs of checkpoints to compare, into the working folder."""

import copy

import torch
import torch.distributed.checkpoint as dcp
import transformers
from quantized_answers import answer_errors
from safetensors.torch import save_file, save_model
from torch import nn
from torchao import quantization as ao
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

torch.manual_seed(0)
NAN, INF = float("nan"), float("inf")


def non_finite():
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 4))
    model.register_buffer("causal", torch.full((4, 4), -INF).triu(1))
    torch.save(model.state_dict(), "sound.pt")
    state = copy.deepcopy(model.state_dict())
    state["2.weight"][0, :3] = torch.tensor([NAN, NAN, INF])
    torch.save(state, "nan.pt")
    save_file(state, "nan.safetensors")
    for dtype in ("bfloat16", "float16", "float32", "float64", "float8_e5m2"):
        kind = getattr(torch, dtype)
        largest = torch.full((3,), torch.finfo(kind).max, dtype=kind)
        # Values in either half of a 32-bit word, and in a last word that is not whole.
        rows = torch.eye(3).masked_fill(torch.eye(3).bool(), -INF).to(kind)
        spoiled = {f"{place}.weight": row.clone() for place, row in enumerate(rows)}
        torch.save({**spoiled, "largest.weight": largest}, f"inf_{dtype}.pt")
    extra = {**model.state_dict(), "z.weight": torch.tensor([NAN]), "0.bias": torch.tensor([INF])}
    torch.save(extra, "nan_elsewhere.pt")


def tied():
    config = transformers.GPT2Config(n_layer=1, n_embd=16, n_head=2, vocab_size=64, n_positions=8)
    model = transformers.GPT2LMHeadModel(config)
    model.save_pretrained("tied")
    torch.save(model.state_dict(), "tied.pt")
    dcp.save(model.state_dict(), checkpoint_id="tied_distributed", no_dist=True)
    save_model(model, "tied_by_head.safetensors")
    model.lm_head.weight = nn.Parameter(torch.randn(64, 16))
    torch.save(model.state_dict(), "untied.pt")

    block = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    torch.save(nn.Sequential(block).state_dict(), "one_block.pt")
    torch.save(nn.Sequential(block, block).state_dict(), "shared_blocks.pt")
    torch.save(nn.Sequential(block, copy.deepcopy(block)).state_dict(), "cloned_blocks.pt")


def buffers():
    model = nn.ModuleDict({"attn": nn.Linear(8, 8, bias=False), "frozen": nn.Linear(8, 8)})
    model.update({"norm": nn.BatchNorm1d(8), "criterion": nn.CrossEntropyLoss(torch.rand(8))})
    model.register_buffer("bias", torch.ones(4, 4).tril().view(1, 1, 4, 4))
    model.register_buffer("position_ids", torch.arange(8))
    for name in ("inv_freq", "alphas_cumprod", "pos_table", "mean"):
        model.register_buffer(name, torch.rand(8))
    torch.save(model.state_dict(), "before.pt")
    model["attn"](torch.randn(2, 8)).sum().backward()
    torch.optim.SGD(model.parameters()).step()
    state = model.state_dict()
    torch.save(state, "after.pt")
    dropped = ("bias", "position_ids", "inv_freq", "norm.running_var")
    torch.save({key: it for key, it in state.items() if key not in dropped}, "fewer_buffers.pt")


def quantized():
    """Widths that are no multiple of 128, so that blocks and tiles have edges."""
    model = nn.Sequential(nn.Linear(192, 160), nn.LayerNorm(160))
    state = model.state_dict()
    torch.save(state, "wide.pt")
    asymmetric = {"granularity": ao.PerGroup(96), "mapping_type": ao.MappingType.ASYMMETRIC}
    for name, config in {
        "int8": ao.Int8WeightOnlyConfig(),
        "fp8": ao.Float8WeightOnlyConfig(),
        "int4": ao.IntxWeightOnlyConfig(torch.int4, **asymmetric),
    }.items():
        narrow = copy.deepcopy(model)
        ao.quantize_(narrow, config)
        torch.save(narrow.state_dict(), f"{name}.pt")
        answer_errors(f"{name}.pt", state, {"0.weight": narrow[0].weight.dequantize()})

    weight = state["0.weight"]
    overall = per_tensor_amax_to_scale(weight.abs().max())
    for name, tensor in {
        "mxfp8": MXTensor.to_mx(weight, torch.float8_e4m3fn, is_swizzled_scales=True),
        "mxfp4": MXTensor.to_mx(weight, torch.float4_e2m1fn_x2),
        "nvfp4": NVFP4Tensor.to_nvfp4(weight, per_tensor_scale=overall, is_swizzled_scales=True),
    }.items():
        torch.save({**state, "0.weight": tensor}, f"{name}.pt")
        answer_errors(f"{name}.pt", state, {"0.weight": tensor.dequantize(torch.float32)})

    int8 = torch.load("int8.pt", weights_only=False)
    codes = int8["0.weight"].qdata
    torch.save({**state, "0.weight": codes}, "bare_int8.pt")
    torch.save({**state, "0.weight": codes.to(torch.float8_e4m3fn)}, "bare_fp8.pt")
    torch.save({**state, "0.weight": weight.to(torch.float8_e4m3fn)}, "cast_fp8.pt")
    int8["0.weight"].scale[3] = NAN
    torch.save(int8, "nan_scale.pt")

    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 64}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    llama = transformers.LlamaForCausalLM(config)
    llama.save_pretrained("llama")
    for name, config in {"int8": ao.Int8WeightOnlyConfig, "fp8": ao.Float8WeightOnlyConfig}.items():
        narrow = transformers.LlamaForCausalLM.from_pretrained(
            "llama", quantization_config=transformers.TorchAoConfig(config()), device_map="cpu"
        )
        narrow.save_pretrained(f"llama_{name}")
        real = {k: it.dequantize() for k, it in narrow.state_dict().items() if hasattr(it, "qdata")}
        answer_errors(f"llama_{name}", llama.state_dict(), real)


non_finite()
tied()
buffers()
quantized()

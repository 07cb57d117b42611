"""A few steps of ordinary fine-tuning of a Hub model, for counting false alarms.

Text is this project's licence. Images and speech are synthetic, with a natural spectrum.
"""

import argparse
import hashlib
import resource
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

MODELS = {
    "gpt2": ("distilbert/distilgpt2", "CausalLM"),
    "neox": ("EleutherAI/pythia-14m", "CausalLM"),
    "llama": ("HuggingFaceTB/SmolLM2-135M-Instruct", "CausalLM"),
    "distilbert": ("distilbert/distilbert-base-uncased", "MaskedLM"),
    "bert": ("sentence-transformers/all-MiniLM-L6-v2", "SequenceClassification"),
    "albert": ("albert/albert-base-v2", "SequenceClassification"),
    "t5": ("google-t5/t5-small", "Seq2SeqLM"),
    "dinov2": ("facebook/dinov2-small", "ImageClassification"),
    "resnet": ("microsoft/resnet-18", "ImageClassification"),
    "whisper": ("openai/whisper-tiny", "SpeechSeq2Seq"),
    "wav2vec2": ("facebook/wav2vec2-base-960h", "CTC"),
}
TEXT = (Path(__file__).parents[1] / "LICENSE").read_text() * 4


def speed_up_bfloat16() -> object:
    """Multiplies in float32 and rounds, as bfloat16 hardware does. Without it, this takes hours."""
    library = torch.library.Library("aten", "IMPL")

    def mm(left: Tensor, right: Tensor) -> Tensor:
        wide = torch.empty(len(left), right.shape[1])
        return torch.mm(left.float(), right.float(), out=wide).to(left.dtype)

    def addmm(bias: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Tensor:
        wide = torch.empty(len(left), right.shape[1])
        torch.addmm(bias.float(), left.float(), right.float(), **scales, out=wide)
        return wide.to(left.dtype)

    def bmm(left: Tensor, right: Tensor) -> Tensor:
        wide = torch.empty(*left.shape[:2], right.shape[2])
        return torch.bmm(left.float(), right.float(), out=wide).to(left.dtype)

    def convolution(x: Tensor, weight: Tensor, size: Any, bias: Tensor | None, *rest: Any) -> Any:
        wide = x.float(), weight.float(), size, None if bias is None else bias.float()
        result = torch.ops.aten._slow_conv2d_forward.output(*wide, *rest, output=torch.empty(0))
        return result.to(x.dtype)

    def convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> Any:
        wide = [it.float() for it in (gradient, x, weight)]
        results = [torch.empty(0) for _ in range(3)]
        names = dict(zip(("grad_input", "grad_weight", "grad_bias"), results, strict=True))
        torch.ops.aten._slow_conv2d_backward.grad_input(*wide, *rest[:-1], **names)
        return tuple(
            it.to(x.dtype) if on else None for it, on in zip(results, rest[-1], strict=True)
        )

    library.impl("_slow_conv2d_forward", convolution, "CPU")
    library.impl("bmm", bmm, "CPU")
    library.impl("_slow_conv2d_backward.output_mask", convolution_backward, "CPU")
    library.impl("mm", mm, "CPU")
    library.impl("addmm", addmm, "CPU")
    return library


def natural(*shape: int, dims: int) -> Tensor:
    """Noise whose amplitude falls with frequency, over the last `dims` dimensions."""
    axes = torch.meshgrid(*map(torch.fft.fftfreq, shape[-dims:]), indexing="ij")
    frequency = torch.stack(axes).norm(dim=0).clamp(min=0.01)
    over = tuple(range(-dims, 0))
    noise = torch.fft.ifftn(torch.fft.fftn(torch.randn(shape), dim=over) / frequency, dim=over).real
    scaled: Tensor = noise / noise.std()
    return scaled


def batch_for(task: str, tokens: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
    if task == "ImageClassification":
        pixels = natural(4, 3, 64, 64, dims=2).to(dtype)
        return {"pixel_values": pixels, "labels": torch.randint(2, (4,))}
    starts = torch.randint(len(tokens) - 64, (2, 1))
    ids = tokens[starts + torch.arange(32)]
    if task == "SpeechSeq2Seq":
        return {"input_features": natural(1, 80, 3000, dims=2).to(dtype) / 3, "labels": ids[:1]}
    if task == "CTC":
        return {"input_values": natural(1, 8000, dims=1).to(dtype), "labels": ids[:1, :6]}
    if task == "MaskedLM":
        hidden = torch.rand(ids.shape) < 0.2
        return {"input_ids": ids.masked_fill(hidden, 103), "labels": ids.masked_fill(~hidden, -100)}
    if task == "SequenceClassification":
        return {"input_ids": ids, "labels": torch.randint(2, (2,))}
    following = tokens[starts + 32 + torch.arange(16)]
    return {"input_ids": ids, "labels": following if task == "Seq2SeqLM" else ids}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=MODELS)
    parser.add_argument("mode", choices=["autocast", "bfloat16"])
    parser.add_argument("--steps", type=int, default=4)
    args = parser.parse_args()
    _kernels = speed_up_bfloat16()
    torch.manual_seed(0)
    transformers.set_seed(0)
    name, task = MODELS[args.family]
    dtype = torch.bfloat16 if args.mode == "bfloat16" else torch.float32
    options: dict[str, Any] = {"mask_time_prob": 0.0} if task == "CTC" else {}
    model = getattr(transformers, f"AutoModelFor{task}").from_pretrained(
        name, dtype=dtype, **options
    )
    tokens = torch.zeros(0)
    if task != "ImageClassification":
        text = " ".join(TEXT.upper().split() if task == "CTC" else TEXT.split())
        tokens = torch.tensor(transformers.AutoTokenizer.from_pretrained(name)(text).input_ids)
    if task == "CTC":
        model.freeze_feature_encoder()
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=2e-5, fused=True)
    for _ in range(args.steps):
        with torch.autocast("cpu", torch.bfloat16, enabled=args.mode == "autocast"):
            loss = model(**batch_for(task, tokens, dtype)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    digest = hashlib.sha256(torch.get_rng_state().numpy().tobytes())
    for tensor in model.state_dict().values():
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, digest.hexdigest())


if __name__ == "__main__":
    main()

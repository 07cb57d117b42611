import { describe, test } from "vitest";
import { check } from "./check";

describe("eps-underflow", () => {
  test.for(
    Object.entries({
      "in a sum, a clamp and normalize": `
    EPS = 1.e-8
    h = x.to(torch.float16)
    a = h / (h.std() + EPS)  # warning
    b = h.clamp(min=1e-12).log()  # warning
    c = F.normalize(h)  # warning`,
      "in a layer of a model that is cast": `
    class Norm(nn.Module):
        def __init__(self, eps=1e-12):
            self.eps = eps
            self.proj = nn.Linear(8, 8)
        def forward(self, x):
            x = self.proj(x)
            return x * torch.rsqrt(x.pow(2).mean(-1) + self.eps)  # warning
    model = Norm().half()
    model(x)`,
      "in a layer that only gets fp16 from its caller": `
    def rms(x, eps=1e-8):
        return x / (x.abs().mean() + eps)  # warning
    rms(torch.randn(4, dtype=torch.half))`,
      "in Adam over fp16 weights": `
    model = Net().half()
    opt = torch.optim.Adam(model.parameters())  # warning
    opt.step()`,
      "in Adam that is only made here, unless a library wraps it": `
    def build():
        return torch.optim.AdamW(Net().half().parameters(), eps=1e-8)  # warning
    def build_for_engine():
        return deepspeed.initialize(optimizer=torch.optim.AdamW(Net().half().parameters()))`,
      "not in Adam that is fused, has a large eps, or trains bf16": `
    model = Net().half()
    torch.optim.Adam(model.parameters(), eps=1e-4).step()
    torch.optim.Adam(model.parameters(), fused=True).step()
    torch.optim.Adam(Net().bfloat16().parameters()).step()`,
      "not where fp16 holds it, nor in bf16 or fp32": `
    a = x.half() + 1e-6
    b = x.bfloat16() + 1e-12
    c = x.half().float() + 1e-8
    d = x.half() * other + 1e-8
    e = x.half().sum().item() + 1e-8
    f = nn.LayerNorm(8, eps=1e-12).half()`,
      "not after an operation that autocast runs in fp32": `
    with torch.autocast("cuda"):
        h = a @ b
        n = h.pow(2).mean() + 1e-8
        p = h.softmax(-1) + 1e-8
        u = F.normalize(h)`,
    }),
  )("%s", ([, code]) => check("eps-underflow", code));
});

describe("mask-overflow", () => {
  test.for(
    Object.entries({
      "in attention that is called under fp16 autocast": `
    import math
    class Attention(nn.Module):
        def forward(self, q, k, mask):
            scores = torch.matmul(q, k.transpose(-2, -1)) / math.sqrt(q.size(-1))
            return scores.masked_fill(mask == 0, -1e9)  # warning
    class Net(nn.Module):
        def __init__(self):
            self.blocks = nn.ModuleList([Attention() for _ in range(4)])
        def forward(self, x):
            for block in self.blocks:
                x = block(x, x, None)
    model = Net().to(device)
    with torch.cuda.amp.autocast():
        model(x)`,
      "with scores that are scaled by a power of a size": `
    def attend(q, k, d):
        with torch.autocast("cuda"):
            scores = torch.einsum("id,jd->ij", q, k) * d ** -0.5
            scores.masked_fill_(mask, -1e30)  # warning`,
      "in full, where and arithmetic": `
    a = torch.full((4, 4), -1e9, dtype=torch.float16)  # warning
    b = torch.where(keep, x.half(), -1e5)  # warning
    c = (1.0 - keep.half()) * -1e9  # warning
    d = x.bfloat16().masked_fill(m, torch.finfo(torch.float32).min)  # warning`,
      "not where the dtype holds it, or is not known": `
    h = x.half()
    h.masked_fill(m, -1e4)
    h.masked_fill(m, float("-inf"))
    h.masked_fill(m, torch.finfo(h.dtype).min)
    h.float().masked_fill(m, -1e9)
    x.bfloat16().masked_fill(m, -1e9)
    x.masked_fill(m, -1e9)
    with torch.autocast("cuda"):
        torch.zeros(4).masked_fill(m, -1e9)
        (q @ k + bias).masked_fill(m, -1e9)`,
      "not on the branch for other dtypes": `
    with torch.autocast("cuda"):
        s = q @ k
        s.masked_fill(m, -1e4 if s.dtype == torch.float16 else -1e9)
        if s.dtype == torch.float32:
            s.masked_fill(m, -1e9)`,
    }),
  )("%s", ([, code]) => check("mask-overflow", code));
});

describe("positions-in-16-bits", () => {
  test.for(
    Object.entries({
      "by dtype, by cast and by name": `
    t = torch.arange(n, dtype=torch.bfloat16)  # warning
    torch.sin(t[:, None] * freqs.bfloat16())
    u = torch.arange(0, 4096).half()  # warning
    torch.cat([torch.outer(u, freqs)] * 2).cos()
    positions = torch.arange(512).to(torch.bfloat16)  # warning`,
      "in a table of angles that is kept for later": `
    t = torch.arange(4096, dtype=torch.bfloat16)  # warning
    self.register_buffer("angles", torch.outer(t, inv_freq))`,
      "by a product under autocast": `
    def rope(n, inv_freq):
        angles = torch.arange(n).float()[:, None] @ inv_freq[None]  # warning
        return angles.cos()
    with torch.autocast("cuda", torch.bfloat16):
        rope(8192, f)`,
      "by the dtype of a 16-bit input": `
    def encode(x):
        pos = torch.arange(x.shape[1], dtype=x.dtype)  # warning
    encode(batch.bfloat16())`,
      "not when short, or in fp32 until the end": `
    pos = torch.arange(256, dtype=torch.bfloat16)
    pos = torch.arange(2048, dtype=torch.float16)
    t = torch.arange(n).float()
    torch.outer(t, freqs).cos().to(torch.bfloat16)
    pos = table(torch.arange(n)).half()`,
      "not when autocast is turned off around it": `
    with torch.autocast("cuda", torch.bfloat16):
        with torch.autocast("cuda", enabled=False):
            (torch.arange(n).float()[:, None] @ freqs).sin()`,
      "not for a range that is no positions": `
    data = torch.arange(4096, dtype=torch.bfloat16)
    (torch.arange(0, dim, 2).half() * t).sin()`,
    }),
  )("%s", ([, code]) => check("positions-in-16-bits", code));
});

describe("fp8-dimensions", () => {
  const MODEL = (mark: string) => `
    from dataclasses import dataclass
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training as to_fp8
    @dataclass
    class Config:
        width: int = 768
        vocabulary: int = 50257
    class Net(nn.Module):
        def __init__(self, config):
            self.body = nn.Sequential(nn.Linear(config.width, 4 * config.width))
            self.head = nn.Linear(config.width, out_features=config.vocabulary)${mark}`;
  test.for(
    Object.entries({
      "with sizes from a config": `${MODEL("  # warning")}
    to_fp8(Net(Config()).cuda())`,
      "in Transformer Engine": `
    import transformer_engine.pytorch as te
    layer = te.Linear(100, 64)  # warning
    unused = te.Linear(100, 64)
    with te.fp8_autocast(enabled=True):
        layer(x)
    unused(x)`,
      "not when padded": `${MODEL("")}
    to_fp8(Net(Config(vocabulary=50304)))`,
      "not when filtered, emulated or left out": `${MODEL("")}
    to_fp8(Net(Config()), module_filter_fn=lambda m, name: name != "head")
    to_fp8(Net(Config()), config=Float8LinearConfig(emulate=True))
    to_fp8(Net(Config()).body)`,
    }),
  )("%s", ([, code]) => check("fp8-dimensions", code));
});

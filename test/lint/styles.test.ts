// The rules on the ways that real training scripts are written.
import { describe, expect, test } from "vitest";
import { check, dedent, IMPORTS, lint } from "./check";

const cases = (rule: string, scripts: Record<string, string>) =>
  describe(rule, () => test.for(Object.entries(scripts))("%s", ([, code]) => check(rule, code)));

const GAN = `
    G, D = Generator(), Critic()
    opt_g = torch.optim.Adam(G.parameters())
    opt_d = torch.optim.Adam(D.parameters())
    scaler = torch.amp.GradScaler()`;

cases("clip-before-unscale", {
  "when only the other optimizer is unscaled": `${GAN}
    scaler.scale(loss).backward()
    scaler.unscale_(opt_d)
    nn.utils.clip_grad_norm_(D.parameters(), 1)
    nn.utils.clip_grad_norm_(G.parameters(), 1)  # warning
    scaler.step(opt_d)
    scaler.step(opt_g)`,
  "not for a model that trains without the scaler": `${GAN}
    loss_d.backward()
    scaler.scale(loss_g).backward()
    nn.utils.clip_grad_norm_(D.parameters(), 1)
    opt_d.step()
    scaler.step(opt_g)`,
  "not for a limit that only measures": `${GAN}
    scaler.scale(loss).backward()
    norm = nn.utils.clip_grad_norm_(G.parameters(), max_norm=1e10)
    norm = nn.utils.clip_grad_norm_(G.parameters(), float("Inf"))
    scaler.step(opt_g)`,
  "FSDP's own clip": `
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
    model = FSDP(Net())
    scaler.scale(loss).backward()
    model.clip_grad_norm_(1.0)  # warning
    scaler.step(opt)`,
  "under Fabric, in fp16 only": `
    for fabric in [Fabric(precision="bf16-mixed")]:
        fabric.backward(loss)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
    fabric = L.Fabric(precision="16-mixed")
    fabric.backward(loss)
    nn.utils.clip_grad_norm_(model.parameters(), 1)  # warning`,
  "with constants that a config file overrides": `
    dtype = "bfloat16"
    exec(open("configurator.py").read())
    scaler = torch.amp.GradScaler(enabled=(dtype == "float16"))
    scaler.scale(loss).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)  # warning
    scaler.step(opt)`,
});

cases("autocast-scope", {
  "through a partial that may be a null context": `
    import contextlib, functools
    amp = contextlib.suppress
    if args.amp:
        amp = functools.partial(torch.autocast, device_type="cuda")
    with amp():  # warning
        loss.backward()`,
  "around the loop, although the step turns it off": `
    with torch.autocast("cuda"):  # warning
        for x in data:
            loss = model(x)
            with torch.autocast("cuda", enabled=False):
                loss.backward()
                optimizer.step()`,
  "not when it is on only for evaluation": `
    import contextlib
    with contextlib.nullcontext() if training else torch.autocast("cuda"):
        if training:
            loss.backward()
    with torch.autocast("cuda", enabled=not training):
        if training:
            loss.backward()`,
  "not in fp32, or where a layer recomputes": `
    with torch.autocast("cuda", dtype=torch.float32):
        loss.backward()
    with torch.enable_grad(), torch.autocast("cuda"):
        block(x).backward(grad)`,
});

cases("fp16-without-scaler", {
  "with a dtype from a table": `
    dtype = {"fp16": torch.float16, "bf16": torch.bfloat16}[args.dtype]
    with torch.autocast("cuda", dtype=dtype):  # info
        loss = model(x)
    loss.backward()
    optimizer.step()`,
  "not when the plain backward is for runs without autocast": `
    with torch.autocast("cuda", enabled=args.amp):
        loss = model(x)
    if args.amp:
        update(loss, optimizer)
    else:
        loss.backward()
        optimizer.step()`,
});

cases("checkpoint-omits-scaler", {
  "beside settings that were also given to other code": `${GAN}
    settings = dict(width=8)
    model = Net(**settings)
    wandb.init(config=settings)
    scaler.step(opt_g)
    torch.save({"optimizer": opt_g.state_dict(), "settings": settings}, path)  # warning`,
  "not when another function saves the scaler": `${GAN}
    scaler.step(opt_g)
    def save_scaler():
        json.dump(scaler.state_dict(), file)
    torch.save({"optimizer": opt_g.state_dict()}, path)
    save_scaler()`,
});

cases("eps-underflow", {
  "not after a reciprocal under autocast": `
    with torch.autocast("cuda"):
        y = 1 / (a @ b) + 1e-8`,
});

cases("mask-overflow", {
  "by assignment": `
    scores = x.half()
    scores[mask] = -1e9  # warning
    scores[mask] = -1e4
    table = {}
    table["low"] = -1e9`,
});

cases("positions-in-16-bits", {
  "not for positives, remainders or frequencies": `
    pos = (torch.arange(n)[:, None] == labels).bfloat16()
    pos = (torch.arange(n) % 64).bfloat16()
    inv_freq = (10000 ** (-torch.arange(half) / half)).bfloat16()
    cos = torch.outer(t, inv_freq).cos()`,
});

cases("fp8-dimensions", {
  "not with a config from elsewhere, or a size that is overridden": `
    from torchao.float8 import convert_to_float8_training
    from settings import FP8
    convert_to_float8_training(nn.Linear(16, 50257), config=FP8)
    class Config:
        vocab = 50257
    config = Config()
    for key, value in overrides.items():
        setattr(config, key, value)
    convert_to_float8_training(nn.Linear(16, config.vocab))`,
});

test("a loop over optimizers is not the training loop", () => {
  const [hazard] = lint(`${IMPORTS}with torch.autocast("cpu"):
    loss.backward()
    for opt in optimizers:
        opt.zero_grad()
        opt.step()`);
  expect(hazard?.message).toContain("also holds the optimizer's step");
});

test.for(
  Object.entries({
    "Accelerate's clip on every micro-batch": `
      acc = Accelerator(mixed_precision="fp16")
      with acc.accumulate(model):
          acc.backward(loss)
          nn.utils.clip_grad_norm_(params, 1)`,
    "Accelerate's clip twice": `
      acc = Accelerator(mixed_precision="fp16")
      acc.backward(loss)
      nn.utils.clip_grad_norm_(encoder, 1)
      nn.utils.clip_grad_norm_(decoder, 1)`,
    "a step whose closure runs the model": `
      with torch.autocast("cpu"):
          optimizer.zero_grad()
          optimizer.step(closure)`,
    "a scaler that exists on one branch": `
      if amp:
          scaler = torch.amp.GradScaler()
          scaler.step(optimizer)
      torch.save({"optimizer": optimizer.state_dict()}, path)`,
    "masked_fill as a function of an alias": `
      import torch as th
      th.masked_fill(x.half(), mask, -1e9)`,
  }),
)("no quick fix that would break the script: %s", ([, code]) => {
  const hazards = lint(IMPORTS + dedent(code));
  expect(hazards).not.toEqual([]);
  expect(hazards.filter(({ quickFix }) => quickFix)).toEqual([]);
});

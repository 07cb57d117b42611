import { describe, test } from "vitest";
import { check } from "./check";

const SETUP = `
    model = nn.Linear(8, 8)
    opt = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler()`;

describe("fp16-without-scaler", () => {
  const STEP = `
        loss = model(x)
    loss.backward()
    optimizer.step()`;
  test.for(
    Object.entries({
      "by CUDA's default": `
    with torch.cuda.amp.autocast():  # warning${STEP}`,
      "with a scaler that is never used": `
    scaler = torch.amp.GradScaler()
    DTYPE = torch.half
    with torch.autocast(device, DTYPE):  # warning${STEP}`,
      "with a scaler that is off": `
    scaler = torch.amp.GradScaler(enabled=False)
    with torch.autocast("cuda"):  # warning
        loss = model(x)
    scaler.scale(loss).backward()
    scaler.step(opt)`,
      "in a helper that returns the loss": `
    def forward(x):
        with torch.autocast("cpu", dtype=torch.float16):  # warning
            out = model(x)
        return F.mse_loss(out.float(), y), out
    for x in data:
        loss, _ = forward(x)
        (loss / 4).backward()
        opt.step()`,
      "as info when fp16 is a fallback": `
    dtype = torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.float16
    with torch.autocast("cuda", dtype=dtype):  # info${STEP}`,
      "not by the CPU's default": `
    with torch.autocast("cpu"):${STEP}`,
      "not with a dtype from elsewhere": `
    with torch.autocast("cuda", dtype=args.dtype):${STEP}`,
      "not for a frozen teacher": `
    with torch.no_grad(), torch.autocast("cuda"):
        target = teacher(x)
    with torch.autocast("cuda"):
        features = encoder(x).detach()
    F.mse_loss(student(features), target).backward()
    optimizer.step()`,
      "not for a frozen encoder": `
    vae = load_vae().requires_grad_(False)
    with torch.autocast("cuda"):
        latents = vae.encode(x).sample() * 0.18
    unet(latents).mean().backward()
    optimizer.step()`,
      "not with a scaler on another branch": `
    with torch.autocast("cuda", enabled=scaler is not None):
        loss = model(x)
    if scaler is None:
        loss.backward()
        optimizer.step()
    else:
        scaler.scale(loss).backward()`,
      "not when scaled by hand, or by a library": `
    with torch.autocast("cuda"):
        loss = model(x)
    (loss * 1024).backward()
    (loss * self.loss_scale).backward()
    accelerator.backward(loss)
    optimizer.step()`,
      "not when another branch hands the loss to a helper": `
    with torch.autocast("cuda"):
        loss = model(x)
    if self.use_fp16:
        self.scaled_backward(loss)
    else:
        loss.backward()
        optimizer.step()`,
      "as info when fp16 is a parameter's default": `
    def epoch(model, o, dtype=torch.float16):
        with torch.autocast("cuda", dtype=dtype):  # info
            loss = model(x)
        o.zero_grad()
        loss.backward()
        o.step()`,
      "not without a step": `
    with torch.autocast("cuda"):
        score = model(x)
    score.backward()`,
    }),
  )("%s", ([, code]) => check("fp16-without-scaler", code));
});

describe("scaler-fp16-parameters", () => {
  const TRAIN = `
    opt = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    scaler = torch.amp.GradScaler()
    scaler.scale(model(x)).backward()
    scaler.step(opt)`;
  test.for(
    Object.entries({
      "after a cast, through wrappers": `
    from models import Net
    model = Net().to(device, torch.float16)  # warning
    model = torch.compile(nn.parallel.DistributedDataParallel(model.cuda()))${TRAIN}`,
      "when loaded in fp16": `
    from transformers import AutoModel
    def load():
        return AutoModel.from_pretrained("m", torch_dtype=torch.float16)  # warning
    model = load().to("cuda")${TRAIN}`,
      "though the loop hands the model to a logger": `
    model = Net().half()  # warning
    opt = torch.optim.SGD(model.parameters())
    for x in data:
        log(model)
        scaler.step(opt)`,
      "not when cast back, or cast to bf16": `
    model = Net().half().float()
    other = Net().bfloat16()${TRAIN}`,
      "not for a copy, a second model or a later export": `
    model = Net()
    ema = copy.deepcopy(model).half()
    vae = Vae().half()${TRAIN}
    model.half()`,
      "not with adapters": `
    model = AutoModel.from_pretrained("m", dtype=torch.float16)
    model.add_adapter(config)${TRAIN}`,
      "not when the trained weights are cast up": `
    model = Net().half()
    for p in model.parameters():
        if p.requires_grad:
            p.data = p.data.float()${TRAIN}`,
      "not when frozen": `
    class Net(nn.Module):
        def __init__(self):
            self.base = nn.Linear(8, 8).half()
            self.head = nn.Linear(8, 2)
            for p in self.base.parameters():
                p.requires_grad = False
    model = Net()${TRAIN}`,
      "not with master copies": `
    model = Net().half()
    masters = [p.detach().float() for p in model.parameters()]
    opt = torch.optim.SGD(masters)
    torch.amp.GradScaler().step(opt)`,
      "not on a branch that ends the program": `
    import sys
    model = Net()
    if args.evaluate:
        model.half()
        sys.exit()${TRAIN}`,
      "not from a method that may never run": `
    class Job:
        def __init__(self):
            self.model = Net()
            self.opt = torch.optim.SGD(self.model.parameters())
        def export(self):
            self.model.half()
        def fit(self):
            self.scaler.step(self.opt)`,
    }),
  )("%s", ([, code]) => check("scaler-fp16-parameters", code));
});

describe("checkpoint-omits-scaler", () => {
  const TRAINED = `${SETUP}
    scaler.step(opt)`;
  test.for(
    Object.entries({
      "with a dictionary that a function builds": `${TRAINED}
    def state(o):
        kept = dict(model=model.state_dict())
        kept["optim"] = o.state_dict()
        return kept
    torch.save(state(opt), "last.pt")  # warning`,
      "in a method": `
    class Job:
        def __init__(self):
            self.o = torch.optim.SGD(params)
            self.s = torch.amp.GradScaler()
        def save(self, path):
            torch.save({"o": self.o.state_dict()}, path)  # warning
        def fit(self):
            self.s.step(self.o)`,
      "in only the one of two that omits it": `${TRAINED}
    torch.save({"o": opt.state_dict(), "s": scaler.state_dict()}, "last.pt")
    torch.save({"o": opt.state_dict()}, "best.pt")  # warning`,
      "not for weights alone": `${TRAINED}
    torch.save({"model": model.state_dict()}, "model.pt")`,
      "not when added later, or under a condition": `${TRAINED}
    state = {"o": opt.state_dict()}
    if args.amp:
        state.update(s=scaler.state_dict())
    torch.save(state, "last.pt")
    torch.save([opt.state_dict(), scaler.state_dict() if scaler else None], "best.pt")`,
      "not with a file of its own": `${TRAINED}
    torch.save(opt.state_dict(), "optimizer.pt")
    torch.save(scaler.state_dict(), "scaler.pt")`,
      "not with parts from elsewhere": `${TRAINED}
    torch.save({"o": opt.state_dict(), **extra}, "last.pt")
    state = {"o": opt.state_dict()}
    callbacks.on_save(state)
    torch.save(state, "best.pt")`,
      "not without a scaler that is on": `
    opt = torch.optim.SGD(params)
    dtype = torch.bfloat16
    scaler = torch.amp.GradScaler(enabled=dtype == torch.float16)
    scaler.step(opt)
    torch.save({"o": opt.state_dict()}, "last.pt")`,
    }),
  )("%s", ([, code]) => check("checkpoint-omits-scaler", code));
});

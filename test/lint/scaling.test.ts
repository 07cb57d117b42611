import { describe, test } from "vitest";
import { check } from "./check";

const SETUP = `
    model = nn.Linear(8, 8)
    opt = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler()`;
const CLIP = "nn.utils.clip_grad_norm_(model.parameters(), 1.0)";

describe("clip-before-unscale", () => {
  test.for(
    Object.entries({
      "through an alias": `${SETUP}
    from torch.nn.utils import clip_grad_value_ as clip
    scaler.scale(loss).backward()
    clip(model.parameters(), 1.0)  # warning
    scaler.step(opt)`,
      "with the unscale after the clip": `${SETUP}
    scaler.scale(loss).backward()
    ${CLIP}  # warning
    scaler.unscale_(opt)
    scaler.step(opt)`,
      "in a helper, with a scaler that a function returns": `
    from torch.cuda import amp as mixed
    def build():
        return nn.Linear(4, 4), mixed.GradScaler(enabled=args.amp)
    def limit(net):
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)  # warning
    def main():
        net, s = build()
        scaled = s.scale(net(x))
        scaled.backward()
        limit(net)
        s.step(o)`,
      "in a class, with accumulation": `
    class Trainer:
        def __init__(self, cfg):
            self.gs = torch.GradScaler("cuda") if cfg.amp else None
        def update(self):
            if self.cfg.clip:
                nn.utils.clip_grad_norm_(self.model.parameters(), self.cfg.clip)  # warning
            self.gs.step(self.opt)
        def fit(self, data):
            for i, batch in enumerate(data):
                self.gs.scale(self.model(batch) / 4).backward()
                if (i + 1) % 4:
                    continue
                self.update()`,
      "with a scaler that is a parameter": `
    def epoch(model, opt, scaler):
        scaler.scale(loss).backward()
        ${CLIP}  # warning
        scaler.step(opt)`,
      "when only the other optimizer was unscaled": `${SETUP}
    critic = nn.Linear(8, 1)
    opt_d = torch.optim.SGD(critic.parameters())
    scaler.scale(loss).backward()
    scaler.unscale_(opt_d)
    nn.utils.clip_grad_norm_(critic.parameters(), 1.0)
    ${CLIP}  # warning
    scaler.step(opt_d)
    scaler.step(opt)`,
      "with torch's clip under Accelerate in fp16": `
    from accelerate import Accelerator
    acc = Accelerator(mixed_precision="fp16")
    acc.backward(loss)
    ${CLIP}  # warning`,
      "not with Accelerate's clip, nor in bf16": `
    from accelerate import Accelerator
    acc = Accelerator(mixed_precision="fp16")
    acc.backward(loss)
    acc.clip_grad_norm_(model.parameters(), 1.0)
    other = Accelerator(mixed_precision="bf16")
    other.backward(loss)
    ${CLIP}`,
      "not when a helper unscales": `${SETUP}
    def prepare(s, o):
        if s.is_enabled():
            s.unscale_(o)
    scaler.scale(loss).backward()
    prepare(scaler, opt)
    ${CLIP}
    scaler.step(opt)`,
      "not when code elsewhere gets the scaler": `${SETUP}
    scaler.scale(loss).backward()
    hooks.before_clip(scaler, opt)
    ${CLIP}
    scaler.step(opt)`,
      "not when a base class from elsewhere may unscale": `
    class Mine(Base):
        def step(self, loss):
            self.scaler.scale(loss).backward()
            self.before_clipping()
            ${CLIP}
            self.scaler.step(self.opt)`,
      "not when each optimizer is unscaled in a loop": `${SETUP}
    scaler.scale(loss).backward()
    for o in [opt, other]:
        scaler.unscale_(o)
    ${CLIP}
    scaler.step(opt)`,
      "not on the branch without a scaler": `${SETUP}
    if scaler is not None:
        scaler.scale(loss).backward()
    else:
        loss.backward()
    if scaler is None:
        ${CLIP}
    if scaler:
        scaler.step(opt)`,
      "not when the scaler is off": `
    USE_AMP = False
    scaler = torch.amp.GradScaler(enabled=USE_AMP)
    scaler.scale(loss).backward()
    ${CLIP}
    scaler.step(opt)`,
      "not when the limit is scaled too, or only measures": `${SETUP}
    limit = 1.0 * scaler.get_scale()
    scaler.scale(loss).backward()
    nn.utils.clip_grad_norm_(model.parameters(), limit)
    nn.utils.clip_grad_norm_(model.parameters(), float("inf"))
    scaler.step(opt)`,
      "not for a second model with a plain backward": `${SETUP}
    scaler.scale(loss).backward()
    probe_loss.backward()
    nn.utils.clip_grad_norm_(probe.parameters(), 1.0)
    probe_opt.step()
    scaler.step(opt)`,
      "not for another function of that name": `${SETUP}
    from mine import clip_grad_norm_
    scaler.scale(loss).backward()
    clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(opt)`,
    }),
  )("%s", ([, code]) => check("clip-before-unscale", code));
});

describe("autocast-scope", () => {
  test.for(
    Object.entries({
      "around backward, once for each block": `${SETUP}
    with torch.autocast("cuda"):  # warning
        scaler.scale(model(x)).backward()
        scaler.step(opt)`,
      "around a function that runs the loop": `${SETUP}
    def train():
        for x in data:
            opt.step()
    with torch.cuda.amp.autocast(enabled=flag):  # warning
        train()`,
      "among several items in brackets": `
    def step():
        with (
            record("forward :)"),  # (a note
            torch.autocast("cuda"),  # warning
        ):
            loss = model(x)
            loss.backward()
        with (torch.autocast("cuda") if amp else nothing()), other():
            loss = model(x)
        loss.backward()
        with (
            torch.autocast("cuda"),  # ulpscope: ignore
        ):
            loss.backward()`,
      "as a decorator": `
    from torch import autocast as ac
    @ac("cuda", dtype=torch.bfloat16)  # warning
    def step(model, x):
        model(x).sum().backward()`,
      "through a variable, a function, a partial and a generator": `
    import contextlib, functools
    ctx = contextlib.nullcontext() if cpu else torch.amp.autocast("cuda")
    with ctx:  # warning
        loss.backward()
    def mixed():
        return torch.autocast("cuda")
    with mixed():  # warning
        loss.backward()
    cast = functools.partial(torch.autocast, "cuda")
    with cast():  # warning
        loss.backward()
    @contextlib.contextmanager
    def precision():
        with torch.autocast("cuda"):
            yield
    with precision():  # warning
        loss.backward()`,
      "not when off, or turned off inside": `
    with torch.cuda.amp.autocast(False):
        loss.backward()
    with torch.autocast("cuda"):
        with torch.autocast("cuda", enabled=False):
            loss.backward()`,
      "not for other steps, a penalty or an inference loop": `${SETUP}
    schedule = torch.optim.lr_scheduler.StepLR(opt, 1)
    with torch.autocast("cuda"):
        for t in range(9):
            env.step(model(x))
            noise_scheduler.step(x, t)
            schedule.step()
        torch.autograd.grad(out, x, create_graph=True)`,
      "not for a function that is only defined inside": `
    with torch.autocast("cuda"):
        def closure():
            loss.backward()
    closure()`,
      "not for another thing called backward": `
    with torch.autocast("cuda"):
        x = self.flow.backward(z)`,
    }),
  )("%s", ([, code]) => check("autocast-scope", code));
});

// One debug session over a job under torchrun: a sharded model, and workers that are started again.
import { spawn } from "node:child_process";
import { once } from "node:events";
import { expect, onTestFinished, test } from "vitest";
import { Adapter } from "../debug/adapter";
import { endpointIn } from "../debug/trainer";
import { venvPython } from "../paths";
import { folderWith } from "../run/sample";

const SHARDED = `
import torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.last, self.first = torch.nn.Linear(4, 2), torch.nn.Linear(4, 4)
    def forward(self, x):
        x = self.first(x)
        return self.last(x)
dist.init_process_group("gloo")
torch.manual_seed(0)
model, mesh = Model(), init_device_mesh("cpu", (2,))
for part in (model.first, model):
    fully_shard(part, mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(4):
    optimizer.zero_grad()
    model(torch.ones(3, 4)).sum().backward()
    optimizer.step()
`;

const RESTARTED = `
import os, torch
model = torch.nn.Sequential(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(4):
    if step == 2 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        os._exit(9)
    model(torch.ones(3, 4)).sum().backward()
    optimizer.step()
`;

async function debugJob(script: string, flags: string[], layer: string) {
  const runDir = folderWith({ "train.py": script });
  const torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"];
  const probe = ["-m", "ulpscope", "--dir", ".", "--wait", "train.py"];
  const job = spawn(venvPython, [...torchrun, ...flags, ...probe], {
    cwd: runDir,
    stdio: "ignore",
  });
  onTestFinished(() => void job.kill());
  const closed = once(job, "close");
  await endpointIn(runDir);
  const editor = await Adapter.begin("attach", { runDir }, (editor) =>
    editor.breakOn({ name: layer, condition: "step == 1 and rank == 0 and absmax(grad) > 0" }),
  );
  return { editor, closed };
}

test("a model that FSDP2 has sharded is stepped through", async () => {
  const { editor, closed } = await debugJob(SHARDED, ["--nproc-per-node", "2"], "first");
  const focused = async () => {
    const stops = [await editor.take("stopped"), await editor.take("stopped")];
    return stops.find(({ preserveFocusHint }) => !preserveFocusHint);
  };
  const { threadId, description } = await focused();
  expect(description).toBe("Paused in first at step 1");

  await editor.nextRequest({ threadId });
  expect(await editor.stop()).toBe("step: Paused in last at step 1, line 11");
  expect(await editor.values(editor.top, "Layer last")).toMatchObject({
    output: expect.stringMatching(/^fp32 \[3, 2\] · /),
  });
  expect(await editor.print("max(weight.grad)")).toMatch(/^-?\d/);
  expect(await editor.print("output[0, 0]")).toMatch(/^-?\d/);
  expect(await editor.print(":save")).toMatch(/^error: The model is sharded/);

  await editor.send("nextStep", { threadId });
  expect((await focused()).description).toBe("Paused in last at step 2");
  await editor.continueRequest({ threadId });
  expect(await closed).toEqual([0, null]);
});

test("a session follows a restart, with its breakpoints", async () => {
  const flags = ["--nproc-per-node", "1", "--max-restarts", "1"];
  const { editor, closed } = await debugJob(RESTARTED, flags, "0");
  const stop = "function breakpoint: Paused in 0 at step 1, line 8";
  expect(await editor.stop()).toBe(stop);
  expect(await editor.press("continue")).toBe(stop);
  expect(editor.output).toContain("Lost rank 0");
  await editor.send("continue", {});
  expect(await editor.take("exited")).toEqual({ exitCode: 0 });
  expect(await closed).toEqual([0, null]);
});

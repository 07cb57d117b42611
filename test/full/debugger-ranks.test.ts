import { spawn } from "node:child_process";
import { once } from "node:events";
import { expect, onTestFinished, test, vi } from "vitest";
import { Adapter } from "../debug/adapter";
import { endpointIn, PATIENCE } from "../debug/trainer";
import { venvPython } from "../paths";
import { folderWith } from "../run/sample";

// From step 3 on, rank 1 alone gets a batch that overflows the first layer.
const SCRIPT = `
import torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.manual_seed(0)
inner = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.LayerNorm(4), torch.nn.Linear(4, 1))
torch.nn.init.constant_(inner[0].weight, 1000)
inner[0].weight.data[:, 0] = -1000
model = torch.nn.parallel.DistributedDataParallel(inner)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
for step in range(6):
    size = 100.0 if step >= 3 and dist.get_rank() == 1 else 0.001
    with torch.autocast("cpu", torch.float16):
        loss = model(torch.full((2, 4), size)).float().square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"sum {sum(p.sum().item() for p in model.parameters())};", flush=True)
`;

test("through one address, ranks step together and are promoted together", async () => {
  const runDir = folderWith({ "train.py": SCRIPT });
  const torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"];
  const probe = ["--nproc-per-node", "2", "-m", "ulpscope", "--dir", ".", "--wait", "train.py"];
  const job = spawn(venvPython, [...torchrun, ...probe], { cwd: runDir });
  onTestFinished(() => void job.kill());
  let printed = "";
  job.stdout.on("data", (text) => {
    printed += text;
  });
  job.stderr.resume();
  const closed = once(job, "close");

  const { url, token } = await endpointIn(runDir);
  const editor = await Adapter.begin("attach", { url, token }, (editor) =>
    editor.breakOn({ name: "layer:2", condition: "step == 1" }),
  );
  const bothStop = async () => {
    const stops = [await editor.take("stopped"), await editor.take("stopped")];
    return stops.sort((a, b) => Number(!!a.preserveFocusHint) - Number(!!b.preserveFocusHint));
  };
  const [hit, other] = await bothStop();
  for (const { description } of [hit, other]) expect(description).toBe("Paused in 2 at step 1");

  await editor.send("nextStep", { threadId: hit.threadId });
  for (const { description } of await bothStop()) expect(description).toBe("Paused in 2 at step 2");

  await editor.continueRequest({ threadId: hit.threadId });
  const [origin, victim] = await bothStop();
  expect(origin.description).toBe("Paused on overflow at step 3");
  const { threads } = (await editor.threadsRequest()).body;
  expect(threads).toContainEqual({ id: origin.threadId, name: "rank 1" });
  expect(victim.preserveFocusHint).toBe(true);
  expect(await editor.print(":what-if")).toMatch(/^Precision\. With 0 in float32/);
  expect(await editor.print(":promote 0")).toMatch(/^Keeping 0/);
  expect(await editor.print(":skip")).toMatch(/^Skipping/);
  await editor.continueRequest({ threadId: origin.threadId });

  await vi.waitFor(() => expect(printed.match(/sum/g)).toHaveLength(2), PATIENCE);
  expect(await closed).toEqual([0, null]);
  const [first, second] = printed.match(/(?<=sum )[\d.]+/g) ?? [];
  expect(Number(first)).toBeGreaterThan(0);
  expect(second).toBe(first);
});

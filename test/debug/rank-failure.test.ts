// The Rank failures checkbox, over real processes that share a run folder.
import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test, vi } from "vitest";
import { endpointFiles } from "../../src/node/run/endpoints";
import { folderWith } from "../run/sample";
import { Adapter } from "./adapter";
import { endpointIn, PATIENCE, runTrainer } from "./trainer";

// Each rank fails in its own way when the test leaves it a file. Two are spared importing torch.
const SCRIPT = `
import os, time
rank = os.environ["RANK"]
if trains := rank in "03":
    import torch
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
while True:
    if trains:
        model(torch.ones(3, 4)).sum().backward()
        optimizer.step()
    time.sleep(0.02)
    if os.path.exists(rank):
        if rank == "1":
            os._exit(9)
        raise ValueError("bad batch on " + rank)
`;

test("a failed rank stops when its condition and hit count hold, and the others pause", async () => {
  const runDir = folderWith({ "train.py": SCRIPT });
  const exits = [0, 1, 2, 3].map((rank) =>
    runTrainer(["--dir", ".", "--wait", "--no-audits", "train.py"], runDir, {
      RANK: String(rank),
      WORLD_SIZE: "4",
    }),
  );
  await vi.waitFor(async () => expect(await endpointFiles(runDir)).toHaveLength(4), PATIENCE);
  const editor = await Adapter.begin("attach", { runDir }, (editor) =>
    editor.tick({ rankFailure: 'kind == "exc*" and hits == 2' }),
  );
  const threads = async () => (await editor.threadsRequest()).body.threads.map(({ name }) => name);
  const fail = async (rank: number) => {
    writeFileSync(join(runDir, String(rank)), "");
    await exits[rank];
  };

  // The first is killed, so the condition does not hold. The second is only the first hit.
  for (const rank of [1, 2]) {
    await fail(rank);
    await vi.waitFor(async () => expect(await threads()).not.toContain(`rank ${rank}`), PATIENCE);
  }
  expect(editor.unread).toEqual([]);

  await fail(3);
  const { threadId, description, text } = await editor.take("stopped");
  expect(description).toMatch(/^Failed at step \d+$/);
  expect(text).toBe("rank 3 raised ValueError: bad batch on 3");
  [editor.top] = await editor.frames(threadId);
  expect(editor.top?.line).toBe(16);
  expect(await editor.print("rank * 2 == 6 and step > 0")).toBe("true");
  expect(await editor.print('kind == "exception" and grad_norm > 0')).toBe("true");
  expect(await editor.stop()).toMatch(/^pause: Paused .*at step \d+/);
  expect(await threads()).toEqual(["rank 0", "rank 3"]);

  await editor.send("continue", {});
  await vi.waitFor(async () => expect(await threads()).toEqual(["rank 0"]), PATIENCE);
});

test("a crash is told from a kill, and has its step and line", async () => {
  const script = SCRIPT.replace("time.sleep(0.02)", "if next(steps) == 49: ctypes.string_at(0)");
  const runDir = folderWith({
    "train.py": `import ctypes, itertools; steps = itertools.count()${script}`,
  });
  void runTrainer(["--dir", ".", "--wait", "--no-audits", "train.py"], runDir, { RANK: "0" });
  await endpointIn(runDir);
  const editor = await Adapter.begin("attach", { runDir }, (editor) =>
    editor.tick({ rankFailure: 'kind == "crash" and grad_norm > 0' }),
  );
  expect(await editor.stop()).toBe("exception: Failed at step 50, line 12");
});

test.each(["nan(output) > 0", 'layer == "head"'])("%s cannot be its condition", async (text) => {
  const editor = new Adapter();
  await editor.initializeRequest();
  expect(await editor.tick({ rankFailure: text })).toMatchObject([
    { verified: false, message: expect.stringMatching(/^A rank that has failed has no tensors/) },
  ]);
});

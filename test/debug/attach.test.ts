import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test, vi } from "vitest";
import { scratch } from "../paths";
import { folderWith } from "../run/sample";
import { Adapter } from "./adapter";
import {
  caseScript,
  endpointIn,
  IDLE,
  PATIENCE,
  recorded,
  runTrainer,
  UNTIL_TOLD,
} from "./trainer";

test("an overflow stops the run at its origin, for every editor", async () => {
  const runDir = scratch();
  const script = caseScript("steady_overflow");
  const exit = runTrainer(["--dir", runDir, "--wait", script]);
  await endpointIn(runDir);
  const editor = await Adapter.begin("attach", { runDir });

  const { threadId, reason } = await editor.take("stopped");
  expect(reason).toBe("exception");
  expect((await editor.threadsRequest()).body.threads).toEqual([{ id: threadId, name: "rank 0" }]);

  const frames = await editor.frames(threadId);
  const [top, parent] = frames;
  expect(top).toMatchObject({ name: "blocks.2.down", source: { path: script }, line: 19 });
  expect(parent?.name).toBe("blocks.2");

  const exception = (await editor.exceptionInfoRequest({ threadId })).body;
  expect(exception.exceptionId).toContain("step 28");
  expect(exception.description).toMatch(/blocks\.2\.down.*Fix: .*bfloat16/s);

  expect(await editor.values(top, "Step")).toMatchObject({
    step: "28",
    loss: "NaN",
    "loss scale": expect.stringMatching(/^\d+$/),
  });
  expect((await editor.values(top, "Failing operation")).result).toMatch(
    /^fp16 \[64, 32\] · 1 Inf/,
  );
  expect(await editor.values(top, "Layer blocks.2.down")).toMatchObject({
    "compute dtype": "float16",
    input: expect.stringMatching(/^fp16 \[64, 128\] · -\d+ to \d+$/),
    output: expect.stringContaining("1 Inf"),
    weight: expect.stringMatching(/^fp32 \[32, 128\]/),
    "weight.grad": expect.stringContaining("NaN"),
    "weight.exp_avg": expect.stringMatching(/^fp32/),
  });
  expect(await editor.values(parent, "Layer blocks.2", "down", "output")).toMatchObject({
    inf: "1",
  });

  const latecomer = await Adapter.begin("attach", { runDir });
  expect((await latecomer.take("stopped")).description).toBe("Paused on overflow at step 28");
  await latecomer.continueRequest({ threadId });
  await editor.take("continued");

  expect(await editor.take("exited")).toEqual({ exitCode: 0 });
  await editor.take("terminated");
  expect(editor.unread).toEqual([]);
  expect(await exit).toBe(0);
});

test("a run can be paused, stepped and left, and outlives its editors", async () => {
  const runDir = scratch();
  const finish = join(runDir, "finish");
  const exit = runTrainer(["--dir", runDir, UNTIL_TOLD, finish]);
  const { url, token } = await endpointIn(runDir);

  const refused = Adapter.begin("attach", { url, token: "not-the-token" });
  await expect(refused).rejects.toThrow(/^The token is wrong for the probe at 127\.0\.0\.1:\d+\./);

  const heldStep = async (editor: Adapter, expectedReason: string) => {
    const { threadId, reason } = await editor.take("stopped");
    expect(reason).toBe(expectedReason);
    return Number((await editor.values((await editor.frames(threadId))[0], "Step")).step);
  };
  const pause = async (editor: Adapter) => {
    await editor.pauseRequest({ threadId: 1 });
    return heldStep(editor, "pause");
  };
  const trainsPast = (step: number) =>
    recorded(runDir, (it) => (it.metrics.latestStep ?? 0) > step);

  const editor = await Adapter.begin("attach", { url, token });
  let step = await pause(editor);
  for (const button of ["next", "stepOut", "stepIn"]) {
    await editor.send(button, { threadId: 1 });
    expect(await heldStep(editor, "step")).toBe(++step);
  }
  await editor.continueRequest({ threadId: 1 });
  await trainsPast(step);

  step = await pause(editor);
  await editor.disconnectRequest({ terminateDebuggee: true });
  await trainsPast(step);
  expect(editor.output).not.toContain(token);

  const doomed = await Adapter.begin("attach", { runDir });
  step = await pause(doomed);
  await doomed.kill();
  await trainsPast(step);

  writeFileSync(finish, "");
  expect(await exit).toBe(0);
  const reader = await Adapter.begin("attach", { runDir });
  expect(await reader.stop()).toMatch(/^pause: End of the record \(finished, \d+ steps\)/);
});

test("each rank is a thread, and the session lasts until the last one goes", async () => {
  const runDir = folderWith({ "idle.py": IDLE });
  const startRank = (RANK: string) =>
    runTrainer(["--dir", ".", "--wait", "idle.py"], runDir, { RANK, WORLD_SIZE: "2" });
  const first = startRank("1");
  const { pid } = await endpointIn(runDir);
  const editor = await Adapter.begin("attach", { runDir });
  const threadsAre = (...names: string[]) =>
    vi.waitFor(async () => {
      expect((await editor.threadsRequest()).body.threads.map(({ name }) => name)).toEqual(names);
    }, PATIENCE);

  const late = startRank("0");
  await threadsAre("rank 0", "rank 1");
  process.kill(pid, "SIGKILL");
  await first;
  await threadsAre("rank 0");
  expect(editor.output).toContain("Lost rank 1");
  expect(editor.unread).toEqual([]);

  writeFileSync(join(runDir, "finish"), "");
  await editor.take("terminated");
  expect(await late).toBe(0);
});

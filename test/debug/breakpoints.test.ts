// Transcripts of sessions with real trainers: each kind of breakpoint, and each kind of step.
import { execFile } from "node:child_process";
import { join } from "node:path";
import { promisify } from "node:util";
import { expect, test, vi } from "vitest";
import { scratch, venvPython } from "../paths";
import { folderWith } from "../run/sample";
import { Adapter } from "./adapter";
import { caseScript, endpointIn, lineOf, PATIENCE, runTrainer, STEPPING } from "./trainer";

const [UP, RARE, DOWN, BLOCK, HEAD, MODEL, UPDATE] = "up rare down block head model update"
  .split(" ")
  .map((comment) => lineOf(STEPPING, comment)) as [number, ...number[]];

async function attach(script: string, setBreakpoints: (editor: Adapter) => Promise<unknown>) {
  const runDir = scratch();
  void runTrainer(["--dir", runDir, "--wait", script]);
  await endpointIn(runDir);
  return Adapter.begin("attach", { runDir }, setBreakpoints);
}

test("every breakpoint and step stops where it should, and none changes the result", async () => {
  const launch = { python: venvPython, runDir: scratch(), program: STEPPING };
  const editor = await Adapter.begin("launch", launch, (editor) =>
    editor.breakOn(
      { name: "layer:blocks.*.down", condition: "step == 1 and max(input) <= 1" },
      { name: "layer:nowhere" },
      { name: "layer:blocks" },
      { name: "layer:spare" },
      { name: "layer:head", condition: "nan(wieght) > 0" },
    ),
  );
  const transcript = [await editor.stop()];
  const press = async (...buttons: string[]) => {
    for (const button of buttons) transcript.push(`${button} → ${await editor.press(button)}`);
  };
  const paused = (place: string, step: number, line?: number) =>
    `Paused ${place} at step ${step}, line ${line}`;

  expect((await editor.frames(1)).map(({ name, line }) => [name, line])).toEqual([
    ["blocks.0.down", DOWN],
    ["blocks.0", DOWN],
    ["Model", BLOCK],
    ["<module>", MODEL],
  ]);
  expect([...editor.breakpoints.values()].map((it) => it.verified || it.message)).toEqual([
    true,
    expect.stringMatching(/^No layer matches nowhere/),
    "blocks only holds layers. Break on those: blocks.*",
    expect.stringMatching(/^It did not run on step 1/),
    expect.stringMatching(/^head has no tensor wieght/),
  ]);

  await press("stepBack", "stepOut", "next", "stepIn", "next", "continue");
  await editor.breakOn();
  await press("stepOut", "next", "next", "next", "stepIn", "stepIn", "nextStep");
  expect(transcript.splice(0)).toEqual([
    `function breakpoint: ${paused("in blocks.0.down", 1, DOWN)}`,
    `stepBack → step: ${paused("in blocks.0.up", 1, UP)}`,
    // As in any debugger, a breakpoint on the way wins.
    `stepOut → function breakpoint: ${paused("in blocks.0.down", 1, DOWN)}`,
    `next → step: ${paused("in blocks.1", 1, BLOCK)}`,
    `stepIn → step: ${paused("in blocks.1.up", 1, UP)}`,
    `next → function breakpoint: ${paused("in blocks.1.down", 1, DOWN)}`,
    // In the second micro-batch.
    `continue → function breakpoint: ${paused("in blocks.0.down", 1, DOWN)}`,
    `stepOut → step: ${paused("in blocks.0", 1, BLOCK)}`,
    `next → step: ${paused("in blocks.1", 1, BLOCK)}`,
    `next → step: ${paused("in head", 1, HEAD)}`,
    `next → step: ${paused("before the update", 1, UPDATE)}`,
    `stepIn → step: ${paused("in Model", 2, MODEL)}`,
    `stepIn → step: ${paused("in blocks.0", 2, BLOCK)}`,
    `nextStep → step: ${paused("in blocks.0", 3, BLOCK)}`,
  ]);

  const lines = [{ line: RARE ?? 0, hitCondition: "2" }, { line: UPDATE ?? 0 }];
  await editor.breakAt(STEPPING, ...lines);
  await vi.waitFor(() => {
    expect([...editor.breakpoints.values()].slice(-2)).toMatchObject([
      { verified: true },
      { verified: false, message: expect.stringContaining("not in the forward of any layer") },
    ]);
  }, PATIENCE);
  await editor.tick({ nonFinite: undefined, skipped: "loss_scale == 8", spike: undefined });
  await press("continue", "next", "reverseContinue", "continue");
  expect((await editor.exceptionInfoRequest({ threadId: 1 })).body.description).toBe(
    "The gradients are not finite at a loss scale of 8, so this update is skipped.",
  );
  const condition = "step > 8 and underflow(grad, fp16) < 100% and absmax(weight.grad) > 0";
  await editor.breakOn({ name: "head", condition, hitCondition: "% 20" });
  await press("continue", "continue");
  await editor.breakOn();
  await press("continue");
  expect(transcript).toEqual([
    `continue → breakpoint: ${paused("in blocks.1", 4, RARE)}`,
    `next → step: ${paused("in blocks.1.down", 4, DOWN)}`,
    `reverseContinue → breakpoint: ${paused("in blocks.1", 4, RARE)}`,
    `continue → exception: ${paused("on skipped step", 6, UPDATE)}`,
    `continue → function breakpoint: ${paused("in head", 18, HEAD)}`,
    `continue → function breakpoint: ${paused("in head", 28, HEAD)}`,
    `continue → exception: ${paused("on loss spike", 30, UPDATE)}`,
  ]);

  await editor.continueRequest({ threadId: 1 });
  expect(await editor.take("exited")).toEqual({ exitCode: 0 });
  const { stdout } = await promisify(execFile)(venvPython, [STEPPING]);
  expect(editor.output).toContain(stdout);
  expect(editor.output).not.toContain("turned off");
});

test("watches, hovers, completion and commands", async () => {
  const editor = await attach(STEPPING, (editor) =>
    editor.breakAt(STEPPING, { line: DOWN ?? 0, condition: 'step == 2 and layer == "*.0"' }),
  );
  await editor.stop();
  const printed = async (...expressions: string[]) =>
    Promise.all(expressions.map((expression) => editor.print(expression)));

  // The first block's input is the batch: 0 to 11, in sixteenths.
  expect(
    await printed(
      "input",
      "input[1, ::2]",
      "blocks[0].input[-1, -1] * 16",
      "mean(input) * 16",
      "std(input[0]) * 16 > 1.29 and not skipped",
      "zeros(input)",
      "underflow(input, e2m1)",
      "saturation(input, e2m1, tensorwise)",
      "step + loss_scale",
      "max(up.output) == max(model.blocks.0.up.output)",
      "input[5]",
      "nothing",
      "max(up)",
    ),
  ).toEqual([
    "fp32 [3, 4] · 0 to 0.6875",
    "fp32 [2] · [0.25, 0.375]",
    "11",
    "5.5",
    "true",
    "8.33%",
    "36.4%",
    "0%",
    "10",
    "true",
    expect.stringMatching(/^error: input cannot be sliced so: index 5 is out of bounds/),
    "error: There is no nothing in blocks.0 on this step.",
    "error: up is a layer. Name a tensor, as in up.output.",
  ]);
  expect(await editor.print("check(input, cast:float4_e2m1fn)")).toMatch(/dB · 36\.4% underflow/);
  expect(await editor.print("check(up.weight)")).toMatch(/bf16/);
  expect(await editor.print("hidden", "hover")).toMatch(/^fp32 \[3, 8\]/);
  expect(await editor.print("self.down", "hover")).toMatch(/^Linear/);
  expect(await editor.print("input", "hover")).toMatch(/^error/);
  expect(await editor.print(":skip", "watch")).toMatch(/^error/);

  const { top } = editor;
  expect(Object.keys(await editor.values(top, "Locals, as forward returned"))).toEqual([
    "x",
    "hidden",
  ]);
  expect(await editor.values(top, "Layer blocks.0", "input", "first values")).toMatchObject({
    "[1, 0]": "0.25",
  });
  expect(await editor.values(top, "Step", "scaler")).toMatchObject({ growth_interval: "2000" });

  const completed = async (text: string) => {
    const args = { text, column: text.length + 1, frameId: top?.id };
    return (await editor.completionsRequest(args)).body.targets.map(({ label }) => label);
  };
  expect(await completed("max(blocks.1.d")).toEqual(["down"]);
  expect(await completed("up.weight.")).toEqual(["grad", "step", "exp_avg", "exp_avg_sq"]);
  expect(await completed("1 < un")).toEqual(["underflow"]);
  expect(await completed("underflow(grad[0, :], e")).toEqual(["e4m3", "e5m2", "e2m1"]);
  expect(await completed(":s")).toEqual(["skip", "scale", "save", "step"]);

  const folder = join(scratch(), "out");
  expect(await editor.print(`:export ${folder}`)).toMatch(/reproduce\.py, without batch data/);
  expect(await editor.print(`:export ${folder}`)).toMatch(/holds a reproduction already/);
  expect(await editor.print(":scale much")).toBe("error: Write :scale NUMBER");
  expect(await editor.print(":promote blocks.1 bf16")).toBe(
    "Keeping blocks.1 in bfloat16 from now on.",
  );
  expect(await editor.print(":demote")).toBe("Running blocks.1 as the script says again.");

  // The second micro-batch has values of its own.
  await editor.press("continue");
  expect(await editor.print("min(input) * 16")).toBe("100");
  expect((await editor.values(editor.top, "Layer blocks.0")).input).toContain("6.25 to 6.938");
});

test("a fault is stepped through and judged, and a silent one stops when asked", async () => {
  const editor = await attach(caseScript("case_02"), (editor) =>
    editor.tick({ nonFinite: 'layer == "layers.*" and hits == 1' }),
  );
  expect(await editor.stop()).toBe("exception: Paused on masked row at step 24, line 18");
  expect(await editor.print("nan(weights) > 0 and nan(scores) == 0")).toBe("true");
  expect(await editor.print(":what-if")).toMatch(/^Data or maths, not precision\..*masked row/);
  expect(await editor.press("next")).toBe("step: Paused in layers.0.proj at step 24, line 19");
  expect((await editor.values(editor.top, "Layer layers.0.proj")).input).toContain("NaN");

  const silent = await attach(caseScript("case_08"), (editor) =>
    editor.tick({ silent: undefined }),
  );
  expect(await silent.stop()).toMatch(/^exception: Paused on clip before unscale .* line 31/);
});

test("a cause that comes back in another layer is told and cured there", async () => {
  const script = `
import torch
model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False) for _ in range(2)))
optimizer = torch.optim.SGD(model.parameters(), lr=0)
for weights in ((1e3, 1e3), (1, 1), (4e4, 1e-3)):
    for layer, weight in zip(model, weights):
        layer.weight.data.fill_(weight)
    with torch.autocast("cpu", torch.float16):
        model(torch.ones(1, 2)).float().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
`;
  const editor = await attach(join(folderWith({ "train.py": script }), "train.py"), async () => {});
  expect(await editor.stop()).toBe("exception: Paused on overflow at step 0, line 9");
  await editor.print(":promote 1");
  await editor.print(":skip");
  expect(await editor.press("continue")).toBe("exception: Paused on overflow at step 2, line 9");
  expect((await editor.exceptionInfoRequest({ threadId: 1 })).body).toMatchObject({
    exceptionId: "overflow · step 2",
    description: expect.stringMatching(
      /^It is back at step 2, in 0\. It began at step 0: .* in 1 /,
    ),
  });
  expect(await editor.print(":what-if")).toMatch(/^Precision\. With 0 in float32/);
});

test("a breakpoint inside a compiled region is unverified, with the reason", async () => {
  const script = `
import torch
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 1))
compiled = torch.compile(model, backend="eager")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    compiled(torch.ones(2, 4)).sum().backward()
    optimizer.step()
`;
  const editor = await attach(join(folderWith({ "train.py": script }), "train.py"), (editor) =>
    editor.breakOn({ name: "layer:1" }, { name: "layer:Sequential", hitCondition: "2" }),
  );
  expect(await editor.stop()).toMatch(/^function breakpoint: Paused in Sequential at step 1/);
  expect([...editor.breakpoints.values()].map((it) => it.verified || it.message)).toEqual([
    expect.stringMatching(/^1 is inside a compiled region/),
    true,
  ]);
  expect(await editor.print("1.output")).toMatch(/^fp32 \[2, 1\]/);
  expect(await editor.print(":promote 0")).toMatch(/^error: 0 runs compiled/);
});

test("the next training step lands before a later breakpoint, and ends the old stop's actions", async () => {
  const editor = await attach(STEPPING, (editor) => editor.breakOn({ name: "layer:head" }));
  await editor.stop();
  const inBlock = (step: number) => `step: Paused in blocks.1 at step ${step}, line ${BLOCK}`;
  expect(await editor.press("stepBack")).toBe(inBlock(0));
  const { body: old } = await editor.send("heldStop", {});
  expect(await editor.press("nextStep")).toBe(inBlock(1));
  await expect(editor.send("act", { action: "skip", ...old })).rejects.toThrow("is over");
  await expect(editor.send("resume", old)).rejects.toThrow("is over");
  expect(await editor.press("continue")).toContain("Paused in head at step 1");
});

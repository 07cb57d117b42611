// Everyday actions do what they say, in real VS Code and with real trainers.
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { RunFolder } from "../../src/node/run/folder";
import { storyOfRun } from "../../src/node/run/source";
import { recorded, runTrainer } from "../debug/trainer";
import { eventually } from "../editor/driver";
import { fixtures } from "../paths";
import { folderWith, SAMPLE, sampleWith } from "../run/sample";
import { openWith } from "./newcomer";

/**
 * Trains until it is ended. `second` overflows float16 on the steps for which `fails` holds, and
 * such a step's update writes NaN into the weights.
 */
const trainer = (fails: string, steps = 100_000) => `import time
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 1)
        nn.init.constant_(self.second.weight, 1.0)

    def forward(self, x, shift):
        return self.second(self.first(x) + shift).float()

torch.manual_seed(0)
model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
for step in range(${steps}):
    optimizer.zero_grad()
    with torch.autocast("cpu", dtype=torch.float16):
        output = model(torch.randn(8, 4), 30000.0 if ${fails} else 0.0)
    (output.square().mean() / 1000).backward()
    optimizer.step()
    time.sleep(0.05)
`;

test("a reload keeps a launched trainer and its stop, attaches again, and can still restart it", async () => {
  const files = { "train.py": trainer("step == 3") };
  const { editor, page, runs, launch, status, toast, toolbar } = await openWith(files);
  await launch();
  await status("stopped at step 3").waitFor();
  await editor.reload();
  await page.locator(".exception-widget", { hasText: "second" }).waitFor();
  await editor.screenshot("everyday-reloaded");
  expect(await toast("overflowed").count()).toBe(0);
  const [run = ""] = runs();
  await editor.runCommand("Ulpscope: Skip This Update");
  await recorded(run, ({ actions }) => actions.length > 0);
  await toolbar(/^Continue/).click();
  await status("live, step").waitFor();

  await editor.reload();
  await toolbar(/^Pause/).waitFor();
  const { nextStep } = await recorded(run, () => true);
  await recorded(run, (process) => process.nextStep > nextStep + 5);
  expect(runs()).toHaveLength(1);

  await toolbar(/^Restart/).click();
  await recorded(run, ({ isCancelled, end }) => isCancelled && end !== undefined);
  await status("stopped at step 3").waitFor();
  expect(runs()).toHaveLength(2);
}, 400_000);

test("after a fix, Restart is a new run, and the old one ended by Stop with no incident", async () => {
  const files = { "train.py": trainer("step == 3") };
  const { editor, folder, runs, launch, status, toolbar } = await openWith(files);
  await launch();
  await status("stopped at step 3").waitFor();
  writeFileSync(join(folder, "train.py"), trainer("False"));
  await toolbar(/^Restart/).click();
  const overview = await editor.webview("text=No numerical errors or warnings so far");
  await overview.getByRole("button", { name: "1 other run" }).waitFor();
  await overview.getByRole("button", { name: "Detach" }).waitFor();
  await toolbar(/^Stop/).click();
  await status(/train\.py: ended by Stop, \d+ steps?\s*$/).waitFor();
  await editor.screenshot("everyday-restarted");
  const folders = await Promise.all(runs().map((it) => RunFolder.read(it)));
  expect(folders.map((it) => storyOfRun(it).incidents)).toEqual([[], []]);
});

test("a double click starts one trainer", async () => {
  const { editor, page, runs, launch, status, toast } = await openWith({
    "train.py": trainer("False"),
  });
  await page.getByRole("tab", { name: "Ulpscope" }).click();
  const overview = await editor.webview("text=its origin and a fix");
  await overview.getByRole("button", { name: "Debug Training Script" }).dblclick();
  await status("live, step").waitFor();
  await launch();
  await toast("train.py is already running").waitFor();
  expect(runs()).toHaveLength(1);
});

test("a verdict lasts as long as its stop, and its old button changes no later step", async () => {
  const files = { "train.py": trainer("step == 3") };
  const { editor, page, runs, launch, status, toast, toolbar, pick } = await openWith(files);
  await launch();
  await page.locator(".exception-widget").waitFor();
  await toolbar("What If").click();
  await pick("Find the fewest layers");
  await toast("Precision is the cause.").waitFor();
  await editor.runCommand("Notifications: Clear All Notifications");
  const overview = await editor.webview("[aria-label='What If']");
  expect(await overview.getByLabel("What If").innerText()).toContain("also skips this update");
  await editor.screenshot("everyday-verdict");

  await editor.runCommand("Ulpscope: Skip This Update");
  await recorded(runs()[0] ?? "", ({ actions }) => actions.length > 0);
  await status("What If: Precision").click();
  await toolbar("Step to Next Training Step").click();
  await status("stopped at step 4").waitFor();
  await status("What If").waitFor({ state: "hidden" });
  await overview.getByLabel("What If").waitFor({ state: "detached" });
  await editor.runCommand("Notifications: Show Notifications");
  await page.getByRole("button", { name: "Keep in fp32 and Continue" }).click();
  await page.getByText("a stop that is over").first().waitFor();
  const { actions, stop } = await recorded(runs()[0] ?? "", () => true);
  expect([actions.map(({ action, step }) => [action, step]), stop?.step]).toEqual([
    [["skip", 3]],
    4,
  ]);
});

test("a layer shows its breakpoint and its promotion, and the next step lands where it was", async () => {
  const files = { "train.py": trainer("step == 3") };
  const { editor, page, launch, status, toolbar, pick, pane } = await openWith(files);
  const layer = (name: RegExp) => pane("Layers").getByRole("treeitem", { name });
  await launch();
  await layer(/^second · overflow/).waitFor();
  await page.locator(".exception-widget").waitFor();
  await toolbar("What If").click();
  await pick("Find the fewest layers");
  const overview = await editor.webview("[aria-label='What If']");
  await overview.getByRole("button", { name: "Keep in fp32", exact: true }).click();
  await layer(/^second · kept in fp32/).waitFor();
  await overview.getByRole("button", { name: /^Step 3: Keeping second in float32/ }).waitFor();

  await editor.runCommand("Ulpscope: Break on Layer…");
  await editor.answer("A layer's path", "sec*");
  await layer(/^second · ◆ breakpoint/).waitFor();
  expect(await layer(/breakpoint/).count()).toBe(1);
  await toolbar("Step Back").click();
  await toolbar("Step to Next Training Step").click();
  await status("stopped at step 4").waitFor();
  await editor.runCommand("Notifications: Clear All Notifications");
  await editor.screenshot("everyday-marks");
  await editor.runCommand("View: Show Run and Debug");
  await page.locator(".call-stack-state-message", { hasText: "in first at step 4" }).waitFor();
});

test("when rank 1 raises, the overview says so with a link, and Layers shows it without ticks", async () => {
  const raising = readFileSync(join(fixtures, "ranks", "train.py"), "utf8").replace(
    "        loss = model(",
    "        if rank == 1 and optimizer.state:\n            raise ValueError('bad shard')\n$&",
  );
  const { editor, page, folder, status, pane } = await openWith({
    "notes.txt": "",
    "train.py": raising,
  });
  expect(await runTrainer(["train.py"], folder)).toBe(1);
  await page.getByRole("tab", { name: "Ulpscope" }).click();
  const overview = await editor.webview("text=rank 1 raised ValueError: bad shard");
  expect(await overview.locator("main").innerText()).not.toContain("No numerical");
  await status("train.py: failed").waitFor();
  await pane("Layers")
    .locator(".description", { hasText: "rank 1" })
    .waitFor({ state: "attached" });
  await pane("Layers")
    .getByRole("treeitem", { name: /^first/ })
    .waitFor();
  expect(await pane("Layers").locator(".codicon-check").count()).toBe(0);
  const line = raising.split("\n").findIndex((it) => it.includes("bad shard")) + 1;
  await overview.getByRole("button", { name: `train.py:${line}` }).click();
  await page.locator(".statusbar-item", { hasText: `Ln ${line},` }).waitFor();
  await editor.screenshot("everyday-rank-raised");
  await editor.runCommand("View: Close All Editors");
  await status(`Ln ${line},`).waitFor({ state: "hidden" });
  await editor.runCommand("Ulpscope: Go to First Fault");
  await status(`Ln ${line},`).waitFor();
});

test("steps on NaN weights lower the goodput, and a reused folder lists both runs", async () => {
  const files = { "train.py": trainer("step == 20", 45), "clean.py": trainer("False", 3) };
  const { editor, folder, pane } = await openWith(files);
  for (const script of Object.keys(files)) await runTrainer(["--dir", "run", script], folder);
  await editor.showSidebar("Runs");
  await editor.webview("main:has(h1:has-text('clean.py')) >> text=No numerical errors");
  await pane("Runs").getByRole("treeitem").filter({ hasText: "train.py" }).click();
  await editor.webview(".fix");
  await editor.runCommand("Ulpscope: Open Timeline");
  const timeline = await editor.webview("text=/Goodput.*on steps with NaN or Inf/");
  await timeline.locator(".span.nonFinite").waitFor();
  // 25 of its 45 steps are lost. The margin is for a busy machine, whose steps are uneven.
  const [, percent] =
    /Goodput ([\d.]+)%/.exec(await timeline.locator(".goodput").innerText()) ?? [];
  expect(Number(percent)).toBeLessThan(75);
  await editor.screenshot("everyday-goodput");
});

test("a run from Open Run Folder is there after a reload", async () => {
  const { editor, page, status } = await openWith({ "train.py": "" });
  const outside = folderWith({ "p.ulpscope.jsonl": SAMPLE });
  await editor.runCommand("Ulpscope: Open Run Folder…");
  const dialog = page.locator(".quick-input-widget", { hasText: "Open Run Folder" });
  await dialog.locator(".monaco-list-row").first().waitFor();
  await dialog.locator("input[type=text]").fill(`${outside}/`);
  // OK does nothing until the dialog has listed the typed folder.
  await eventually(async () => {
    if (await dialog.isVisible()) await dialog.getByRole("button", { name: "OK" }).click();
    await status("train.py: finished").waitFor({ timeout: 5000 });
  });
  await editor.reload();
  await status("train.py: finished").waitFor();
});

test("steps that were not watched are named, and nothing has a tick", async () => {
  const message = "Steps from 2 on ran inside a CUDA graph.";
  const events = [
    { type: "gap", part: "graph", step: 2, unwatched: true, message },
    { type: "end", steps: 9, exitCode: 0 },
  ].map((it, index) => `${JSON.stringify({ ...it, seq: 9 + index, time: 1790000009 })}\n`);
  const files = { "train.py": "", "p.ulpscope.jsonl": sampleWith({}, 9) + events.join("") };
  const { editor, page, status, pane } = await openWith(files);
  await status("partly watched").click();
  await editor.webview(`[aria-label='Not watched']:has-text("${message}")`);
  await pane("Layers").getByRole("treeitem").first().waitFor();
  expect(await page.locator(".sidebar .codicon-check").count()).toBe(0);
  await editor.setTheme("light");
  await editor.screenshot("everyday-unwatched-light");
});

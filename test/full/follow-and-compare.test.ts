// Renamed saves, comparisons and offered code, in the packaged extension in real VS Code.
import { execFile } from "node:child_process";
import { cpSync, mkdirSync, renameSync, rmSync, utimesSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import type { Frame, Locator } from "playwright-core";
import { afterAll, afterEach, beforeAll, expect, test } from "vitest";
import { written } from "../checkpoint/answers";
import { recorded, runTrainer } from "../debug/trainer";
import { Editor } from "../editor/driver";
import { root, scratch, venvPython } from "../paths";

const folder = scratch();
const at = (...names: string[]) => join(folder, ...names);
let samples: string;
let editor: Editor;

beforeAll(async () => {
  samples = await written("checkpoint/write_comparisons.py");
  editor = await Editor.open({ folder });
}, 600_000);
afterEach(async ({ task }) => {
  if (task.result?.state === "fail") await editor.screenshot(`failed-${task.id}`);
  await editor.runCommand("View: Close All Editors");
});
afterAll(() => editor?.close());

function row(text: string | RegExp): Locator {
  const pane = editor.pane("Checkpoints");
  return pane.getByRole("treeitem").filter({ hasText: text }).first();
}

/** Copies a sample into the workspace, as if it had been saved `minutes` ago. */
function place(sample: string, name: string, minutes: number): void {
  cpSync(join(samples, sample), at(name));
  const seconds = Date.now() / 1000 - 60 * minutes;
  utimesSync(at(name), seconds, seconds);
}

async function compareWith(page: Frame, name: string): Promise<void> {
  await page.getByRole("button", { name: "Compare…" }).click();
  await editor.page.locator(".quick-input-widget").getByText("Another file…").click();
  const dialog = editor.page.locator(".quick-input-widget");
  await dialog.getByText(name, { exact: true }).click();
}

async function showRun(name: string): Promise<void> {
  await editor.runCommand("Ulpscope: Refresh Runs");
  await editor.runCommand("Ulpscope: Show Run…");
  await editor.page.locator(".quick-input-widget").getByText(`runs/${name}`).click();
  await editor.runCommand("Ulpscope: Focus on Checkpoints View");
}

test("the torchrun example's renamed save is clean, and is followed when it is moved", async () => {
  const runDir = at(".ulpscope", "runs", "restart");
  const example = join(root, "examples", "torchrun_restart", "run.py");
  await promisify(execFile)(venvPython, [example, "--dir", runDir]);
  await showRun("restart");
  await row(/latest\.pt.*clean.*step 200/).click();
  const page = await editor.webview("text=Safe to resume");
  expect(await row("train.py").innerText()).not.toContain("deleted");

  mkdirSync(at("kept"));
  renameSync(join(runDir, "latest.pt"), at("kept", "final.pt"));
  await row(/final\.pt.*clean/).waitFor();
  await page.getByText("It has moved to kept/final.pt").waitFor();
  await editor.screenshot("follow-moved");

  rmSync(at("kept", "final.pt"));
  await page.getByText("This checkpoint is gone").waitFor();
  expect(await page.getByText("Safe to resume").count()).toBe(0);
  await row("1 deleted or elsewhere").waitFor();
  await editor.screenshot("follow-gone");
}, 600_000);

test("files and folders that a trainer renames are listed by their final names", async () => {
  const script = join(root, "test", "checkpoint", "renaming_trainer.py");
  expect(await runTrainer(["--dir", at(".ulpscope", "runs", "renames"), script], folder)).toBe(0);
  await showRun("renames");
  await row(/renaming_trainer\.py.*9 checkpoints$/).waitFor();
  await editor.runCommand("Ulpscope: Open Checkpoint of Run…");
  await editor.page.locator(".quick-input-widget").getByText("sharded-7").click();
  await editor.webview("text=Safe to resume");
  await editor.screenshot("follow-series");
});

test("the older is A, NaN comes first, and the verdict follows the files", async () => {
  place("sound.pt", "early.pt", 10);
  place("nan_elsewhere.pt", "late.pt", 5);
  await editor.openFile("early.pt");
  const page = await editor.webview("text=Compare…");
  await compareWith(page, "late.pt");
  const first = page.getByRole("list", { name: "Verdict" }).getByRole("listitem").first();
  await page.getByText("A is early.pt · B is late.pt").waitFor();
  await first.getByText("B holds 1 NaN and 1 Inf").waitFor();
  await first.getByRole("img", { name: "error" }).waitFor();
  await editor.screenshot("compare-nan");

  await page.getByRole("button", { name: "Swap A and B" }).click();
  await page.getByText("A is late.pt · B is early.pt").waitFor();
  await first.getByText("A holds 1 NaN and 1 Inf").waitFor();

  place("sound.pt", "late.pt", 1);
  await first.getByText("A and B hold the same values.").waitFor();
  rmSync(at("late.pt"));
  await page.getByText("A was deleted").waitFor();
  expect(await first.count()).toBe(0);
  await editor.screenshot("compare-gone");
});

test("a trainer that has gone NaN is B, and its tied weights are not missing", async () => {
  const script = join(root, "test", "full", "spoiled_trainer.py");
  const runDir = at(".ulpscope", "runs", "spoiled");
  const exit = runTrainer(["--dir", runDir, script], folder);
  try {
    await recorded(runDir, ({ findings }) => findings.size > 0);
    await showRun("spoiled");
    await row("before-nan").click();
    const page = await editor.webview("text=Compare…");
    await page.getByRole("button", { name: "Compare…" }).click();
    await editor.page.locator(".quick-input-widget").getByText("state in memory").click();
    const verdict = page.getByRole("list", { name: "Verdict" });
    await verdict.getByText(/^B holds .* NaN/).waitFor();
    expect(await verdict.innerText()).toMatch(/Tied weights are saved once in A/);
    expect(await verdict.innerText()).not.toMatch(/Only B has "\d|Never moved/);
    await page.getByRole("row", { name: /2\.weight .*NaN in B, tied/ }).waitFor();
    await editor.screenshot("compare-trainer");
  } finally {
    writeFileSync(at("stop"), "");
  }
  await exit;
});

test("a quantized weight is compared by its real values", async () => {
  place("wide.pt", "wide.pt", 10);
  place("int8.pt", "int8.pt", 5);
  await editor.openFile("int8.pt");
  const page = await editor.webview("text=Compare…");
  await compareWith(page, "wide.pt");
  await page.getByRole("row", { name: /0\.weight changed fp32 → int8 .* 0\.0039/ }).waitFor();
  await editor.screenshot("compare-quantized");
});

test("a check offers the swap of Conv1D, and is withdrawn when its file changes", async () => {
  place("tied.pt", "gpt2.pt", 10);
  await editor.openFile("gpt2.pt");
  await (await editor.webview("text=Check All")).getByRole("button", { name: "Check All" }).click();
  const page = await editor.webview("text=convert 5 to fp8");
  expect(await page.locator("pre").innerText()).toContain("make_linear(model, paths)");
  await editor.screenshot("check-offered-code");

  place("untied.pt", "gpt2.pt", 5);
  await page.getByText("has changed or moved since this check").waitFor();
  expect(await page.getByText("convert 5 to fp8").count()).toBe(0);
  await editor.screenshot("check-outdated");
  await page.getByRole("button", { name: "Check Again" }).click();
  await page.getByText("convert 5 to fp8").waitFor();
});

// Fine-tuning flan-t5-small under Trainer, start to finish, in real VS Code.
import { execFileSync } from "node:child_process";
import { copyFileSync, readFileSync } from "node:fs";
import { join } from "node:path";
import type { Locator } from "playwright-core";
import { afterAll, afterEach, beforeAll, expect, test } from "vitest";
import { formatNumber, formatShare } from "../../src/protocol/format";
import { PATIENCE, recorded, runTrainer } from "../debug/trainer";
import { Editor, eventually } from "../editor/driver";
import { cli, root, scratch, venvPython } from "../paths";

const folder = scratch();
const patiently = { timeout: PATIENCE.timeout };
let editor: Editor;

beforeAll(async () => {
  copyFileSync(join(root, "test", "full", "fine_tune_t5.py"), join(folder, "train.py"));
  editor = await Editor.open({ folder });
  await editor.showSidebar();
});
afterEach(async ({ task }) => {
  if (task.result?.state === "fail") await editor.screenshot(`failed-${task.id}`);
});
afterAll(() => editor?.close());

function train(precision: string, steps: number, ...flags: string[]) {
  const args = [...flags, "--dir", precision, "train.py", precision, String(steps)];
  return runTrainer(args, folder, { OMP_NUM_THREADS: "1" });
}

function row(view: string, hasText: string | RegExp): Locator {
  return editor.pane(view).getByRole("treeitem").filter({ hasText }).first();
}

const json = (program: string, ...args: string[]) =>
  JSON.parse(execFileSync(program, args, { cwd: folder, encoding: "utf8" }));

test("in fp16 it stops on the overflow, and What If cures the next step", async () => {
  const { page } = editor;
  const exit = train("fp16", 2, "--wait");
  const widget = page.locator(".exception-widget");
  await widget.waitFor(patiently);
  expect(await widget.innerText()).toMatch(/DenseReluDense\.wo overflowed float16.*bfloat16/s);
  await editor.screenshot("real-work-overflow");

  await editor.runCommand("Ulpscope: What If…");
  await page.locator(".quick-input-widget").getByText("fewest layers that cure").click();
  const keep = page.getByRole("button", { name: "Keep in fp32 and Continue" });
  await keep.waitFor(patiently);
  await editor.screenshot("real-work-what-if");
  await keep.click();
  expect(await exit).toBe(0);
  const { metrics } = await recorded(join(folder, "fp16"), ({ end }) => end);
  expect(metrics.skipped).toMatchObject([{ first: 0, last: 0 }]);
  expect(metrics.latestStep).toBe(1);
}, 600_000);

test("in bf16 it is ranked for fp8, killed, resumed, and its checkpoints compared", async () => {
  const killed = train("bf16", 1000);
  await row("Layers", /fp32 → bf16/).waitFor(patiently);
  await editor.runCommand("Ulpscope: Check All Layers");
  const table = await editor.webview("h1:has-text('All layers')");
  await table.getByText(/Of 145 layers, .*convert \d+ to fp8/).waitFor({
    timeout: 1_500_000, // The trainer replays its step for each layer.
  });
  expect(await table.locator("main").innerText()).toContain("convert_to_float8_training");
  await editor.screenshot("real-work-layers");

  // Just after a save, so that the kill does not cut one short.
  const first = await recorded(join(folder, "bf16"), ({ metrics }) => {
    const step = metrics.latestStep ?? 0;
    return step >= 3 && step % 3 === 0;
  });
  const saved = first.metrics.latestStep ?? 0;
  process.kill(first.start?.pid as number, "SIGKILL");
  await killed;
  await editor.showSidebar("Runs", "Checkpoints");
  await row("Runs", "killed").waitFor();
  expect(await train("bf16", saved + 3)).toBe(0);

  const report = json(process.execPath, cli, "report", "bf16", "--json");
  expect(report.findings).toEqual([]);
  expect(report.incidents).toMatchObject([
    { kind: "killed", recovered: true, verification: { outcome: "same" } },
  ]);
  const logged = readFileSync(join(folder, "steps-bf16.jsonl"), "utf8").trim().split("\n");
  const { step, loss, grad_norm } = JSON.parse(logged.at(-1) ?? "");
  const resumed = await eventually(() => row("Runs", "finished").innerText());
  expect([Number(step), resumed]).toEqual([saved + 2, expect.stringContaining("1 job failure")]);
  await editor.runCommand("Ulpscope: Open Dashboard");
  const dashboard = await editor.webview("figure[data-metric=gradNorm]");
  for (const [metric, value] of Object.entries({ loss, gradNorm: grad_norm })) {
    const figure = dashboard.locator(`figure[data-metric=${metric}]`);
    await figure.getByText(formatNumber(Number(value)), { exact: true }).waitFor();
  }
  await editor.screenshot("real-work-resumed");

  const latest = row("Checkpoints", new RegExp(`checkpoint-${saved + 3}.*clean`));
  await latest.hover();
  await latest.getByRole("button", { name: "Compare with Previous" }).click();
  const comparison = await editor.webview(".verdicts");
  await editor.screenshot("real-work-compared");
  const [share, name] = json(venvPython, "-c", MOST_MOVED, String(saved), String(saved + 3));
  expect(await comparison.locator(".verdicts").innerText()).toContain(
    `"${name}" moved most, by ${formatShare(share)}.`,
  );
}, 2_100_000);

const MOST_MOVED = `
import json, sys
from safetensors.torch import load_file
a, b = (load_file(f"out-bf16/checkpoint-{step}/model.safetensors") for step in sys.argv[1:])
print(json.dumps(max((((b[k] - a[k]).double().norm() / a[k].double().norm()).item(), k) for k in a)))
`;

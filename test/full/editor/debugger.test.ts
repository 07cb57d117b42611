// The debugger, in the packaged extension in real VS Code, on the example.
import { cpSync, existsSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import type { Locator } from "playwright-core";
import { afterAll, afterEach, beforeAll, expect, test } from "vitest";
import { RunFolder } from "../../../src/node/run/folder";
import { RECORD_SUFFIX } from "../../../src/protocol/events";
import { RecordParser } from "../../../src/run/record";
import { endpointIn, recorded, runTrainer } from "../../debug/trainer";
import { Editor, eventually } from "../../editor/driver";
import { root, scratch } from "../../paths";

const folder = join(scratch(), "example");
const runDir = join(folder, "runs", "first");
const LAYER = "blocks.0.mlp.down";
/** Only catches hangs. The whole example trains, on a machine that may be busy. */
const LONG = { timeout: 420_000 };
let editor: Editor;

beforeAll(async () => {
  cpSync(join(root, "examples", "fp16_overflow", "train.py"), join(folder, "train.py"));
  mkdirSync(join(folder, ".vscode"));
  editor = await Editor.open({ folder, settings: { "ulpscope.attachWhenWaiting": false } });
});
afterEach(async ({ task }) => {
  if (task.result?.state === "fail") await editor.screenshot(`failed-${task.id}`);
});
afterAll(() => editor?.close());

const toast = (hasText: string) => editor.page.locator(".notification-toast", { hasText });
const toolbar = (name: string | RegExp) =>
  editor.page.locator(".debug-toolbar").getByRole("button", { name });
const rowIn = (view: string, hasText: string | RegExp): Locator =>
  editor.page.locator(view).locator(".monaco-list-row", { hasText }).first();
const pick = (label: string) => rowIn(".quick-input-widget", label).click();
const pausedIn = (text: string) =>
  editor.page.locator(".call-stack-state-message", { hasText: text });

async function fromMenu(row: Locator, item: string): Promise<void> {
  await eventually(async () => {
    await editor.page.keyboard.press("Escape");
    await row.click({ button: "right" });
    await editor.page.getByRole("menuitem", { name: item }).click({ timeout: 3000, delay: 200 });
  });
}

async function lossesOf(path: string): Promise<Map<number, number>> {
  const [process] = (await RunFolder.read(path)).processes;
  const text = readFileSync(join(path, process?.id + RECORD_SUFFIX), "utf8");
  const steps = new RecordParser("record").push(text).filter((event) => event.type === "step");
  return new Map(steps.flatMap(({ step, loss }) => (loss === undefined ? [] : [[step, loss]])));
}

test(
  "the example stops, what-if names the layer, and promoted it trains to the end",
  LONG,
  async () => {
    const { page } = editor;
    const exit = runTrainer(["--dir", runDir, "--wait", "train.py"], folder);
    const { url, token } = await endpointIn(runDir);
    const attach = { type: "ulpscope", request: "attach", name: "Tunnel", url };
    writeFileSync(
      join(folder, ".vscode", "launch.json"),
      JSON.stringify({ configurations: [attach] }),
    );

    await editor.runCommand("Ulpscope: Break on Layer…");
    await editor.answer("A layer's path", "blocks.*.mlp");
    await editor.runCommand("View: Show Run and Debug");
    await page.locator(".start-debug-action-item", { hasText: "Tunnel" }).waitFor();
    await editor.runCommand("Debug: Start Debugging");
    await editor.answer("The token", token);

    await recorded(runDir, ({ models }) => models.size); // importing torch may take long
    await pausedIn("in blocks.0.mlp at step 0").waitFor();
    await toolbar("Step Into").click();
    await pausedIn("in blocks.0.mlp.gate at step 0").waitFor();
    await toolbar("Step to Next Training Step").click();
    await pausedIn("in blocks.0.mlp at step 1").waitFor();
    await toolbar("Step Into").click();
    await pausedIn("in blocks.0.mlp.gate at step 1").waitFor();
    await editor.runCommand("Debug Console: Focus on Debug Console View");
    await page.keyboard.type("underflow(grad, e2m1) ");
    await page.keyboard.press("Enter");
    await page.locator(".repl .evaluation-result", { hasText: /\d%/ }).waitFor();
    await editor.screenshot("debugger-stepping");
    await editor.runCommand("Ulpscope: Break on Layer…");
    await editor.answer("A layer's path", "blocks.*.mlp");
    await rowIn(".debug-breakpoints", "layer:").waitFor({ state: "detached" });
    await toolbar(/^Continue/).click();

    await page.locator(".exception-widget", { hasText: LAYER }).waitFor();
    const { stop } = await recorded(runDir, (process) => process.stopFinding);
    await page.getByRole("treeitem", { name: `${LAYER} · `, selected: true }).waitFor();
    await editor.runCommand("View: Show Run and Debug");
    await editor.screenshot("debugger-fault");
    await fromMenu(rowIn(".debug-variables", /^output\W.*Inf/), "View Tensor");
    await editor.webview(`text=${LAYER}.output`);
    await editor.screenshot("debugger-tensor");
    await editor.runCommand("View: Close Editor");
    await fromMenu(rowIn(".debug-variables", /^input\W/), "Check in bf16, fp8 and fp4");
    await editor.webview(`h1:has-text("${LAYER}")`);
    await editor.screenshot("debugger-check");
    await editor.runCommand("View: Close Editor");

    await editor.runCommand("Ulpscope: Export Reproduction…");
    await pick("With the layer's inputs");
    await editor.answer("The folder for", "out");
    await page.locator(".tab.active", { hasText: "reproduce.py" }).waitFor();
    expect(existsSync(join(folder, "out", "tensors.safetensors"))).toBe(true);
    await editor.screenshot("debugger-reproduction");
    await editor.runCommand("View: Close Editor");

    await editor.setTheme("contrast");
    await toolbar("What If").click();
    await pick("Find the fewest layers");
    const verdict = toast(`Precision is the cause. With ${LAYER} in float32, the step is finite.`);
    await verdict.waitFor();
    await editor.screenshot("debugger-what-if-contrast");
    await verdict.getByRole("button", { name: "Keep in fp32 and Continue" }).click();
    expect(await exit).toBe(0);

    const losses = await lossesOf(runDir);
    const after = [...losses].filter(([step]) => step > (stop?.step ?? 0)).map(([, loss]) => loss);
    const sum = (some: number[]) => some.reduce((a, b) => a + b);
    expect(after.length).toBeGreaterThan(40);
    expect(after.every(Number.isFinite)).toBe(true);
    expect(sum(after.slice(-20))).toBeLessThan(sum(after.slice(0, 20)));
  },
);

test("the finished run has its actions on the timeline, and opens read-only", async () => {
  const { page } = editor;
  await editor.setTheme("light");
  await editor.runCommand("Ulpscope: Show Run…");
  await pick("first");
  await editor.runCommand("Ulpscope: Open Timeline");
  const timeline = await editor.webview(".timeline");
  await timeline.locator(".mark.action").last().hover();
  await timeline.getByRole("tooltip").getByText(`Keeping ${LAYER} in float32`).waitFor();
  await editor.screenshot("debugger-timeline-light");
  await editor.runCommand("Ulpscope: Debug Record");
  await page.locator(".exception-widget", { hasText: LAYER }).waitFor();
  await editor.runCommand("View: Show Run and Debug");
  await rowIn(".debug-variables", /^output\W/).waitFor();
  await editor.screenshot("debugger-record-light");
});

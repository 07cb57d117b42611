// The main job, in the packaged extension in real VS Code, against a real trainer.
import { cpSync, readdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import type { Locator } from "playwright-core";
import { afterAll, afterEach, beforeAll, expect, test } from "vitest";
import { recorded, runTrainer, UNTIL_TOLD } from "../debug/trainer";
import { root, scratch, venvPython } from "../paths";
import { Editor, eventually } from "./driver";

const folder = join(scratch(), "fp16_overflow");
let editor: Editor;

beforeAll(async () => {
  cpSync(join(root, "examples", "fp16_overflow", "train.py"), join(folder, "train.py"));
  writeFileSync(join(folder, ".gitignore"), "runs/\n");
  const settings = { "ulpscope.attachWhenWaiting": false, "ulpscope.python": venvPython };
  editor = await Editor.open({ folder, settings });
});
afterEach(async ({ task }) => {
  if (task.result?.state === "fail") await editor.screenshot(`failed-${task.id}`);
});
afterAll(() => editor?.close());

function row(view: "Runs" | "Layers", text: string | RegExp): Locator {
  const pane = editor.page.locator(".pane", {
    has: editor.page.locator(".pane-header .title", { hasText: view }),
  });
  return pane.getByRole("treeitem").filter({ hasText: text }).first();
}

async function pressInRow(item: Locator, button: string): Promise<void> {
  await eventually(async () => {
    await item.hover();
    await item.getByRole("button", { name: button }).click({ timeout: 2000 });
  });
}

const status = (text: string | RegExp) => editor.page.locator(".statusbar").getByText(text);

async function rankedRecipes(heading: string): Promise<string> {
  const check = await editor.webview(`h1:has-text("${heading}")`);
  return check.getByRole("table", { name: "Recipe ranking" }).innerText();
}

test("the empty sidebar says what to do", async () => {
  await editor.page.getByRole("tab", { name: "Ulpscope" }).click();
  await editor.page.getByRole("button", { name: "Debug Training Script" }).last().waitFor();
  const findings = await editor.webview("text=its origin and a fix");
  expect(await findings.locator("vscode-button").innerText()).toBe("Debug Training Script");
  await editor.webview("text=Open Run Folder");
  await editor.screenshot("sidebar-empty");
});

test("attach, stop on the overflow, check that layer, and open the checkpoint", async () => {
  const { page } = editor;
  const runDir = join(folder, "runs", "first");
  const exit = runTrainer(["--dir", runDir, "--wait", "train.py"], folder);

  await pressInRow(row("Runs", "waiting for an editor"), "Attach to Run");
  await row("Layers", /head.*fp32 → fp16/).waitFor();
  await editor.screenshot("sidebar-live");

  const { stopFinding } = await recorded(runDir, (process) => process.stopFinding);
  const { module = "", step } = stopFinding ?? {};
  expect(module).toMatch(/^blocks\.\d/);
  await status(`stopped at step ${step}`).waitFor();
  await page.locator(".exception-widget", { hasText: "bfloat16" }).waitFor();
  const failing = page.getByRole("treeitem", { name: `${module} · `, selected: true });
  expect(await failing.innerText()).toContain("overflow");
  const findings = await editor.webview(".fix");
  expect(await findings.locator(".fix").first().innerText()).toContain("bfloat16");
  await editor.webview("figure[data-metric=lossScale] canvas");
  await editor.screenshot("sidebar-stopped");

  await pressInRow(failing, "Check Layer");
  const recipes = await rankedRecipes(module);
  for (const name of [/bf16/, /fp16/, /tensorwise/, /rowwise/]) expect(recipes).toMatch(name);
  await editor.screenshot("main-job-check-layer");

  const saved = readdirSync(join(folder, "checkpoints"));
  const latest = saved.sort((a, b) => a.localeCompare(b, "en", { numeric: true })).at(-1) ?? "";
  await row("Runs", latest).click();
  const tensor = "blocks.0.mlp.down.weight";
  const checkpoint = await editor.webview('table[aria-label="Tensors"]');
  await editor.screenshot("main-job-checkpoint");
  await checkpoint.getByRole("button", { name: `Check ${tensor}` }).click();
  expect(await rankedRecipes(latest)).toMatch(/rowwise/);

  await editor.runCommand("Ulpscope: Continue Training");
  expect(await exit).toBe(0);
  await row("Runs", /finished, \d+ steps/).waitFor();
  expect(await page.locator(".notification-toast").count()).toBe(0);
});

test("a finished run still explains itself", async () => {
  const { page } = editor;
  await editor.runCommand("View: Close All Editors");
  const findings = await editor.webview(".fix");
  await findings.locator("h2 button").first().click();
  await page.locator(".tab.active", { hasText: "train.py" }).waitFor();

  await editor.runCommand("Ulpscope: Open Dashboard");
  const dashboard = await editor.webview("h1:has-text('finished')");
  expect(await dashboard.locator(".events").innerText()).toMatch(
    /overflow in blocks.*saved step-10/s,
  );
  await editor.screenshot("dashboard-dark");
  await editor.setTheme("light");

  await editor.runCommand("Ulpscope: Check Layer");
  await page.locator(".notification-toast", { hasText: "train.py is over" }).waitFor();
  await editor.screenshot("dashboard-light");
  await editor.runCommand("Notifications: Clear All Notifications");
});

test("a live run is checked without a debugger, and attached to when it waits", async () => {
  const finish = join(folder, "finish");
  const exit = runTrainer([UNTIL_TOLD, finish], folder);
  await status(/until_told\.py: live, step/).waitFor();
  await pressInRow(row("Layers", "Linear"), "Check Layer");
  expect(await rankedRecipes("Linear")).toMatch(/bf16/);
  writeFileSync(finish, "");
  expect(await exit).toBe(0);

  editor.configure({ "ulpscope.attachWhenWaiting": true });
  await editor.runCommand("View: Show Explorer");
  writeFileSync(join(folder, "$(bug) waits.py"), "");
  expect(await runTrainer(["--wait", "$(bug) waits.py"], folder)).toBe(0);
  await row("Runs", "$(bug) waits.py").waitFor();
  await status("$(bug) waits.py: finished").waitFor();
});

test("a script is launched with the bundled probe", async () => {
  writeFileSync(join(folder, "where.py"), "import ulpscope\nprint(ulpscope.__file__)\n");
  await editor.openFile("where.py");
  await editor.page.locator(".tab.active", { hasText: "where.py" }).waitFor();
  await editor.runCommand("Ulpscope: Debug Training Script");
  await status("where.py: finished").waitFor();
  const printed = editor.page.locator(".repl").getByText("__init__.py");
  expect(await printed.first().innerText()).toMatch(/extensions.*dist.probe.ulpscope/);
});

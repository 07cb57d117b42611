// The main job, in the packaged extension in real VS Code, against a real trainer.
import { execFileSync } from "node:child_process";
import { appendFileSync, cpSync, mkdirSync, readdirSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import type { Locator } from "playwright-core";
import { afterAll, afterEach, beforeAll, expect, test } from "vitest";
import {
  caseScript,
  endpointIn,
  PATIENCE,
  recorded,
  runTrainer,
  UNTIL_TOLD,
} from "../debug/trainer";
import { root, scratch, venvPython } from "../paths";
import { SAMPLE_LINES } from "../run/sample";
import { Editor, eventually } from "./driver";

const folder = join(scratch(), "fp16_overflow");
const workspaceSettings = join(folder, ".vscode", "settings.json");
let editor: Editor;

beforeAll(async () => {
  cpSync(join(root, "examples", "fp16_overflow", "train.py"), join(folder, "train.py"));
  writeFileSync(join(folder, ".gitignore"), "runs/\n");
  mkdirSync(dirname(workspaceSettings));
  writeFileSync(workspaceSettings, '{"ulpscope.attachWhenWaiting": false}');
  editor = await Editor.open({ folder, height: 900 });
});
afterEach(async ({ task }) => {
  if (task.result?.state === "fail") await editor.screenshot(`failed-${task.id}`);
});
afterAll(() => editor?.close());

function row(view: "Runs" | "Layers", text: string | RegExp): Locator {
  const pane = editor.pane(view);
  return pane.getByRole("treeitem").filter({ hasText: text }).first();
}

async function pressInRow(item: Locator, button: string): Promise<void> {
  await eventually(async () => {
    await item.hover();
    await item.getByRole("button", { name: button }).click({ timeout: 2000 });
  });
}

const status = (text: string | RegExp) => editor.page.locator(".statusbar").getByText(text);
const toasts = (hasText = "") => editor.page.locator(".notification-toast", { hasText });

async function rankedRecipes(heading: string): Promise<string> {
  const check = await editor.webview(`h1:has-text("${heading}")`);
  return check.getByRole("table", { name: "Recipe ranking" }).innerText();
}

test("the empty sidebar says what to do", async () => {
  await editor.page.getByRole("tab", { name: "Ulpscope" }).click();
  const overview = await editor.webview("text=its origin and a fix");
  expect(await overview.locator("vscode-button").innerText()).toBe("Debug Training Script");
  const titles = (state: boolean) =>
    editor.page.locator(`.sidebar .pane-header[aria-expanded=${state}] .title`).allTextContents();
  expect([await titles(true), await titles(false)]).toEqual([
    ["Overview", "Layers"],
    ["Runs", "Checkpoints"],
  ]);
  await editor.screenshot("sidebar-empty");
});

test("attach, stop on the overflow, check that layer, and open the checkpoint", async () => {
  const { page } = editor;
  const runDir = join(folder, "runs", "first");
  const exit = runTrainer(["--dir", runDir, "--wait", "train.py"], folder);

  await editor.showSidebar();
  const overview = await editor.webview("h1:has-text('waiting for an editor')");
  await overview.getByRole("button", { name: "Attach" }).click();
  await recorded(runDir, ({ models }) => models.size); // importing torch may take long
  await row("Layers", /blocks/).waitFor();
  await editor.screenshot("sidebar-live");

  const { stopFinding } = await recorded(runDir, (process) => process.stopFinding);
  const { module = "", step } = stopFinding ?? {};
  expect(module).toMatch(/^blocks\.\d/);
  await status(`stopped at step ${step}`).waitFor();
  await page.locator(".exception-widget", { hasText: "bfloat16" }).waitFor();
  const failing = page.getByRole("treeitem", { name: `${module} · `, selected: true });
  // The warning before it has already selected this row.
  await failing.filter({ hasText: "overflow" }).waitFor();
  expect(await failing.innerText()).toContain("fp32 → fp16");
  expect(await overview.locator(".fix").innerText()).toContain("bfloat16");
  const saved = readdirSync(join(folder, "checkpoints"));
  const latest = saved.sort((a, b) => a.localeCompare(b, "en", { numeric: true })).at(-1) ?? "";
  const lastSave = overview.locator(".checkpoint").getByRole("button", { name: latest });
  await lastSave.waitFor();
  await editor.screenshot("sidebar-stopped");
  // Nothing of the answer is a scroll away, nor is the failing layer.
  const hidden = "document.documentElement.scrollHeight - innerHeight";
  expect(await overview.evaluate(hidden)).toBe(0);
  await overview.locator("figure[data-metric=loss] canvas").waitFor();
  const [rowBox, paneBox] = [
    await failing.boundingBox(),
    await editor.pane("Layers").boundingBox(),
  ];
  const bottom = (box: typeof rowBox) => (box ? box.y + box.height : NaN);
  expect(bottom(rowBox)).toBeLessThanOrEqual(bottom(paneBox));

  await pressInRow(failing, "Check Layer");
  const recipes = await rankedRecipes(module);
  for (const name of [/bf16/, /fp16/, /tensorwise/, /rowwise/]) expect(recipes).toMatch(name);
  await editor.screenshot("main-job-check-layer");

  await lastSave.click();
  const tensor = "blocks.0.mlp.down.weight";
  const checkpoint = await editor.webview('table[aria-label="Tensors"]');
  await editor.screenshot("main-job-checkpoint");
  await checkpoint.getByRole("button", { name: `Check ${tensor}` }).click();
  expect(await rankedRecipes(latest)).toMatch(/rowwise/);

  await overview.getByRole("button", { name: "Continue" }).click();
  expect(await exit).toBe(0);
  await overview.getByRole("heading", { name: /finished, \d+ steps/ }).waitFor();
  expect(await toasts().count()).toBe(0);
});

test("a finished run still explains itself", async () => {
  const { page } = editor;
  await editor.runCommand("View: Close All Editors");
  const overview = await editor.webview(".fix");
  await overview.getByRole("button", { name: /^train\.py:\d+$/ }).click();
  await page.locator(".tab.active", { hasText: "train.py" }).waitFor();

  await editor.runCommand("Ulpscope: Open Dashboard");
  const dashboard = await editor.webview(".events");
  expect(await dashboard.locator(".events").innerText()).toMatch(
    /overflow in blocks.*saved step-10/s,
  );
  await editor.screenshot("dashboard-dark");
  await editor.setTheme("light");

  await editor.runCommand("Ulpscope: Check Layer");
  await toasts("train.py is over").waitFor();
  await editor.screenshot("dashboard-light");
  await editor.runCommand("Notifications: Clear All Notifications");
  await overview.getByRole("button", { name: "Findings" }).click();
  await dashboard.getByRole("tabpanel", { name: "Findings" }).locator(".fix").first().waitFor();
  await editor.screenshot("findings-light");
  await dashboard.getByRole("tab", { name: "Timeline" }).click();
  await dashboard.locator(".lane").waitFor();
  await editor.screenshot("timeline-light");
});

test("a live run is checked without a debugger, and attached to by address", async () => {
  const [runDir, finish] = [join(folder, "runs", "second"), join(folder, "finish")];
  const exit = runTrainer(["--dir", runDir, UNTIL_TOLD, finish]);
  await status(/until_told\.py: live, step/).waitFor();
  await pressInRow(row("Layers", "Linear"), "Check Layer");
  expect(await rankedRecipes("Linear")).toMatch(/bf16/);

  const { url, token } = await endpointIn(runDir);
  const attachWith = async (secret: string) => {
    await editor.runCommand("Ulpscope: Attach by Address…");
    await editor.answer("The url", url);
    await editor.answer("The token", secret);
  };
  await attachWith("not-the-token");
  await toasts("The token is wrong").waitFor();
  await editor.runCommand("Notifications: Clear All Notifications");
  await attachWith(token);
  await editor.runCommand("Ulpscope: Detach");
  await editor.page.locator(".debug-toolbar").waitFor({ state: "hidden" });
  // The token was kept, so it is not asked for.
  await editor.runCommand("Ulpscope: Attach by Address…");
  await editor.answer("The url", url);
  await editor.page.locator(".debug-toolbar").waitFor();
  await editor.runCommand("Ulpscope: Pause Training");
  await status(/until_told\.py: stopped at step/).waitFor();
  await editor.runCommand("View: Show Run and Debug");
  const variables = editor.page.locator(".debug-variables").getByRole("treeitem");
  for (const name of ["Models", "Linear"]) {
    const item = variables.filter({ hasText: name });
    await eventually(async () => {
      await item.click();
      await item.and(editor.page.locator("[aria-expanded=true]")).waitFor({ timeout: 2000 });
    });
  }
  expect(await variables.filter({ hasText: "weight.grad" }).innerText()).toContain("fp32 [1, 4]");
  await editor.screenshot("debugger-paused");

  await editor.runCommand("Ulpscope: Detach");
  writeFileSync(finish, "");
  expect(await exit).toBe(0);
});

test("a run that waits is attached to, the sidebar comes forward, and its name stays text", async () => {
  writeFileSync(workspaceSettings, "{}");
  await editor.runCommand("View: Show Explorer");
  writeFileSync(join(folder, "$(bug) waits.py"), "");
  expect(await runTrainer(["--wait", "$(bug) waits.py"], folder)).toBe(0);
  await editor.webview("h1:has-text('$(bug) waits.py')");
  await editor.showSidebar("Runs");
  await row("Runs", "$(bug) waits.py").waitFor();
  await status("$(bug) waits.py: finished").waitFor();
});

test("a run that nobody debugs raises one notification, however many its faults", async () => {
  const record = join(folder, "runs", "elsewhere.ulpscope.jsonl");
  const lines = SAMPLE_LINES.map((line) =>
    `${line}\n`.replace(/"time":[\d.]+/, `"time":${Date.now() / 1000}`),
  );
  const fault = (id: number) =>
    (lines[12] ?? "")
      .replace('"id":0', `"id":${id}`)
      .replace("mm over", `[op ${id}](command:x) over`);
  writeFileSync(record, lines.slice(0, 12).join(""));
  await status("train.py: live, step 2").waitFor();
  for (const id of [0, 1, 2]) {
    appendFileSync(record, fault(id));
    await status(`${id + 1} error`).waitFor();
  }
  await toasts("[op 0]").waitFor();
  expect(await toasts("overflowed").count()).toBe(1);
  await editor.screenshot("sidebar-notified");
  appendFileSync(record, lines.at(-1) ?? "");
});

test("a silent error, which stops no debugger, raises a notification", async () => {
  await editor.runCommand("Notifications: Clear All Notifications");
  const exit = runTrainer(["--wait", caseScript("case_13")], folder);
  // Before the exit, by when a busy machine's toast has hidden itself.
  await toasts("case_13.py: Casting the optimizer state").waitFor(PATIENCE);
  expect(await exit).toBe(0);
  await editor.webview("h2:has-text('flushed optimizer state in hidden.weight')");
  await editor.page.getByRole("treeitem", { name: "hidden · flushed", selected: true }).waitFor();
  await editor.screenshot("sidebar-silent");
});

test("a script is launched with the bundled probe, in the workspace's bare .venv", async () => {
  execFileSync(venvPython, ["-m", "venv", "--without-pip", join(folder, ".venv")]);
  const script = "import sys, ulpscope\nprint(sys.prefix, ulpscope.__file__)\n";
  writeFileSync(join(folder, "where.py"), script);
  await editor.openFile("where.py");
  await editor.page.locator(".tab.active", { hasText: "where.py" }).waitFor();
  await editor.runCommand("Ulpscope: Debug Training Script");
  await status("where.py: finished").waitFor();
  const printed = editor.page.locator(".repl .monaco-list-row", { hasText: "__init__.py" });
  expect(await printed.first().innerText()).toMatch(
    /fp16_overflow.\.venv .*extensions.*dist.probe.ulpscope/,
  );
});

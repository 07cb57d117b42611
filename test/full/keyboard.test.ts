// Every view, driven by keys alone in real VS Code.
import { spawn } from "node:child_process";
import { appendFileSync, cpSync, mkdirSync, readdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import type { Frame, Locator } from "playwright-core";
import { afterAll, afterEach, beforeAll, expect, onTestFinished, test } from "vitest";
import { Editor, eventually } from "../editor/driver";
import { fixtures, root, scratch, venvPython } from "../paths";
import { generateRun } from "../run/generate.mjs";
import { SAMPLE_LINES } from "../run/sample";

/** More than any page has, with a list of any length counting as one row. */
const MOST_TABS = 60;

const folder = scratch();
let editor: Editor;

beforeAll(async () => {
  generateRun(join(folder, "restarted"), { ranks: 2, steps: 200 });
  cpSync(join(fixtures, "checkpoints", "hf_trainer"), join(folder, "saves"), { recursive: true });
  writeFileSync(join(folder, "faulty.py"), "\n".repeat(40));
  const saves = ["checkpoint-2", "checkpoint-4"].flatMap((name, at) =>
    readdirSync(join(folder, "saves", name)).map((file) => ({
      type: "checkpoint",
      time: 1790000003 + at,
      action: "save",
      step: 2 + 2 * at,
      path: join(folder, "saves", name, file),
    })),
  );
  const script = JSON.stringify(join(folder, "faulty.py"));
  const events = SAMPLE_LINES.map((line) =>
    JSON.parse(line.replaceAll('"/home/user/train.py"', script)),
  ).filter(({ type }) => type !== "checkpoint");
  events.splice(-1, 0, ...saves);
  const record = events.map((event, seq) => `${JSON.stringify({ ...event, seq })}\n`);
  writeFileSync(join(folder, "faulty.ulpscope.jsonl"), record.join(""));
  editor = await Editor.open({ folder });
});
afterEach(async ({ task }) => {
  if (task.result?.state === "fail") await editor.screenshot(`failed-${task.id}`);
});
afterAll(() => editor?.close());

async function press(...keys: string[]): Promise<void> {
  for (const key of keys) await editor.page.keyboard.press(key);
}

/** Presses `key` until `target` has the focus, which in a tree is a class and not the DOM's. */
async function reach(target: Locator, key = "Tab"): Promise<void> {
  await target.waitFor();
  for (let presses = 0; presses < MOST_TABS; presses++) {
    if (await target.evaluate((it) => it.matches(":focus, .monaco-list:focus .focused"))) return;
    await press(key);
  }
  throw new Error(`${key} never reached ${target}`);
}

async function activate(target: Locator): Promise<void> {
  await reach(target);
  await press("Enter");
}

async function goToRow(view: string, text: string | RegExp): Promise<void> {
  const pane = editor.pane(view);
  await editor.runCommand(`Ulpscope: Focus on ${view} View`);
  const row = pane.getByRole("treeitem").filter({ hasText: text }).first();
  await row.waitFor();
  // An empty view gave the focus to its welcome text.
  await editor.runCommand(`Ulpscope: Focus on ${view} View`);
  await press("Home");
  await reach(row, "ArrowDown");
}

/** The page with `selector` in it, once VS Code has given it the keys. */
async function focusedPage(selector: string): Promise<Frame> {
  const page = await editor.webview(selector);
  await eventually(async () => expect(await page.evaluate("document.hasFocus()")).toBe(true));
  return page;
}

/** What a chart says of its first cell, and of the one that `key` leads to. */
async function readCells(page: Frame, name: string | RegExp, key: string): Promise<string[]> {
  const reader = page.getByRole("application", { name });
  await reach(reader);
  const first = await reader.innerText();
  await press(key);
  await reader.filter({ hasNotText: first }).waitFor();
  await editor.screenshot(`keyboard-${String(name).replace(/\W/g, "")}`);
  return [first, await reader.innerText()];
}

const button = (page: Frame, name: string | RegExp) => page.getByRole("button", { name }).first();
const control = (page: Frame, hasText: string) => page.locator("vscode-button", { hasText });

test("Runs, and the run page", async () => {
  await goToRow("Runs", "1 job failure");
  await press("Enter");

  await editor.runCommand("Ulpscope: Open Timeline");
  const timeline = await focusedPage(".timeline");
  await reach(timeline.getByRole("application"));
  await press("ArrowDown");
  await timeline.locator(".focused", { hasText: "latest.pt" }).waitFor();
  await activate(button(timeline, /^killed/i));
  await button(timeline, "Zoom out").and(timeline.locator(":enabled")).waitFor();

  await reach(timeline.getByRole("tab", { selected: true }), "Shift+Tab");
  await press("ArrowLeft", "ArrowLeft");
  const dashboard = await focusedPage(".curves");
  await reach(dashboard.getByRole("application", { name: "Loss by step" }));
  const caption = dashboard.locator("[data-metric=loss] figcaption");
  await press("Home");
  await caption.filter({ hasText: /step 0\s*10$/ }).waitFor();
  await press("ArrowRight");
  await caption.getByText("step 1", { exact: true }).waitFor();
  await press("End");
  await caption.getByText("step 199").waitFor();
  expect(await dashboard.locator(".events").innerText()).toMatch(/100\s+◇\s+restart 1/);
  const [, below] = await readCells(dashboard, "Headroom cells", "ArrowDown");
  expect(below).toMatch(/^blocks\.1, steps? .*bits$/);
});

test("the overview, and a layer's hover", async () => {
  await goToRow("Runs", "faulty.py");
  await press("Enter");
  await editor.runCommand("Ulpscope: Focus on Overview View");
  await activate(button(await focusedPage(".fix"), "faulty.py:19"));
  await editor.page.getByText("Ln 19, Col 1").waitFor();

  await goToRow("Layers", /^down/);
  await press("ControlOrMeta+K", "ControlOrMeta+I");
  await editor.page.locator(".monaco-hover", { hasText: "weight.exp_avg" }).waitFor();
  await press("Escape");
});

// From a written record: on a busy machine, a real trainer measures its layers too seldom.
test("new measures of a live run leave a layer's hover open", async () => {
  mkdirSync(join(folder, "measured"));
  const record = join(folder, "measured", "p.ulpscope.jsonl");
  const [start, model, layers, end] = ["start", "model", "layers", "end"].map((type) =>
    SAMPLE_LINES.map((line) => JSON.parse(line)).find((event) => event.type === type),
  );
  let seq = 0;
  const write = (event: object) =>
    appendFileSync(
      record,
      `${JSON.stringify({ ...event, seq: seq++, time: Date.now() / 1000 })}\n`,
    );
  write({ ...start, process: "rank0-measured", script: "measured.py" });
  write(model);
  write({ ...layers, step: 2 });
  onTestFinished(() => write(end));
  await editor.runCommand("Ulpscope: Refresh Runs");
  await goToRow("Runs", "measured.py");
  await press("Enter");

  const source = editor.pane("Layers").locator(".pane-header .description");
  await source.filter({ hasText: "measured.py · step 2" }).waitFor();
  for (const name of [/^blocks/, /^0/]) {
    await goToRow("Layers", name);
    await press("ArrowRight");
  }
  await goToRow("Layers", /^down/);
  await press("ControlOrMeta+K", "ControlOrMeta+I");
  const hover = editor.page.locator(".monaco-hover", { hasText: "Dtype" });
  await hover.waitFor();
  for (const step of [3, 4]) {
    write({ ...layers, step });
    await source.filter({ hasText: `step ${step}` }).waitFor();
  }
  expect(await hover.isVisible()).toBe(true);
  await press("Escape");
});

test("Checkpoints, a tensor's values, and a comparison", async () => {
  await goToRow("Runs", "faulty.py");
  await press("Enter");
  await goToRow("Checkpoints", "checkpoint-4");
  await press("Enter");
  const page = await focusedPage("text=Safe to resume");
  await reach(page.getByRole("rowheader").first().getByRole("button"));
  await press("ArrowLeft");
  await page.getByRole("button", { name: "model", expanded: false, exact: true }).waitFor();
  await press("End");
  await page.locator("[aria-label='Show rng_state.cpu']:focus").waitFor();
  await press("Home");
  await page.locator("[aria-expanded=false]:focus").waitFor();
  await press("ArrowRight");
  await reach(button(page, "Show model.embed_tokens.weight"), "ArrowDown");
  await press("Enter");

  expect((await readCells(page, "Bars", "End"))[1]).toMatch(/ to .*: \d+ values?$/);
  expect((await readCells(page, "Regions", "ArrowDown"))[1]).toMatch(/^Region 2 of .*: up to/);
  await reach(page.locator(".values [aria-pressed=true]"));
  await press("ArrowDown");
  await expect.poll(() => page.getByLabel("Index").inputValue()).toBe("[1, 0]");
  await page.locator(".values [aria-pressed=true]:focus").waitFor();

  await reach(control(page, "Compare…"), "Shift+Tab");
  await press("Enter");
  await editor.page.getByPlaceholder("Compare with").waitFor();
  await press("Enter");
  await focusedPage("text=Values differ");
  await activate(button(page, "Relative"));
  await page.locator("th[aria-sort]", { hasText: "Relative" }).waitFor();
});

test("Layers, Check Layer and the table of all layers, on a live run", async () => {
  const script = join(root, "examples", "float8_moe", "train.py");
  const args = ["-m", "ulpscope", script, "--steps", "1000000"];
  const env = { ...process.env, OMP_NUM_THREADS: "1" };
  const trainer = spawn(venvPython, args, { cwd: folder, env, stdio: "ignore" });
  onTestFinished(() => void trainer.kill("SIGKILL"));
  await goToRow("Runs", /^train\.py.*live/);
  await press("Enter");

  const source = editor.page.locator(".pane-header", { hasText: "Layers" }).locator(".description");
  // The first steps change how the rows look.
  await source.filter({ hasText: /step \d\d/ }).waitFor();
  await goToRow("Layers", /router/);
  const inRow = (name: string) => editor.page.locator(".focused").getByRole("button", { name });
  await reach(inRow("Break on Layer"));
  await reach(inRow("Check Layer"), "ArrowRight");
  await press("Enter");
  const check = await focusedPage("h1:has-text('router')");
  await reach(check.getByRole("tab", { selected: true }));
  await reach(check.getByRole("tab", { name: "weight", exact: true }), "ArrowRight");
  await activate(check.locator("[data-recipe] button", { hasText: "bf16" }));
  await check.getByText("Where the error of bf16 is").waitFor();
  expect((await readCells(check, /^Cells: Heat map/, "ArrowRight"))[1]).toMatch(/RMS error: /);

  await editor.runCommand("Ulpscope: Check All Layers");
  const table = await focusedPage("text=Of 4 layers");
  // As VS Code does now and then, to the page that was in front when the palette closed.
  await check.evaluate("window.focus()");
  await focusedPage("text=Of 4 layers");
  await activate(table.getByRole("button", { name: "Layer", exact: true }));
  await activate(button(table, "experts"));
  await editor.webview("h1:has-text('experts')");
});

// Names that hold HTML, Markdown and icon syntax stay text wherever they are shown.
import { execFileSync } from "node:child_process";
import { copyFileSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import type { Frame, Locator } from "playwright-core";
import { afterAll, expect, onTestFailed, test } from "vitest";
import { recorded, runTrainer } from "../debug/trainer";
import { Editor, eventually } from "../editor/driver";
import { cli, root, scratch } from "../paths";

/** A module's name cannot hold a dot, nor a file's a slash. */
const NAME = "<img src=x> [a](command:b) $(bug) **c**";
/** What each piece would have become. */
const MARKUP = 'img[src$="x"], a[href*="command:b"], a[data-href*="command:b"], .codicon-bug';

const folder = scratch();
let editor: Editor;

afterAll(() => editor?.close());

function row(view: string, hasText: string | RegExp): Locator {
  return editor.pane(view).getByRole("treeitem").filter({ hasText }).last();
}

async function expectText(shown: Locator): Promise<void> {
  await eventually(() => expectTextNow(shown));
}

async function expectTextNow(shown: Locator): Promise<void> {
  expect(await shown.locator(MARKUP).count()).toBe(0);
  const text = (await shown.allTextContents()).join();
  expect(text.replaceAll("\u200b", "").replaceAll("\u00a0", " ")).toContain(NAME);
}

async function expectTextInPage(selector: string): Promise<Frame> {
  const frame = await editor.webview(selector);
  await expectText(frame.locator("main"));
  return frame;
}

async function expectTextInHover(item: Locator): Promise<void> {
  await expectText(item);
  const hover = editor.page.locator(".monaco-hover:visible");
  await eventually(async () => {
    await editor.page.mouse.move(900, 900);
    await hover.waitFor({ state: "hidden", timeout: 3000 });
    await item.hover({ position: { x: 100, y: 10 } });
    await hover.waitFor({ timeout: 3000 });
    await expectTextNow(hover);
  });
}

async function expectTextInPick(placeholder: string): Promise<void> {
  await editor.page.getByPlaceholder(placeholder).waitFor();
  await expectText(editor.page.locator(".quick-input-list"));
}

test("a script, a model, a layer and a checkpoint with markup in their names", async () => {
  onTestFailed(() => editor.screenshot("failed-markup"));
  const script = `${NAME}.py`;
  copyFileSync(join(root, "test", "full", "marked_up.py"), join(folder, script));
  void runTrainer(["--dir", "run", script, NAME], folder, { OMP_NUM_THREADS: "1" });
  editor = await Editor.open({ folder });
  const { page } = editor;
  await editor.showSidebar("Runs", "Checkpoints");
  const { start } = await recorded(
    join(folder, "run"),
    ({ checkpoints }) => checkpoints.length === 2,
  );
  await row("Runs", "live").waitFor();
  writeFileSync(join(folder, "overflow"), "");

  const toasts = page.locator(".notification-toast");
  await expectText(toasts);
  await expectText(page.locator(".statusbar"));
  await recorded(join(folder, "run"), ({ metrics }) => metrics.skipped.length > 3);
  // New measures redraw the views, which takes a hover away.
  process.kill(start?.pid as number, "SIGSTOP");
  await expectTextInHover(row("Runs", "live"));
  await expectTextInHover(row("Layers", "overflow ·"));
  await expectTextInHover(row("Checkpoints", "not safe"));
  process.kill(start?.pid as number, "SIGCONT");
  await expectTextInPage(".fix");

  const picks = { "Show Run…": "Run", "Open Checkpoint of Run…": "Checkpoint" };
  for (const [command, placeholder] of Object.entries(picks)) {
    await editor.runCommand(`Ulpscope: ${command}`);
    await expectTextInPick(placeholder);
    await page.keyboard.press("Escape");
  }
  await editor.runCommand("Ulpscope: Check Layer");
  await expectTextInPick("Layer to check");
  await page.keyboard.press("Enter");
  await expectTextInPage("[role=tablist]");
  await expectText(page.locator(".tabs-container"));
  await editor.runCommand("Ulpscope: Check All Layers");
  await expectTextInPage("table.layers");
  await editor.runCommand("Ulpscope: Open Dashboard");
  await expectTextInPage("main:has(h1) .events");
  await editor.runCommand("Ulpscope: Open Timeline");
  await expectTextInPage("main:has(h1) .lane");

  await row("Checkpoints", "not safe").click();
  const checkpoint = await editor.webview("text=Not safe to resume");
  await checkpoint.getByText("Metadata").click();
  await expectText(checkpoint.locator("dl"));
  await expectTextInPage("text=Not safe to resume");
  await checkpoint.getByRole("button", { name: "Compare…" }).click();
  await expectTextInPick("Compare with");
  await page.locator(".quick-input-list").getByText("0.pt").click();
  await expectTextInPage(".verdicts");
  await editor.screenshot("markup");

  // Every other step has overflowed since.
  await editor.runCommand("Notifications: Show Notifications");
  expect(await page.locator(".notifications-center .monaco-list-row").count()).toBe(1);

  const html = join(folder, "report.html");
  const report = [cli, "report", join(folder, "run"), "--html", html];
  expect(() => execFileSync(process.execPath, report)).toThrow(
    expect.objectContaining({ status: 1 }),
  );
  const tab = await page.context().browser()?.newPage();
  if (!tab) throw new Error("The browser has closed.");
  await tab.setContent(readFileSync(html, "utf8"));
  await expectText(tab.locator("main"));
}, 600_000);

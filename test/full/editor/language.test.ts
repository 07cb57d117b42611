// The language server, in the packaged extension in real VS Code, against a real trainer.
import { execFileSync } from "node:child_process";
import { cpSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { afterAll, afterEach, beforeAll, expect, test, vi } from "vitest";
import { caseScript, recorded, runTrainer } from "../../debug/trainer";
import { Editor, eventually } from "../../editor/driver";
import { scratch } from "../../paths";

const folder = scratch();
const own = scratch();
let editor: Editor;

beforeAll(async () => {
  // The editor's profile goes in here, which tells its server from that of another test.
  vi.stubEnv("TMPDIR", own);
  writeFileSync(join(folder, "plain.py"), "import math\nprint(math.pi)\n");
  cpSync(caseScript("case_08"), join(folder, "clipped.py"));
  cpSync(caseScript("case_01"), join(folder, "train.py"));
  const settings = { "files.autoSave": "off", "ulpscope.notifyOnFault": false };
  editor = await Editor.open({ folder, settings });
});
afterEach(async ({ task }) => {
  if (task.result?.state === "fail") await editor.screenshot(`failed-${task.id}`);
});
afterAll(() => editor?.close());

const problem = (hasText: string | RegExp) =>
  editor.page.locator(".markers-panel .monaco-list-row", { hasText });
/** The editor draws spaces as no-break spaces, which `\s` matches. */
const line = (pattern: RegExp) => editor.page.locator(".view-line", { hasText: pattern }).first();

function isServerRunning(): boolean {
  return execFileSync("ps", ["-Aww", "-o", "args="], { encoding: "utf8" })
    .split("\n")
    .some((command) => command.includes(own) && command.includes("server.js --stdio"));
}

test("the server waits for a file that uses torch, then offers a fix", async () => {
  const { page } = editor;
  await editor.openFile("plain.py");
  await editor.runCommand("Ulpscope: Refresh Runs");
  await editor.runCommand("Developer: Show Running Extensions");
  await page.locator(".runtime-extensions-editor").getByText("Ulpscope").first().waitFor();
  expect(isServerRunning()).toBe(false);

  await editor.openFile("clipped.py");
  await editor.runCommand("Problems: Focus on Problems View");
  await problem(/clip-before-unscale.*Ln 31, Col 5/s).click();
  expect(isServerRunning()).toBe(true);
  await editor.runCommand("View: Focus Active Editor Group");
  const fix = page.locator(".action-widget").getByText("Insert scaler.unscale_(opt)");
  await eventually(async () => {
    await page.keyboard.press("Control+.");
    await fix.waitFor({ timeout: 3000 });
  });
  await editor.screenshot("language-quick-fix");
  await page.keyboard.press("Enter");
  await line(/scaler\.unscale_\(opt\)/).waitFor();
  await problem("clip-before-unscale").waitFor({ state: "detached" });
  await page.keyboard.press("Control+s");
  await eventually(() => {
    const saved = readFileSync(join(folder, "clipped.py"), "utf8");
    expect(saved).toContain("backward()\n    scaler.unscale_(opt)\n    nn.utils.clip_grad_norm_");
  });
});

test("a run's dtypes and its finding appear in the source, and follow edits", async () => {
  const { page } = editor;
  const runDir = join(folder, "run");
  void runTrainer(["--dir", runDir, "--on-fault", "pause", "train.py"], folder);
  await editor.openFile("train.py");
  await recorded(runDir, ({ stop }) => stop);

  await problem(/Ulpscope run.*Ln 19,/s).waitFor();
  const definition = line(/self\.down\s=.*fp32\sweights,\sfp16\scompute.*overflow/);
  await definition.waitFor();
  await line(/return\sself\.down.*fp32\sweights,\sfp16\scompute/).waitFor();
  await definition.getByText("down", { exact: false }).first().hover();
  await page.locator(".monaco-hover", { hasText: "Headroom" }).waitFor();
  await editor.screenshot("language-run");

  await editor.runCommand("View: Focus Active Editor Group");
  await page.keyboard.press("Control+Home");
  await page.keyboard.type("# moved\n");
  await problem(/Ulpscope run.*Ln 20,/s).waitFor();

  const lens = page.locator(".codelens-decoration", { hasText: /blocks\.2\.down/ });
  await eventually(() => lens.getByText(/Break\son\sit/).click({ timeout: 3000 }));
  await editor.runCommand("Run and Debug: Focus on Breakpoints View");
  await page.locator(".debug-breakpoints").getByText("layer:blocks.2.down").waitFor();

  await eventually(() => lens.getByText(/blocks\.2\.down/).click({ timeout: 3000 }));
  await editor.webview('h1:has-text("blocks.2.down")');
});

// Compare Runs on two runs that really trained, in real VS Code.
import { execFile } from "node:child_process";
import { join } from "node:path";
import { promisify } from "node:util";
import { afterAll, beforeAll, expect, test } from "vitest";
import { Editor } from "../../editor/driver";
import { root, scratch, venvPython } from "../../paths";

const folder = scratch();
let editor: Editor;

beforeAll(async () => {
  const script = join(root, "test", "run", "twin_runs.py");
  await promisify(execFile)(venvPython, [script, join(folder, ".ulpscope", "runs"), "base", "eps"]);
  editor = await Editor.open({ folder, height: 900 });
});
afterAll(() => editor?.close());

test("two runs are overlaid, and the step and the layer where they part are named", async () => {
  await editor.showSidebar("Runs");
  await expect
    .poll(() => editor.pane("Runs").getByRole("treeitem").count(), { timeout: 60_000 })
    .toBe(2);
  await editor.runCommand("Ulpscope: Compare Runs");
  for (const [prompt, name] of [
    ["First run", "runs/eps"],
    ["Run to compare with", "runs/base"],
  ] as const) {
    await editor.page.getByPlaceholder(prompt).waitFor();
    await editor.page.locator(".quick-input-widget .monaco-list-row", { hasText: name }).click();
  }
  const page = await editor.webview("text=They first differ at step 20, in norm");
  expect(await page.getByRole("list", { name: "Runs" }).innerText()).toMatch(/A .*base.*B .*eps/s);
  expect(await page.locator("figure canvas").count()).toBe(3);
  const differences = () => page.getByRole("table", { name: "What differs" }).innerText();
  expect(await differences()).toMatch(/eps of norm\s+0.00001\s+0.01\s+step 20/);
  await editor.screenshot("compare-runs");

  await page.getByRole("button", { name: "Swap A and B" }).click();
  await expect.poll(differences).toMatch(/eps of norm\s+0.01\s+0.00001/);
  await editor.setTheme("light");
  await editor.screenshot("compare-runs-light");
});

// The curves of a real run with a spike, in real VS Code.
import { execFile } from "node:child_process";
import { copyFileSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { afterAll, beforeAll, expect, test } from "vitest";
import { Editor } from "../../editor/driver";
import { fixtures, scratch, venvPython } from "../../paths";

const folder = scratch();
let editor: Editor;

beforeAll(async () => {
  copyFileSync(join(fixtures, "spikes", "train.py"), join(folder, "train.py"));
  const env = { ...process.env, FAULT: "samples", LATE_RATE: "0.15", STEPS: "130" };
  const args = ["-m", "ulpscope", "--dir", "run", "train.py"];
  await promisify(execFile)(venvPython, args, { cwd: folder, env });
  editor = await Editor.open({ folder });
});
afterAll(() => editor?.close());

test("the curves show the signals, and a click on a spike opens its finding", async () => {
  await editor.showSidebar();
  const overview = await editor.webview("h1");
  await overview.getByText("It was saved after the spike on step").waitFor();
  await overview.getByRole("button", { name: "Curves" }).click();
  const page = await editor.webview(".curves");
  expect(await page.locator("figcaption .title").allInnerTexts()).toEqual([
    "Loss",
    "Gradient norm",
    "Learning rate",
    "Largest attention logit",
  ]);
  expect(await page.locator(".shares tbody th").allInnerTexts()).toEqual([
    "embed",
    "head",
    "blocks.0",
    "blocks.1",
  ]);
  await editor.screenshot("spikes-curves");
  await editor.setTheme("light");
  await editor.screenshot("spikes-curves-light");

  const plot = page.locator('[data-metric="loss"] .u-over');
  const { width = 0 } = (await plot.boundingBox()) ?? {};
  await plot.click({ position: { x: (width * 30) / 129, y: 20 } });
  await plot.click({ position: { x: (width * 60) / 129, y: 20 } });
  const selected = page.locator(".card.selected");
  await selected.getByText("samples 3 to 6, 20 of 32").waitFor();
  await editor.screenshot("spikes-finding-light");

  await editor.setTheme("dark");
  await page.getByRole("tab", { name: "Curves" }).click();
  await page.getByRole("button", { name: /not recovered/ }).click();
  await selected.getByText(/The last checkpoint before it is .*100\.pt/).waitFor();
  await editor.screenshot("spikes-finding");
});

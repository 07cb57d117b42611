// The timeline of a generated job of 64 ranks, in real VS Code.
import { copyFileSync, existsSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { afterAll, beforeAll, expect, test } from "vitest";
import { Editor } from "../../editor/driver";
import { fixtures, scratch } from "../../paths";
import { generateRun } from "../../run/generate.mjs";

const folder = scratch();
let editor: Editor;

beforeAll(async () => {
  const run = join(folder, "run");
  generateRun(run, { ranks: 64, steps: 9000, thinned: true });
  const [script, checkpoint] = [join(folder, "train.py"), join(folder, "latest.pt")];
  writeFileSync(script, "import torch\n\nloss.backward()\n");
  copyFileSync(join(fixtures, "checkpoints", "pt_state_dict.pt"), checkpoint);
  for (const path of readdirSync(run).map((name) => join(run, name))) {
    const record = readFileSync(path, "utf8")
      .replaceAll('"/jobs/latest.pt"', JSON.stringify(checkpoint))
      .replace('"kind":"peer"', `"file":${JSON.stringify(script)},"line":3,$&`);
    writeFileSync(path, record);
  }
  editor = await Editor.open({ folder, height: 900 });
});
afterAll(() => editor?.close());

test("a job's incident is drawn, zoomed, followed to its line and checkpoint, and exported", async () => {
  const { page } = editor;
  await page.getByRole("tab", { name: "Ulpscope" }).click();
  const overview = await editor.webview("h1");
  await overview.getByRole("button", { name: "1 job failure, and training went on" }).click();
  const full = await editor.webview('[data-lane="rank 44"]');
  expect(await full.locator(".lane .name").allInnerTexts()).toEqual([
    "rank 0",
    "rank 44",
    "62 other ranks",
  ]);

  expect(await full.getByRole("region", { name: "Incidents" }).innerText()).toMatch(
    /rank 44 · step 5400.*900 steps lost.*detection.*restart.*state transfer.*first good step/s,
  );
  await full.locator(".mark.incident").hover();
  await full.getByRole("tooltip").getByText("was killed without warning").waitFor();
  await editor.screenshot("timeline");

  const plot = full.getByRole("application", { name: "Timeline" });
  const axis = () => full.locator(".axis").innerText();
  const whole = await axis();
  await plot.press("+");
  await expect.poll(axis).not.toBe(whole);
  await plot.press("0");
  await expect.poll(axis).toBe(whole);
  await plot.press("ArrowDown");
  await full.locator(".focused", { hasText: "the scaler skipped step 3999" }).waitFor();

  await full.getByRole("button", { name: "Show 32 more ranks" }).click();
  await full.locator('[data-lane="30 other ranks"]').waitFor();
  await full.getByRole("button", { name: "Fold healthy ranks" }).click();
  await full.getByRole("button", { name: /^killed · rank 44/i }).click();
  await editor.setTheme("light");
  await editor.screenshot("timeline-zoomed-light");

  await full.locator('[data-lane="rank 0"] .mark.consequence').click();
  await page.getByText("Ln 3, Col 1").waitFor();
  await editor.runCommand("Ulpscope: Open Timeline");
  await (await editor.webview(".lane")).locator(".mark.save").click();
  await page.getByRole("tab", { name: "latest.pt" }).waitFor();

  await editor.runCommand("Ulpscope: Export HTML Report…");
  await page.locator(".quick-input-widget").getByRole("button", { name: "OK" }).click();
  await page.getByText("It needs no other file").first().waitFor();
  expect(existsSync(join(folder, "train-report.html"))).toBe(true);
});

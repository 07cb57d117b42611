// The bfloat16 example is profiled, fixed and run again in real VS Code.
import { cpSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { afterAll, afterEach, beforeAll, expect, test } from "vitest";
import { endpointIn, recorded, runTrainer } from "../../debug/trainer";
import { Editor, eventually } from "../../editor/driver";
import { root, scratch } from "../../paths";

const folder = join(scratch(), "bf16_plateau");
const script = join(folder, "train.py");
const CAST = "hour = hour.to(torch.bfloat16)";
let editor: Editor;

beforeAll(async () => {
  cpSync(join(root, "examples", "bf16_plateau", "train.py"), script);
  editor = await Editor.open({
    folder,
    height: 640,
    settings: { "editor.minimap.enabled": false },
  });
});
afterEach(async ({ task }) => {
  if (task.result?.state === "fail") await editor.screenshot(`failed-${task.id}`);
});
afterAll(() => editor?.close());

async function lossAfter(runDir: string, step: number): Promise<number | undefined> {
  const { metrics } = await recorded(runDir, (it) => (it.metrics.latestStep ?? 0) >= step);
  return metrics.optimizers.get(0)?.latest.loss;
}

test("a live run is profiled, its first line is fixed, and the loss then falls", async () => {
  const { page } = editor;
  const line =
    readFileSync(script, "utf8")
      .split("\n")
      .findIndex((it) => it.includes(CAST)) + 1;
  const first = join(folder, "runs", "first");
  const exit = runTrainer(["--dir", first, "train.py", "--steps", "1000000"], folder);
  expect(await lossAfter(first, 200)).toBeGreaterThan(0.2);

  await editor.openFile("train.py");
  await page
    .locator(".statusbar")
    .getByText(/step \d+/)
    .first()
    .waitFor();
  await editor.runCommand("Ulpscope: Profile Precision");
  await recorded(first, ({ profiles }) => profiles.some(({ asked }) => asked));
  const view = await editor.webview("text=Profile the Next Step");
  const top = view.getByRole("table", { name: "Lines" }).getByRole("row").nth(1);
  await top.getByRole("button", { name: `train.py:${line}` }).click();
  await page.locator(".statusbar").getByText(`Ln ${line}, Col 1`).waitFor();
  const marks = `[...document.querySelectorAll(".view-line span")].map((it) => getComputedStyle(it, "::after").content).join()`;
  await eventually(async () => expect(await page.evaluate(marks)).toMatch(/% of the error/));
  await editor.runCommand("Notifications: Clear All Notifications");
  await editor.runCommand("View: Toggle Primary Side Bar Visibility");
  await editor.screenshot("profile");

  process.kill((await endpointIn(first)).pid);
  await exit;
  await top.getByRole("button", { name: "Keep in fp32" }).click();
  await page.locator(".notification-toast", { hasText: `train.py:${line} in fp32` }).waitFor();
  await editor.runCommand("View: Focus First Editor Group");
  await editor.runCommand("Delete Line");
  await editor.runCommand("File: Save");
  await eventually(() => expect(readFileSync(script, "utf8")).not.toContain(CAST));

  const second = join(folder, "runs", "second");
  expect(await runTrainer(["--dir", second, "train.py"], folder)).toBe(0);
  expect(await lossAfter(second, 199)).toBeLessThan(0.05);
  expect((await recorded(second, ({ end }) => end)).findings.size).toBe(0);
});

// The bfloat16 example is profiled, fixed and run again in real VS Code.
import { cpSync, readFileSync, writeFileSync } from "node:fs";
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
  await page.locator(".quick-input-widget").getByText("Change the cast in the source").click();
  await editor.runCommand("View: Focus First Editor Group");
  await editor.runCommand("File: Save");
  await eventually(() => expect(readFileSync(script, "utf8")).not.toContain(CAST));

  const second = join(folder, "runs", "second");
  expect(await runTrainer(["--dir", second, "train.py"], folder)).toBe(0);
  expect(await lossAfter(second, 199)).toBeLessThan(0.05);
  expect((await recorded(second, ({ end }) => end)).findings.size).toBe(0);
});

const COARSE = `import time, torch, torch.nn as nn
class Coarse(nn.Module):
    def forward(self, h):
        return (h + 100) - 100
model = nn.Sequential(nn.Linear(16, 64), Coarse(), nn.Linear(64, 16))
opt = torch.optim.SGD(model.parameters(), lr=1e-4)
while True:
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(torch.randn(64, 16)).float().square().mean()
    opt.zero_grad()
    loss.backward()
    opt.step()
    time.sleep(0.05)
`;

test("a layer is kept in fp32 in the live run, and a stopped step is profiled", async () => {
  const { page } = editor;
  writeFileSync(join(folder, "coarse.py"), COARSE);
  const dir = join(folder, "runs", "third");
  const exit = runTrainer(["--dir", dir, "--no-audits", "coarse.py"], folder);
  const asked = async (count: number) =>
    (await recorded(dir, ({ profiles }) => profiles.length >= count)).profiles.at(-1);
  await lossAfter(dir, 3);
  const view = await editor.webview("text=Export Report");
  await view.getByRole("button", { name: "Profile the Next Step" }).click();
  expect((await asked(1))?.error).toBeGreaterThan(0.1);

  await view.getByRole("button", { name: "Keep in fp32" }).first().click();
  const choice = page.locator(".quick-input-widget").getByText("Keep layer 1 in fp32 in this run");
  await choice.waitFor();
  await editor.screenshot("profile-keep");
  await choice.click();
  expect((await asked(2))?.error).toBeLessThan(0.02);

  await editor.runCommand("Ulpscope: Pause Training");
  const { stop } = await recorded(dir, (it) => it.stop);
  await editor.runCommand("Ulpscope: Profile Precision");
  expect(await asked(3)).toMatchObject({ step: stop?.step, replayed: true });
  await (await editor.webview("text=replayed at a stop")).getByText("Not seen").waitFor();
  await editor.runCommand("Preferences: Toggle between Light/Dark Themes");
  await editor.runCommand("Notifications: Clear All Notifications");
  await editor.screenshot("profile-stopped");
  process.kill((await endpointIn(dir)).pid, "SIGKILL");
  await exit;
});

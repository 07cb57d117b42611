// Check Layer and Check All Layers on the float8 MoE example, in real VS Code.
import { spawn } from "node:child_process";
import { join } from "node:path";
import { afterAll, beforeAll, expect, onTestFinished, test } from "vitest";
import { Editor } from "../../editor/driver";
import { root, scratch, venvPython } from "../../paths";

const folder = scratch();
let editor: Editor;

beforeAll(async () => {
  editor = await Editor.open({ folder, height: 900 });
});
afterAll(() => editor?.close());

test("a live float8 MoE is ranked layer by layer and expert by expert", async () => {
  const script = join(root, "examples", "float8_moe", "train.py");
  const args = ["-m", "ulpscope", script, "--steps", "1000000", "--no-padding"];
  const env = { ...process.env, OMP_NUM_THREADS: "1" };
  const trainer = spawn(venvPython, args, { cwd: folder, env, stdio: "ignore" });
  onTestFinished(() => void trainer.kill("SIGKILL"));

  await editor.page.getByRole("tab", { name: "Ulpscope" }).click();
  await editor.page.getByRole("treeitem").filter({ hasText: "fp8 MoE rowwise" }).waitFor();
  await editor.runCommand("Ulpscope: Check All Layers");
  const model = await editor.webview("text=Of 4 layers");
  expect(await model.getByRole("table").innerText()).toMatch(/router.*keep.*multiples of 16/s);
  await model.getByText(/With all 4 in fp8, the gradients change by [\d.]+%/).waitFor();
  await editor.screenshot("check-all-layers");

  const budget = model.getByLabel("Budget for the gradients' error");
  await budget.fill("0.01");
  await budget.press("Enter");
  await model.getByText("No layer goes to fp8 rowwise within a budget of 0.01%").waitFor();
  await budget.fill("200");
  await model.getByRole("button", { name: "Apply" }).click();
  await model.getByText("The budget for the gradients is 200%").waitFor();
  expect(await model.getByRole("table").innerText()).toMatch(/experts.*backward fails/s);
  await editor.setTheme("light");
  await editor.screenshot("check-all-layers-light");

  const names = () => model.getByRole("rowheader").allInnerTexts();
  const byName = model.getByRole("button", { name: "Layer" });
  await byName.click();
  await expect.poll(names).toEqual(["experts", "head", "router", "stem"]);
  await byName.click();
  await expect.poll(names).toEqual(["stem", "router", "head", "experts"]);

  await model.getByRole("button", { name: "experts" }).click();
  const check = await editor.webview('figure[aria-label="Tokens per expert over time"]');
  expect(await check.locator("main").innerText()).toMatch(
    /already runs fp8 MoE rowwise.*multiplications of up.*backward fails.*multiplications of down/s,
  );
  await check
    .getByText(/only this layer in fp8 MoE rowwise, the model's gradients change/)
    .waitFor();
  await editor.screenshot("check-experts-light");
  await editor.setTheme("dark");
  await editor.screenshot("check-experts");

  await check.getByRole("tab", { name: "up", exact: true }).click();
  await check.getByRole("figure", { name: "Heat map of RMS error" }).scrollIntoViewIfNeeded();
  expect(await check.getByRole("region", { name: "Portability" }).innerText()).toContain("Gaudi2");
  await editor.screenshot("check-heat-map");

  // A frozen trainer sends no layer, so this check cannot end before it is cancelled.
  trainer.kill("SIGSTOP");
  await editor.runCommand("Ulpscope: Check All Layers");
  await model.getByRole("button", { name: "Cancel" }).click();
  await model.getByText("Cancelled after 0 layers").waitFor();
  trainer.kill("SIGCONT");
  await model.getByRole("button", { name: "Check Again" }).click();
  await model.getByText("Of 4 layers").waitFor();
});

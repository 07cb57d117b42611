// The checkpoint editor and view, in the packaged extension in real VS Code.
import { appendFileSync, cpSync, mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { setTimeout } from "node:timers/promises";
import type { Locator } from "playwright-core";
import { afterAll, afterEach, beforeAll, expect, test } from "vitest";
import { planSafetensors } from "../../../src/checkpoint/safetensors-writer";
import { ProbeClient } from "../../../src/node/run/client";
import { DTYPES } from "../../../src/numeric/dtypes";
import { endpointIn, recorded, runTrainer } from "../../debug/trainer";
import { Editor, eventually } from "../../editor/driver";
import { fixtures, root, scratch } from "../../paths";

const folder = scratch();
const fixture = (name: string) => join(fixtures, "checkpoints", name);
let editor: Editor;

beforeAll(async () => {
  const tensors = Array.from({ length: 200_000 }, (_, i) => ({
    name: `model.layers.${Math.floor(i / 2000)}.experts.${(i >> 1) % 1000}.${i % 2 ? "up" : "down"}.weight`,
    dtype: DTYPES.bfloat16,
    shape: [2, 2],
  }));
  const { header } = planSafetensors(tensors, {});
  writeFileSync(
    join(folder, "many.safetensors"),
    Buffer.concat([header, Buffer.alloc(8 * tensors.length)]),
  );
  for (const name of ["st_nonfinite.safetensors", "st_fp8_block_scales.safetensors"])
    cpSync(fixture(name), join(folder, name));
  mkdirSync(join(folder, "saves"));
  editor = await Editor.open({ folder });
});
afterEach(async ({ task }) => {
  if (task.result?.state === "fail") await editor.screenshot(`failed-${task.id}`);
  await editor.runCommand("View: Close All Editors");
});
afterAll(() => editor?.close());

function row(text: string | RegExp): Locator {
  const pane = editor.pane("Checkpoints");
  return pane.getByRole("treeitem").filter({ hasText: text }).first();
}

test("the first NaN is one click away, and quantized weights show real values", async () => {
  await editor.openFile("st_nonfinite.safetensors");
  const page = await editor.webview("text=Not safe to resume");
  await page.getByRole("button", { name: "Show nan_in_last_place" }).click();
  await page.getByRole("button", { name: "First NaN" }).click();
  await page.getByRole("status", { name: "Bits" }).getByText("= NaN").waitFor();
  expect(await page.getByRole("textbox", { name: "Index" }).inputValue()).toBe("[70000]");
  await page.getByRole("textbox", { name: "Index" }).fill("-2");
  await editor.page.keyboard.press("Enter");
  await page.locator('[aria-pressed=true][data-tip="[69999]"]').waitFor();
  await page.getByRole("button", { name: "Go to the first" }).click();
  await page.getByRole("heading", { name: "all_nan" }).waitFor();

  await editor.openFile("st_fp8_block_scales.safetensors");
  const scaled = await editor.webview("text=× weight_scale_inv");
  await scaled.getByRole("button", { name: "Show layers.0.up_proj.weight", exact: true }).click();
  await scaled.getByRole("status", { name: "Bits" }).getByText("scaled").waitFor();
  await scaled.getByRole("figure", { name: "Heat map" }).waitFor();
  await editor.screenshot("checkpoint-tensor");
});

test("200,000 tensors can be searched and scrolled", async () => {
  await editor.openFile("many.safetensors");
  const page = await editor.webview("text=No NaN or Inf");
  await page.getByRole("textbox").fill("weight");
  await page.locator('table[aria-rowcount="200001"]').waitFor();
  await page.evaluate("document.querySelector('.list').scrollTop = 1e9");
  await page.getByText("model.layers.99.experts.999.up.weight").waitFor();
  expect(await page.getByRole("row").count()).toBeLessThan(100);
});

test("a watched folder shows a save being written, then audits and compares it", async () => {
  const { page } = editor;
  const save = (step: number) => join(folder, "saves", `step-${step}.safetensors`);
  const bytes = readFileSync(fixture("hf_trainer/checkpoint-4/model.safetensors"));
  cpSync(fixture("hf_trainer/checkpoint-2/model.safetensors"), save(2));
  // A menu that opens before the extension's items have loaded never gets them.
  await eventually(async () => {
    await page.keyboard.press("Escape");
    await page.getByRole("treeitem", { name: "saves" }).click({ button: "right", timeout: 5000 });
    const watch = page.getByRole("menuitem", { name: "Watch Checkpoint Folder" });
    await watch.click({ delay: 200, timeout: 5000 });
  });
  await row("step-2").waitFor();
  // Only now, since it counts as being written for just a minute.
  writeFileSync(save(4), bytes.subarray(0, 10_000));
  await row(/step-4.*being written/).click();
  const opened = await editor.webview("text=still being written");

  appendFileSync(
    save(4),
    Buffer.concat([bytes.subarray(10_000, -4), Buffer.from(Float32Array.of(NaN).buffer)]),
  );
  await opened.getByText("Not safe to resume").waitFor();
  await row(/step-2.*last clean/).waitFor();
  await opened.getByRole("button", { name: "Go to the first" }).click();
  await opened.getByRole("status", { name: "Bits" }).getByText("= NaN").waitFor();
  await editor.screenshot("checkpoint-series");

  await row("step-4").hover();
  await row("step-4").getByRole("button", { name: "Compare with Previous" }).click();
  await editor.webview('text=B holds 1 NaN, in "model.norm.weight"');
  await editor.screenshot("checkpoint-diff");

  await editor.runCommand("View: Close All Editors");
  await row("saves").hover();
  await row("saves").getByRole("button", { name: "Find Last Clean Checkpoint" }).click();
  await page.getByRole("tab", { name: "step-2.safetensors", selected: true }).waitFor();
  await row("saves").hover();
  await row("saves").getByRole("button", { name: "Stop Watching" }).click();
});

test("a running trainer's state opens, and compares with what it saved", async () => {
  cpSync(join(root, "test", "checkpoint", "live_trainer.py"), join(folder, "train.py"));
  const runDir = join(folder, ".ulpscope", "runs", "live");
  const exit = runTrainer(["--dir", runDir, "train.py"], folder);
  try {
    await recorded(runDir, ({ checkpoints }) => checkpoints.length >= 2);
    await editor.runCommand("Ulpscope: Focus on Checkpoints View");
    await row(/distributed.*clean/).waitFor();
    await row("In memory").click();
    const page = await editor.webview("text=Read from the trainer");
    await page
      .getByText(/offloaded to .*weight\.dat/)
      .first()
      .waitFor();
    await editor.screenshot("checkpoint-memory");

    await page.getByRole("button", { name: "Compare…" }).click();
    await editor.page.locator(".quick-input-widget").getByText("saved.pt").click();
    await page.getByRole("list", { name: "Verdict" }).waitFor();
    await page.getByLabel("Show unchanged").check();
    await page.getByText("A is saved.pt").waitFor();
    for (const name of ["conv.weight", "table"])
      await page.getByRole("row", { name: `model.${name} same` }).waitFor();

    // Held at one step, it answers too, and refuses what lies outside a tensor.
    const client = await ProbeClient.connect(await endpointIn(runDir));
    await client.request("pause", {});
    const read = (offset: number) =>
      client.download("stateBytes", { tensor: "conv.bias", offset, length: 16 });
    await eventually(async () => {
      const before = await read(0);
      await setTimeout(500);
      expect(await read(0)).toEqual(before);
    });
    await expect(read(4)).rejects.toMatchObject({ code: "unknown-tensor" });
    client.close();
  } finally {
    writeFileSync(join(folder, "stop"), "");
  }
  expect(await exit).toBe(0);
});

// The checkpoint page by itself, so that the test decides when each batch of tensors arrives.
import { join } from "node:path";
import { chromium } from "playwright-core";
import { expect, onTestFinished, test } from "vitest";
import { findChromium } from "../../scripts/chromium.mjs";
import { encodeForPage } from "../../src/protocol/page";
import { root } from "../paths";

async function openPage() {
  const browser = await chromium.launch({ executablePath: findChromium() });
  onTestFinished(() => browser.close());
  const page = await browser.newPage();
  await page.evaluate("window.acquireVsCodeApi = () => ({ postMessage() {} })");
  await page.addScriptTag({ path: join(root, "dist", "webview", "checkpoint.js") });
  async function shownAfter(message: object, awaited: string): Promise<string> {
    await page.evaluate(`postMessage(${JSON.stringify(encodeForPage(message))}, "*")`);
    await page.getByText(awaited).waitFor();
    return page.locator("main").innerText();
  }
  return { page, shownAfter };
}

const header = { name: "a.safetensors", format: "safetensors", size: 99, count: 2, metadata: [] };
const batch = (name: string) => ({
  type: "tensors",
  tensors: [{ name, dtype: "bfloat16", shape: [3, 4], bytes: 24 }],
});

test("a checkpoint that is still being listed shows no partial total", async () => {
  const { shownAfter } = await openPage();
  await shownAfter({ type: "reset" }, "Reading the list of tensors");
  const partial = /\d values|100%|No tensor matches/;
  expect(await shownAfter({ type: "header", header }, "2 tensors not listed")).not.toMatch(partial);
  expect(await shownAfter(batch("a"), "1 tensor not listed")).not.toMatch(partial);
  const whole = await shownAfter(batch("b"), "24 values");
  expect(whole).toContain("(100%)");
  expect(whole).not.toContain("not listed");
});

test("the index box keeps what is typed while a tensor loads, and counts back from -1", async () => {
  const { page, shownAfter } = await openPage();
  const tensor = "embedding";
  await shownAfter({ type: "header", header }, "2 tensors not listed");
  await shownAfter(batch(tensor), "1 tensor not listed");
  await page.getByRole("button", { name: `Show ${tensor}` }).click();
  const rows = [[{ index: 0, stored: "7", value: 7, bits: ["0"] }]];
  await shownAfter({ type: "cells", tensor, cells: { shape: [3, 4], rows } }, "= 7");

  const box = page.getByRole("textbox", { name: "Index" });
  await box.fill("-1, -2");
  await shownAfter(
    { type: "picture", tensor, picture: { phase: "running", fraction: 0.5 } },
    "50%",
  );
  expect(await box.inputValue()).toBe("-1, -2");
  await box.press("Enter");
  await expect.poll(() => box.inputValue()).toBe("[2, 2]");
});

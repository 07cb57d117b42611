// `npm run screenshot`: the README's picture, of the example stopped in the packaged extension.
import { cpSync } from "node:fs";
import { join } from "node:path";
import { Editor, eventually } from "../test/editor/driver";
import { root, scratch, venvPython } from "../test/paths";

const folder = join(scratch(), "example");
cpSync(join(root, "examples", "fp16_overflow", "train.py"), join(folder, "train.py"));
const settings = {
  "ulpscope.python": venvPython,
  "editor.minimap.enabled": false,
  "debug.internalConsoleOptions": "neverOpen",
  "remote.autoForwardPorts": false,
};
const editor = await Editor.open({ folder, settings, height: 900 });
const { page } = editor;
try {
  await editor.openFile("train.py");
  await page.locator(".view-line").first().waitFor();
  await editor.runCommand("Ulpscope: Debug Training Script");
  await page.locator(".exception-widget").waitFor({ timeout: 120_000 });
  await editor.runCommand("Ulpscope: Focus on Layers View");
  await page.getByRole("button", { name: "Hide Panel" }).click();
  const failing = page.getByRole("treeitem", { name: "mlp.down · ", selected: true });
  await eventually(async () => {
    await failing.hover();
    await failing.getByRole("button", { name: "Check Layer" }).click({ timeout: 2000 });
  });
  await editor.webview('table[aria-label="Recipe ranking"]');
  await page.mouse.move(0, 0);
  await page.screenshot({ path: join(root, "docs", "check-layer.png"), animations: "disabled" });
  await editor.runCommand("Debug: Stop");
} finally {
  await editor.close();
}

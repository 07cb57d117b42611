// What a new user meets first: the walkthrough, and a folder that they have not trusted.
import { cpSync, existsSync, mkdirSync, readFileSync, statSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { strFromU8, unzipSync } from "fflate";
import { expect, onTestFinished, test } from "vitest";
import { recorded, runTrainer } from "../debug/trainer";
import { Editor, type EditorOptions, eventually, packageInto } from "../editor/driver";
import { fixtures, scratch, venvPython } from "../paths";

const vsix = await packageInto(scratch());

async function open(options: EditorOptions): Promise<Editor> {
  const editor = await Editor.open({ vsix, ...options });
  onTestFinished(async ({ task }) => {
    await editor.screenshot(`first-run-${task.name.split(" ")[1]}`);
    await editor.close();
  });
  return editor;
}

test("the package is small, and holds no native code", () => {
  expect(statSync(vsix).size).toBeLessThan(5e6);
  const portable = /(\.(js|css|json|md|txt|py|wasm|ttf|svg|png|xml|vsixmanifest)|LICENSE)$/;
  const names = Object.keys(unzipSync(readFileSync(vsix)));
  expect(names.filter((name) => !portable.test(name))).toEqual([]);
});

test("every link on the extension's page has its target there", () => {
  const page = strFromU8(unzipSync(readFileSync(vsix))["extension/readme.md"] ?? new Uint8Array());
  const anchors = [...page.matchAll(/<a id="(.*?)">/g)].map(([, id]) => `#${id}`);
  const targets = [...page.matchAll(/\]\((.*?)\)/g)].map(([, target]) => target ?? "");
  expect(targets).toContain("#guides--my-loss-is-nan");
  expect(targets.filter((target) => !anchors.includes(target))).toEqual([]);
});

test("a link on the extension's page scrolls to its guide", async () => {
  const editor = await open({ folder: scratch() });
  await editor.runCommand("Extensions: Show Installed Extensions");
  await editor.page.locator(".extension-list-item", { hasText: "Ulpscope" }).first().click();
  const page = await editor.webview("text=On your own trainer");
  await page.getByRole("link", { name: "My job died" }).click();
  const heading = page.getByRole("heading", { name: "My job died" });
  const top = () => heading.evaluate((element) => Math.abs(element.getBoundingClientRect().top));
  await expect.poll(top).toBeLessThan(100);
});

test("the manual that the empty sidebar offers shows its pictures and follows its links", async () => {
  const editor = await open({ folder: scratch(), height: 900 });
  await editor.showSidebar();
  const overview = await editor.webview("text=its origin and a fix");
  await overview.getByRole("button", { name: "read the manual" }).click();
  const page = await editor.webview("img[alt='A run stopped at an overflow']");
  const unloaded = "[...document.images].filter((image) => !image.naturalWidth).length";
  await eventually(async () => expect(await page.evaluate(unloaded)).toBe(0));

  await page.getByRole("link", { name: "My job died" }).click();
  const heading = page.getByRole("heading", { name: "My job died" });
  const top = () => heading.evaluate((element) => Math.abs(element.getBoundingClientRect().top));
  await eventually(async () => expect(await top()).toBeLessThan(100));
});

test("the walkthrough runs the example to its overflow", async () => {
  const editor = await open({ folder: scratch(), settings: { "ulpscope.python": venvPython } });
  const { page } = editor;
  await editor.runCommand("Welcome: Open Walkthrough...");
  await page.locator(".quick-input-widget").getByText("Get Started with Ulpscope").click();
  await editor.webview("text=A run that overflows");
  await editor.screenshot("first-run-steps");
  await page.getByRole("button", { name: "Run the Example" }).first().click();
  await page.locator(".exception-widget", { hasText: "overflowed float16" }).waitFor();
});

test("an untrusted folder runs no Python, and still opens checkpoints and runs", async () => {
  const folder = scratch();
  const ran = join(folder, "ran");
  // Each way in which a folder could choose the interpreter.
  mkdirSync(join(folder, ".venv", "bin"), { recursive: true });
  mkdirSync(join(folder, ".vscode"));
  const python = join(folder, ".venv", "bin", "python");
  writeFileSync(python, `#!/bin/sh\ntouch "${ran}"\n`, { mode: 0o755 });
  writeFileSync(join(folder, ".vscode", "settings.json"), `{"ulpscope.python": "${python}"}`);
  writeFileSync(join(folder, "train.py"), `open("${ran}", "w")\n`);
  cpSync(join(fixtures, "checkpoints", "st_nonfinite.safetensors"), join(folder, "a.safetensors"));
  void runTrainer(["--dir", "run", "--wait", "train.py"], folder);
  await recorded(join(folder, "run"), ({ stop }) => stop);

  const editor = await open({ folder, trusted: false });
  const { page } = editor;
  await page.locator(".statusbar").getByText("Restricted Mode").waitFor();
  await editor.openFile("a.safetensors");
  await editor.webview("text=Not safe to resume");
  await editor.runCommand("Ulpscope: Focus on Runs View");
  await page.getByText("The trainer is waiting for an editor.").waitFor();

  await editor.runCommand("Ulpscope: Run the Example");
  await page.getByText("runs no Python until you trust").first().waitFor();
  await editor.openFile("train.py");
  await editor.runCommand("Ulpscope: Debug Training Script");
  await page.locator(".monaco-dialog-box").getByRole("button", { name: "Cancel" }).click();
  expect(existsSync(ran)).toBe(false);
});

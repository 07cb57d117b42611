// What a new user meets first, in real VS Code, with nothing installed but the extension.
import { execFileSync, spawnSync } from "node:child_process";
import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test, vi } from "vitest";
import { eventually } from "../editor/driver";
import { root, scratch, venvPython } from "../paths";
import { folderWith } from "../run/sample";
import { openWith } from "./newcomer";

// A probe on the path of whoever runs the tests would hide a missing one.
vi.stubEnv("PYTHONPATH", undefined);

/** An interpreter with no packages. */
function barePython(): string {
  const venv = scratch();
  execFileSync(venvPython, ["-m", "venv", "--without-pip", venv]);
  return join(venv, "bin", "python");
}

test.each([
  ["itself", "import torch\n", 0],
  ["through a library", "import library\n", 1],
])(
  "a script that needs torch %s names an interpreter without it",
  async (_how, script, failedRuns) => {
    const python = barePython();
    const files = { "train.py": script, "library.py": "import torch\n" };
    const { editor, folder, runs, launch, status, toast, pick } = await openWith(files, python);
    await launch();
    const choose = toast(`${python} has no torch`).getByRole("button", {
      name: "Choose Interpreter",
    });
    await choose.waitFor();
    await editor.screenshot("first-minutes-no-torch");
    expect(runs()).toHaveLength(failedRuns);
    await choose.click();
    await pick("Enter a path");
    await editor.answer("The path of a Python", venvPython);
    await status("train.py: finished").waitFor();
    expect(readFileSync(join(folder, ".vscode", "settings.json"), "utf8")).toContain(venvPython);
  },
);

test("a script's arguments are asked for once, and remembered after a reload", async () => {
  const script = "import sys\nprint(sys.argv[1:], file=open('seen', 'a'))\n";
  const { editor, page, folder, launch, status } = await openWith({ "train.py": script });
  await editor.runCommand("Ulpscope: Debug Training Script with Arguments…");
  await editor.answer("The script's arguments", '--name "a b" $(x)');
  await status("train.py: finished").waitFor();
  await editor.reload();
  await page.locator(".view-line", { hasText: "sys.argv" }).waitFor();
  await status("train.py: finished").waitFor();
  await launch();
  await eventually(() => {
    expect(readFileSync(join(folder, "seen"), "utf8")).toBe(
      "['--name', 'a b', '$(x)']\n".repeat(2),
    );
  });
}, 400_000);

test("in a terminal, an interpreter without torch is named too", () => {
  const python = barePython();
  const cwd = folderWith({ "train.py": "import torch\n" });
  const env = { PYTHONPATH: join(root, "dist", "probe") };
  const { stderr, status } = spawnSync(python, ["-m", "ulpscope", "train.py"], { cwd, env });
  expect([status, `${stderr}`]).toEqual([1, expect.stringContaining(`${python} has no torch`)]);
});

test("python -m ulpscope works in the editor's terminal", async () => {
  const script = "import ulpscope\nprint(ulpscope.__file__, file=open('seen', 'w'))\n";
  const { editor, page, folder, status } = await openWith({ "train.py": script });
  await page.getByRole("tab", { name: "Ulpscope" }).click();
  await editor.webview("text=its origin and a fix");
  await editor.screenshot("first-minutes-empty");
  await editor.runCommand("Terminal: Create New Terminal");
  await page.locator(".terminal-wrapper.active .xterm.focus").waitFor();
  await page.keyboard.type(`${barePython()} -m ulpscope train.py\n`);
  await status("train.py: finished").waitFor();
  expect(readFileSync(join(folder, "seen"), "utf8")).toMatch(/extensions.*dist.probe.ulpscope/);
});

test("a task keeps its own PYTHONPATH beside the probe", async () => {
  const command = `${barePython()} -m ulpscope train.py`;
  const task = { label: "train", type: "shell", command, problemMatcher: [] };
  const tasks = { version: "2.0.0", options: { env: { PYTHONPATH: "lib" } }, tasks: [task] };
  const { editor, page, status, pick } = await openWith({
    "train.py": "import library\n",
    "lib/library.py": "",
    ".vscode/tasks.json": JSON.stringify(tasks),
  });
  await page.getByRole("tab", { name: "Ulpscope" }).click();
  await editor.webview("text=its origin and a fix");
  // The first time, VS Code may show no list.
  await eventually(async () => {
    await editor.runCommand("Tasks: Run Task");
    await page.locator(".quick-input-widget", { hasText: "configured" }).waitFor({ timeout: 5000 });
  });
  await pick("train");
  await status("train.py: finished").waitFor();
});

test("the probe is installed into a chosen interpreter, and pip can remove it", async () => {
  const python = barePython();
  const { editor, folder, toast, pick } = await openWith(
    { "train.py": "print('trained')" },
    python,
  );
  const run = (program: string, ...args: string[]) =>
    execFileSync(program, args, { cwd: folder, encoding: "utf8" });
  await editor.runCommand("Ulpscope: Install Probe into Interpreter…");
  await pick(python);
  await toast("Installed the probe").waitFor();
  expect(run(python, "-m", "ulpscope", "train.py")).toBe("trained\n");
  const installed = run(python, "-c", "import ulpscope; print(ulpscope.__path__[0])").trim();
  run(venvPython, "-m", "pip", "--python", python, "uninstall", "--yes", "ulpscope");
  expect(existsSync(installed)).toBe(false);
});

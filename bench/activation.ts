import { cpSync, rmSync } from "node:fs";
import { join } from "node:path";
import { Editor } from "../test/editor/driver";
import { fixtures, scratch } from "../test/paths";

const RELOADS = 5;

// A workspace with a script and a run, as on any day of use.
const folder = scratch();
cpSync(join(fixtures, "cases", "case_01.py"), join(folder, "train.py"));
cpSync(join(fixtures, "protocol"), join(folder, "run"), { recursive: true });

const editor = await Editor.open({ folder });
const times = new Map<string, number[]>();
try {
  for (let reload = 0; reload < RELOADS; reload++) {
    await editor.runCommand("Developer: Show Running Extensions");
    const rows = editor.page.locator(".runtime-extensions-editor .monaco-list-row");
    await rows.filter({ hasText: /Ulpscope.*\dms/s }).waitFor();
    for (const text of await rows.allInnerTexts()) {
      const [, name, ms] = /^(.*?)\n.*Activation: (\d+)ms/s.exec(text.trim()) ?? [];
      if (name) times.set(name, [...(times.get(name) ?? []), Number(ms)]);
    }
    await editor.page.reload();
  }
} finally {
  await editor.close();
  rmSync(folder, { recursive: true });
}
console.log("Loading the code and activating, in ms, for each window");
for (const [name, ms] of times) console.log(`${name.padEnd(36)}${ms.join("  ")}`);

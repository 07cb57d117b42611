// A sharded job of two ranks, in real VS Code.
import { spawn } from "node:child_process";
import { copyFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { afterAll, beforeAll, expect, onTestFinished, test } from "vitest";
import { endpointFiles, readEndpoint } from "../../../src/node/run/endpoints";
import { RunFolder } from "../../../src/node/run/folder";
import { RemoteRun } from "../../../src/node/run/remote";
import { currentRanks, findingsOf } from "../../../src/run/run";
import { Editor, eventually } from "../../editor/driver";
import { fixtures, scratch, venvPython } from "../../paths";

const folder = scratch();
const runDir = join(folder, ".ulpscope", "runs", "sharded");
let editor: Editor;

beforeAll(async () => {
  copyFileSync(join(fixtures, "ranks", "train.py"), join(folder, "train.py"));
  editor = await Editor.open({ folder, height: 900 });
});
afterAll(() => editor?.close());

test("the views follow the rank where a NaN began, or the one that the user picks", async () => {
  const args = ["-m", "ulpscope", "--dir", runDir, "--on-fault", "pause", "train.py"];
  const env = { ...process.env, OMP_NUM_THREADS: "1" };
  const job = spawn(venvPython, args, { cwd: folder, env, stdio: "ignore", detached: true });
  onTestFinished(() => void process.kill(-(job.pid as number), "SIGKILL"));

  const { page } = editor;
  const source = (text: string) => page.locator(".pane-header .description", { hasText: text });
  await page.getByRole("tab", { name: "Ulpscope" }).click();
  await source("rank 0 of 2").waitFor({ state: "attached" });

  writeFileSync(join(folder, "fail"), "");
  await source("rank 1 of 2").waitFor({ state: "attached" });
  await editor.runCommand("Ulpscope: Open Findings");
  const findings = await editor.webview("text=From there it spread to rank 0.");
  expect(await findings.locator("article").count()).toBe(1);
  await page.getByRole("treeitem", { name: /^second.*invalid/i }).waitFor();
  await editor.screenshot("ranks-worst");

  await editor.setTheme("light");
  await editor.runCommand("Ulpscope: Show Layers of Rank…");
  const choice = page.locator(".quick-input-widget .label-name", { hasText: "rank 0" });
  await choice.waitFor();
  await editor.screenshot("ranks-picker");
  await choice.click();
  await source("rank 0 of 2 · its shard").waitFor({ state: "attached" });
  await page.getByRole("treeitem", { name: /^second.*NaN inside/ }).waitFor();
  await editor.screenshot("ranks-picked");

  // One address tells the same story as the folder.
  const [file = ""] = (await endpointFiles(runDir)).filter((path) => path.includes("rank1-"));
  const remote = await RemoteRun.connect(await readEndpoint(file));
  onTestFinished(() => remote.dispose());
  for (const run of [remote, await RunFolder.read(runDir)]) {
    await eventually(async () => {
      await run.refresh();
      const ranks = currentRanks(run.processes);
      expect(ranks.map((rank) => run.statusOf(rank))).toEqual(["stopped", "stopped"]);
      const found = findingsOf(run.processes).map(({ finding }) => [finding.rank, finding.line]);
      expect(found).toEqual([[1, 19]]);
    });
  }
});

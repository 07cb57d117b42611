// How long generated records of a large job and of a long run take to open, beside only parsing
// their lines, and how smoothly their timelines zoom.
import { spawnSync } from "node:child_process";
import { mkdtempSync, readdirSync, rmSync, statSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { buildSync } from "esbuild";
import { chromium } from "playwright-core";
import { findChromium } from "../scripts/chromium.mjs";
import { root } from "../scripts/paths.mjs";
import { generateRun } from "../test/run/generate.mjs";

const RUNS = 3;
const SIZES = {
  "1,024 ranks, 10,000 steps": { ranks: 1024, steps: 10_000, thinned: true },
  "1 rank, 1,000,000 steps": { ranks: 1, steps: 1_000_000, thinned: true },
  "The same, every step kept": { ranks: 1, steps: 1_000_000 },
};

const USAGE = `process.on("exit", () => console.error(JSON.stringify(process.resourceUsage())));`;
const PARSE_LINES = `
  const fs = require("node:fs"), folder = process.argv[1];
  for (const name of fs.readdirSync(folder))
    for (const line of fs.readFileSync(folder + "/" + name, "utf8").split("\\n")) line && JSON.parse(line);`;
// What the editor does to show a run, and then on each zoom.
const IN_EDITOR = `
  import { RunFolder } from "./src/node/run/folder";
  import { storyOfRun } from "./src/node/run/source";
  import { dashboardOf } from "./src/run/dashboard";
  import { leadingRank } from "./src/run/run";
  import { timelineOf } from "./src/run/timeline/timeline";
  RunFolder.read(process.argv[2]).then((run) => {
    dashboardOf(leadingRank(run.processes), run.processes);
    const { duration } = timelineOf(storyOfRun(run), run.processes);
    const zooms = [1.1, 2, 4, 8, 64].map((factor) => {
      const start = performance.now();
      timelineOf(storyOfRun(run), run.processes, { window: [0, duration / factor] });
      return performance.now() - start;
    });
    console.log(Math.max(...zooms));
  });`;

const scratch = mkdtempSync(join(tmpdir(), "ulpscope-bench-"));
process.on("exit", () => rmSync(scratch, { recursive: true, force: true }));
const [usage, editor] = [join(scratch, "usage.cjs"), join(scratch, "editor.cjs")];
writeFileSync(usage, USAGE);
const stdin = { contents: IN_EDITOR, resolveDir: root };
buildSync({ stdin, bundle: true, platform: "node", outfile: editor, logLevel: "error" });

/** The fastest of several runs. */
function measure(args) {
  const runs = Array.from({ length: RUNS }, () => {
    const start = performance.now();
    const done = spawnSync(process.execPath, ["-r", usage, ...args], {
      encoding: "utf8",
      maxBuffer: 2 ** 28,
    });
    if (done.status !== 0) throw new Error(done.stderr);
    const { maxRSS, userCPUTime, systemCPUTime } = JSON.parse(done.stderr);
    const [seconds, cpu] = [(performance.now() - start) / 1e3, (userCPUTime + systemCPUTime) / 1e6];
    return { seconds, cpu, megabytes: (maxRSS * 1024) / 1e6, stdout: done.stdout };
  });
  return runs.sort((a, b) => a.seconds - b.seconds)[0];
}

/** Milliseconds from a turn of the wheel until the page is laid out again, at the 95th percentile. */
async function zoomTime(report) {
  const browser = await chromium.launch({ executablePath: findChromium() });
  try {
    const page = await browser.newPage({ viewport: { width: 1440, height: 900 } });
    await page.goto(pathToFileURL(report).href);
    return await page.locator(".plot").evaluate(async (plot) => {
      const times = [];
      for (let turn = 0; turn < 100; turn++) {
        await new Promise(requestAnimationFrame);
        const start = performance.now();
        const wheel = {
          deltaY: turn < 50 ? -20 : 20,
          ctrlKey: true,
          clientX: 700,
          cancelable: true,
        };
        plot.dispatchEvent(new WheelEvent("wheel", wheel));
        await new Promise((resolve) => setTimeout(resolve));
        plot.querySelector("path").getBoundingClientRect();
        times.push(performance.now() - start);
      }
      return times.sort((a, b) => a - b)[95];
    });
  } finally {
    await browser.close();
  }
}

const cli = join(root, "dist", "cli.js");
const rows = {};
for (const [name, size] of Object.entries(SIZES)) {
  const folder = join(scratch, "run");
  const { victim, killedAt } = generateRun(folder, size);
  const bytes = readdirSync(folder).reduce((sum, it) => sum + statSync(join(folder, it)).size, 0);
  const measured = {
    "JSON.parse of each line": measure(["-e", PARSE_LINES, folder]),
    "ulpscope report --json": measure([cli, "report", folder, "--json"]),
    "the editor's views": measure([editor, folder]),
  };
  const [found] = JSON.parse(measured["ulpscope report --json"].stdout).incidents;
  if (found.rank !== victim || found.step !== killedAt) throw new Error("The incident is wrong.");
  for (const [tool, { seconds, cpu, megabytes }] of Object.entries(measured)) {
    const figures = { seconds: +seconds.toFixed(2), "CPU seconds": +cpu.toFixed(2) };
    rows[`${name}: ${tool}`] = { ...figures, "peak MB": Math.round(megabytes) };
  }

  const report = join(scratch, "report.html");
  spawnSync(process.execPath, [cli, "report", folder, "--html", report]);
  const [redraw, detail] = [await zoomTime(report), +measured["the editor's views"].stdout];
  console.log(
    `${name}, generated, ${Math.round(bytes / 1e6)} MB: a zoom redraws in ${redraw.toFixed(0)} ms, and its detail takes ${detail.toFixed(0)} ms.`,
  );
  rmSync(folder, { recursive: true });
}
console.table(rows);
console.log("The targets are 3 s and 500 MB.");

import { spawnSync } from "node:child_process";
import { appendFileSync, writeFileSync } from "node:fs";
import { hostname } from "node:os";
import { join } from "node:path";
import { describe, expect, test } from "vitest";
import { RunFolder } from "../../src/node/run/folder";
import { defaultRunDir } from "../../src/node/run/launch";
import { statusOfRun } from "../../src/node/run/source";
import { findingsOf, leadingRank } from "../../src/run/run";
import { deadUrl, endpointFile, HELLO, mockProbe } from "./mock-probe";
import { folderWith, SAMPLE, sampleWith } from "./sample";

const RECORD = "p.ulpscope.jsonl";
const UNTIL_TRAINING = 10;
const UNTIL_STOP = 14;

describe("following a folder", () => {
  test("takes bytes as they come, even half a character", async () => {
    const bytes = Buffer.from(sampleWith({ script: "/é.py" }));
    const cut = bytes.indexOf("é") + 1;
    const run = new RunFolder(folderWith({ [RECORD]: bytes.subarray(0, cut) }));
    await run.refresh();
    expect(run.processes).toEqual([]);

    appendFileSync(join(run.key, RECORD), bytes.subarray(cut));
    expect(await run.refresh()).toBe(true);
    expect(run.processes[0]?.start?.script).toBe("/é.py");
    expect(run.problems).toEqual([]);
    expect(await run.refresh()).toBe(false);
  });

  test("notices a rank that joins, and leads with the one at fault", async () => {
    const run = await RunFolder.read(folderWith({ [RECORD]: sampleWith({}, UNTIL_TRAINING) }));
    writeFileSync(join(run.key, "q.ulpscope.jsonl"), sampleWith({ rank: 1 }));
    await run.refresh();
    expect(run.processes.map(({ rank }) => rank)).toEqual([0, 1]);
    expect(leadingRank(run.processes)?.rank).toBe(1);
  });

  test("starts over when a record is replaced by a shorter one", async () => {
    const run = await RunFolder.read(folderWith({ [RECORD]: SAMPLE }));
    writeFileSync(join(run.key, RECORD), sampleWith({}, UNTIL_TRAINING));
    await run.refresh();
    expect(findingsOf(run.processes)).toEqual([]);
    expect(run.processes[0]?.metrics.latestStep).toBe(1);
  });

  test("reads a thinned record again, even one that has since outgrown the old", async () => {
    const [start] = sampleWith({}, 1).split("\n") as [string];
    const recordOf = (opening: string, steps: number[]) =>
      [opening, ...steps.map((step) => JSON.stringify({ type: "step", seq: step, time: 5, step }))]
        .map((line) => `${line}\n`)
        .join("");
    const run = await RunFolder.read(folderWith({ [RECORD]: recordOf(start, [1, 2, 3, 4]) }));
    const [process] = run.processes;
    const thinned = start.replace('"start",', '"start","thinned":1,');
    writeFileSync(join(run.key, RECORD), recordOf(thinned, [2, 4, 5, 6, 7]));
    expect(await run.refresh()).toBe(true);
    appendFileSync(join(run.key, RECORD), '{"type":"step","seq":8,"time":6,"step":8}\n');
    await run.refresh();
    expect(run.processes[0]).toBe(process);
    expect([process?.metrics.table.steps, run.problems]).toEqual([[2, 4, 5, 6, 7, 8], []]);
  });
});

describe("a run with no end event", () => {
  const here = { host: hostname(), pid: process.pid };

  async function status(start: object, lines: number, url?: string) {
    const endpoint = url && { "p.endpoint.json": endpointFile({ ...start, url }) };
    const folder = folderWith({ [RECORD]: sampleWith(start, lines), ...endpoint });
    return statusOfRun(await RunFolder.read(folder));
  }

  test("is live or stopped while its probe answers", async () => {
    const { url } = await mockProbe(() => HELLO);
    expect(await status(here, UNTIL_TRAINING, url)).toBe("live");
    expect(await status(here, UNTIL_STOP, url)).toBe("stopped");
  });

  test("was killed if its process is gone", async () => {
    const { pid } = spawnSync(process.execPath, ["--version"]);
    expect(await status({ ...here, pid }, UNTIL_STOP)).toBe("killed");
  });

  test("was killed if its endpoint is stale, though its pid is in use again", async () => {
    expect(await status(here, UNTIL_TRAINING, await deadUrl())).toBe("killed");
  });

  test("on another host is silent until its record grows", async () => {
    const run = await RunFolder.read(folderWith({ [RECORD]: sampleWith({}, UNTIL_TRAINING) }));
    expect(statusOfRun(run)).toBe("silent");
    appendFileSync(join(run.key, RECORD), '{"type":"step","seq":10,"time":5,"step":2}\n');
    await run.refresh();
    expect(statusOfRun(run)).toBe("live");
  });
});

test("a launched run's folder is named for the local time and the script", () => {
  const folder = defaultRunDir("project", { program: "a/train.py" }, new Date(2026, 0, 2, 3, 4, 5));
  expect(folder).toMatch(/project.\.ulpscope.runs.20260102-030405-train-[0-9a-f]{4}$/);
});

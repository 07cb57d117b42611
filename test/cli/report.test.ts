import { spawnSync } from "node:child_process";
import { mkdirSync, utimesSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { cli, scratch } from "../paths";
import { folderWith, SAMPLE, SAMPLE_PATH, sampleWith } from "../run/sample";

function report(path: string) {
  const run = (...flags: string[]) =>
    spawnSync(process.execPath, [cli, "report", path, ...flags], { encoding: "utf8" });
  const [plain, json] = [run(), run("--json")];
  expect(plain.status).toBe(json.status);
  return { code: json.status, text: plain.stdout + plain.stderr, json: JSON.parse(json.stdout) };
}

const folderOf = (record: string) => folderWith({ "p.ulpscope.jsonl": record });

test("a fault is reported with its origin and its fix, and exits 1", () => {
  const { code, text, json } = report(SAMPLE_PATH);
  expect(code).toBe(1);
  expect(json).toMatchObject({
    findings: [{ kind: "overflow", step: 2, rank: 0, module: "blocks.0.down", line: 19, count: 2 }],
    incidents: [],
    gaps: [{ part: "compiled", ranks: [0] }],
    problems: [],
  });
  expect(text).toContain(
    "error: overflow in blocks.0.down · step 2 · forward · matrix multiplication",
  );
  expect(text).toContain("/home/user/train.py:19");
  expect(text).toContain("Fix: Use bfloat16");
  expect(text).toContain("Not watched: Layers inside a compiled region");
});

test("with no folder, or a folder of runs, the run that was written last is reported", () => {
  const cwd = scratch();
  const run = (...words: string[]) =>
    spawnSync(process.execPath, [cli, "report", ...words], { cwd, encoding: "utf8" });
  expect(run()).toMatchObject({ status: 2, stderr: expect.stringContaining("There is no run in") });
  const runs = join(".ulpscope", "runs");
  for (const [name, record, time] of [
    ["a", SAMPLE, 2000],
    ["b", sampleWith({}, 9), 1000],
  ] as const) {
    const file = join(cwd, runs, name, "p.ulpscope.jsonl");
    mkdirSync(join(cwd, runs, name), { recursive: true });
    writeFileSync(file, record);
    utimesSync(file, time, time);
  }
  for (const words of [[], [runs], [".ulpscope"]]) {
    const { status, stdout } = run(...words);
    expect([status, stdout.split("\n")[0]]).toEqual([1, `Latest run: ${join(runs, "a")}`]);
  }
});

test("the curves and the layers' ranges are added on request", () => {
  expect(Object.keys(report(SAMPLE_PATH).json)).not.toContain("curves");
  const words = [cli, "report", SAMPLE_PATH, "--curves", "--layers"];
  const { curves, layers } = JSON.parse(String(spawnSync(process.execPath, words).stdout));
  const events = SAMPLE.trim()
    .split("\n")
    .map((line) => JSON.parse(line));
  const steps = events.filter(({ type, optimizer }) => type === "step" && !optimizer);
  expect(curves[0]).toMatchObject({
    rank: 0,
    metric: "loss",
    steps: steps.map(({ step }) => step),
    values: steps.map(({ loss }) => (typeof loss === "number" ? loss : null)),
  });
  const measured = events.findLast(({ type }) => type === "layers");
  const isDown = ({ module }: { module: string }) => module === "blocks.0.down";
  const [output] = measured.layers.find(isDown).outputs;
  expect(layers.find(isDown).step).toBe(measured.step);
  expect(layers.find(isDown).tensors).toContainEqual(expect.objectContaining(output));
});

test("scripts that ran in turn each have their curves, and a resume continues one", () => {
  const scripts = [
    ["pretrain.py", [0, 1]],
    ["tune.py", [0, 1, 2]],
    ["tune.py", [0]],
    ["tune.py", [1, 2]],
  ] as const;
  const records = scripts.map(([script, steps], index) => {
    const time = 1000 + 10 * index;
    const start = sampleWith({ process: `p${index}`, parent: "command", script, time }, 1);
    const events = steps.map((step, at) =>
      JSON.stringify({ type: "step", seq: at + 1, time: time + at + 1, step, loss: index }),
    );
    return [`p${index}.ulpscope.jsonl`, `${start}${events.join("\n")}\n`];
  });
  const command = sampleWith({ process: "command", script: "all.sh", time: 999 }, 1);
  const folder = folderWith({ ...Object.fromEntries(records), "command.ulpscope.jsonl": command });
  const { stdout } = spawnSync(process.execPath, [cli, "report", folder, "--curves"]);
  expect(JSON.parse(String(stdout)).curves).toMatchObject([
    { script: "tune.py", steps: [0, 1, 2], values: [2, 3, 3] },
    { script: "tune.py", steps: [0, 1, 2], values: [1, 1, 1] },
    { script: "pretrain.py", steps: [0, 1], values: [0, 0] },
  ]);
});

test("a run without errors exits 0", () => {
  const { code, text, json } = report(folderOf(SAMPLE.replaceAll('"error"', '"warning"')));
  expect([code, json.findings.length]).toEqual([0, 1]);
  expect(text).toMatch(/\n1 warning in what was recorded\.\n$/);
  expect(report(folderOf(sampleWith({}, 9))).text).toMatch(/\nNo findings\.\n$/);
});

const gap = (fields: object) =>
  `${JSON.stringify({ type: "gap", seq: 90, time: 1, part: "graph", unwatched: true, ...fields })}\n`;

test("unwatched steps are named, by the latest word on each part", () => {
  const gaps = [{ message: "Step 1 ran in a graph." }, { message: "Steps 1 to 9 ran in a graph." }];
  const record = sampleWith({}, 9) + gaps.map((it) => gap({ ...it, step: 1 })).join("");
  const { code, text, json } = report(folderOf(record));
  expect([code, json.watched]).toEqual([0, "some"]);
  expect(json.gaps).toEqual([{ ...gaps[1], part: "graph", step: 1, unwatched: true, ranks: [0] }]);
  expect(text).toContain("Some steps were not watched:\n  Steps 1 to 9 ran in a graph.\n");
  expect(text).not.toContain("No findings");
});

test("a run in which nothing was watched exits 2 with the reason, unless it has an error", () => {
  const off = gap({ part: "everything", step: 0, message: "The probe is off." });
  const { code, text, json } = report(folderOf(sampleWith({}, 1) + off));
  expect([code, json.error.code, json.findings]).toEqual([2, "nothing-watched", []]);
  expect(json.error.message).toContain("The probe is off.");
  expect(text).not.toMatch(/no findings/i);
  expect(report(folderOf(SAMPLE + off))).toMatchObject({ code: 1, json: { watched: "none" } });
});

test("a job that failed before its first step exits 2, and its incident has no secret", () => {
  const error = "OSError: no https://me:made-up@data.invalid";
  const failure = { type: "failure", seq: 1, time: 1, kind: "exception", step: 0, phase: "start" };
  const record = `${sampleWith({}, 1)}${JSON.stringify({ ...failure, error })}\n`;
  const { code, text, json } = report(folderOf(record));
  expect([code, json.incidents.length]).toEqual([2, 1]);
  expect(text).toContain("raised OSError: no https://me:(hidden)@data.invalid");
  expect(text).toContain("It ended before its first optimizer step.");
});

test("a live run that has not stepped exits 2, and a launcher needs no step of its own", () => {
  const starting = sampleWith({ time: Date.now() / 1000 }, 1);
  expect(report(folderOf(starting))).toMatchObject({
    code: 2,
    json: { error: { code: "no-step-yet" } },
  });
  const worker = sampleWith({ parent: "a" }, 9);
  const files = { "a.ulpscope.jsonl": sampleWith({}, 1), "b.ulpscope.jsonl": worker };
  expect(report(folderWith(files)).code).toBe(0);
});

test("a record cut mid-line says so, and keeps its findings", () => {
  const { code, text, json } = report(folderOf(SAMPLE.slice(0, -20)));
  expect([code, json.findings.length]).toEqual([1, 1]);
  expect(json.problems).toMatchObject([{ code: "record-cut" }]);
  expect(text).toContain("p.ulpscope.jsonl is cut short in line 18");
});

test("the findings of several ranks come in the order they happened", () => {
  const earlier = sampleWith({ rank: 1 })
    .replaceAll('"rank":0', '"rank":1')
    .replaceAll('"overflow"', '"invalid-operation"')
    .replaceAll(":179", ":178");
  const { json } = report(folderWith({ "a.ulpscope.jsonl": SAMPLE, "b.ulpscope.jsonl": earlier }));
  expect(json.findings).toMatchObject([{ rank: 1 }, { rank: 0 }]);
  expect(json.gaps).toMatchObject([{ ranks: [0, 1] }]);
});

test("a newer record does not hide the others in its folder", () => {
  const files = { "a.ulpscope.jsonl": SAMPLE, "b.ulpscope.jsonl": sampleWith({ format: 2 }) };
  const { code, json } = report(folderWith(files));
  expect([code, json.findings.length]).toEqual([1, 1]);
  expect(json.problems).toMatchObject([{ code: "record-too-new" }]);
});

test("a name cannot drive the terminal", () => {
  const { text } = report(folderOf(sampleWith({ script: "\u001b[2Jtrain.py" })));
  expect(text).toContain("\\x1b[2Jtrain.py");
});

test.each([
  ["not-found", () => join(scratch(), "absent")],
  ["no-record", () => scratch()],
  ["no-record", () => folderOf("not a record\n")],
  ["record-too-new", () => folderOf(sampleWith({ format: 2 }))],
])("%s exits 2", (expected, path) => {
  const { code, text, json } = report(path());
  expect([code, json.error.code]).toEqual([2, expected]);
  expect(text).toBe(`ulpscope: ${json.error.message}\n`);
});

import { createHash } from "node:crypto";
import { mkdirSync, symlinkSync, utimesSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import type { CodeAction, CodeLens } from "vscode-languageserver";
import { describeFloat } from "../../src/server/float-hover";
import { marksOf, SHOW_RUN } from "../../src/server/marks";
import { folderWith, processOf, SAMPLE_LINES } from "../run/sample";
import { soon, startServer, uriOf } from "./client";

const SCRIPT = ["import torch", "  down = Linear()  # 🙂", "  y = down(x)", ""].join("\r\n");
const STARTED_AT = 2_000;

/** Two layers from one line, the second of which is at fault. */
function eventsFor(file: string, time = STARTED_AT): object[] {
  const tensor = (name: string, dtype: string, max: number) => {
    return { name, dtype, shape: [4], min: -1, max, nan: 0, inf: 0 };
  };
  const names = ["a.down", "b.[x](y)"];
  const measures = names.map((module, index) => ({
    ...{ module, file, line: 3, compute: "float16" },
    outputs: [tensor("output", "float16", index ? 32752 : 8)],
    parameters: [tensor("weight", "float32", 1)],
  }));
  const layers = names.map((module) => ({
    module,
    class: "Linear",
    parameterCount: 4,
    file,
    line: 2,
  }));
  const finding = {
    id: 0,
    kind: "overflow",
    severity: "error",
    message: "Too large.",
    fix: "Use bf16.",
  };
  return [
    { ...JSON.parse(SAMPLE_LINES[0] ?? ""), seq: 0 },
    { type: "model", model: "Net", layers },
    { type: "layers", model: "Net", step: 7, layers: measures },
    { type: "finding", finding: { ...finding, module: names[1], step: 7, file, line: 3 } },
  ].map((event, seq) => ({ ...event, seq, time: time + seq }));
}

/** With `source`, the record has a hash, and names the script by that `file` if it has one. */
function workspaceWithRun(
  modifiedAt = STARTED_AT - 1,
  source?: { file?: string; sha256?: string },
) {
  const folder = folderWith({ "net.py": `\uFEFF${SCRIPT}` });
  const script = join(folder, "net.py");
  utimesSync(script, modifiedAt, modifiedAt);
  const run = join(folder, ".ulpscope", "runs", "20260101-000000-net-0000");
  mkdirSync(run, { recursive: true });
  const file = source?.file ?? script;
  const sources = { type: "sources", seq: 4, time: STARTED_AT + 4, files: [{ ...source, file }] };
  const events = [...eventsFor(file), ...(source ? [sources] : [])];
  const record = events.map((event) => `${JSON.stringify(event)}\n`);
  writeFileSync(join(run, "0.ulpscope.jsonl"), record.join(""));
  return { folder, script };
}

const HINT = "fp32 weights, fp16 compute · overflow";

test("shows the newest run, and its marks follow edits or go away", async () => {
  const { folder, script } = workspaceWithRun();
  const server = await startServer(folder);
  const problemLines = () => server.problems(script)?.map(({ range }) => range.start.line);
  await soon(() => expect(problemLines()).toEqual([2]));
  expect(server.problems(script)?.[0]).toMatchObject({
    range: { start: { character: 2 }, end: { character: 13 } },
    message: "Too large. (step 7)\nFix: Use bf16.",
  });

  await server.open(script, SCRIPT);
  expect(await server.hints(script)).toEqual([`1:23 ${HINT}`, `2:13 ${HINT}`]);
  const hover = await server.hover(script, 2, 7);
  expect(hover).toContain("**b\\.\\[x\\]\\(y\\)**");
  expect(hover).toContain("Of the 2 layers on this line");
  expect(hover?.replaceAll("&nbsp;", "")).toContain(
    "| output | fp16 | \\-1 to 32752 | 1\\.0 bits |",
  );
  expect(await server.ask("codeLens", script)).toEqual([]);

  await server.change(script, `# one\n# two\n${SCRIPT.replace("Linear", "Conv1d")}`);
  expect(await server.hints(script)).toEqual([`4:13 ${HINT}`]);
  await soon(() => expect(problemLines()).toEqual([4]));
  await server.change(script, SCRIPT.replace("(x)", "(x.float())"));
  await soon(() => expect(problemLines()).toEqual([]));
  await server.change(script, SCRIPT);
  await soon(() => expect(problemLines()).toEqual([2]));
});

test("a file that changed after the run began gets no marks", async () => {
  const { folder, script } = workspaceWithRun(STARTED_AT + 1);
  const server = await startServer(folder);
  await soon(() => expect(server.problems(script)).toEqual([]));
  await server.open(script, SCRIPT);
  expect(await server.hints(script)).toEqual([]);
});

const hashOf = (text: string) =>
  createHash("sha256").update(text.replaceAll("\r\n", "\n")).digest("hex");

test.for([{ file: undefined }, { file: "/on/a/cluster/net.py" }])(
  "a file with the recorded hash gets marks whatever its time, when the run names $file",
  async ({ file }) => {
    const sha256 = hashOf(`\uFEFF${SCRIPT}`);
    const { folder, script } = workspaceWithRun(STARTED_AT + 1, { file, sha256 });
    const server = await startServer(folder);
    await soon(() => expect(server.problems(script)).toHaveLength(1));
    await server.open(script, `# moved\n${SCRIPT}`);
    expect(await server.hints(script)).toEqual([`2:23 ${HINT}`, `3:13 ${HINT}`]);
  },
);

test("a file with another hash gets no marks until its text is restored", async () => {
  const ran = `${SCRIPT}# as it ran\r\n`;
  const { folder, script } = workspaceWithRun(STARTED_AT - 1, { sha256: hashOf(`\uFEFF${ran}`) });
  const server = await startServer(folder);
  await soon(() => expect(server.problems(script)).toEqual([]));
  await server.open(script, SCRIPT);
  expect(await server.hints(script)).toEqual([]);
  await server.change(script, ran);
  expect(await server.hints(script)).toHaveLength(2);
});

test("a file that the probe found already edited gets no marks", async () => {
  const { folder, script } = workspaceWithRun(STARTED_AT - 1, {});
  const server = await startServer(folder);
  await soon(() => expect(server.problems(script)).toEqual([]));
});

test("takes the run from the extension, for a file opened through a link", async () => {
  const { folder, script } = workspaceWithRun();
  const link = join(folder, "link.py");
  symlinkSync(script, link);
  const server = await startServer(folder, { isExtension: true });
  await server.open(link, SCRIPT);
  await server.rpc.sendNotification(SHOW_RUN, marksOf([processOf(eventsFor(script))]));
  const lenses = await server.ask<CodeLens[]>("codeLens", link);
  expect(lenses).toMatchObject(
    ["Check b.[x](y)", "Break on it"].map((title) => ({
      range: { start: { line: 1 } },
      command: { title, arguments: [{ model: "Net", module: "b.[x](y)" }] },
    })),
  );
  await server.rpc.sendNotification(SHOW_RUN, marksOf([]));
  expect(await server.hints(link)).toEqual([]);
});

test("ranks share one finding, and a restart that sees it again takes it over", () => {
  const started = (...times: number[]) =>
    marksOf(times.map((time) => processOf(eventsFor("net.py", time), `p${time}`))).findings.map(
      ({ startedAt }) => startedAt,
    );
  expect(started(100, 101)).toEqual([100]);
  expect(started(100, 500)).toEqual([500]);
});

test("reports a hazard in UTF-16 columns, with actions, until a setting turns it off", async () => {
  const folder = folderWith({});
  const path = join(folder, "new.py");
  const server = await startServer(folder, { settings: { lint: { ignore: "not a list" } } });
  await server.open(path, 'import torch\r\nö = "🙂"; x.half().masked_fill(m, -1e9)\r\nif (');
  const range = { start: { line: 1, character: 10 }, end: { line: 1, character: 39 } };
  await soon(() => expect(server.problems(path)).toMatchObject([{ range, code: "mask-overflow" }]));
  const actions = await server.ask<CodeAction[]>("codeAction", path, { range, context: {} });
  expect(actions.map(({ title }) => title)).toEqual(["Ignore mask-overflow on this line"]);

  const settings = { ulpscope: { lint: { ignore: ["mask-overflow"] } } };
  await server.rpc.sendNotification("workspace/didChangeConfiguration", { settings });
  await soon(() => expect(server.problems(path)).toEqual([]));
});

test("goes by the file's extension when the editor has its own name for the language", async () => {
  const folder = folderWith({});
  const path = join(folder, "old-mac.yaml");
  const server = await startServer(folder);
  const text = "distributed_type: MULTI_GPU\rmixed_precision: no\r";
  const textDocument = { uri: uriOf(path), languageId: "yaml-ts", version: 1, text };
  await server.rpc.sendNotification("textDocument/didOpen", { textDocument });
  const expected = { code: "accelerate-precision", range: { start: { line: 1 } } };
  await soon(() => expect(server.problems(path)).toMatchObject([expected]));
});

test("hovers floats, but not integers, comments, or files without torch", async () => {
  const folder = folderWith({});
  const path = join(folder, "new.py");
  const server = await startServer(folder);
  const code = "a = 1.e-8 + 300  # 0.1\n";
  await server.open(path, `import torch\n${code}`);
  expect(await server.hover(path, 1, 6)).toContain("| fp16&nbsp; | 0 | &nbsp;underflows");
  expect(await server.hover(path, 1, 13)).toBeUndefined();
  expect(await server.hover(path, 1, 20)).toBeUndefined();
  await server.change(path, `import math\n${code}`);
  expect(await server.hover(path, 1, 6)).toBeUndefined();
});

test("floats become what torch makes of them", () => {
  const stored = (literal: string) =>
    describeFloat(literal)
      ?.split("\n")
      .slice(2)
      .map((row) => row.split(" | ")[1]);
  expect(stored("0.999")).toEqual(["1", "0.9990234", "1", "1"]);
  expect(stored("0.1")).toEqual(["0.1000977", "0.09997559", "0.1015625", "0.09375"]);
  expect(stored("70_000.0")).toEqual(["70144", "Inf", "448 or NaN", "Inf"]);
  expect(stored("0xE")).toBeUndefined();
});

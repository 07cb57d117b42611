// How long after an edit the language server has checked a 5,000-line file, beside CPython's own
// parser on the same text. The time runs from sending the edit to receiving its problems.
import { execFileSync, spawn } from "node:child_process";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import rpc from "vscode-languageserver/node.js";
import { root, venvPython } from "../scripts/paths.mjs";

const LINES = 5000;
const EDITS = 40;
const TARGET_MS = 100;

const python = (code, input) => execFileSync(venvPython, ["-c", code], { input, encoding: "utf8" });
const packages = python("import sysconfig; print(sysconfig.get_path('purelib'))").trim();

/** Training scripts one after another, each in a function. Every rule has work to do in it. */
function trainingLoops() {
  const scripts = ["case_01", "case_08", "case_21", "healthy_05"].map((name) =>
    readFileSync(join(root, "test", "fixtures", "cases", `${name}.py`), "utf8"),
  );
  let text = "";
  for (let n = 0; text.split("\n").length < LINES; n++) {
    text += `def job_${n}():\n${scripts[n % scripts.length].replace(/^(?=.)/gm, "    ")}\n`;
  }
  return text;
}

async function timeEdits(text) {
  const child = spawn(process.execPath, [join(root, "dist", "server.js")]);
  const server = rpc.createMessageConnection(child.stdout, child.stdin);
  server.listen();
  const timed = async (method, params) => {
    const checked = new Promise((resolve) => {
      server.onNotification("textDocument/publishDiagnostics", resolve);
    });
    const start = performance.now();
    await server.sendNotification(method, params);
    await checked;
    return performance.now() - start;
  };
  await server.sendRequest("initialize", { capabilities: {} });
  const uri = "untitled:bench";
  const textDocument = { uri, languageId: "python", version: 0, text };
  const opening = await timed("textDocument/didOpen", { textDocument });

  // Each edit adds a statement before an assignment, somewhere else in the file.
  const lines = text.split("\n");
  const places = lines.flatMap((it, line) => (/^ +\w+ = .*\)$/.test(it) ? [line] : []));
  const edits = [];
  for (let version = 1; version <= EDITS; version++) {
    const line = places[(version * 37) % places.length];
    const start = { line, character: lines[line].search(/\S/) };
    const contentChanges = [{ range: { start, end: start }, text: "x = f(x); " }];
    edits.push(
      await timed("textDocument/didChange", { textDocument: { uri, version }, contentChanges }),
    );
  }
  server.dispose();
  child.kill();
  return { opening, edits: edits.sort((a, b) => a - b) };
}

const PARSE = `import ast, sys, timeit
text = sys.stdin.buffer.read()
print(min(timeit.repeat(lambda: ast.parse(text), number=1, repeat=5)) * 1000)`;

const library = (...path) => readFileSync(join(packages, "transformers", ...path), "utf8");
const files = {
  "modeling_utils.py": library("modeling_utils.py"),
  "training loops": trainingLoops(),
};
const table = {};
for (const [name, text] of Object.entries(files)) {
  const { opening, edits } = await timeEdits(text);
  table[name] = {
    lines: text.split("\n").length,
    "open, ms": Math.round(opening),
    "edit, best": Math.round(edits[0]),
    "edit, median": Math.round(edits[EDITS / 2]),
    "edit, 90%": Math.round(edits[EDITS * 0.9 - 1]),
    target: TARGET_MS,
    "ast.parse alone": Math.round(Number(python(PARSE, text))),
  };
}
console.table(table);

// `npm test`; with --full, `npm run test:full`; and likewise --oldest.
import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { delimiter, dirname, join } from "node:path";
import { findChromium } from "./chromium.mjs";
import { findCodeServer, oldestCodeServerFolder } from "./code-server.mjs";
import { oldestPython } from "./environments.mjs";
import { root, venvPython } from "./paths.mjs";
import { setup } from "./setup.mjs";
import { announce, run, tool } from "./shell.mjs";

const full = process.argv.includes("--full");
setup({ full });

const scratch = mkdtempSync(join(tmpdir(), "ulpscope-"));
process.on("exit", () => rmSync(scratch, { recursive: true, force: true, maxRetries: 3 }));
const env = {
  ...process.env,
  TMPDIR: scratch,
  // Tests run two at a time, and torch's idle threads would spin on the other one's core.
  OMP_NUM_THREADS: "1",
  // Without cached bytecode, each of the hundreds of trainers would compile torch's source again.
  PYTHONDONTWRITEBYTECODE: "",
};
const inPython = { cwd: join(root, "python"), env };

const pytest = ["-m", "pytest", "-q", "-n2"];

if (process.argv.includes("--oldest")) {
  const python = oldestPython();
  announce("Testing the probe on the oldest Python and torch");
  const unsupported = [
    "fsdp2 or sharded_model or test_shards", // torch 2.6 cannot run FSDP2 on a CPU.
    "test_example.py or runs_fp8_already", // The examples need Muon and a later torchao.
    "has_torchaos_effect", // In this torchao, one recipe does not yet round its scales.
  ];
  const supported = `not (${unsupported.join(" or ")})`;
  run(python, [...pytest, "--ignore=tests/full", "--ignore=tests/cuda", "-k", supported], inPython);
  process.exit();
}

findCodeServer();
env.CHROMIUM = findChromium();

announce("Linting");
tool("biome", ["ci", "--error-on-warnings"]);
run(venvPython, ["-m", "ruff", "check"]);
run(venvPython, ["-m", "ruff", "format", "--check"]);
run(join(dirname(venvPython), "lint-imports"), ["--no-cache"], inPython);

announce("Checking types");
tool("tsc", ["-p", "."]);
tool("tsc", ["-p", "webview"]);
run(venvPython, ["-m", "mypy"], inPython);

announce("Testing the probe");
run(
  venvPython,
  [...pytest, "--ignore=tests/cuda", ...(full ? [] : ["--ignore=tests/full"])],
  inPython,
);

announce("Testing the core, the command line, the debugger and the editor");
tool("vitest", ["run", ...(full ? [] : ["--exclude=test/full/**"])], { env });

if (full) {
  announce("Testing in the oldest VS Code");
  const PATH = `${oldestCodeServerFolder()}${delimiter}${env.PATH}`;
  tool("vitest", ["run", "test/editor/main-job", "test/full/editor/language"], {
    env: { ...env, PATH },
  });
}

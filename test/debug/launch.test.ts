import { execFileSync, spawnSync } from "node:child_process";
import { readdirSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { dirname, join, relative } from "node:path";
import { expect, onTestFinished, test, vi } from "vitest";
import { splitArguments } from "../../src/debug/arguments";
import { ProbeClient } from "../../src/node/run/client";
import { RunFolder } from "../../src/node/run/folder";
import { LaunchedTrainer } from "../../src/node/run/launch";
import { storyOfRun } from "../../src/node/run/source";
import { runProgress } from "../../src/node/run/title";
import { root, scratch, venvPython } from "../paths";
import { folderWith } from "../run/sample";
import { Adapter } from "./adapter";
import { caseScript, endpointIn, IDLE, recorded, UNTIL_TOLD } from "./trainer";

/** A virtual environment with everything in ours except the probe and websockets. */
function pythonWithoutProbe(): string {
  const venv = scratch();
  execFileSync(venvPython, ["-m", "venv", "--without-pip", venv]);
  const python = join(venv, relative(join(root, ".venv"), venvPython));
  const [ours = "", theirs = ""] = [venvPython, python].map((it) =>
    String(
      execFileSync(it, ["-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]),
    ).trim(),
  );
  for (const name of readdirSync(ours).filter((it) => !/ulpscope|websockets/.test(it))) {
    symlinkSync(join(ours, name), join(theirs, name));
  }
  return python;
}

/** A launched trainer outlives its adapter by design, so a failed test has to end it. */
async function launch(args: object, runDir = scratch()) {
  const editor = await Adapter.begin("launch", { python: venvPython, runDir, ...args });
  const { pid } = await endpointIn(runDir);
  onTestFinished(() => void (isAlive(pid) && process.kill(pid, "SIGKILL")));
  return { editor, runDir, pid };
}

function isAlive(pid: number): boolean {
  try {
    return process.kill(pid, 0);
  } catch {
    return false;
  }
}

test("the bundled probe needs no install, and its trainer outlives a killed editor", async () => {
  // A probe on the path of whoever runs the tests would hide a missing one.
  vi.stubEnv("PYTHONPATH", undefined);
  onTestFinished(() => void vi.unstubAllEnvs());
  const python = pythonWithoutProbe();
  for (const name of ["ulpscope", "websockets"]) {
    expect(String(spawnSync(python, ["-c", `import ${name}`]).stderr)).toContain("No module named");
  }
  const { editor, runDir } = await launch({ python, program: caseScript("steady_overflow") });

  const { threadId, description } = await editor.take("stopped");
  expect(description).toBe("Paused on overflow at step 28");
  expect((await editor.frames(threadId))[0]?.name).toBe("blocks.2.down");
  expect(editor.output).toContain("step 0 loss");

  await editor.kill();
  expect((await recorded(runDir, ({ end }) => end)).end).toMatchObject({ steps: 80, exitCode: 0 });
  expect(readFileSync(join(runDir, "launch.log"), "utf8")).toContain("step 75 loss");
});

test("a launch can name a command, whose trainer needs no install", async () => {
  vi.stubEnv("PYTHONPATH", undefined);
  onTestFinished(() => void vi.unstubAllEnvs());
  const args = ["-c", `python ${caseScript("steady_overflow")}; exit 5`];
  const { editor, runDir } = await launch({ python: pythonWithoutProbe(), command: "sh", args });
  const { threadId, description } = await editor.take("stopped");
  expect(description).toBe("Paused on overflow at step 28");
  expect((await editor.frames(threadId))[0]?.name).toBe("blocks.2.down");
  await editor.disconnectRequest();
  const run = await RunFolder.read(runDir);
  expect(run.processes.map(({ isCancelled }) => isCancelled)).toEqual([true, true]);
  expect(storyOfRun(run).incidents).toEqual([]);
});

test("Stop ends a launched trainer, even a held one, and is no failure", async () => {
  const args = [join(scratch(), "never")];
  const { editor, runDir, pid } = await launch({ program: UNTIL_TOLD, args });
  await editor.pauseRequest({ threadId: 1 });
  await editor.take("stopped");
  await editor.disconnectRequest();
  expect(isAlive(pid)).toBe(false);
  const run = await RunFolder.read(runDir);
  expect(run.processes[0]?.end?.error).toContain("KeyboardInterrupt");
  expect(runProgress(run)).toMatch(/^ended by Stop/);
  expect(storyOfRun(run).incidents).toEqual([]);
});

test.each(["running", "held"])("on Windows, the probe interrupts a %s trainer", async (state) => {
  const runDir = scratch();
  const cwd = folderWith({ "wait.py": IDLE });
  const entry = { program: join(cwd, "wait.py") };
  const plan = { entry, args: [], cwd, env: {}, python: venvPython, runDir };
  const probePath = join(root, "dist", "probe");
  const trainer = await LaunchedTrainer.start({ ...plan, probePath }, () => {});
  const client = await ProbeClient.connect(await endpointIn(runDir));
  await recorded(runDir, ({ stop }) => stop !== undefined);
  if (state === "running") {
    await client.request("ready", {});
    await recorded(runDir, ({ stop }) => stop === undefined);
  }
  const platform = vi.spyOn(process, "platform", "get").mockReturnValue("win32");
  const terminated = trainer.terminate((interrupt) => client.request("cancel", { interrupt }));
  platform.mockRestore();
  await terminated;
  const [ended] = (await RunFolder.read(runDir)).processes;
  expect([ended?.isCancelled, ended?.end?.exitCode]).toEqual([true, 130]);
});

test("typed arguments are split at spaces outside quotes, and nothing is expanded", () => {
  expect(splitArguments(String.raw` --name="a b" '' C:\data "say \"hi\"" '$HOME;*' `)).toEqual([
    ...["--name=a b", "", String.raw`C:\data`, 'say "hi"', "$HOME;*"],
  ]);
  expect(() => splitArguments("--name 'a")).toThrow("A ' is not closed");
});

test.each(["disconnect", "detach"])("%s can leave a launched trainer running", async (request) => {
  const cwd = folderWith({ "wait.py": IDLE });
  const { editor, runDir } = await launch({ cwd, program: "wait.py" });
  await editor.send(request, { terminateDebuggee: false });
  if (request === "detach") await editor.take("terminated").then(() => editor.disconnectRequest());

  writeFileSync(join(cwd, "finish"), "");
  expect((await recorded(runDir, ({ end }) => end)).end?.exitCode).toBe(0);
});

test("a module gets its arguments, folder and environment, and its exit code comes back", async () => {
  const script = "import os, sys\nprint(sys.argv[1:], os.environ['GREETING'])\nsys.exit(7)\n";
  const cwd = scratch();
  const editor = await Adapter.begin("launch", {
    python: venvPython,
    cwd,
    module: "greet",
    args: ["--dir", "a b"],
    env: { GREETING: "héllo", PYTHONPATH: folderWith({ "greet.py": script }) },
  });
  expect(await editor.take("exited")).toEqual({ exitCode: 7 });
  expect(editor.output).toContain("['--dir', 'a b'] héllo");

  const runs = join(cwd, ".ulpscope", "runs");
  expect(readdirSync(runs)).toEqual([expect.stringMatching(/^\d{8}-\d{6}-greet-[0-9a-f]{4}$/)]);
  expect(readFileSync(join(dirname(runs), ".gitignore"), "utf8")).toBe("*\n");
});

test.each([
  [
    "dies before it listens",
    { python: process.execPath },
    /exited with code \d+ .*bad option: -m/s,
  ],
  ["has no Python", { python: join(scratch(), "python") }, /Could not run .*Set "python"/],
  ["has no script", { program: "absent.py" }, /absent\.py does not exist/],
  ["is both a script and a module", { module: "m" }, /one of "program", "module" and "command"/],
  ["has a string for its arguments", { args: "--lr 1" }, /"args" must be a list of strings/],
])("a trainer that %s is explained", async (_case, args, message) => {
  const usual = { cwd: scratch(), program: UNTIL_TOLD };
  await expect(Adapter.begin("launch", { ...usual, ...args })).rejects.toThrow(message);
});

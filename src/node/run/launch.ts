// Starts a trainer under the probe, in such a way that it outlives whoever started it.
import { spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { existsSync } from "node:fs";
import { type FileHandle, mkdir, open, stat, writeFile } from "node:fs/promises";
import { constants } from "node:os";
import { delimiter, dirname, isAbsolute, join, parse, resolve } from "node:path";
import { setTimeout as delay } from "node:timers/promises";
import { Failure } from "../../failure";
import { pidExists } from "./pid";
import { poll } from "./poll";
import { FileTail } from "./tail";

/** The trainer's stdout and stderr, in the run folder. Only a launched run has it. */
export const LAUNCH_LOG = "launch.log";
export const RUNS_FOLDER = join(".ulpscope", "runs");

const OUTPUT_POLL_MS = 100;
/** How long an interrupted trainer has to close its record before it is killed. */
const GRACE_MS = 5000;

export type Entry = { program: string } | { module: string } | { command: string };

export interface LaunchPlan {
  entry: Entry;
  args: readonly string[];
  cwd: string;
  /** Null removes a variable. */
  env: Record<string, string | null>;
  python: string;
  runDir: string;
  /** The folder that holds the `ulpscope` package. */
  probePath: string;
  /** The dtype that the weights of a checkpoint must have when it is loaded. */
  checkpointDtype?: string;
}

/** Named as the probe names one: the local time, the script, and four random digits. */
export function defaultRunDir(cwd: string, entry: Entry, now = new Date()): string {
  const local = new Date(now.getTime() - now.getTimezoneOffset() * 60_000).toISOString();
  const time = local.slice(0, 19).replace(/[-:]/g, "").replace("T", "-");
  const stem =
    "module" in entry
      ? entry.module
      : parse("program" in entry ? entry.program : entry.command).name;
  return resolve(cwd, RUNS_FOLDER, `${time}-${stem}-${randomBytes(2).toString("hex")}`);
}

export class LaunchedTrainer {
  /** The exit code, once all output has been passed on. A signal gives 128 plus its number. */
  readonly exited: Promise<number | undefined>;
  private hasExited = false;

  private constructor(
    private readonly pid: number,
    exit: Promise<number | undefined>,
    log: FileTail,
    onOutput: (text: string) => void,
  ) {
    const running = new AbortController();
    const read = () => log.read(onOutput).catch(() => {});
    const following = poll(OUTPUT_POLL_MS, running.signal, read);
    this.exited = exit.then(async (code) => {
      this.hasExited = true;
      running.abort();
      await following;
      await read();
      return code;
    });
  }

  /**
   * Takes over a trainer that an earlier editor launched. It is not our child, so `exited` has no
   * code. `until` ends the watch, as if the trainer had exited.
   */
  static async adopt(
    { pid, runDir }: { pid: number; runDir: string },
    until: AbortSignal,
    onOutput: (text: string) => void,
  ): Promise<LaunchedTrainer> {
    const path = join(runDir, LAUNCH_LOG);
    const { size } = await stat(path).catch(() => ({ size: 0 }));
    const exit = async () => {
      while (pidExists(pid) && !until.aborted) await delay(OUTPUT_POLL_MS);
      return undefined;
    };
    return new LaunchedTrainer(pid, exit(), new FileTail(path, size), onOutput);
  }

  static async start(plan: LaunchPlan, onOutput: (text: string) => void): Promise<LaunchedTrainer> {
    const { entry, cwd, python, runDir } = plan;
    for (const path of "program" in entry ? [cwd, entry.program] : [cwd]) {
      if (!existsSync(path)) {
        throw new Failure("not-found", `${path} does not exist. Check the launch configuration.`);
      }
    }
    const log = await openLog(plan);
    try {
      const tail = new FileTail(join(runDir, LAUNCH_LOG), (await log.stat()).size);
      const policy = plan.checkpointDtype ? ["--checkpoint-dtype", plan.checkpointDtype] : [];
      const args = [
        "-m",
        "ulpscope",
        "--dir",
        runDir,
        "--wait",
        ...policy,
        ...targetOf(entry),
        ...plan.args,
      ];
      // A pipe or a shared process group would take the trainer down with the editor.
      const child = spawn(python, args, {
        cwd,
        env: environment(plan),
        stdio: ["ignore", log.fd, log.fd],
        detached: true,
        windowsHide: true,
      });
      const exit = new Promise<number>((resolve) => {
        child.on("exit", (code, signal) =>
          resolve(code ?? 128 + (signal ? constants.signals[signal] : 0)),
        );
      });
      await once(child, "spawn");
      return new LaunchedTrainer(child.pid as number, exit, tail, onOutput);
    } catch (error) {
      throw new Failure(
        "python-not-found",
        `Could not run ${python} (${(error as NodeJS.ErrnoException).code}). Set "python" in the launch configuration, or the setting ulpscope.python, to an interpreter that has torch.`,
      );
    } finally {
      await log.close();
    }
  }

  /**
   * Interrupts the trainer as Ctrl+C would, and kills it if it lingers. `cancel` tells its probes
   * that this is no failure. Windows has no signal that a process can catch, so there they also
   * interrupt themselves.
   */
  async terminate(cancel?: (interrupt: boolean) => Promise<unknown>): Promise<void> {
    const isWindows = process.platform === "win32";
    const kill = setTimeout(() => this.signal("SIGKILL"), GRACE_MS);
    // A frozen trainer does not answer.
    await Promise.race([cancel?.(isWindows), delay(GRACE_MS / 5, undefined, { ref: false })]);
    if (!isWindows) this.signal("SIGINT");
    await this.exited;
    clearTimeout(kill);
  }

  private signal(signal: NodeJS.Signals): void {
    if (this.hasExited) return;
    try {
      // The group takes in data loaders and ranks. Windows has no groups.
      process.kill(process.platform === "win32" ? this.pid : -this.pid, signal);
    } catch {
      // It exited just now.
    }
  }
}

function targetOf(entry: Entry): string[] {
  if ("program" in entry) return [entry.program];
  return "module" in entry ? ["-m", entry.module] : ["--exec", entry.command];
}

async function openLog({ cwd, runDir }: LaunchPlan): Promise<FileHandle> {
  try {
    await mkdir(runDir, { recursive: true });
    // The probe does the same for a folder of its own choosing, as it will hold a token.
    const runs = resolve(cwd, RUNS_FOLDER);
    if (dirname(runDir) === runs) await writeFile(join(dirname(runs), ".gitignore"), "*\n");
    return await open(join(runDir, LAUNCH_LOG), "a");
  } catch (error) {
    throw new Failure(
      "run-dir-unwritable",
      `Could not write to ${runDir} (${(error as NodeJS.ErrnoException).code}). Set "runDir" to a folder that you can write.`,
    );
  }
}

export function environment({ entry, env, probePath, python }: LaunchPlan): NodeJS.ProcessEnv {
  // Python buffers what it writes to a file, and on Windows would not write it as UTF-8.
  const merged = { PYTHONUNBUFFERED: "1", PYTHONIOENCODING: "utf-8", ...process.env, ...env };
  const variables: NodeJS.ProcessEnv = Object.fromEntries(
    Object.entries(merged).filter(([, value]) => value !== null),
  );
  variables.PYTHONPATH = [probePath, variables.PYTHONPATH].filter(Boolean).join(delimiter);
  if ("command" in entry && isAbsolute(python)) {
    // The interpreter's environment is not activated, and has the command. Windows calls it Path.
    const name = Object.keys(variables).findLast((it) => it.toUpperCase() === "PATH") ?? "PATH";
    variables[name] = [dirname(python), variables[name]].filter(Boolean).join(delimiter);
  }
  return variables;
}

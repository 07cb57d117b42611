// Asks a Python interpreter what it has, and installs the bundled probe into one.
import { execFile } from "node:child_process";
import { existsSync } from "node:fs";
import { cp, mkdir, readdir, readFile, rm, writeFile } from "node:fs/promises";
import { basename, join } from "node:path";
import { promisify } from "node:util";
import { Failure } from "../../failure";
import { environment, type LaunchPlan } from "./launch";

const ANSWER_TIMEOUT_MS = 30_000;
const INSTALLER = "ulpscope-extension";

const FIND_TORCH = "import importlib.util as u; print(u.find_spec('torch') is not None)";
const DESCRIBE = `
import json, os, sys, sysconfig
marker = os.path.join(sysconfig.get_path("stdlib"), "EXTERNALLY-MANAGED")
managed = sys.prefix == sys.base_prefix and os.path.exists(marker)
print(json.dumps([sysconfig.get_path("purelib"), managed, sys.version_info >= (3, 10)]))
`;

/** False too if the interpreter does not answer, which the launch itself then explains. */
export async function lacksTorch(plan: LaunchPlan): Promise<boolean> {
  const options = { cwd: plan.cwd, env: environment(plan) };
  return (await ask(plan.python, FIND_TORCH, options).catch(() => "")) === "False";
}

/**
 * Copies the probe into the interpreter's packages, with the metadata that `pip uninstall` needs.
 * That takes no network, and no pip, which many environments lack.
 */
export async function installProbe(
  python: string,
  probePath: string,
  version: string,
): Promise<void> {
  const packages = await packagesOf(python);
  const target = join(packages, "ulpscope");
  const earlier = (await readdir(packages).catch(() => []))
    .filter((name) => /^ulpscope-.*\.dist-info$/.test(name))
    .map((name) => join(packages, name));
  const installers = await Promise.all(
    earlier.map((folder) => readFile(join(folder, "INSTALLER"), "utf8").catch(() => "")),
  );
  const isOurs = installers.length > 0 && installers.every((it) => it.trim() === INSTALLER);
  if ((earlier.length > 0 || existsSync(target)) && !isOurs) {
    const advice = "To replace it, first run: pip uninstall ulpscope";
    throw new Failure("already-installed", `${python} already has a probe. ${advice}`);
  }
  try {
    for (const folder of [target, ...earlier]) await rm(folder, { recursive: true, force: true });
    // The metadata comes first, so that an install that is cut short can be tried again.
    await writeMetadata(packages, join(probePath, "ulpscope"), version);
    const filter = (path: string) => basename(path) !== "__pycache__";
    await cp(join(probePath, "ulpscope"), target, { recursive: true, filter });
  } catch (error) {
    throw new Failure(
      "cannot-write",
      `Could not write to ${packages} (${(error as NodeJS.ErrnoException).code}). Choose an environment that you own.`,
    );
  }
}

async function packagesOf(python: string): Promise<string> {
  const [packages, isManaged, isRecent] = await ask(python, DESCRIBE)
    .then((answer): [string, boolean, boolean] => JSON.parse(answer))
    .catch(() => {
      throw new Failure("python-not-found", `${python} did not run as Python. Check its path.`);
    });
  if (!isRecent) {
    throw new Failure(
      "python-too-old",
      `The probe needs Python 3.10 or later, and ${python} is older.`,
    );
  }
  if (isManaged) {
    const advice = "Choose a virtual environment.";
    throw new Failure("python-managed", `The system manages the packages of ${python}. ${advice}`);
  }
  return packages;
}

async function writeMetadata(packages: string, source: string, version: string): Promise<void> {
  const folder = `ulpscope-${version}.dist-info`;
  const modules = (await readdir(source, { recursive: true }))
    .filter((path) => /(\.py|py\.typed|LICENSE)$/.test(path))
    .map((path) => `ulpscope/${path.replaceAll("\\", "/")}`);
  const own = ["METADATA", "INSTALLER", "RECORD"].map((name) => `${folder}/${name}`);
  const files = {
    INSTALLER: `${INSTALLER}\n`,
    METADATA: `Metadata-Version: 2.1\nName: ulpscope\nVersion: ${version}\n`,
    RECORD: [...modules, ...own].map((path) => `${path},,\n`).join(""),
  };
  await mkdir(join(packages, folder), { recursive: true });
  for (const [name, text] of Object.entries(files)) {
    await writeFile(join(packages, folder, name), text);
  }
}

/** The last line that `code` prints. A start-up script may print before it. */
async function ask(python: string, code: string, options: object = {}): Promise<string> {
  const limits = { timeout: ANSWER_TIMEOUT_MS, windowsHide: true };
  const { stdout } = await promisify(execFile)(python, ["-c", code], { ...limits, ...options });
  return stdout.trim().split(/\r?\n/).at(-1) ?? "";
}

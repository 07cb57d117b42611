// Checkpoints that a real trainer saved and renamed, found again from its record.
import { execFile } from "node:child_process";
import { cpSync, mkdirSync, renameSync, rmSync, statSync, utimesSync } from "node:fs";
import { join, relative } from "node:path";
import { promisify } from "node:util";
import { beforeAll, describe, expect, test } from "vitest";
import { Followed } from "../../src/node/checkpoints/followed";
import { RunSaves, type Save } from "../../src/node/checkpoints/run-saves";
import { recorded } from "../debug/trainer";
import { root, scratch, venvPython } from "../paths";

const folder = scratch();
const out = join(folder, "out");
let saves: Save[] = [];

const AS_SAVED = {
  "step-1.pt": 1,
  "step-2.pt": 2,
  "step-3.pt": 3,
  "step-4.pt": 4,
  "step-5.pt": 5,
  "checkpoint-6": 6,
  "sharded-7": 7,
  "previous.pt": 9,
  "latest.pt": 10,
};

async function located(given: Save[], finder = new RunSaves()) {
  const { checkpoints, missing } = await finder.locate(given, [folder]);
  return { steps: checkpoints.map(({ path, step }) => [relative(out, path), step]), missing };
}

/** Runs `check` while `from` is at `to`. */
async function whileMoved(from: string, to: string, check: () => Promise<void>) {
  mkdirSync(join(to, ".."), { recursive: true });
  renameSync(from, to);
  await check().finally(() => renameSync(to, from));
}

beforeAll(async () => {
  const runDir = join(folder, "run");
  const script = join(root, "test", "checkpoint", "renaming_trainer.py");
  const args = ["-m", "ulpscope", "--dir", runDir, script];
  await promisify(execFile)(venvPython, args, { cwd: folder });
  await recorded(runDir, ({ checkpoints }) => {
    saves = checkpoints.filter(({ action }) => action === "save");
    return saves.length > 0;
  });
});

describe("a run's saves", () => {
  test("are found under their final names, each with its step", async () => {
    expect(await located(saves)).toEqual({ steps: Object.entries(AS_SAVED), missing: 0 });
  });

  test("are found from a record that has only their paths and times", async () => {
    const { steps } = await located(saves.map((save) => ({ ...save, identity: undefined })));
    expect(steps.map(([path]) => path).sort()).toEqual(Object.keys(AS_SAVED).sort());
  });

  test("are followed when the user moves them later", async () => {
    const finder = new RunSaves();
    await located(saves, finder);
    await whileMoved(join(out, "checkpoint-6"), join(folder, "kept", "best"), async () => {
      const expected = [join("..", "kept", "best"), 6];
      await expect
        .poll(async () => (await located(saves, finder)).steps, { timeout: 60_000 })
        .toContainEqual(expected);
      expect((await located(saves)).steps).toContainEqual(expected);
    });
  });

  test("that are gone are counted, and no file of their size is taken for them", async () => {
    await whileMoved(join(out, "step-1.pt"), join(scratch(), "step-1.pt"), async () => {
      cpSync(join(out, "step-2.pt"), join(out, "another-run.pt"));
      const { steps, missing } = await located(saves).finally(() =>
        rmSync(join(out, "another-run.pt")),
      );
      expect({ steps, missing }).toEqual({ steps: Object.entries(AS_SAVED).slice(1), missing: 1 });
    });
  });
});

describe("an open page's checkpoint", () => {
  async function opened(name: string) {
    const home = scratch();
    cpSync(join(out, name), join(home, name), { recursive: true });
    const file = new Followed(join(home, name));
    await file.mark();
    expect(await file.look()).toBe("same");
    const becomes = (change: string) =>
      expect.poll(() => file.look(), { timeout: 60_000 }).toBe(change);
    return { home, file, becomes };
  }

  test.each(["step-1.pt", "checkpoint-6"])("%s is followed, and then missed", async (name) => {
    const { home, file, becomes } = await opened(name);
    mkdirSync(join(home, "kept"));
    renameSync(file.path, join(home, "kept", "best"));
    await becomes("changed");
    expect(file.path).toBe(join(home, "kept", "best"));
    rmSync(file.path, { recursive: true });
    expect(await file.look()).toBe("gone");
  });

  test("is followed to another file system, where only its size and time stay", async () => {
    const { home, file, becomes } = await opened("step-1.pt");
    const seconds = Number(statSync(file.path, { bigint: true }).mtimeNs) / 1e9;
    cpSync(file.path, join(home, "far.pt"));
    utimesSync(join(home, "far.pt"), seconds, seconds);
    rmSync(file.path);
    await becomes("changed");
    expect(file.path).toBe(join(home, "far.pt"));
  });

  test("is not taken to be the next save, which may get its inode", async () => {
    const { home, file } = await opened("step-2.pt");
    const seconds = statSync(file.path).mtimeMs / 1000;
    await expect.poll(() => Date.now() / 1000).toBeGreaterThan(seconds + 0.05);
    rmSync(file.path);
    cpSync(join(out, "step-3.pt"), join(home, "step-3.pt"));
    expect(await file.look()).toBe("gone");
  });

  test("goes back to its own name when a new save takes it", async () => {
    const { home, file, becomes } = await opened("latest.pt");
    renameSync(file.original, join(home, "previous.pt"));
    await becomes("changed");
    await file.mark();
    cpSync(join(out, "step-3.pt"), file.original);
    await becomes("changed");
    expect(file.path).toBe(file.original);
  });
});

// Where the checkpoints that a run saved are now.
import { dirname, join } from "node:path";
import { checkpointsAmong } from "../../checkpoint/saves";
import type { EventOf } from "../../protocol/events";
import { isUnchanged, type LostFile, MovedFiles } from "./moved-files";
import { type FoundFile, fileAt, METADATA, ownerOf } from "./nearby-files";

export type Save = Pick<EventOf<"checkpoint">, "path" | "time" | "step" | "identity">;

export interface SavedCheckpoint {
  path: string;
  step: number;
  /** The paths under which the run saved it: each file's, and its folder's if it is a folder. */
  savedAs: string[];
}

export interface Saved {
  /** Oldest first. */
  checkpoints: SavedCheckpoint[];
  /** How many of the paths that the run saved to lead to nothing here. */
  missing: number;
}

const keyOf = ({ time, path }: Save) => `${time} ${path}`;

/** Follows one run's saves through renames, and remembers where it found them. */
export class RunSaves {
  private readonly moved = new MovedFiles();
  private found = new Map<string, FoundFile>();
  private count = 0;

  /** `folders` are places to search, other than near the saves themselves. */
  async locate(saves: readonly Save[], folders: readonly string[] = []): Promise<Saved> {
    const newestFirst = saves.toSorted((a, b) => b.time - a.time);
    const look = cached(async (path) => (await fileAt(path)) ?? fileAt(join(path, METADATA)));
    const found = new Map<string, FoundFile>();
    const taken = new Set<string>();
    const claim = (save: Save, file: FoundFile | undefined) => {
      if (!file || taken.has(file.path) || found.has(keyOf(save))) return;
      found.set(keyOf(save), file);
      taken.add(file.path);
    };

    // A file that only resembled an earlier save may belong to one that is recorded only now.
    const hasNewSaves = saves.length !== this.count;
    this.count = saves.length;
    const lost: LostFile[] = [];
    for (const save of newestFirst) {
      const { identity, time } = save;
      const last = this.found.get(keyOf(save));
      const expected = hasNewSaves ? identity : (last ?? identity);
      const file = await look(last?.path ?? save.path);
      if (file && (expected ? isUnchanged(expected, file) : ownerOf(file) === save.path))
        claim(save, file);
      if (!found.has(keyOf(save)))
        lost.push({ key: keyOf(save), path: last?.path ?? save.path, time, identity });
    }
    await this.moved.find(lost, folders, found);

    // A checkpoint that was written over is still the one to show under its name.
    for (const { path } of found.values()) taken.add(path);
    for (const save of newestFirst.filter((it) => !found.has(keyOf(it)))) {
      const last = this.found.get(keyOf(save));
      claim(save, (last && (await look(last.path))) ?? (await look(save.path)));
    }
    // What is not found stays known, since it may be on its way to another file system.
    this.found = new Map([...this.found, ...found]);
    return describe(newestFirst.toReversed(), found);
  }
}

function describe(saves: Save[], found: Map<string, FoundFile>): Saved {
  const here = saves.flatMap((save) => {
    const file = found.get(keyOf(save));
    return file ? { save, path: ownerOf(file) } : [];
  });
  const roots = new Set(checkpointsAmong(here.map(({ path }) => path)));
  const checkpoints = new Map<string, SavedCheckpoint>();
  for (const { save, path: file } of here) {
    const path = roots.has(file) ? file : dirname(file);
    const names = path === file ? [save.path] : [save.path, dirname(save.path)];
    const savedAs = [...(checkpoints.get(path)?.savedAs ?? []), ...names];
    checkpoints.delete(path);
    checkpoints.set(path, { path, step: save.step, savedAs });
  }
  const accounted = new Set(
    [...checkpoints.values()].flatMap(({ path, savedAs }) => [path, ...savedAs]),
  );
  const recorded = checkpointsAmong([...new Set(saves.map(({ path }) => path))]);
  return {
    checkpoints: [...checkpoints.values()],
    missing: recorded.filter((path) => !accounted.has(path)).length,
  };
}

function cached<Result>(work: (key: string) => Result): (key: string) => Result {
  const results = new Map<string, Result>();
  return (key) => {
    if (!results.has(key)) results.set(key, work(key));
    return results.get(key) as Result;
  };
}

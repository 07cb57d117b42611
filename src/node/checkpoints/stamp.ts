import type { Stats } from "node:fs";
import { readdir, stat } from "node:fs/promises";
import { basename, dirname, join } from "node:path";
import { isDistributedPart } from "../../checkpoint/layouts/file-names";

/** What changes whenever a checkpoint is written to. */
export interface Stamp {
  key: string;
  bytes: number;
  /** Unix milliseconds. */
  modified: number;
  /** The path of its largest file. */
  largest?: string;
}

type File = Pick<Stats, "size" | "mtimeMs" | "ctimeMs"> & { path: string };

/** A save that has been quiet this long is over, or was abandoned. */
const ABANDONED_MS = 60_000;
/** Some writers fill a file of full size, so one that reads well must still be left to settle. */
export const SETTLED_MS = 1500;

/** Logs, which may share a checkpoint's folder and go on growing. */
const IGNORED =
  /\.(log|out|err|txt|csv|jsonl)$|tfevents|^\.(git|cache|ulpscope)$|^(checkpoint-\d+|runs|wandb)$/;

/** Undefined if nothing is there. An index stands for its whole folder. */
export async function stampOf(path: string): Promise<Stamp | undefined> {
  const isPart = path.endsWith(".json") || isDistributedPart(basename(path));
  const files = await filesAt(isPart ? dirname(path) : path, 2);
  if (!files) return undefined;
  const bytes = files.reduce((sum, { size }) => sum + size, 0);
  const modified = files.reduce((latest, { mtimeMs }) => Math.max(latest, mtimeMs), 0);
  const changed = files.reduce((sum, { ctimeMs }) => sum + ctimeMs, 0);
  const largest = files.toSorted((a, b) => b.size - a.size)[0]?.path;
  return { key: `${files.length} ${bytes} ${changed}`, bytes, modified, largest };
}

async function filesAt(path: string, depth: number): Promise<File[] | undefined> {
  const stats = await stat(path).catch(() => undefined);
  if (!stats?.isDirectory()) return stats && [{ ...stats, path }];
  const names = depth > 0 ? await readdir(path).catch(() => []) : [];
  const inside = names
    .filter((name) => !IGNORED.test(name))
    .map((name) => filesAt(join(path, name), depth - 1));
  return (await Promise.all(inside)).flatMap((files) => files ?? []);
}

// Absolute, because a file server's clock may be ahead of this machine's.
const age = ({ modified }: Stamp) => Math.abs(Date.now() - modified);

export const isSettled = (stamp: Stamp) => age(stamp) > SETTLED_MS;
export const isAbandoned = (stamp: Stamp) => age(stamp) > ABANDONED_MS;

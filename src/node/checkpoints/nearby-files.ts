// A bounded walk of the folders into which a checkpoint may have been moved.
import { opendir, stat } from "node:fs/promises";
import { basename, dirname, join } from "node:path";

/** What a rename leaves as it is. A move to another file system keeps all but the inode. */
export interface Identity {
  size: number;
  /** Unix seconds. */
  modified: number;
  inode: string;
}

export interface FoundFile extends Identity {
  path: string;
  /** When it was made, in Unix seconds. 0 where the file system does not say. */
  born: number;
}

/** The file by which a distributed checkpoint's folder is known. */
export const METADATA = ".metadata";

/** What a save of this file is recorded as: the file itself, or the folder that it stands for. */
export const ownerOf = ({ path }: FoundFile) =>
  basename(path) === METADATA ? dirname(path) : path;

/** The folders may be on a file server that the trainer needs too. */
const MAX_ENTRIES = 10_000;
const MAX_PER_FOLDER = 2000;
const MAX_DEPTH = 4;
const MAX_LEVELS_UP = 3;

const SKIPPED_FOLDER = /^(\.git|\.?venv|\.cache|node_modules|site-packages|__pycache__|wandb)$/;
const SKIPPED_FILE = /\.(py|pyc|md|txt|log|out|err|csv|jsonl?|ya?ml|jpe?g|png|wav|flac|mp4)$/i;

/** Undefined unless a file is there. */
export async function fileAt(path: string): Promise<FoundFile | undefined> {
  const stats = await stat(path, { bigint: true }).catch(() => undefined);
  if (!stats?.isFile()) return undefined;
  const modified = Number(stats.mtimeNs) / 1e9;
  const born = Number(stats.birthtimeNs) / 1e9;
  return { path, size: Number(stats.size), modified, born, inode: String(stats.ino) };
}

/** `/` and `/home` are everybody's, and no place to search. */
export const isTopLevel = (folder: string) => dirname(dirname(folder)) === dirname(folder);

/** The folder that held `path`, or the nearest one above it that is still there. */
export async function survivingFolder(path: string): Promise<string | undefined> {
  let folder = dirname(path);
  for (let level = 0; level < MAX_LEVELS_UP; level++, folder = dirname(folder)) {
    if (level > 0 && isTopLevel(folder)) break;
    if (await stat(folder).catch(() => undefined)) return folder;
  }
  return undefined;
}

/** The files in and under the folders: nearest first, and then in the folder changed last. */
export async function filesUnder(folders: readonly string[]): Promise<FoundFile[]> {
  const files: FoundFile[] = [];
  const seen = new Set<string>();
  let left = MAX_ENTRIES;
  let level = folders;
  for (let depth = 0; depth < MAX_DEPTH; depth++) {
    const below: { path: string; changed: number }[] = [];
    for (const folder of level) {
      if (left <= 0) return files;
      if (seen.has(folder)) continue;
      seen.add(folder);
      for (const entry of await entriesOf(folder, depth === 0 ? MAX_ENTRIES : MAX_PER_FOLDER)) {
        const path = join(folder, entry.name);
        left--;
        if (entry.isDirectory() && !SKIPPED_FOLDER.test(entry.name)) {
          const stats = await stat(path).catch(() => undefined);
          below.push({ path, changed: stats?.ctimeMs ?? 0 });
        } else if (entry.isFile() && !SKIPPED_FILE.test(entry.name)) {
          const file = await fileAt(path);
          if (file) files.push(file);
        }
      }
    }
    level = below.sort((a, b) => b.changed - a.changed).map(({ path }) => path);
  }
  return files;
}

async function entriesOf(folder: string, limit: number) {
  const entries = [];
  try {
    for await (const entry of await opendir(folder)) if (entries.push(entry) >= limit) break;
  } catch {
    // A folder that is gone, or not ours to read, holds nothing that could be opened.
  }
  return entries;
}

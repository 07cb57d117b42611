// Finds files again after they were renamed or moved.
import { basename, dirname } from "node:path";
import {
  type FoundFile,
  filesUnder,
  type Identity,
  isTopLevel,
  ownerOf,
  survivingFolder,
} from "./nearby-files";

export interface LostFile {
  /** The same each time that this file is asked for. */
  key: string;
  /** Where it was last seen, and when it was written, in Unix seconds. */
  path: string;
  time: number;
  identity?: Identity;
}

/** A file that was still open when it was described may be written to for this long after. */
const FLUSH_SECONDS = 10;
const COPY_SECONDS = 600;
/** A float holds today's date to about a microsecond. */
const ROUNDING_SECONDS = 1e-5;
/** How far a record's clock and a file's may differ, where only they can tell. */
const CLOCK_SECONDS = 2;

const TEMPORARY = /(?<![a-z])(te?mp|part(ial)?|incomplete|new|draft)(?![a-z])/gi;
const EXTENSION = /\.(safetensors|pt|pth|ckpt|bin|pkl|tar|distcp|metadata)(?=$|\.)/g;

/** `step-20.pt.tmp`, `.tmp-step-20.pt` and `step-20.tmp` all give what `step-20.pt` does. */
const finalName = (path: string) =>
  path
    .replace(EXTENSION, "")
    .replace(TEMPORARY, "")
    .replace(/[._-]+(?=$|[\\/])|(?<=[\\/])[._-]+/g, "");

/** Some file systems keep whole seconds only. */
export const isUnchanged = (known: Identity, { size, modified }: Identity) =>
  size === known.size &&
  (Math.abs(modified - known.modified) < ROUNDING_SECONDS ||
    modified === Math.floor(known.modified));

const isLaterBy = (seconds: number, known: Identity, { modified }: Identity) =>
  modified >= known.modified && modified - known.modified < seconds;

const temporaryMarks = (path: string) => path.match(TEMPORARY)?.length ?? 0;

/** Only files with the same `key` are tried, so that a search does not take quadratic time. */
interface Evidence {
  key(file: Partial<Identity> & { path: string }): unknown;
  holds(lost: LostFile, file: FoundFile): boolean;
}

const isWrittenThen = ({ identity, time }: LostFile, file: FoundFile) =>
  !identity && Math.abs(file.modified - time) < CLOCK_SECONDS && file.path.search(EXTENSION) >= 0;

/** Surest first. An inode alone proves nothing, since a new file may get a deleted one's. */
const EVIDENCE: Evidence[] = [
  { key: (it) => it.inode, holds: ({ identity: id }, file) => !!id && isUnchanged(id, file) },
  { key: (it) => it.size, holds: ({ identity: id }, file) => !!id && isUnchanged(id, file) },
  {
    key: (it) => it.inode,
    holds: ({ identity: id }, file) =>
      !!id &&
      file.size >= id.size &&
      file.born < id.modified + ROUNDING_SECONDS &&
      isLaterBy(FLUSH_SECONDS, id, file),
  },
  // Copied to its final name, after which the draft was deleted.
  {
    key: (it) => finalName(it.path),
    holds: ({ identity: id, time, path }, file) =>
      temporaryMarks(file.path) < temporaryMarks(path) &&
      (id
        ? file.size === id.size && isLaterBy(COPY_SECONDS, id, file)
        : Math.abs(file.modified - time) < COPY_SECONDS),
  },
  // A record need not say more about a save than its path and time.
  { key: (it) => dirname(it.path), holds: isWrittenThen },
  { key: (it) => basename(it.path), holds: isWrittenThen },
];

/** Adds to `found`, by key. Each file serves one of `lost`: the one nearest to it in time. */
function match(lost: LostFile[], files: FoundFile[], found: Map<string, FoundFile>): void {
  const taken = new Set([...found.values()].map(({ path }) => path));
  for (const { key, holds } of EVIDENCE) {
    const byKey = new Map<unknown, FoundFile[]>();
    for (const file of files) {
      const own = key({ ...file, path: ownerOf(file) });
      const alike = byKey.get(own) ?? [];
      alike.push(file);
      byKey.set(own, alike);
    }
    const pairs = lost.flatMap((wanted) =>
      (byKey.get(key({ ...wanted.identity, path: wanted.path })) ?? [])
        .filter((file) => holds(wanted, file))
        .map((file) => ({ wanted, file, distance: Math.abs(file.modified - wanted.time) })),
    );
    for (const { wanted, file } of pairs.sort((a, b) => a.distance - b.distance)) {
      if (found.has(wanted.key) || taken.has(file.path)) continue;
      found.set(wanted.key, file);
      taken.add(file.path);
    }
  }
}

/** The share of the time that searching may take, however many files go missing. */
const DUTY = 0.05;
const FIRST_RETRY_MS = 1000;
const LAST_RETRY_MS = 300_000;

/** Searches beside the lost files, and then more widely. It rests between searches that fail. */
export class MovedFiles {
  private readonly tiers = [0, 1].map(() => ({ tried: new Set<string>(), restUntil: 0 }));
  private retryAt = 0;
  private retryMs = FIRST_RETRY_MS;

  /** `folders` are further places to search. Files that `found` already has are left alone. */
  async find(lost: LostFile[], folders: readonly string[], found: Map<string, FoundFile>) {
    const isRetry = Date.now() >= this.retryAt;
    if (isRetry) {
      for (const tier of this.tiers) tier.tried.clear();
      this.retryAt = Date.now() + this.retryMs;
      this.retryMs = Math.min(2 * this.retryMs, LAST_RETRY_MS);
    }
    for (const [index, tier] of this.tiers.entries()) {
      const left = lost.filter(({ key }) => !found.has(key));
      const untried = left.filter(({ key }) => !tier.tried.has(key));
      if (untried.length === 0 || Date.now() < tier.restUntil) continue;
      if (!isRetry) this.retrySoon();
      const started = Date.now();
      const homes = await homesOf(left);
      const above = homes.map((it) => dirname(it)).filter((it) => !isTopLevel(it));
      match(left, await filesUnder(index === 0 ? homes : [...above, ...folders]), found);
      tier.tried = new Set(left.filter(({ key }) => !found.has(key)).map(({ key }) => key));
      tier.restUntil = started + (Date.now() - started) / DUTY;
    }
    if (lost.every(({ key }) => found.has(key))) this.retrySoon();
  }

  /** A file that has only just gone may still be on its way. */
  private retrySoon(): void {
    this.retryMs = FIRST_RETRY_MS;
    this.retryAt = Date.now() + this.retryMs;
  }
}

async function homesOf(lost: LostFile[]): Promise<string[]> {
  const oneInEachFolder = new Map(lost.map(({ path }) => [dirname(path), path]));
  const homes = await Promise.all([...oneInEachFolder.values()].map(survivingFolder));
  return [...new Set(homes.filter((it) => it !== undefined))];
}

// The saves before and after a folder show what its trainer writes, where nothing in it says so.
import { Failure } from "../../failure";
import type { AuditFinding } from "../audit/finding";
import { likelyMissingPart, WAIT_OR_EARLIER } from "../audit/gaps";
import type { Shard } from "../checkpoint";
import { ACCELERATE_EXTRA, COMPANION, NUMBERED, WEIGHTS } from "../layouts/file-names";
import { sortedNames } from "../order";
import type { Folder } from "../source";
import { joined } from "./parts";

/** The nearest folders whose names differ from its own only in numbers. */
export function neighboursOf(folder: Folder): { previous?: Folder; next?: Folder } {
  if (!NUMBERED.test(folder.name)) return {};
  const pattern = (name: string) => name.replace(/\d+/g, "0");
  const parent = folder.folder("..");
  try {
    const series = sortedNames(
      parent.folders().filter((name) => pattern(name) === pattern(folder.name)),
    );
    const place = series.indexOf(folder.name);
    const [previous, next] = [series[place - 1], series[place + 1]].map((name) => {
      const neighbour = name === undefined || place < 0 ? undefined : parent.folder(name);
      return neighbour?.files().length ? neighbour : undefined;
    });
    return { previous, next };
  } catch (error) {
    // They may be unreadable, or be deleted just now to make room.
    if (error instanceof Failure) return {};
    throw error;
  }
}

/** The file in the same place of the save before. `folder` may be a part of its save. */
export function earlierFile(folder: Folder, name: string): ReturnType<Shard["earlier"]> {
  const isPart = !NUMBERED.test(folder.name);
  const { previous } = neighboursOf(isPart ? folder.folder("..") : folder);
  const file = (isPart ? previous?.folder(folder.name) : previous)?.file(name);
  return previous && file && { save: previous.name, file };
}

/** What it holds beside the first model's weights, under the usual names. */
export function stateFiles(folder: Folder): string[] {
  return folder
    .files()
    .filter((file) => (COMPANION.test(file) || ACCELERATE_EXTRA.test(file)) && !WEIGHTS.test(file));
}

export function missingSincePrevious(folder: Folder): AuditFinding[] {
  const { previous } = neighboursOf(folder);
  const own = new Set(folder.files());
  const missing = previous ? sortedNames(stateFiles(previous)).filter((it) => !own.has(it)) : [];
  if (missing.length === 0) return [];
  const message = `It lacks ${joined(missing)}, which ${previous?.name} has, so this save may not have finished.`;
  return [likelyMissingPart(message, WAIT_OR_EARLIER)];
}

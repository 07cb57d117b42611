// Finds the text of each file as a trainer ran it, which is what a run's line numbers count in.
import { existsSync } from "node:fs";
import { join } from "node:path";
import { sourceHash } from "../node/run/source-hash";
import { canonical, readSource } from "./files";
import type { Place } from "./marks";

/** Enough for the user to look at other runs and come back to one whose files have changed. */
const MOST_ORIGINALS = 256;

export interface Original {
  /** Where the file is on this machine. */
  path: string;
  /** Absent if the file had changed before we could look. */
  text?: string;
}

export class Originals {
  /** The workspace's folders, where a copy of a project that ran elsewhere may be. */
  roots: readonly string[] = [];
  private readonly known = new Map<string, Original>();

  of(place: Place): Original {
    const { file, sha256, startedAt } = place;
    const key = `${sha256 === undefined ? startedAt : sha256}:${file}`;
    const original = this.known.get(key) ?? this.find(place);
    // A map keeps the order of insertion, so the first is the one unused for longest.
    this.known.delete(key);
    this.known.set(key, original);
    const [oldest] = this.known.keys();
    if (oldest && this.known.size > MOST_ORIGINALS) this.known.delete(oldest);
    return original;
  }

  private find({ file, sha256, startedAt }: Place): Original {
    const copy = sha256 ? this.copyOf(file) : undefined;
    for (const path of copy ? [copy, file] : [file]) {
      const source = sha256 === null ? undefined : readSource(path);
      if (!source) continue;
      const isAsItRan = sha256
        ? sourceHash(source.bytes) === sha256
        : source.modifiedAt <= startedAt;
      if (isAsItRan) return { path: canonical(path), text: source.text };
    }
    return { path: canonical(copy && !existsSync(file) ? copy : file) };
  }

  /** The file of the workspace whose path has the longest ending in common with `file`. */
  private copyOf(file: string): string | undefined {
    const parts = file.split(/[\\/]/).filter((part) => part !== "" && part !== "..");
    return parts
      .flatMap((_, start) => this.roots.map((root) => join(root, ...parts.slice(start))))
      .find((path) => existsSync(path));
  }
}

/** Whether an editor's text is the hashed file's. The editor has dropped any byte order mark. */
export function hasHash(text: string, sha256: string): boolean {
  return ["", "\uFEFF"].some((mark) => sourceHash(Buffer.from(mark + text)) === sha256);
}

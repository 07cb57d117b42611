import { readFileSync, realpathSync, statSync } from "node:fs";
import { fileURLToPath } from "node:url";

/** A record can name any path, and one that is no source file must not be read. */
const LARGEST_SOURCE = 4 * 2 ** 20;

export interface SourceFile {
  text: string;
  bytes: Buffer;
  /** Unix seconds. */
  modifiedAt: number;
}

export function readSource(path: string): SourceFile | undefined {
  try {
    const found = statSync(path);
    if (!found.isFile() || found.size > LARGEST_SOURCE) return undefined;
    const bytes = readFileSync(path);
    // The decoder drops a byte order mark, as editors do.
    return { text: new TextDecoder().decode(bytes), bytes, modifiedAt: found.mtimeMs / 1000 };
  } catch {
    return undefined;
  }
}

/** One spelling for a file that the trainer and the editor may reach through different links. */
export function canonical(path: string): string {
  try {
    return realpathSync.native(path);
  } catch {
    return path;
  }
}

/** Undefined for a document that is no file on this machine. */
export function pathOf(uri: string): string | undefined {
  try {
    return canonical(fileURLToPath(uri));
  } catch {
    return undefined;
  }
}

import {
  closeSync,
  constants,
  openSync,
  readdirSync,
  readSync,
  type Stats,
  statSync,
  writeSync,
} from "node:fs";
import { basename, resolve } from "node:path";
import type { ByteSource, Folder } from "../../checkpoint/source";
import { Failure } from "../../failure";

/** An offload folder has a file for each tensor, and a process may hold only so many open. */
const MAX_OPEN_FILES = 64;

/** Files and folders as sources, which can be read until `close`. */
class Disk {
  /** Oldest first. */
  private readonly descriptors = new Map<string, number>();

  /** Whichever of the two is at `path`. */
  open(path: string): ByteSource | Folder {
    const stats = explained("read", path, () => statSync(path));
    if (stats.isDirectory()) return this.folder(resolve(path));
    if (stats.isFile()) return this.source(path, stats);
    throw new Failure(
      "unsupported",
      `${path} is a pipe or a device, which cannot be read by range. Save its bytes to a file first.`,
    );
  }

  folder(path: string): Folder {
    const sources = new Map<string, ByteSource | undefined>();
    let entries: { name: string; isFolder: boolean }[] | undefined;
    const names = (folders: boolean) => {
      entries ??= explained("read", path, () => readdirSync(path, { withFileTypes: true })).map(
        (it) => ({
          name: it.name,
          isFolder: it.isSymbolicLink()
            ? Boolean(statsOf(resolve(path, it.name))?.isDirectory())
            : it.isDirectory(),
        }),
      );
      return entries.filter(({ isFolder }) => isFolder === folders).map(({ name }) => name);
    };
    return {
      name: basename(path),
      path,
      files: () => names(false),
      folders: () => names(true),
      folder: (name) => this.folder(resolve(path, name)),
      file: (name) => {
        if (!sources.has(name)) {
          const stats = statsOf(resolve(path, name));
          sources.set(name, stats?.isFile() ? this.source(resolve(path, name), stats) : undefined);
        }
        return sources.get(name);
      },
    };
  }

  close(): void {
    for (const descriptor of this.descriptors.values()) closeSync(descriptor);
    this.descriptors.clear();
  }

  private source(path: string, { size, mtimeMs: modified }: Stats): ByteSource {
    const name = basename(path);
    const readInto = (target: Uint8Array, position: number) => {
      for (let done = 0; done < target.length; ) {
        const read = explained("read", path, () =>
          readSync(this.descriptorOf(path), target, done, target.length - done, position + done),
        );
        if (read === 0) {
          throw new Failure(
            "truncated",
            `${name} shrank while it was being read. Something is writing it: wait, then try again.`,
          );
        }
        done += read;
      }
    };
    return { name, size, modified, readInto };
  }

  private descriptorOf(path: string): number {
    const known = this.descriptors.get(path);
    if (known !== undefined) return known;
    for (const [oldest, descriptor] of this.descriptors) {
      if (this.descriptors.size < MAX_OPEN_FILES) break;
      closeSync(descriptor);
      this.descriptors.delete(oldest);
    }
    // Without O_NONBLOCK, opening a named pipe waits for a writer, and cannot be cancelled.
    const descriptor = openSync(path, constants.O_RDONLY | constants.O_NONBLOCK);
    this.descriptors.set(path, descriptor);
    return descriptor;
  }
}

export function withDisk<Result>(use: (disk: Disk) => Result): Result {
  const disk = new Disk();
  try {
    return use(disk);
  } finally {
    disk.close();
  }
}

/** An index may name anything, including what the system refuses as a path. */
function statsOf(path: string) {
  try {
    return statSync(path);
  } catch {
    return undefined;
  }
}

type WriteAt = (data: NodeJS.ArrayBufferView, position: number) => void;

/** The file is made at the first write, so work that is refused leaves an older one as it was. */
export function withFileSink(path: string, use: (write: WriteAt) => void): void {
  let file: number | undefined;
  try {
    use((data, position) =>
      explained("write", path, () => {
        file ??= openSync(path, "w");
        for (let done = 0; done < data.byteLength; ) {
          done += writeSync(file, data, done, data.byteLength - done, position + done);
        }
      }),
    );
  } finally {
    if (file !== undefined) closeSync(file);
  }
}

const CAUSES = new Map([
  ["ENOENT", "no such file or folder. Check the path"],
  ["ENOTDIR", "part of the path is not a folder. Check the path"],
  ["EISDIR", "it is a folder. Give a file's name"],
  ["EACCES", "permission denied. Check its owner and mode"],
  ["ENOSPC", "the disk is full. Free some space, or choose another place"],
]);

function explained<Result>(action: "read" | "write", path: string, work: () => Result): Result {
  try {
    return work();
  } catch (error) {
    const { code = "", message } = error as NodeJS.ErrnoException;
    const slug = action === "read" && code === "ENOENT" ? "not-found" : `cannot-${action}`;
    const cause = CAUSES.get(code) ?? message;
    throw new Failure(slug, `Cannot ${action} ${path}: ${cause}.`, { cause: error });
  }
}

import { closeSync, constants, fstatSync, openSync, readSync, writeSync } from "node:fs";
import { basename } from "node:path";
import type { ByteSource } from "../../checkpoint/source";
import { Failure } from "../../failure";
import type { WriteAt } from "../../quantize/dump";

/** Reads ranges of a file for as long as `use` runs. */
export function withFileSource<Result>(path: string, use: (source: ByteSource) => Result): Result {
  const name = basename(path);
  // Without O_NONBLOCK, opening a named pipe waits for a writer, and cannot be cancelled.
  const flags = constants.O_RDONLY | constants.O_NONBLOCK;
  const file = explained("read", path, () => openSync(path, flags));
  try {
    const stats = fstatSync(file);
    if (!stats.isFile()) {
      const what = stats.isDirectory()
        ? "a folder. Ulpscope reads single files: choose a .safetensors file in it"
        : "a pipe or a device, which cannot be read by range. Save its bytes to a file first";
      throw new Failure("unsupported", `${path} is ${what}.`);
    }
    return use({
      name,
      size: stats.size,
      readInto(target, position) {
        for (let done = 0; done < target.length; ) {
          const read = explained("read", path, () =>
            readSync(file, target, done, target.length - done, position + done),
          );
          if (read === 0) {
            throw new Failure(
              "truncated",
              `${name} shrank while it was being read. Something is writing it: wait, then try again.`,
            );
          }
          done += read;
        }
      },
    });
  } finally {
    closeSync(file);
  }
}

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

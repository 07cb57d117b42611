import { Failure } from "../failure";

/**
 * Bytes that can be read by range. Reads block, which keeps the loops above them plain and fast,
 * so a front uses sources only inside a worker.
 */
export interface ByteSource {
  /** What messages call it. */
  name: string;
  size: number;
  /** When a file was last written, in milliseconds. */
  modified?: number;
  /** Reads it all, to compare it with the checksum that was saved for it. */
  isIntact?: () => boolean;
  /** Fills all of `target` from `position` on, or throws. */
  readInto(target: Uint8Array, position: number): void;
}

export function memorySource(name: string, bytes: Uint8Array): ByteSource {
  return {
    name,
    size: bytes.length,
    readInto(target, position) {
      const end = position + target.length;
      if (end > bytes.length) throw new RangeError(`Read to byte ${end}, past the end of ${name}.`);
      target.set(bytes.subarray(position, end));
    },
  };
}

export function readBytes(source: ByteSource, position: number, length: number): Uint8Array {
  const bytes = new Uint8Array(length);
  source.readInto(bytes, position);
  return bytes;
}

/** A range of `source` as a source of its own. The caller has checked that it lies inside. */
export function slice(source: ByteSource, start: number, size: number): ByteSource {
  return {
    name: source.name,
    size,
    readInto: (target, position) => source.readInto(target, start + position),
  };
}

/** A folder of sources. Names may be relative paths, or absolute ones. */
export interface Folder {
  name: string;
  path: string;
  /** The names of the files, and of the folders, directly inside. */
  files(): string[];
  folders(): string[];
  /** Undefined if there is no such file. */
  file(name: string): ByteSource | undefined;
  folder(name: string): Folder;
}

/**
 * For a file that `index`, itself a file of the folder, names. Only the name is judged, by the rules
 * of every platform, so links may lead outside, as those in the Hub's cache do.
 */
export function indexedFile(folder: Folder, index: string, name: string): ByteSource | undefined {
  const isAbsolute = /^([\\/]|[a-z]:)/i.test(name);
  if (isAbsolute || name.split(/[\\/]/).includes("..")) throw outsideFolder(index, name);
  return folder.file(name);
}

export function outsideFolder(index: string, name: string): Failure {
  return new Failure(
    "outside-folder",
    `${index} names ${name}, which is outside its folder, and so was not read. If you trust that file, copy or link it into the folder and name it so in ${index}.`,
  );
}

/** For a file that a listing of the folder has just named. */
export function listedFile(folder: Folder, name: string): ByteSource {
  const source = folder.file(name);
  if (source) return source;
  throw new Failure(
    "not-found",
    `${name} is gone from ${folder.path}, or is a link that leads nowhere. Restore it, or use another checkpoint.`,
  );
}

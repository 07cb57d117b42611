// The zip archive that torch.save writes. Entries are read by range, so a file's size costs nothing.
import { inflateSync } from "fflate";
import { damaged, overLimit, truncated } from "../failures";
import { LIMITS } from "../limits";
import { type ByteSource, readBytes, slice } from "../source";
import { readByBlocks } from "../views/blocks";
import { crc32 } from "./crc32";

const LOCAL_HEADER = 0x04034b50;
const DIRECTORY_ENTRY = 0x02014b50;
const END = 0x06054b50;
const END_64 = 0x06064b50;
const END_64_LOCATOR = 0x07064b50;
const END_BYTES = 22;
const MAX_COMMENT_BYTES = 0xffff;
const OVERFLOWED = 0xffffffff;
const STORED = 0;
const DEFLATED = 8;

interface Entry {
  name: string;
  method: number;
  size: number;
  storedSize: number;
  header: number;
  checksum: number;
}

/** The archive's entries by name. */
export function readZip(archive: ByteSource): Map<string, ByteSource> {
  const { start, size } = findDirectory(archive);
  if (size > LIMITS.zipDirectoryBytes) {
    throw overLimit(archive.name, LIMITS.zipDirectoryBytes, "bytes of zip directory");
  }
  const directory = viewAt(archive, start, size);
  const decoder = new TextDecoder();
  const entries = new Map<string, ByteSource>();
  for (let at = 0; at < size; ) {
    if (at + 46 > size || directory.getUint32(at, true) !== DIRECTORY_ENTRY) {
      throw invalid(archive, "its zip directory is garbled");
    }
    const extra = at + 46 + directory.getUint16(at + 28, true);
    const comment = extra + directory.getUint16(at + 30, true);
    if (comment > size) throw invalid(archive, "its zip directory is garbled");
    const entry = {
      name: decoder.decode(new Uint8Array(directory.buffer, at + 46, extra - at - 46)),
      method: directory.getUint16(at + 10, true),
      size: directory.getUint32(at + 24, true),
      storedSize: directory.getUint32(at + 20, true),
      checksum: directory.getUint32(at + 16, true),
      header: directory.getUint32(at + 42, true),
    };
    widen(entry, directory, extra, comment);
    entries.set(entry.name, contentsOf(archive, entry));
    at = comment + directory.getUint16(at + 32, true);
  }
  return entries;
}

const invalid = ({ name }: ByteSource, defect: string) => damaged("invalid-zip", name, defect);

function viewAt(archive: ByteSource, position: number, length: number): DataView {
  if (position < 0 || position + length > archive.size) {
    throw invalid(archive, "its zip directory points outside the file");
  }
  return new DataView(readBytes(archive, position, length).buffer);
}

function findDirectory(archive: ByteSource): { start: number; size: number } {
  // Torch writes no comment, so the first, short look finds the record.
  for (const length of [END_BYTES, END_BYTES + MAX_COMMENT_BYTES]) {
    const from = Math.max(0, archive.size - length);
    const tail = viewAt(archive, from, archive.size - from);
    for (let at = tail.byteLength - END_BYTES; at >= 0; at--) {
      const endsFile = at + END_BYTES + tail.getUint16(at + 20, true) === tail.byteLength;
      if (tail.getUint32(at, true) !== END || !endsFile) continue;
      const narrow = { start: tail.getUint32(at + 16, true), size: tail.getUint32(at + 12, true) };
      return findDirectory64(archive, from + at) ?? narrow;
    }
  }
  throw truncated(archive, "the zip directory that torch.save writes last");
}

function findDirectory64(archive: ByteSource, end: number) {
  const locator = end >= 20 && viewAt(archive, end - 20, 20);
  if (!locator || locator.getUint32(0, true) !== END_64_LOCATOR) return undefined;
  const record = viewAt(archive, Number(locator.getBigUint64(8, true)), 56);
  if (record.getUint32(0, true) !== END_64) throw invalid(archive, "its zip64 record is missing");
  const [size, start] = [record.getBigUint64(40, true), record.getBigUint64(48, true)];
  return { start: Number(start), size: Number(size) };
}

/** The zip64 field holds only those numbers that overflowed, in this order. */
function widen(entry: Entry, directory: DataView, from: number, to: number): void {
  for (let at = from; at + 4 <= to; at += 4 + directory.getUint16(at + 2, true)) {
    if (directory.getUint16(at, true) !== 1) continue;
    let next = at + 4;
    for (const field of ["size", "storedSize", "header"] as const) {
      if (entry[field] !== OVERFLOWED || next + 8 > to) continue;
      entry[field] = Number(directory.getBigUint64(next, true));
      next += 8;
    }
  }
}

function contentsOf(archive: ByteSource, entry: Entry): ByteSource {
  const { name, method, size, storedSize, header, checksum } = entry;
  if (header + storedSize > archive.size || (method === STORED && size !== storedSize)) {
    throw invalid(archive, `its entry ${name} does not fit in the file`);
  }
  if (method !== STORED && method !== DEFLATED) {
    throw invalid(archive, `its entry ${name} is packed in a way that torch cannot load`);
  }

  // Only the local header says where the data starts. Listing should not seek to each of them.
  let stored: ByteSource | undefined;
  const locate = () => {
    const local = viewAt(archive, header, 30);
    const start = header + 30 + local.getUint16(26, true) + local.getUint16(28, true);
    if (local.getUint32(0, true) !== LOCAL_HEADER || start + storedSize > archive.size) {
      throw invalid(archive, `its entry ${name} is not where the directory says`);
    }
    stored = slice(archive, start, storedSize);
    return stored;
  };
  const readInto: ByteSource["readInto"] =
    method === STORED
      ? (target, position) => (stored ?? locate()).readInto(target, position)
      : readByBlocks(() => ({ start: 0, bytes: inflate(stored ?? locate(), entry) }));
  const contents = { name: archive.name, size, readInto };
  // Torch writes 0 when it is told to compute no checksums.
  if (checksum === 0) return contents;
  let matches: boolean | undefined;
  const isIntact = () => {
    matches ??= crc32(contents) === checksum;
    return matches;
  };
  return { ...contents, isIntact };
}

function inflate(stored: ByteSource, { name, size }: Entry): Uint8Array {
  if (Math.max(size, stored.size) > LIMITS.inflatedBytes) {
    throw overLimit(stored.name, LIMITS.inflatedBytes, "bytes in one compressed entry");
  }
  const packed = readBytes(stored, 0, stored.size);
  try {
    const bytes = inflateSync(packed, { out: new Uint8Array(size) });
    if (bytes.length === size) return bytes;
  } catch {
    // Refused below, like an entry of the wrong size.
  }
  throw damaged("invalid-zip", stored.name, `its entry ${name} does not inflate`);
}

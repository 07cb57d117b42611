// A little-endian u64 N, then N bytes of JSON, then the tensors' bytes with no gap between them.
// Files are held to the rules of the reference Rust library: what opens here also loads there.
import { Failure } from "../failure";
import { DTYPES, type Dtype } from "../numeric/dtypes";
import { byteLength, type Tensor } from "../numeric/tensor";
import { counted, formatShape } from "../protocol/format";
import type { Checkpoint } from "./checkpoint";
import { truncated } from "./failures";
import { isObject } from "./json";
import { isShape } from "./limits";
import { type ByteSource, readBytes } from "./source";

export const LENGTH_BYTES = 8;
const MAX_HEADER_BYTES = 100_000_000;

export const SAFETENSORS_DTYPES = new Map<string, Dtype>([
  ["BOOL", DTYPES.bool],
  ["U8", DTYPES.uint8],
  ["I8", DTYPES.int8],
  ["U16", DTYPES.uint16],
  ["I16", DTYPES.int16],
  ["U32", DTYPES.uint32],
  ["I32", DTYPES.int32],
  ["U64", DTYPES.uint64],
  ["I64", DTYPES.int64],
  ["F64", DTYPES.float64],
  ["F32", DTYPES.float32],
  ["F16", DTYPES.float16],
  ["BF16", DTYPES.bfloat16],
  ["C64", DTYPES.complex64],
  ["F8_E4M3", DTYPES.float8_e4m3fn],
  ["F8_E5M2", DTYPES.float8_e5m2],
  ["F8_E4M3FNUZ", DTYPES.float8_e4m3fnuz],
  ["F8_E5M2FNUZ", DTYPES.float8_e5m2fnuz],
  ["F8_E8M0", DTYPES.float8_e8m0fnu],
  ["F6_E2M3", DTYPES.float6_e2m3fn],
  ["F6_E3M2", DTYPES.float6_e3m2fn],
  ["F4", DTYPES.float4_e2m1fn],
]);

interface Entry extends Omit<Tensor, "readInto"> {
  /** In bytes from the end of the header. */
  begin: number;
  end: number;
}

/** A length under 2^32, then the start of a JSON object. */
export function startsLikeSafetensors(head: string): boolean {
  return /^.{4}\0{4}\s*\{/s.test(head);
}

export function readSafetensors(source: ByteSource): Checkpoint {
  const headerLength = readHeaderLength(source);
  const dataStart = LENGTH_BYTES + headerLength;
  const header = parseHeader(source, headerLength);
  const entries = Object.keys(header)
    .filter((name) => name !== "__metadata__")
    .map((name) => parseEntry(source, name, header[name]));
  requireTiling(source, entries, dataStart);
  return {
    name: source.name,
    format: "safetensors",
    size: source.size,
    metadata: parseMetadata(source, header.__metadata__),
    tensors: entries.map(({ name, dtype, shape, begin }) => ({
      name,
      dtype,
      shape,
      file: source,
      begin,
      isInStateDict: true,
      readInto: (target, offset) => source.readInto(target, dataStart + begin + offset),
    })),
  };
}

function damaged(source: ByteSource, code: string, defect: string): Failure {
  return new Failure(
    code,
    `${source.name} is not valid safetensors: ${defect}. Save or download it again.`,
  );
}

function readHeaderLength(source: ByteSource): number {
  if (source.size < LENGTH_BYTES) throw truncated(source, `more than ${LENGTH_BYTES}`);
  const prefix = new DataView(readBytes(source, 0, LENGTH_BYTES).buffer);
  const length = Number(prefix.getBigUint64(0, true));
  if (length >= 2 ** 32) {
    throw new Failure(
      "unknown-format",
      `${source.name} does not start like any checkpoint that Ulpscope knows. Check that it is the file you meant, and that it is not compressed or encrypted.`,
    );
  }
  if (length > MAX_HEADER_BYTES) {
    const claim = `its header claims ${counted(length, "byte")}, and the limit is 100 MB`;
    throw damaged(source, "header-too-large", claim);
  }
  if (LENGTH_BYTES + length > source.size) {
    throw truncated(
      source,
      `${(LENGTH_BYTES + length).toLocaleString("en-US")} for its header alone`,
    );
  }
  return length;
}

function parseHeader(source: ByteSource, length: number): Record<string, unknown> {
  const bytes = readBytes(source, LENGTH_BYTES, length);
  let header: unknown;
  try {
    header = JSON.parse(new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(bytes));
  } catch (error) {
    const expected = error instanceof SyntaxError ? "JSON" : "UTF-8 text";
    throw damaged(source, "invalid-header", `its header is not ${expected}`);
  }
  if (isObject(header)) return header;
  throw damaged(source, "invalid-header", "its header is not a JSON object");
}

function parseMetadata(source: ByteSource, metadata: unknown): Map<string, string> {
  if (metadata === undefined || metadata === null) return new Map();
  if (isObject(metadata) && Object.values(metadata).every((value) => typeof value === "string")) {
    return new Map(Object.entries(metadata as Record<string, string>));
  }
  throw damaged(source, "invalid-metadata", "its __metadata__ holds something other than strings");
}

function invalidEntry(source: ByteSource, name: string, field: string): Failure {
  return damaged(source, "invalid-entry", `"${name}" has no valid ${field}`);
}

function parseEntry(source: ByteSource, name: string, raw: unknown): Entry {
  // By hand, because a schema library takes most of a second over 200,000 entries.

  if (!isObject(raw)) throw invalidEntry(source, name, "description");
  const { dtype: tag, shape, data_offsets: offsets } = raw;
  if (typeof tag !== "string") throw invalidEntry(source, name, "dtype");
  if (!isShape(shape)) throw invalidEntry(source, name, "shape");
  if (!isShape(offsets) || offsets.length !== 2) throw invalidEntry(source, name, "data_offsets");
  const dtype = SAFETENSORS_DTYPES.get(tag);
  if (!dtype) {
    throw new Failure(
      "unknown-dtype",
      `"${name}" in ${source.name} has the dtype "${tag}", which Ulpscope does not know. If a newer safetensors wrote it, update Ulpscope.`,
    );
  }

  const [begin, end] = offsets as [number, number];
  if (end < begin) throw damaged(source, "invalid-offsets", `"${name}" ends before it begins`);
  const needed = byteLength({ dtype, shape });
  if (needed !== end - begin) {
    const tensor = `"${name}", ${dtype.name} ${formatShape(shape)},`;
    const defect = `${tensor} needs ${counted(needed, "byte")} but is given ${end - begin}`;
    throw damaged(source, "size-mismatch", defect);
  }
  return { name, dtype, shape, begin, end };
}

function requireTiling(source: ByteSource, entries: Entry[], dataStart: number): void {
  let covered = 0;
  for (const { name, begin, end } of entries.toSorted(
    (a, b) => a.begin - b.begin || a.end - b.end,
  )) {
    if (begin !== covered) {
      const defect = begin < covered ? "overlaps another tensor" : "has unused bytes before it";
      throw damaged(source, "invalid-offsets", `"${name}" ${defect}`);
    }
    covered = end;
  }
  const size = dataStart + covered;
  if (source.size < size) throw truncated(source, size.toLocaleString("en-US"));
  if (source.size > size) {
    const extra = counted(source.size - size, "byte");
    throw damaged(source, "trailing-bytes", `it goes on for ${extra} after its last tensor`);
  }
}

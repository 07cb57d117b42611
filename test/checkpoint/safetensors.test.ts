import { execFileSync } from "node:child_process";
import { readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import fc from "fast-check";
import { expect, test } from "vitest";
import { openCheckpoint } from "../../src/checkpoint/open";
import { memorySource } from "../../src/checkpoint/source";
import { Failure } from "../../src/failure";
import { statistics } from "../../src/numeric/statistics";
import { kernels, noProgress, valuesOf } from "../numeric/tensors";
import { fixtures, scratch, venvPython } from "../paths";

function lengthPrefix(length: number): Buffer {
  return Buffer.from(BigUint64Array.of(BigInt(length)).buffer);
}

function file(header: object | string, data: number | number[] = 0): Buffer {
  const text = Buffer.from(typeof header === "string" ? header : JSON.stringify(header), "latin1");
  const bytes = typeof data === "number" ? Buffer.alloc(data) : Buffer.from(data);
  return Buffer.concat([lengthPrefix(text.length), text, bytes]);
}

const entry = (dtype: string, shape: number[], begin: number, end: number) => ({
  dtype,
  shape,
  data_offsets: [begin, end],
});
const one = entry("F32", [1], 0, 4);
const open = (bytes: Uint8Array) => openCheckpoint(memorySource("f", bytes));
const fixture = (name: string) => readFileSync(join(fixtures, "checkpoints", name));

/** Reads every value too, so that "ok" means that nothing lies out of bounds. */
function outcome(bytes: Uint8Array): string {
  try {
    for (const tensor of open(bytes).tensors) statistics(kernels, tensor, noProgress);
    return "ok";
  } catch (error) {
    if (error instanceof Failure) return error.code;
    throw error;
  }
}

const CASES: [what: string, outcome: string, bytes: Buffer][] = [
  ["no tensors", "ok", file("{}")],
  ["a leading space", "ok", file(" {}")],
  ["null metadata", "ok", file({ __metadata__: null })],
  ["an unknown field", "ok", file({ a: { ...one, extra: 1 } }, 4)],
  [
    "a scalar and an empty tensor",
    "ok",
    file({ a: entry("U8", [], 0, 1), b: entry("F32", [0, 3], 0, 0) }, 1),
  ],
  ["a length that spells a pickle", "ok", file("{}".padEnd(640))],
  ["a length that spells PK", "ok", file("{}".padEnd(19280))],
  ["no bytes", "empty-file", Buffer.alloc(0)],
  ["half a length", "truncated", file("{}").subarray(0, 4)],
  ["half a header", "truncated", file({ a: one }, 4).subarray(0, 20)],
  ["short data", "truncated", file({ a: one }, 3)],
  ["extra data", "trailing-bytes", file({ a: one }, 5)],
  [
    "a huge header",
    "header-too-large",
    Buffer.concat([lengthPrefix(100_000_001), Buffer.from("{")]),
  ],
  ["bad JSON", "invalid-header", file("{,}")],
  ["bad UTF-8", "invalid-header", file('{"__metadata__":{"a":"\xff"}}')],
  ["a list as header", "invalid-header", file("[]")],
  ["only zeros", "invalid-header", Buffer.alloc(64)],
  ["a number in the metadata", "invalid-metadata", file({ __metadata__: { step: 1 } })],
  ["no shape", "invalid-entry", file({ a: { ...one, shape: undefined } }, 4)],
  ["a negative size", "invalid-entry", file({ a: entry("F32", [-1, -1], 0, 4) }, 4)],
  ["a new dtype", "unknown-dtype", file({ a: entry("constructor", [1], 0, 4) }, 4)],
  ["a wrong size", "size-mismatch", file({ a: entry("F32", [2], 0, 4) }, 4)],
  ["half a byte", "size-mismatch", file({ a: entry("F4", [3], 0, 2) }, 2)],
  ["an overlap", "invalid-offsets", file({ a: one, b: one }, 4)],
  ["a gap", "invalid-offsets", file({ a: entry("F32", [1], 4, 8) }, 8)],
  ["a backward range", "invalid-offsets", file({ a: entry("F32", [1], 4, 0) }, 4)],
  ["a sign-in page", "html-page", Buffer.from("\n<!DOCTYPE html><html></html>")],
  ["an LFS pointer", "git-lfs-pointer", fixture("damaged/lfs_pointer.safetensors")],
  ["an index of shards", "unsupported", Buffer.from('{\n  "weight_map": {}\n}')],
  ["plain text", "unknown-format", Buffer.from("Entry not found")],
];

test.each(CASES)("%s: %s", (_what, expected, bytes) => {
  expect(outcome(bytes)).toBe(expected);
});

test("the safetensors library accepts the same cases", () => {
  const folder = scratch();
  const paths = CASES.map(([what, , bytes]) => {
    writeFileSync(join(folder, what), bytes);
    return join(folder, what);
  });
  const script = `
import sys, safetensors
for path in sys.argv[1:]:
    try:
        safetensors.deserialize(open(path, "rb").read())
        print("ok")
    except safetensors.SafetensorError:
        print("refused")`;
  const answers = execFileSync(venvPython, ["-c", script, ...paths], { encoding: "utf8" });
  expect(answers.trim().split(/\s+/)).toEqual(
    CASES.map(([, it]) => (it === "ok" ? it : "refused")),
  );
});

test("names that JavaScript gives a meaning stay plain names", () => {
  const header = `{"__metadata__":{"__proto__":"x"},"__proto__":${JSON.stringify(one)}}`;
  expect(open(file(header, 4))).toMatchObject({
    metadata: new Map([["__proto__", "x"]]),
    tensors: [{ name: "__proto__" }],
  });
});

test("fp6 is unpacked low bit first", () => {
  const { tensors } = open(file({ a: entry("F6_E2M3", [4], 0, 3) }, [0xc8, 0x87, 0x06]));
  expect(tensors.map(valuesOf)).toEqual([[1, 7.5, -1, 0.125]]);
});

test("a damaged file ends in a result or a typed failure", () => {
  const original = fixture("st_all_dtypes.safetensors");
  const byte = fc.oneof(fc.nat(255), fc.integer({ min: 0x30, max: 0x39 }));
  const edits = fc.array(fc.tuple(fc.nat(original.length - 1), byte), { maxLength: 3 });
  const outcomes = fc.sample(edits, { seed: 3, numRuns: 2000 }).map((changes) => {
    const bytes = Uint8Array.from(original);
    for (const [at, value] of changes) bytes[at] = value;
    return outcome(bytes);
  });
  expect(outcomes).toEqual(expect.arrayContaining(["ok", "invalid-header", "size-mismatch"]));
});

test("secrets in the metadata are hidden", () => {
  const __metadata__ = { "args.hub_token": "hf_abc", wandb_api_key: "k", pad_token: "<pad>" };
  const { metadata } = openCheckpoint(memorySource("a.safetensors", file({ __metadata__ })));
  expect([...metadata.values()]).toEqual(["(hidden)", "(hidden)", "<pad>"]);
});

// Damaged and hostile files end in a result or a Failure.

import { execFileSync } from "node:child_process";
import { cpSync, mkdirSync, readdirSync, readFileSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import fc from "fast-check";
import { expect, test } from "vitest";
import { audit } from "../../src/checkpoint/audit/audit";
import type { Checkpoint } from "../../src/checkpoint/checkpoint";
import { openCheckpoint, openFolder } from "../../src/checkpoint/open";
import { type Folder, memorySource } from "../../src/checkpoint/source";
import { stepOf } from "../../src/checkpoint/step";
import { Failure } from "../../src/failure";
import { statistics } from "../../src/numeric/statistics";
import { elementCount } from "../../src/numeric/tensor";
import { kernels, noProgress } from "../numeric/tensors";
import { cli, fixtures, scratch } from "../paths";

const fixture = (...path: string[]) => readFileSync(join(fixtures, "checkpoints", ...path));
const open = (bytes: Uint8Array) => openCheckpoint(memorySource("f", bytes));

function memoryFolder(files: Map<string, Uint8Array>): Folder {
  return {
    name: "folder",
    path: "folder",
    files: () => [...files.keys()],
    folders: () => [],
    folder: () => memoryFolder(new Map()),
    file(name) {
      const bytes = files.get(name);
      return bytes && memorySource(name, bytes);
    },
  };
}

/** A mutated size can make an expanded tensor legally huge, which is slow but no fault. */
const MAX_READ = 1_000_000;

function expectResultOrFailure(read: () => Checkpoint): void {
  try {
    const checkpoint = read();
    const measured = checkpoint.tensors.map((tensor) =>
      tensor.absent || elementCount(tensor.shape) > MAX_READ
        ? undefined
        : statistics(kernels, tensor, noProgress),
    );
    audit(kernels, checkpoint, measured, { step: stepOf(checkpoint, "") });
  } catch (error) {
    if (!(error instanceof Failure)) throw error;
  }
}

/** Overwrites a few bytes, mostly near the ends, where the structure is; and may cut the file. */
function mutations(original: Uint8Array) {
  const last = original.length - 1;
  const near = fc.nat(Math.min(last, 2500));
  const place = fc.oneof(
    fc.nat(last),
    near,
    near.map((it) => last - it),
  );
  const edits = fc.array(fc.tuple(place, fc.nat(255)), { minLength: 1, maxLength: 3 });
  return fc
    .tuple(edits, fc.option(fc.nat(last), { freq: 2 }), fc.boolean())
    .map(([changes, cut, cuts]) => {
      const bytes = Uint8Array.from(original);
      for (const [at, value] of changes) bytes[at] = value;
      return cuts && cut !== null ? bytes.subarray(0, cut) : bytes;
    });
}

const RUNS = {
  seed: 4,
  numRuns: Number(process.env.ULPSCOPE_MUTATIONS ?? 500),
  unbiased: true,
  endOnFailure: true,
};

test.each([
  "pt_training.ckpt",
  "pt_views.pt",
  "pt_legacy.pth",
  "pt_whole_module.pt",
  "pt_sparse_quantized.pt",
  "st_fp4_scales.safetensors",
])("mutations of %s", (name) => {
  fc.assert(
    fc.property(mutations(fixture(name)), (bytes) => expectResultOrFailure(() => open(bytes))),
    RUNS,
  );
});

test.each([
  ["dcp_2rank", ".metadata"],
  ["dcp_2rank", "__0_0.distcp"],
  ["hf_sharded", "model.safetensors.index.json"],
  ["accelerate_offload", "index.json"],
])("mutations of %s/%s", (folder, target) => {
  const names = readdirSync(join(fixtures, "checkpoints", folder));
  const files = new Map<string, Uint8Array>(names.map((name) => [name, fixture(folder, name)]));
  const read = (bytes: Uint8Array) => openFolder(memoryFolder(new Map(files).set(target, bytes)));
  fc.assert(
    fc.property(mutations(fixture(folder, target)), (bytes) =>
      expectResultOrFailure(() => read(bytes)),
    ),
    RUNS,
  );
});

const pickle = (body: string) => Buffer.from(`\x80\x02${body}.`, "latin1");

test.each([
  ["deep nesting", "limit-exceeded", pickle(`}${"\x85".repeat(100_000)}`)],
  ["endless marks", "limit-exceeded", pickle("(".repeat(100_000))],
  ["a tuple that doubles 60 times", "limit-exceeded", pickle(`}${"2\x86".repeat(60)}`)],
  ["a string that claims 4 GB", "truncated", pickle("X\xff\xff\xff\xffabc")],
  ["a wild memo index", "invalid-pickle", pickle("]r\xff\xff\xff\xff")],
])("%s is refused as %s", (_what, code, bytes) => {
  expect(() => open(bytes)).toThrow(expect.objectContaining({ code }));
});

test("a list that holds itself, and a call to os.system, are just data", () => {
  expect(open(pickle("]q\x00h\x00a")).tensors).toEqual([]);
  const call = open(pickle("}U\x01kcos\nsystem\nU\x04true\x85Rs"));
  expect(call.metadata.get("k")).toBe("system(true)");
});

function expectOutside(index: string, content: Uint8Array | object, name: string): void {
  const bytes = content instanceof Uint8Array ? content : Buffer.from(JSON.stringify(content));
  const files = new Map([[index, bytes]]);
  const message = expect.stringContaining(`${index} names ${name}`);
  expect(() => openFolder(memoryFolder(files))).toThrow(
    expect.objectContaining({ code: "outside-folder", message }),
  );
}

test.each(["/a", "../a", "a/../../b", "a\\..\\..\\b", "C:\\a", "c:a", "\\\\host\\a"])(
  "an index cannot name %s",
  (name) => {
    expectOutside("model.safetensors.index.json", { weight_map: { w: name } }, name);
    expectOutside("index.json", { [name]: { dtype: "float32", shape: [1] } }, `${name}.dat`);
  },
);

test("nor can a distributed checkpoint's metadata", () => {
  const text = fixture("dcp_2rank", ".metadata").toString("latin1");
  const moved = Buffer.from(text.replace(/__\d_0\.distcp/g, "../_0.distcp"), "latin1");
  expectOutside(".metadata", moved, "../_0.distcp");
});

test.each(["\\\\host\\a", "//host/a", "\\??\\UNC\\host\\a"])(
  "an offload index cannot name %s",
  (name) => {
    expectOutside("index.json", { w: { safetensors_file: name } }, name);
  },
);

test("a folder of links, as in the Hub's cache, opens", () => {
  const [original, cache] = [join(fixtures, "checkpoints", "hf_sharded"), scratch()];
  const snapshot = join(cache, "snapshots", "main");
  cpSync(original, join(cache, "blobs"), { recursive: true });
  mkdirSync(snapshot, { recursive: true });
  for (const name of readdirSync(original))
    symlinkSync(join("..", "..", "blobs", name), join(snapshot, name));
  const tensorsIn = (path: string) =>
    JSON.parse(execFileSync(process.execPath, [cli, "inspect", path, "--json"]).toString()).tensors;
  expect(tensorsIn(snapshot)).toEqual(tensorsIn(original));
});

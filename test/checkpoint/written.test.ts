// Files that the installed libraries have just written, through the command line.
import { cpSync, existsSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { beforeAll, describe, expect, test } from "vitest";
import { expectTensors, findingsOf, ulpscope, written } from "./answers";

let folder: string;
const at = (name: string) => join(folder, name);

beforeAll(async () => {
  folder = await written("checkpoint/write_checkpoints.py");
});

describe("inspect", () => {
  test.each([
    "legacy.bin",
    "protocol2.pt",
    "protocol5.pt",
    "deflated.pt",
    "bare.pt",
    "script.pt",
    "large.pt",
    "distributed",
    "sharded",
    "offload",
  ])("%s holds what torch says, and no more", (name) => {
    expect(expectTensors(at(name)).extra).toBe(0);
    expect(existsSync(at("executed")) || existsSync("executed")).toBe(false);
  });

  test("a Trainer's folder, and Accelerate's, open as one checkpoint", () => {
    expect(expectTensors(at("trainer/checkpoint-2"))).toMatchObject({
      format: "Trainer checkpoint",
      step: 2,
    });
    expectTensors(at("accelerate"));
  });

  test.each<[string, (json: string) => string]>([
    ["a BOM and CRLF", (json) => `\ufeff${json.replaceAll("\n", "\r\n")}`],
    ["bare NaN and Infinity", (json) => json.replace("{", '{"loss": NaN, "\\"NaN": -Infinity,')],
  ])("indexes survive %s", (way, resave) => {
    const indexes = {
      sharded: "model.safetensors.index.json",
      "trainer/checkpoint-2": "trainer_state.json",
      offload: "index.json",
    };
    for (const [name, index] of Object.entries(indexes)) {
      const copy = at(`${way}/${name}`);
      cpSync(at(name), copy, { recursive: true });
      writeFileSync(join(copy, index), resave(readFileSync(join(copy, index), "utf8")));
      expect(ulpscope("inspect", copy).tensors).toEqual(ulpscope("inspect", at(name)).tensors);
    }
  });

  test.each<[string, (json: string) => Buffer]>([
    ["with a BOM", (json) => Buffer.from(`\ufeff${json}`, "utf16le")],
    ["big-endian", (json) => Buffer.from(`\ufeff${json}`, "utf16le").swap16()],
    ["with no BOM", (json) => Buffer.from(json, "utf16le")],
  ])("an index in UTF-16, %s, is refused as that", (way, resave) => {
    const index = at(`${way}/model.safetensors.index.json`);
    cpSync(at("sharded"), at(way), { recursive: true });
    writeFileSync(index, resave(readFileSync(index, "utf8")));
    for (const path of [at(way), index])
      expect(ulpscope("inspect", path).error.message).toContain("is in UTF-16");
  });

  test("a malformed index is refused with its line", () => {
    const path = at("model.safetensors.index.json");
    writeFileSync(path, '{\n"loss": NaN,\n"weight_map": {},\n}');
    expect(ulpscope("inspect", path).error.message).toContain("malformed at line 4");
  });
});

describe("audit", () => {
  test.each<[string, string[]]>([
    ["healthy.pt", []],
    ["healthy_bf16.pt", []],
    ["history.pt", []],
    ["data_scaler.pt", []],
    ["with_scaler.pt", []],
    ["beta2_zero.pt", []],
    ["exported_fp16.safetensors", []],
    ["trainer", []],
    ["offload", []],
    ["zero_block.safetensors", []],
    ["nan_weight.pt", ["error non-finite-weights"]],
    ["minus_inf_weight.pt", ["error non-finite-weights"]],
    ["inf_buffer.pt", ["error non-finite-buffer"]],
    ["inf_moment.pt", ["error non-finite-optimizer-state"]],
    ["flushed.pt", ["error flushed-moments"]],
    ["no_scaler.pt", ["warning missing-scaler"]],
    ["zero_loss_scale.pt", ["error collapsed-loss-scale"]],
    ["upcast.pt", ["warning bf16-in-fp32"]],
    ["meta.pt", ["error missing-values"]],
    ["no_scale.safetensors", ["error missing-scale"]],
    ["zero_scale.safetensors", ["error zero-scale"]],
    ["offload_fp16", ["error offload-dtype-mismatch"]],
    ["offload_short", ["error offload-short-file"]],
    ["offload_long", ["error offload-size-mismatch"]],
    ["offload_missing", ["error offload-missing-file"]],
    ["offload_unlisted", ["warning offload-stale-file"]],
  ])("%s: %j", (name, findings) => expect(findingsOf(at(name))).toEqual(findings));

  test("an offload folder is held to its model", () => {
    const against = (name: string) => findingsOf(at(name), "--model", at("bf16_model"));
    expect(against("offload")).toEqual([]);
    expect(against("offload_fp16")).toEqual(["error offload-dtype-mismatch"]);
    expect(against("offload_stale")).toEqual(["error offload-stale-entry"]);
  });

  test("fp16 is not bf16, but step 0 is exempt", () => {
    const under = (step: number, dtype: string) =>
      findingsOf(at(`series/step-${step}.safetensors`), "--dtype", dtype);
    expect(under(0, "bf16")).toEqual([]);
    expect(under(9, "bf16")).toEqual(["error dtype-policy"]);
    expect(under(9, "float16")).toEqual([]);
  });

  test("a series names its last clean checkpoint", () => {
    expect(ulpscope("audit", at("series"))).toMatchObject({
      status: 1,
      lastClean: at("series/step-10.safetensors"),
      findings: [
        { kind: "non-finite-weights", step: 11, module: "weight" },
        { kind: "empty-file", step: 12 },
      ],
    });
  });

  test("a Trainer's save without its last file is unfinished", () => {
    const copy = at("unfinished/checkpoint-2");
    cpSync(at("trainer/checkpoint-2"), copy, { recursive: true });
    rmSync(join(copy, "trainer_state.json"));
    expect(findingsOf(copy)).toEqual(["error unfinished-save"]);
  });
});

describe("diff", () => {
  const diff = (a: string, b: string) => ulpscope("diff", at(a), at(b));

  test("strided tensors equal their plain copies, NaN included", () => {
    expect(diff("large.pt", "large.safetensors").tensors).toMatchObject([
      { status: "same" },
      { status: "same" },
    ]);
  });

  test.each(["rounded.safetensors", "in_place.pt"])("%s is exactly A rounded to bf16", (name) => {
    const { roundedTo, verdicts } = diff("a.pt", name);
    expect([roundedTo, verdicts[0]]).toEqual(["bfloat16", "B is exactly A rounded to bf16."]);
  });

  test("truncation is not rounding", () => {
    const { roundedTo, tensors } = diff("a.pt", "chopped.pt");
    expect(roundedTo).toBeUndefined();
    expect(tensors.at(-1)).toMatchObject({ status: "changed", ulpDtype: "bfloat16" });
    expect(tensors.at(-1).maxUlps).toBeCloseTo(1, 1);
  });

  test("a scale for each column is not taken for blocks of rows", () => {
    const [row] = diff("by_column.safetensors", "by_column_real.safetensors").tensors;
    expect(row).toMatchObject({ scaled: true, changed: 0 });
  });

  test("keys, ULPs and weights that never moved", () => {
    const [mask, ...others] = diff("a.pt", "b.pt").tensors;
    expect([mask.name, mask.status, mask.neverMoved]).toEqual(["causal", "same", undefined]);
    expect(others).toMatchObject([
      { name: "frozen.weight", status: "same", neverMoved: true },
      { name: "n", status: "removed" },
      { name: "new", status: "added" },
      { name: "w.weight", status: "changed", changed: 4, maxUlps: 3, meanUlps: 12 / 4096 },
    ]);
    expect(diff("zero_block.safetensors", "dequantized.safetensors").tensors[0]).toMatchObject({
      scaled: true,
      changed: 0,
    });
  });
});

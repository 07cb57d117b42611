// Comparisons of checkpoints that the installed libraries have just written.
import { spawnSync } from "node:child_process";
import { join } from "node:path";
import { beforeAll, describe, expect, test } from "vitest";
import { cli } from "../paths";
import { findingsOf, written } from "./answers";
import { compare, expectLibrarysErrors } from "./comparisons";

let folder: string;
const at = (name: string) => join(folder, name);
const diff = (a: string, b: string) => compare(at(a), at(b));

beforeAll(async () => {
  folder = await written("checkpoint/write_comparisons.py");
});

describe("NaN and Inf", () => {
  const found = 'holds 2 NaN and 1 Inf, in "2.weight".';

  test("come first, whichever side has them, and a mask is none", () => {
    expect(diff("sound.pt", "nan.pt").verdicts[0]).toBe(`B ${found}`);
    expect(diff("nan.pt", "sound.pt").verdicts[0]).toBe(`A ${found}`);
    expect(diff("sound.pt", "sound.pt").verdicts).toEqual(["A and B hold the same values."]);
  });

  test("are named when both sides have the same ones", () => {
    const { verdicts } = diff("nan.pt", "nan.safetensors");
    expect(verdicts.slice(0, 2)).toEqual([`A ${found}`, `B ${found}`]);
    expect(verdicts.join()).not.toMatch(/hold the same values|Never moved/);
  });

  test.each(["bfloat16", "float16", "float32", "float64", "float8_e5m2"])(
    "are found in %s tensors whose bytes are equal",
    (dtype) => {
      const { tensors } = diff(`inf_${dtype}.pt`, `inf_${dtype}.pt`);
      expect(tensors.map(({ b }) => b?.nonFinite?.inf)).toEqual([1, 1, 1, undefined]);
    },
  );

  test("are found in tensors that have no partner, and in scales", () => {
    const { row } = diff("sound.pt", "nan_elsewhere.pt");
    expect(row("z.weight")).toMatchObject({ status: "added", b: { nonFinite: { nan: 1 } } });
    expect(row("0.bias")).toMatchObject({ status: "shape-changed", b: { nonFinite: { inf: 1 } } });
    expect(diff("wide.pt", "nan_scale.pt").row("0.weight")?.b?.nonFinite?.nan).toBe(192);
  });

  test("lead the terminal's table and its verdict", () => {
    const args = [cli, "diff", at("nan.pt"), at("nan_elsewhere.pt")];
    const [table, verdict] = spawnSync(process.execPath, args).stdout.toString().split("\n\n");
    expect(table).toMatch(/\n2\.weight +NaN and Inf in A /);
    expect(verdict?.split("\n")[0]).toBe(`✖ A ${found}`);
  });
});

describe("what is neither missing nor stuck", () => {
  test.each([
    ["tied.pt", "tied"],
    ["tied", "tied_distributed"],
    ["tied.pt", "tied_by_head.safetensors"],
    ["tied", "tied_by_head.safetensors"],
    ["shared_blocks.pt", "one_block.pt"],
  ])("tied weights: %s and %s", (a, b) => {
    const { having, verdicts } = diff(a, b);
    expect(having("removed", "added")).toEqual([]);
    expect(verdicts[0]).toBe("A and B hold the same values.");
  });

  test("a head of its own, and a block that was cloned, are missing", () => {
    expect(diff("untied.pt", "tied").having("removed")).toEqual(["lm_head.weight"]);
    expect(diff("cloned_blocks.pt", "one_block.pt").having("removed")).toHaveLength(4);
  });

  test("only parameters are said never to have moved", () => {
    const stuck = diff("before.pt", "after.pt").tensors.filter(({ neverMoved }) => neverMoved);
    expect(stuck.map(({ name }) => name).join()).toBe(
      "frozen.bias,frozen.weight,norm.bias,norm.weight",
    );
  });

  test("constant buffers may be left out, and running statistics may not", () => {
    const { having } = diff("after.pt", "fewer_buffers.pt");
    expect(having("constant")).toEqual(["bias", "inv_freq", "position_ids"]);
    expect(having("removed")).toEqual(["norm.running_var"]);
  });
});

describe("quantized weights", () => {
  test.each(["int8", "fp8", "int4", "mxfp8", "mxfp4", "nvfp4"])(
    "torchao's %s has the error that torchao gives",
    (name) => expectLibrarysErrors(at("wide.pt"), at(`${name}.pt`)),
  );

  test.each(["int8", "fp8"])("so has its %s from save_pretrained", (name) => {
    expectLibrarysErrors(at("llama"), at(`llama_${name}`));
    expect(findingsOf(at(`llama_${name}`)).filter((it) => it.includes("scale"))).toEqual([]);
  });

  test("two quantized files are compared by their real values too", () => {
    expect(diff("int8.pt", "fp8.pt").row("0.weight")?.relativeError).toBeCloseTo(0.026, 2);
    expect(diff("int8.pt", "int8.pt").row("0.weight")?.status).toBe("same");
  });

  test.each(["bare_int8.pt", "bare_fp8.pt"])("codes with no scale are not compared: %s", (name) => {
    const { row, verdicts } = diff("wide.pt", name);
    expect(row("0.weight")?.status).toBe("not-compared");
    expect(row("0.weight")?.relativeError).toBeUndefined();
    expect(verdicts[0]).toMatch(/^In the tensors that could be compared/);
  });

  test("a plain cast to fp8 is compared", () => {
    expect(diff("wide.pt", "cast_fp8.pt").row("0.weight")?.roundedTo).toBe("float8_e4m3fn");
  });
});

import { spawnSync } from "node:child_process";
import { copyFileSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, test } from "vitest";
import { tensorNamed } from "../../src/checkpoint/checkpoint";
import { valuesOf } from "../numeric/tensors";
import { cli, fixtures, scratch } from "../paths";
import { openFile } from "../quantize/dumped";

const checkpoint = (name: string) => join(fixtures, "checkpoints", name);
const vectors = join(fixtures, "vectors", "quantizers.safetensors");

function ulpscope(...args: string[]) {
  return spawnSync(process.execPath, [cli, ...args], { encoding: "utf8" });
}

function failureOf(...args: string[]): string {
  const { status, stdout } = ulpscope(...args, "--json");
  expect(status).toBe(2);
  return JSON.parse(stdout).error.code;
}

interface Row {
  name: string;
  shape: number[];
  absmax: number | null;
  sum: number | null;
}

describe("inspect", () => {
  const expected: Record<string, Row[] | { error: string }> = JSON.parse(
    readFileSync(checkpoint("expected.json"), "utf8"),
  );

  test.each(Object.entries(expected))("%s", (name, rows) => {
    const args = ["inspect", checkpoint(name), "--stats", "--head", "4"];
    if ("error" in rows) return expect(failureOf(...args)).toBe(rows.error);

    const tensors: Row[] = JSON.parse(ulpscope(...args, "--json").stdout).tensors;
    expect(tensors).toHaveLength(rows.length);
    for (const { sum, ...exact } of rows) {
      const actual = tensors.find((tensor) => tensor.name === exact.name);
      expect(actual).toMatchObject(exact);
      const tolerance = exact.shape.reduce((a, b) => a * b, 1e-12 * (exact.absmax ?? 0));
      if (sum === null) expect(actual?.sum).toBeNull();
      else expect(Math.abs((actual?.sum ?? NaN) - sum)).toBeLessThanOrEqual(tolerance);
    }
  });

  test("64-bit integers keep every digit", () => {
    const { stdout } = ulpscope(
      "inspect",
      checkpoint("st_all_dtypes.safetensors"),
      "--head=3",
      "--json",
    );
    expect(stdout).toContain("[9223372036854775807, 1, -9223372036854775808]");
  });

  test("the table escapes control characters in names", () => {
    const { stdout } = ulpscope("inspect", checkpoint("st_names.safetensors"), "--stats");
    expect(stdout).toMatch(/^tab\\x09and\\x0anewline +fp32 +\[2\] +8 B +0 +0 +0 +12 +11.5$/m);
  });

  test.each([
    ["several-checkpoints", [fixtures]],
    ["not-found", [checkpoint("absent")]],
    ["usage", [vectors, "--head", "-1"]],
  ])("fails with %s", (code, args) => {
    expect(failureOf("inspect", ...args)).toBe(code);
  });
});

describe("check", () => {
  const weights = ["check", vectors, "--tensor", "input/weights"];

  test("ranks the default recipes, best first", () => {
    const { results } = JSON.parse(ulpscope(...weights, "--json").stdout);
    expect(results).toHaveLength(6);
    expect(results[0]).toMatchObject({ recipe: "cast:bfloat16", sqnrDb: "Infinity", underflow: 0 });
    const ratios: number[] = results.map(({ sqnrDb }: { sqnrDb: unknown }) => Number(sqnrDb));
    expect(ratios).toEqual(ratios.toSorted((a, b) => b - a));
  });

  test("says what it left out of a tensor with NaN", () => {
    const path = checkpoint("st_nonfinite.safetensors");
    const { status, stdout } = ulpscope("check", path, "--tensor", "nan_in_last_place");
    expect(status).toBe(0);
    expect(stdout).toMatch(/^cast:float16 +exact/m);
    expect(stdout).toMatch(/1 Inf and 1 NaN.*69,999 values.*reads back as NaN/s);
  });

  test("--dump writes the codes and scales", () => {
    const [recipe, dump] = ["rowwise:float8_e4m3fn", join(scratch(), "dump.safetensors")];
    expect(ulpscope(...weights, "--recipe", recipe, "--dump", dump).status).toBe(0);
    for (const part of ["codes", "scales"]) {
      const expected = tensorNamed(openFile(vectors), `${recipe}/weights/${part}`);
      expect(valuesOf(tensorNamed(openFile(dump), part))).toEqual(valuesOf(expected));
    }
  });

  test("--dump never overwrites its input", () => {
    const path = join(scratch(), "model.safetensors");
    copyFileSync(vectors, path);
    const args = ["--tensor=input/weights", "--recipe=cast:float16", "--dump", path];
    expect(failureOf("check", path, ...args)).toBe("usage");
    expect(readFileSync(path).equals(readFileSync(vectors))).toBe(true);
  });

  test.each([
    ["unknown-tensor", ["--tensor", "weights"]],
    ["unknown-recipe", ["--recipe", "rowwise:float16"]],
    ["usage", ["--dump", join(scratch(), "which-recipe")]],
    ["cannot-write", ["--recipe", "cast:float16", "--dump", join(scratch(), "absent", "dump")]],
  ])("fails with %s", (code, args) => {
    expect(failureOf(...weights, ...args)).toBe(code);
  });
});

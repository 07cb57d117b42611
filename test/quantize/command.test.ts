import { spawnSync } from "node:child_process";
import { copyFileSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { expect, test } from "vitest";
import { tensorNamed } from "../../src/checkpoint/checkpoint";
import { planSafetensors } from "../../src/checkpoint/safetensors-writer";
import { DTYPES } from "../../src/numeric/dtypes";
import { valuesOf } from "../numeric/tensors";
import { cli, fixtures, scratch } from "../paths";
import { openFile } from "./dumped";

const vectors = join(fixtures, "vectors", "quantizers.safetensors");
const weights = [vectors, "--tensor", "input/weights"];

const check = (...args: string[]) =>
  spawnSync(process.execPath, [cli, "check", ...args], { encoding: "utf8" });
const json = (...args: string[]) => JSON.parse(check(...args, "--json").stdout);

test("ranks the default recipes, best first", () => {
  const { results } = json(...weights);
  expect(results[0]).toMatchObject({ recipe: "cast:bfloat16", sqnrDb: "Infinity", underflow: 0 });
  const ratios: number[] = results.map(({ sqnrDb }: { sqnrDb: unknown }) => Number(sqnrDb));
  expect(ratios).toEqual(ratios.toSorted((a, b) => b - a));
});

test("says what it left out of a tensor with NaN", () => {
  const { stdout } = check(
    join(fixtures, "checkpoints", "st_nonfinite.safetensors"),
    "--tensor",
    "nan_in_last_place",
  );
  expect(stdout).toMatch(/1 Inf and 1 NaN.*69,999 values.*reads back as NaN/s);
});

test("--dump writes the codes and scales, and --explain the way to other hardware", () => {
  const [recipe, dump] = ["moe:float8_e4m3fn", join(scratch(), "dump.safetensors")];
  const { stdout } = check(
    ...weights,
    "--recipe",
    recipe,
    "--offsets=16,48,64",
    "--dump",
    dump,
    "--explain",
  );
  expect(stdout).toMatch(/On MI300.*Rewrite byte 0x80/s);
  for (const part of ["codes", "scales"]) {
    const expected = tensorNamed(openFile(vectors), `${recipe}/weights/${part}`);
    expect(valuesOf(tensorNamed(openFile(dump), part))).toEqual(valuesOf(expected));
  }
});

test("--dump never overwrites its input", () => {
  const path = join(scratch(), "model.safetensors");
  copyFileSync(vectors, path);
  expect(
    json(path, "--tensor=input/weights", "--recipe=cast:float16", "--dump", path).error.code,
  ).toBe("usage");
  expect(readFileSync(path).equals(readFileSync(vectors))).toBe(true);
});

test("without --tensor every matrix is checked, worst first", () => {
  const plain = Float32Array.from({ length: 256 }, (_, i) => Math.sin(i));
  const spiked = plain.map((value, i) => (i % 16 === 0 ? 2 ** 23 : value));
  const planned = ["a.weight", "b|c.weight"].map((name) => ({
    name,
    dtype: DTYPES.float32,
    shape: [16, 16],
  }));
  const path = join(scratch(), "model.safetensors");
  const data = [plain, spiked].map(({ buffer }) => Buffer.from(buffer));
  writeFileSync(path, Buffer.concat([planSafetensors(planned, {}).header, ...data]));

  const { layers, keep, configuration } = json(path);
  expect(layers).toMatchObject([
    { reason: expect.stringContaining("flushes") },
    { decision: "convert" },
  ]);
  expect(keep).toEqual(["b|c.weight"]);
  expect(configuration).toContain('ROWWISE = {\n    "a",\n}');
  expect(check(path, "--markdown").stdout).toContain("| b\\|c.weight | \\[16, 16\\] | keep |");
});

test.each([
  ["unknown-tensor", ["--tensor", "weights"]],
  ["unknown-recipe", ["--recipe", "rowwise:float16"]],
  ["recipe-does-not-fit", ["--recipe", "moe:float8_e4m3fn", "--offsets", "16,48"]],
  ["usage", ["--dump", join(scratch(), "which-recipe")]],
  ["cannot-write", ["--recipe", "cast:float16", "--dump", join(scratch(), "absent", "dump")]],
])("fails with %s", (code, args) => {
  expect(json(...weights, ...args).error.code).toBe(code);
});

test("--torchao 0.19 follows the MX scales that changed after 0.18", () => {
  // Blocks whose amax is an ulp above 448 * 2^10, Inf, and too small for any scale.
  const values = new Float32Array(96);
  [values[0], values[32], values[64]] = [448 * 2 ** 10 + 2 ** -5, Infinity, 2 ** -120];
  const [file, dump] = [join(scratch(), "blocks.safetensors"), join(scratch(), "dump.safetensors")];
  const { header } = planSafetensors([{ name: "w", dtype: DTYPES.float32, shape: [96] }], {});
  writeFileSync(file, Buffer.concat([header, Buffer.from(values.buffer)]));
  const dumped = (version: string) => {
    const recipe = "mx:float8_e4m3fn:rceil";
    check(file, "--tensor", "w", "--recipe", recipe, "--torchao", version, "--dump", dump);
    const read = (name: string) => [...valuesOf(tensorNamed(openFile(dump), name))];
    return { scales: read("scales"), smallest: read("codes")[64] };
  };
  expect(dumped("0.18")).toEqual({ scales: [137, 254, 0], smallest: 0 });
  expect(dumped("0.19")).toEqual({ scales: [138, 255, 0], smallest: 0x70 });
});

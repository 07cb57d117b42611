import { spawnSync } from "node:child_process";
import { readFileSync } from "node:fs";
import { join } from "node:path";
import { describe, expect, test } from "vitest";
import { cli, fixtures } from "../paths";

const checkpoint = (name: string) => join(fixtures, "checkpoints", name);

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
    ["usage", [checkpoint("st_nonfinite.safetensors"), "--head", "-1"]],
  ])("fails with %s", (code, args) => {
    expect(failureOf("inspect", ...args)).toBe(code);
  });
});

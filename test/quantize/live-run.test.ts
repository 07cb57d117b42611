// `ulpscope check RUN` on the float8 MoE example, with no editor.
import { execFile } from "node:child_process";
import { join } from "node:path";
import { expect, test } from "vitest";
import type { LayerRow } from "../../src/quantize/model/rows";
import { recorded, runTrainer } from "../debug/trainer";
import { cli, root, scratch } from "../paths";

test("a live run's layers are chosen for a budget, and a finished run is refused", async () => {
  const run = join(scratch(), "run");
  const check = (...flags: string[]) =>
    new Promise<string>((resolve) => {
      execFile(process.execPath, [cli, "check", run, ...flags], (_, out, err) =>
        resolve(out + err),
      );
    });
  const json = async (...flags: string[]) => JSON.parse(await check(...flags, "--json"));
  const script = join(root, "examples", "float8_moe", "train.py");
  const exit = runTrainer(["--dir", run, script, "--steps", "1000000"], undefined, {
    OMP_NUM_THREADS: "1",
  });
  const { start } = await recorded(run, ({ metrics }) => metrics.latestStep);

  const roomy = await json("--budget", "500%");
  expect(roomy.layers.map((it: LayerRow) => it.name).sort()).toEqual([
    "experts",
    "head",
    "router",
    "stem",
  ]);
  expect(roomy.keep).toContain("router");
  expect(roomy.effects.all.layers).toBe(4);
  expect(roomy.effects.chosen.layers).toBe(4 - roomy.keep.length);
  for (const { effect } of roomy.layers) expect(effect.gradientError).toBeGreaterThan(0.001);

  expect(await check("--budget", "0.01%")).toMatch(
    /keep 4 in high precision.*No layer goes to fp8 rowwise/,
  );
  const experts = await json("--layer", "experts", "--budget", "0.01%");
  expect(experts.advice.severity).toBe("error");
  expect(experts.advice.sentence).toMatch(
    /only this layer in fp8 MoE rowwise.*over the budget of 0.01%/,
  );
  expect((await json("--recipe", "nvfp4")).error.code).toBe("usage");

  process.kill(start?.pid as number, "SIGKILL");
  await exit;
  expect((await json()).error.code).toBe("not-training");
}, 300_000);

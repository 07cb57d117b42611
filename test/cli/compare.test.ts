// `ulpscope compare` on runs that really trained, and on the records of a release.
import { execFile, spawnSync } from "node:child_process";
import { mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { promisify } from "node:util";
import { beforeAll, expect, test } from "vitest";
import { readSide } from "../../src/node/run/sides";
import { compareRuns } from "../../src/run/compare/compare";
import { describeComparison } from "../../src/run/compare/describe";
import { comparedRuns } from "../../src/run/compare/page";
import { aroundRestart, type Side } from "../../src/run/compare/side";
import { cli, fixtures, root, scratch, venvPython } from "../paths";
import { generateRun } from "../run/generate.mjs";

const folder = scratch();
const released = (name: string) => join(fixtures, "released", "runs", `format-1-${name}`);

beforeAll(async () => {
  await promisify(execFile)(venvPython, [join(root, "test", "run", "twin_runs.py"), folder]);
}, 300_000);

const side = (name: string) =>
  readSide(name, name.includes(folder) || name.includes(fixtures) ? name : join(folder, name));

function described(a: Side, b: Side) {
  const { comparison } = compareRuns(a, b);
  const { headline, findings, caveats } = describeComparison(comparison);
  return { ...comparison, text: [headline, ...findings, ...caveats].join(" ") };
}

const compare = async (a: string, b: string) => described(await side(a), await side(b));

function command(...args: string[]) {
  const { stdout, status } = spawnSync(process.execPath, [cli, "compare", ...args], {
    cwd: folder,
  });
  return { status, text: stdout.toString() };
}

/** Copies a run's record, with each event changed or left out. */
function edited(
  from: string,
  to: string,
  edit: (event: Record<string, number | string>) => unknown,
) {
  const name = readdirSync(join(folder, from)).find((it) =>
    it.endsWith(".ulpscope.jsonl"),
  ) as string;
  const lines = readFileSync(join(folder, from, name), "utf8")
    .trimEnd()
    .split("\n");
  const events = lines.flatMap((line) => edit(JSON.parse(line)) || []);
  mkdirSync(join(folder, to));
  writeFileSync(join(folder, to, name), events.map((it) => `${JSON.stringify(it)}\n`).join(""));
  return to;
}

test("two equal runs are identical", () => {
  const { status, text } = command("base", "equal", "--json");
  expect(status).toBe(0);
  expect(JSON.parse(text)).toMatchObject({
    verdict: "identical",
    firstDifference: null,
    compared: { steps: 40 },
    differences: [],
    caveats: [],
  });
});

test("the chart says when a norm covers only the gradients that were clipped", async () => {
  const clipped = (to: string, more: object) =>
    edited("base", to, (it) =>
      it.type === "step" ? { ...it, unclippedGradNorm: 2, ...more } : it,
    );
  const whole = await side(clipped("all-clipped", {}));
  const part = await side(clipped("part-clipped", { leftOutGradNorm: 1 }));
  expect(comparedRuns(whole, whole).charts.at(-1)?.title).toBe("Gradient norm, unclipped");
  expect(comparedRuns(part, part).charts.at(-1)?.title).toBe("Gradient norm of the clipped part");
});

test("a norm's eps that changes at step 20 is placed there", () => {
  expect(JSON.parse(command("base", "eps", "--json").text)).toMatchObject({
    verdict: "diverged",
    firstDifference: { step: 20, module: "norm", lastAgreed: 19 },
  });
  expect(command("eps", "base").text).toMatch(
    /step 20, in norm.*eps of norm +0.01 +0.00001 +step 20/s,
  );
});

test("the layer is named only on evidence from that step", async () => {
  const bare = (name: string) => edited(name, `bare-${name}`, (it) => it.type !== "settings" && it);
  const audited = await compare(bare("base-profiled"), bare("eps-profiled"));
  expect(audited.firstDifference).toMatchObject({ step: 20, module: "norm" });
  expect(audited.firstLayer).toMatchObject({ step: 20, in: "output" });

  const unaudited = edited(
    "eps",
    "unaudited",
    (it) => it.type !== "settings" && !(it.type === "layers" && it.step === 20) && it,
  );
  const later = await compare("base", unaudited);
  expect(later.firstDifference).toMatchObject({ step: 20, module: undefined });
  expect(later.text).toMatch(
    /not known.*only a consequence.*--profile-at 20.*B has no library versions/,
  );
});

test("bf16 is within rounding of fp32, from the first layer to run", async () => {
  const found = await compare("base", "bf16");
  expect(found).toMatchObject({
    verdict: "within-rounding",
    firstDifference: { step: 0, module: "stem" },
  });
  expect(found.differences).toContainEqual(
    expect.objectContaining({ kind: "dtype", a: "fp32", b: "bf16" }),
  );
});

test("other data and another learning rate are not blamed on a layer", async () => {
  const data = await compare("base", "data");
  expect(data).toMatchObject({
    verdict: "diverged",
    firstDifference: { step: 0, module: undefined },
  });
  expect(data.text).toContain("look at the data");
  const rate = await compare("base", "lr");
  expect(rate).toMatchObject({
    verdict: "diverged",
    firstDifference: { step: 1, module: undefined },
  });
  expect(rate.differences).toMatchObject([{ a: "0.01", b: "0.02" }]);
  expect(rate.text).toContain("had a learning rate of 0.01 in A and 0.02 in B");
});

test("micro-batches are not taken for other data", async () => {
  const { verdict, text } = await compare("base", "accumulated");
  expect(verdict).toBe("within-rounding");
  expect(text).toContain("the shape [64, 8] in A and [16, 8] in B");
  expect(text).not.toContain("look at the data");
});

test("another beta is not blamed on the layer whose output first shows it", async () => {
  const found = await compare("base", "beta2");
  expect(found.firstDifference).toMatchObject({ step: 1, module: undefined });
  expect(found.differences).toMatchObject([{ name: "optimizer: betas" }]);
  expect(found.firstLayer?.in).toMatch(/weights|optimizer/);

  // An update may leave every weight's range as it was.
  const weightsUnseen = (name: string) =>
    edited(name, `unseen-${name}`, (event) => {
      const { layers = [] } = event as { layers?: { parameters?: object[] }[] };
      for (const it of layers.flatMap(({ parameters = [] }) => parameters)) {
        Object.assign(it, { min: -1, max: 1 });
      }
      return event;
    });
  const { firstLayer } = await compare(weightsUnseen("base"), weightsUnseen("beta2"));
  expect(firstLayer).toMatchObject({ step: 1, in: "optimizer" });
});

test.each([
  ["beta2", "optimizer"],
  ["lr", "weights"],
])(
  "another %s is not blamed on the one layer whose weights' range shows it",
  async (name, kind) => {
    const withRange = (run: string, max: number) =>
      edited(run, `one-range-${name}-${run}`, (event) => {
        const { layers = [] } = event as { layers?: { module: string; parameters?: object[] }[] };
        for (const { module, parameters = [] } of layers) {
          const range = { min: -1, max: module === "norm" && event.step !== 0 ? max : 1 };
          for (const it of parameters) Object.assign(it, range);
        }
        return event;
      });
    const { firstDifference, firstLayer } = await compare(withRange("base", 1), withRange(name, 2));
    expect(firstLayer).toMatchObject({ step: 1, in: kind });
    expect(firstDifference).toMatchObject({ step: 1, module: undefined });
  },
);

test("a clipping threshold is listed, from the step on which it changed", async () => {
  const name = "optimizer: gradient clipping";
  expect((await compare("base", "clipped")).differences).toMatchObject([
    { name, a: "none seen", b: "norm 0.3", step: undefined },
  ]);
  const { differences, firstDifference } = await compare("clipped", "tightened");
  expect(firstDifference).toMatchObject({ step: 20, figure: "gradNorm" });
  expect(differences).toMatchObject([{ name, a: "norm 0.3", b: "norm 0.05" }]);
  expect(differences[0]?.since).toBeLessThanOrEqual(20);
  expect(differences[0]?.step).toBeGreaterThanOrEqual(20);
});

test("two losses that differ are never shown as the same number", async () => {
  const withLoss = (loss: number) =>
    edited("base", `loss-${loss}`, (it) => (it.type === "step" ? { ...it, loss } : it));
  // They differ when rounded to four digits, and not when rounded to five.
  const { text } = await compare(withLoss(3.589499), withLoss(3.589501));
  expect(text).toContain("the loss is 3.589499 in A and 3.589501 in B");
});

test("another model and another length are said to be that", async () => {
  const wider = await compare("base", "wider");
  expect(wider.verdict).toBe("different-models");
  expect(wider.text).toContain("A has 244 parameters and B has 484");
  const short = await compare("base", "short");
  expect(short).toMatchObject({ verdict: "identical-where-compared", firstDifference: null });
  expect(short.text).toContain("Only steps 0 to 9 were compared");
});

test("a run that resumed from bare weights is lined up by its first step", async () => {
  const bare = edited("lr", "bare-weights", (it) => {
    if (it.type === "settings" && it.step === 0) {
      return { type: "restore", seq: it.seq, time: it.time, loadedAt: it.time, source: "file" };
    }
    const step = Number(it.step ?? Number.NaN) - 25;
    return Number.isNaN(step) ? it.type !== "end" && it : step >= 0 && { ...it, step };
  });
  const found = await compare("lr", bare);
  expect(found).toMatchObject({ firstDifference: null, compared: { first: 25, last: 39 } });
  expect(found.text).toContain("Its steps are counted from 25");
  expect((await compare("base", bare)).text).toMatch(/^[^.]*may not line up/);
});

test("a resumed run counts by the steps that led to its end", async () => {
  expect((await compare("base", "resumed")).verdict).toBe("identical");
  // Step 25 has the right weights, and its update has lost Adam's moments.
  const forgetful = await compare("base", "forgetful");
  expect(forgetful.divergence?.step).toBe(26);
  expect([25, 26]).toContain(forgetful.firstDifference?.step);

  const redone = described(...aroundRestart(await side("resumed")));
  expect(redone).toMatchObject({ firstDifference: null, compared: { first: 25, last: 32 } });
  expect(JSON.parse(command("forgetful", "--json").text).verdict).toBe("diverged");
});

test("steps that a record lacks are never called identical", async () => {
  const thin = (name: string) =>
    edited(name, `thin-${name}`, (it) => (it.type !== "step" || Number(it.step) % 8 === 0) && it);
  const equal = await compare("base", thin("equal"));
  expect(equal).toMatchObject({ verdict: "identical-where-compared", compared: { steps: 5 } });
  const eps = await compare("base", thin("eps"));
  expect(eps.firstDifference).toMatchObject({ step: 24, lastAgreed: 16 });
  expect(eps.text).toContain("may have parted from step 17 on");

  const late = edited("base", "late", (it) => (it.type !== "step" || Number(it.step) >= 30) && it);
  const { status, text } = command("short", late, "--json");
  expect([status, JSON.parse(text).error.code]).toEqual([2, "no-common-steps"]);
});

test("versions and source files that differ are listed", async () => {
  const other = edited("equal", "elsewhere", (it) => {
    const moved = JSON.stringify(it).replaceAll(JSON.stringify(root).slice(1, -1), "/elsewhere");
    return JSON.parse(
      moved
        .replace(/"torch":"[^"]*"/, '"torch":"2.6.0"')
        .replace(/(twin_runs.py","sha256":")./, "$1x"),
    );
  });
  const { differences } = await compare("base", other);
  expect(differences).toMatchObject([
    { kind: "version", name: "torch", b: "2.6.0" },
    { kind: "source", name: "twin_runs.py" },
  ]);
});

test("a long record gives the same figures by the short cut as by JSON.parse", async () => {
  generateRun(join(folder, "long"), { ranks: 1, steps: 30_000 });
  mkdirSync(join(folder, "spaced"));
  for (const name of readdirSync(join(folder, "long"))) {
    const text = readFileSync(join(folder, "long", name), "utf8");
    writeFileSync(
      join(folder, "spaced", name),
      text.replaceAll('"type":"step",', '"type":"step", '),
    );
  }
  const [quick, plain] = [await side("long"), await side("spaced")].map(
    ({ lanes }) => [...lanes.values()][0],
  );
  expect(quick?.latest.revision).toBeLessThan(plain?.latest.revision ?? 0);
  expect(quick?.record.length).toBe(30_000);
  expect(JSON.stringify(quick?.record.optimizers.get(0))).toBe(
    JSON.stringify(plain?.record.optimizers.get(0)),
  );
});

test.each([
  ["overflow", "identical"],
  ["restart", "identical"],
  ["thinned", "identical-where-compared"],
])("the released record %s against itself is %s", async (name, verdict) => {
  const found = await compare(released(name), released(name));
  expect(found).toMatchObject({ verdict, firstDifference: null, differences: [] });
  expect(found.text).toContain("so those were not compared");
});

import { expect, test } from "vitest";
import { describeRanks } from "../../src/run/causes";
import { chartsOf } from "../../src/run/dashboard";
import { LayerTree } from "../../src/run/layers";
import { currentRanks, findingsOf, isLauncher, leadingRank } from "../../src/run/run";
import { wholeGradNorm } from "../../src/run/shards";
import { recoveryVerdict } from "../../src/run/verification";
import { processOf } from "./sample";

function rank(number: number, events: object[] = [], start: object = {}) {
  const facts = {
    format: 1,
    worldSize: 4,
    host: "h",
    pid: 1,
    script: "t.py",
    cwd: ".",
    versions: {},
  };
  const process = `rank${number}-${JSON.stringify(start)}`;
  return processOf(
    [{ type: "start", ...facts, process, rank: number, ...start }, ...events],
    process,
  );
}

function found(fields: object = {}) {
  const finding = {
    id: 0,
    kind: "overflow",
    severity: "error",
    message: "It overflowed.",
    fix: "",
  };
  const place = { step: 5, phase: "forward", module: "a", file: "t.py", line: 3 };
  return { type: "finding", finding: { ...finding, ...place, ...fields } };
}

const received = { phase: "backward", module: undefined, line: 9 };
const echo = found({ ...received, kind: "from-another-rank", fromRank: 2, message: "It began." });
const vague = found({ ...received, kind: "non-finite" });
const told = (processes: ReturnType<typeof rank>[]) =>
  findingsOf(processes).map(({ finding, process }) => [process.rank, ...finding.consequences]);

test.each([echo, vague])("ranks that only received a NaN are a consequence of it", (victim) => {
  const processes = [rank(0, [victim]), rank(1, [victim]), rank(2, [found()]), rank(3, [victim])];
  expect(told(processes)).toEqual([[2, "From there it spread to ranks 0, 1 and 3."]]);
  expect(leadingRank(processes)?.rank).toBe(2);
});

test("without the record of its origin, an echo is shown once", () => {
  expect(told([rank(0, [echo]), rank(1, [echo])])).toEqual([[0, "The same happens on rank 1."]]);
});

test("what a rank found where it may have received the NaN is told once", () => {
  const unsure = found({ ...echo.finding, ownMessage: "A kernel wrote NaN." });
  const processes = [rank(0, [unsure]), rank(1, [echo]), rank(2, [found()]), rank(3, [unsure])];
  expect(told(processes)).toEqual([
    [2, "From there it spread to ranks 0, 1 and 3.", "On ranks 0 and 3: A kernel wrote NaN."],
  ]);
});

const SPREAD = "From there it spread to rank 0.";
const second = (fields: object) => found({ id: 1, line: 4, ...fields });
const echoOf = (fields: object) => found({ ...echo.finding, ...fields });

test.each([
  ["that began on its step", [found({ step: 2, lastStep: 9 }), second({})], [[2], [2, SPREAD]]],
  ["that went on", [found({ step: 2, lastStep: 9 }), second({ step: 3 })], [[2, SPREAD], [2]]],
  ["that was last before it", [found({ step: 2 }), second({ step: 6 })], [[2, SPREAD], [2]]],
])("an echo belongs to its rank's fault %s, whatever it says", (_which, faults, expected) => {
  const misleading = echoOf({ message: "It began. It overflowed." });
  expect(told([rank(0, [misleading]), rank(2, faults)])).toEqual(expected);
});

test("between replicas that failed on one step, only an id places an echo", () => {
  const replica = (name: string, event: object) =>
    rank(0, [{ type: "placement", replica: name }, event], { host: name });
  const [a, b] = [replica("a", found()), replica("b", found({ line: 4 }))];
  const withEcho = (fields: object) =>
    told([a, b, replica("c", echoOf({ fromRank: 0, ...fields }))]);
  expect(withEcho({})).toEqual([[0], [0], [0]]);
  expect(withEcho({ fromFinding: { process: a.id, id: 0 } })).toEqual([
    [0, "From there it spread to replica c."],
    [0],
  ]);
});

test("after a restart, each attempt's echo goes to that attempt's fault", () => {
  const attempt = (time: number, line: number) => [
    rank(0, [echo], { time }),
    rank(2, [found({ line })], { time }),
  ];
  expect(told([...attempt(0, 3), ...attempt(50, 4)])).toEqual([
    [2, SPREAD],
    [2, SPREAD],
  ]);
});

test("one cause on many ranks belongs to the earliest step, whatever the clocks say", () => {
  const late = rank(3, [{ ...found({ step: 4 }), time: 9999 }]);
  const [only, ...rest] = findingsOf([rank(0, [found()]), rank(1, [found()]), late]);
  expect([only?.process.rank, only?.ranks, rest]).toEqual([3, [0, 1, 3], []]);
});

test("other lines, other steps' bad gradients and restarts stay findings of their own", () => {
  const later = found({ ...received, kind: "non-finite", step: 8 });
  const restarted = rank(0, [found()], { time: 50 });
  const processes = [
    rank(0, [found()]),
    rank(1, [found({ line: 4 })]),
    rank(2, [later]),
    restarted,
  ];
  expect(findingsOf(processes)).toHaveLength(4);
});

test("many ranks are named in spans", () => {
  const ranks = (numbers: number[]) => describeRanks(numbers.map((number) => rank(number)));
  expect(ranks([0, 2, 3, 4, 5, 9])).toBe("ranks 0, 2 to 5 and 9");
  expect(ranks([0, 2, 4, 6, 8, 10, 12])).toBe("ranks 0, 2, 4, 6, 8, 10 and others");
});

test("a parent that only starts workers is no rank, and one that trains is", () => {
  const [launcher, trainer] = [rank(0), rank(0, [{ type: "step", step: 0 }])];
  const worker = rank(1, [], { parent: launcher.id });
  expect(isLauncher(launcher, [launcher, worker])).toBe(true);
  expect(currentRanks([launcher, worker])).toEqual([worker]);
  expect(currentRanks([trainer, worker])).toEqual([trainer, worker]);
});

test("with no finding, the worst rank is the one nearest to overflow, if any is near", () => {
  const peaking = (number: number, max: number) => {
    const output = { name: "output", dtype: "float16", shape: [1], min: 0, max, nan: 0, inf: 0 };
    const layers = [{ module: "a", outputs: [output] }];
    return rank(number, [{ type: "layers", step: 0, model: "M", layers }]);
  };
  expect(leadingRank([peaking(0, 1), peaking(1, 100)])?.rank).toBe(0);
  expect(leadingRank([peaking(0, 9000), peaking(1, 40_000), peaking(2, 1)])?.rank).toBe(1);
});

test("every layer that a finding concerns shows it", () => {
  const layers = ["", "a", "b", "c"].map((module) => ({ module, class: "L", parameterCount: 1 }));
  const events = [{ type: "model", model: "M", layers }, found({ otherModules: ["c.weight"] })];
  const health = new LayerTree(rank(0, events)).all().map((layer) => layer.health.kind);
  expect(health).toEqual(["contains", "faulty", "unmeasured", "faulty"]);
});

test("shards' norms add up on the steps that all have, and not without all of them", () => {
  const shard = (number: number, norms: number[]) =>
    rank(number, [
      { type: "layout", rank: number, sharded: true, shards: { first: 0, count: 2 } },
      ...norms.map((gradNorm, step) => ({ type: "step", step, gradNorm })),
    ]);
  const [first, second] = [shard(0, [3, 5, 1, 1]), shard(1, [4, 12, 1])];
  const whole = wholeGradNorm(first, [first, second], 0)?.thinned(10).values;
  expect(whole).toEqual([5, 13, Math.SQRT2]);
  expect(wholeGradNorm(first, [first], 0)).toBeUndefined();
});

test("the norm that shards were clipped by is charted as it is, even without all ranks", () => {
  const shard = (number: number, gradNorm: number) =>
    rank(number, [
      { type: "layout", rank: number, sharded: true, shards: { first: 0, count: 2 } },
      { type: "step", step: 0, gradNorm },
      { type: "step", step: 1, gradNorm: gradNorm / 5, unclippedGradNorm: 11 },
      { type: "step", step: 2, unclippedGradNorm: 15 },
    ]);
  const [first, second] = [shard(0, 3), shard(1, 4)];
  expect(wholeGradNorm(first, [first, second], 0)?.thinned(10).values).toEqual([5, 11, 15]);
  const [chart] = chartsOf(first, [first]);
  expect([chart?.title, chart?.lines[0]?.latest]).toEqual(["Gradient norm, unclipped", 15]);
});

test("where only a part is clipped, its norm counts once and each shard of the rest too", () => {
  const shard = (number: number, rest: number[]) =>
    rank(number, [
      { type: "layout", rank: number, sharded: true, shards: { first: 0, count: 2 } },
      ...rest.map((leftOutGradNorm, step) => {
        return { type: "step", step, unclippedGradNorm: 12, leftOutGradNorm };
      }),
    ]);
  const [first, second] = [shard(0, [3, 0]), shard(1, [4, 0])];
  expect(wholeGradNorm(first, [first, second], 0)?.thinned(10).values).toEqual([13, 12]);
  expect(chartsOf(first, [first, second])[0]?.title).toBe("Gradient norm, unclipped");
  const [chart] = chartsOf(first, [first]);
  expect(chart?.title).toBe("Gradient norm of the clipped part");
  expect(chart?.lines[0]?.latest).toBe(12);
});

test.each([
  [4, "Gradient norm of this rank's shard"],
  [3, "Gradient norm, unclipped"],
])("shards that clip by 3 and by %d are charted as %s", (other, title) => {
  const shard = (number: number, unclippedGradNorm: number) =>
    rank(number, [
      { type: "layout", rank: number, sharded: true },
      { type: "step", step: 0, gradNorm: 1, unclippedGradNorm },
    ]);
  const first = shard(0, 3);
  expect(chartsOf(first, [first, shard(1, other)])[0]?.title).toBe(title);
});

test("a recovery is sound only if nothing that it was compared with differs", () => {
  const checked = (step: number, after: string, against: string, outcome: string) => {
    return { type: "verification", step, after, against, outcome, message: `${against}.` };
  };
  const { verifications } = rank(0, [
    checked(0, "routine", "replicas", "same"),
    checked(4, "resume", "saved", "same"),
    checked(4, "resume", "replicas", "differs"),
    checked(9, "resume", "saved", "unverified"),
    checked(9, "resume", "replicas", "same"),
  ]);
  expect(recoveryVerdict(verifications)).toMatchObject({
    outcome: "differs",
    message: "replicas.",
  });
  expect(recoveryVerdict(verifications, 5)?.outcome).toBe("same");
  expect(recoveryVerdict(verifications, 10)).toBeUndefined();
});

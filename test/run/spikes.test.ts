import { expect, test } from "vitest";
import { dashboardOf } from "../../src/run/dashboard";
import { findingsOf } from "../../src/run/run";
import { processOf, SAMPLE_LINES } from "./sample";

const spike = (id: number, step: number, cause: string, more = {}) => ({
  type: "finding",
  finding: {
    id,
    kind: "loss-spike",
    severity: "info",
    step,
    cause,
    spikes: [step],
    message: "",
    fix: "",
    ...more,
  },
});
const rankWith = (rank: number, ...events: object[]) =>
  processOf([{ ...JSON.parse(SAMPLE_LINES[0] ?? ""), rank, worldSize: 3 }, ...events], `p${rank}`);

test("the ranks' sightings of a spike are one finding, from the rank that explains it", () => {
  const ranks = [
    rankWith(0, spike(0, 41, "weights", { severity: "warning", checkpoint: "/saves/30.pt" })),
    rankWith(1, spike(0, 40, "unknown"), spike(1, 300, "unknown")),
    rankWith(2, spike(0, 40, "batch", { samples: [5] })),
  ];
  const [first, second, ...rest] = findingsOf(ranks);
  expect(first).toMatchObject({
    ranks: [2],
    finding: { step: 40, cause: "batch", severity: "warning", checkpoint: "/saves/30.pt" },
  });
  expect(first?.finding.consequences.join(" ")).toMatch(/30\.pt.*spread to ranks 0 and 1/);
  expect([second?.finding.step, rest]).toEqual([300, []]);
  expect(dashboardOf(ranks[0] as (typeof ranks)[0], ranks).spikes).toEqual([
    { step: 40, finding: { process: "p2", id: 0 } },
    { step: 300, finding: { process: "p1", id: 1 } },
  ]);
});

test("two spikes of one rank stay apart, and those that are only counted have marks too", () => {
  const process = rankWith(0, spike(0, 40, "batch"), spike(1, 48, "batch", { spikes: [48, 90] }));
  expect(dashboardOf(process).marks.map(({ kind, first }) => [kind, first])).toEqual([
    ["spike", 40],
    ["spike", 48],
    ["spike", 90],
  ]);
});

test("a long run's gradient shares fit 64 columns, in the model's order", () => {
  const steps = Array.from({ length: 1000 }, (_, step) => ({
    type: "step",
    step,
    learningRate: 0.1,
    gradientShares: Object.entries(
      step < 512 ? { stem: 0.25, head: 0.75 } : { stem: 0.25, middle: 0.5, head: 0.25 },
    ).map(([layer, share]) => ({ layer, share })),
  }));
  const { shares, charts } = dashboardOf(processOf(steps));
  expect(shares[0]?.map.columns).toHaveLength(63);
  expect(shares[0]?.map.rows.map(({ layer, cells }) => [layer, cells[0], cells.at(-1)])).toEqual([
    ["stem", 0.25, 0.25],
    ["middle", 0, 0.5],
    ["head", 0.75, 0.25],
  ]);
  expect(charts.map(({ metric }) => metric)).toEqual(["learningRate"]);
});

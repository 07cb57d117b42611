import { expect, test } from "vitest";
import type { AuditFinding } from "../../src/checkpoint/audit/finding";
import { lastCheckpoint } from "../../src/extension/pages/last-checkpoint";
import type { Condition } from "../../src/node/checkpoints/tracker";
import { nextSteps, troublesOf } from "../../src/run/overview";
import type { ProcessState } from "../../src/run/process";
import type { Status } from "../../src/run/run";
import { timelineOf } from "../../src/run/timeline/timeline";
import { failed, finished, rankOf, resumed, tell } from "./job";

const found = (id: number, severity: string, after: number, step = 5) => ({
  type: "finding",
  after,
  finding: { id, kind: "overflow", severity, message: `finding ${id}`, fix: "", step, line: id },
});
const alone = (...later: object[]) => [rankOf({ rank: 0, ranks: 1, later })];

/** The cause's sentence, and then each other line. */
function told(processes: ProcessState[], otherwise: Status = "killed") {
  const statusOf = ({ end }: ProcessState) => (end ? "finished" : otherwise);
  const { cause, others } = troublesOf(processes, tell(processes, otherwise), statusOf);
  const sentence = cause && ("stages" in cause ? cause.cause : cause.finding.message);
  return [sentence, ...others.map(({ text }) => text)];
}

test("a healthy run has no cause, and a note is none", () => {
  expect(told(alone(finished(10)))).toEqual([undefined]);
  expect(told(alone(found(0, "info", -5), finished(10)))).toEqual([
    undefined,
    "Overflow at step 5",
  ]);
});

test("the first error is the cause, before an earlier warning", () => {
  const events = [found(0, "warning", -6), found(1, "error", -5), found(2, "error", -4)];
  expect(told(alone(...events, finished(10)))).toEqual(["finding 1", "Also 1 error · 1 warning"]);
});

test("a failure comes before a warning, and is still told after an error", () => {
  const raised = failed("exception", 10);
  expect(told(alone(found(0, "warning", -5), raised))).toEqual([
    expect.stringContaining("raised RuntimeError"),
    "Also overflow at step 5",
  ]);
  expect(told(alone(found(0, "error", -5), raised))).toEqual([
    "finding 0",
    expect.stringMatching(/^The job failed: .*raised RuntimeError/),
  ]);
});

test("a lost rank is a cause, and one that was restarted is not", () => {
  const first = [
    rankOf({ rank: 0, later: [failed("peer", 10, { after: 2 })] }),
    rankOf({ rank: 1 }),
  ];
  expect(told(first)).toEqual(["rank 1 was killed without warning"]);
  const again = [0, 1].map((rank) =>
    rankOf({ rank, at: 20, steps: [8, 20], before: [resumed(8)], later: [finished(20)] }),
  );
  expect(told([...first, ...again])).toEqual([undefined, "1 job failure, and training went on"]);
});

test("while a run is paused, the cause is what it is paused for", () => {
  const stop = { type: "stopped", reason: "fault", step: 9, finding: 1, frames: [] };
  const processes = alone(found(0, "error", -5), found(1, "error", 0, 9), stop);
  expect(told(processes, "stopped")).toEqual(["finding 1", "Also overflow at step 5"]);
  expect(told(processes, "killed")[0]).toBe("finding 0");
});

test("a promotion is told beside the fault, until it is undone", () => {
  const action = (name: string) => ({ type: "action", action: name, step: 5, message: "Kept." });
  const cured = [found(0, "error", -5), action("promote"), action("skip")];
  expect(told(alone(...cured), "live")).toEqual(["finding 0", "Step 5: Kept."]);
  expect(told(alone(...cured, action("demote")), "live")).toEqual(["finding 0"]);
});

test.each([
  ["stopped", true, true, ["whatIf", "continue"]],
  ["stopped", true, false, ["continue", "nextStep"]],
  ["stopped", false, true, ["attach"]],
  ["live", false, false, ["attach"]],
  ["live", true, false, ["pause", "detach"]],
  ["killed", false, false, ["debugRecord"]],
] as const)("%s, attached %s, at a fault %s: %j", (status, isAttached, isAtFault, commands) => {
  const { actions } = nextSteps({ status, isAttached, isAtFault, cause: "finding" });
  expect(actions.map(({ command }) => command)).toEqual(commands);
});

test("a job that crashed leads to its timeline, since its record holds no values for that", () => {
  const over = { status: "killed", isAttached: false, isAtFault: false } as const;
  expect(nextSteps({ ...over, cause: "failure" }).actions).toMatchObject([
    { command: "openTimeline" },
  ]);
  expect(nextSteps(over).actions).toEqual([]);
});

const audited = (...kinds: [kind: string, severity: string][]): Condition => ({
  state: "audited",
  findings: kinds.map(([kind, severity]) => ({ kind, severity }) as AuditFinding),
});
const [clean, spoiled] = [audited(), audited(["non-finite", "error"])];
const unread: Condition = { state: "listed" };

test.each([
  [[], undefined, false, "No save was seen."],
  [[clean, spoiled, spoiled], "0.pt", true, "2 newer saves cannot be trusted."],
  [[clean, unread], "0.pt", true, "1 newer save not audited."],
  [[unread, spoiled], undefined, false, "1 save cannot be trusted. 1 save not audited."],
  [
    [clean, clean, clean],
    "20.pt",
    true,
    "It was saved after the error on step 15. The last before that is 10.pt.",
  ],
  [[audited(["weights-only", "info"])], "0.pt", false, expect.stringContaining("only weights")],
])("the last clean checkpoint, case %#", (conditions, label, isClean, note) => {
  const saves = conditions.map((condition, at) => ({
    condition,
    step: 10 * at,
    path: `/saves/${10 * at}.pt`,
  }));
  const line = lastCheckpoint(saves, 0, 15);
  expect([line.link?.label, line.isClean, line.note]).toEqual([label, isClean, note]);
});

test("steps on NaN weights are not drawn as training", () => {
  const nan = [10, 11, 12].map((step) => ({ type: "step", after: step - 9, step, loss: "NaN" }));
  const processes = alone(...nan, { ...finished(13), after: 3 });
  const [lane] = timelineOf(tell(processes), processes).lanes;
  expect(lane?.spans.at(-1)).toMatchObject({ kind: "nonFinite", from: 10, to: 13 });
});

test("skipped steps with a NaN loss are drawn too, in a bounded number of spans", () => {
  const steps = Array.from({ length: 20_000 }, (_, at) => ({
    type: "step",
    after: 1 + at,
    step: 10 + at,
    ...(at % 2 === 0 ? { loss: "NaN", skipped: true } : { loss: 1 }),
  }));
  const processes = [rankOf({ rank: 0, ranks: 1, later: steps })];
  const drawn = (window?: [number, number]) =>
    timelineOf(tell(processes, "live"), processes, { window }).lanes[0]?.spans.filter(
      ({ kind }) => kind === "nonFinite",
    );
  expect(drawn()).toMatchObject([{ from: 10, to: 20_009 }]);
  expect(drawn([10, 20])).toHaveLength(5);
});

// What the dashboard page draws. Its size does not grow with the length of the run.
import { checkpointsAmong } from "../checkpoint/saves";
import type { EventOf } from "../protocol/events";
import { counted } from "../protocol/format";
import { checkpointName, describeFinding } from "./describe";
import type { ShareMap } from "./gradient-shares";
import type { HeadroomMap } from "./headroom-history";
import { groupBy } from "./incidents/attempts";
import type { FindingRef } from "./pages";
import type { ProcessState } from "./process";
import { attemptsUpTo, joinAttempts } from "./restarts";
import { findingsOf } from "./run";
import { joinRanges, type Line, type StepRange } from "./series";
import { clipsAlone, wholeGradNorm } from "./shards";
import { isSpike } from "./spikes";

/** About one for every two pixels of a full-size chart. */
const BUCKETS = 600;
const LISTED_PER_KIND = 50;
const SKIPS_LISTED = 10;

export type Metric = "loss" | "gradNorm" | "lossScale" | "learningRate" | "attentionLogit";
export type MarkKind = "skipped" | "nonFinite" | "finding" | "spike" | "checkpoint" | "restart";

export interface Chart {
  metric: Metric;
  title: string;
  lines: OptimizerLine[];
}

export interface OptimizerLine extends Line {
  optimizer: number;
  /** What to call it, if it is not an optimizer's. */
  label?: string;
  /** Absent for an optimizer that has yet to take the step that is held. */
  latest?: number;
  /** The steps of earlier attempts that were made again after a restart. */
  undone: Line[];
}

export interface Mark extends StepRange {
  kind: MarkKind;
}

export interface ListedEvent extends Mark {
  text: string;
  /** A checkpoint's file. */
  path?: string;
  finding?: FindingRef;
}

export interface Dashboard {
  charts: Chart[];
  marks: Mark[];
  /** A click on one of these steps opens its finding. */
  spikes: { step: number; finding: FindingRef }[];
  shares: { title: string; map: ShareMap }[];
  headroom?: HeadroomMap;
  /** Latest first. */
  events: ListedEvent[];
  /** How many earlier events the list leaves out. */
  unlisted: number;
}

/** `process` comes with the earlier attempts of its rank, in all but the heat maps. */
export function dashboardOf(
  process: ProcessState,
  processes: readonly ProcessState[] = [process],
): Dashboard {
  const attempts = attemptsUpTo(process, processes);
  const spikes = spikeEvents(processes);
  const all = [...restartEvents(attempts), ...attempts.flatMap(eventsOf), ...spikes];
  const kinds = groupBy(all, ({ kind }) => kind);
  const lastStep = attempts.reduce((last, it) => Math.max(last, it.metrics.latestStep ?? 0), 0);
  const listable = kinds.map((ofKind) => withSkipsSummed(ofKind, attempts));
  const events = listable.flatMap((ofKind) => ofKind.slice(-LISTED_PER_KIND));
  return {
    charts: chartsOf(process, processes, attempts),
    spikes: spikes.map(({ first, finding }) => ({ step: first, finding })),
    shares: sharesOf(process),
    headroom: process.headroom.map(),
    marks: kinds.flatMap((ofKind) => {
      const { kind } = ofKind[0] as ListedEvent;
      const ranges = joinRanges(ofKind, Math.floor(lastStep / BUCKETS));
      return ranges.map(({ first, last }) => ({ kind, first, last }));
    }),
    events: events.sort((a, b) => b.first - a.first),
    unlisted: listable.reduce((sum, ofKind) => sum + ofKind.length, 0) - events.length,
  };
}

export function chartsOf(
  process: ProcessState,
  processes: readonly ProcessState[],
  attempts = attemptsUpTo(process, processes),
): Chart[] {
  const optimizers = new Map(attempts.flatMap(({ metrics }) => [...metrics.optimizers]));
  const sharesScale = attempts.every(({ metrics }) => metrics.sharesScale);
  const heldAt = process.stop?.step;
  const wholeNorms = [...optimizers.keys()].map((it) => wholeGradNorm(process, processes, it));
  const clips = [...optimizers.values()].some(({ firstClipped }) => firstClipped);
  // The norm that a script clips by is usually that of all shards.
  const isOfShard =
    process.layout?.sharded &&
    wholeNorms.includes(undefined) &&
    (!clips || clipsAlone(process, processes));
  const isOfPart = [...optimizers.values()].some(
    ({ leftOutGradNorm }, index) => leftOutGradNorm.latest !== undefined && !wholeNorms[index],
  );
  const unclipped = isOfPart ? "Gradient norm of the clipped part" : "Gradient norm, unclipped";
  const norm = clips ? unclipped : "Gradient norm";
  const titles: [Metric, string][] = [
    ["loss", "Loss"],
    ["gradNorm", isOfShard ? "Gradient norm of this rank's shard" : norm],
    ["learningRate", "Learning rate"],
    ["attentionLogit", "Largest attention logit"],
    ["lossScale", "Loss scale"],
  ];
  return titles.flatMap(([metric, title]) => {
    const lines = [...optimizers].flatMap(([optimizer, own], index) => {
      if (metric === "lossScale" && sharesScale && optimizer > 0) return [];
      const whole = metric === "gradNorm" && !isOfShard && wholeNorms[index];
      // Only the ranks of the latest attempt are added up, and a shard's norm is another quantity.
      const parts = whole
        ? [{ series: whole }]
        : attempts.flatMap(({ metrics }) => {
            const series = metrics.optimizers.get(optimizer)?.[metric];
            return series ? { series, firstStep: metrics.table.steps[0] } : [];
          });
      const last = parts.findLast(({ series }) => series.latest !== undefined)?.series.latest;
      if (last === undefined) return [];
      const latest = heldAt === undefined || own.latest.step === heldAt ? last : undefined;
      const { kept, undone } = joinAttempts(parts, BUCKETS);
      return { optimizer, latest, ...kept, undone };
    });
    return lines.length > 0 ? { metric, title, lines } : [];
  });
}

function sharesOf({ metrics, layout }: ProcessState): Dashboard["shares"] {
  return [...metrics.optimizers].flatMap(([optimizer, { shares }]) => {
    const map = shares.map();
    const whose = metrics.optimizers.size > 1 ? `, optimizer ${optimizer + 1}` : "";
    const shard = layout?.sharded ? " of this rank's shard" : "";
    return map ? { title: `Share of the gradient norm${shard}${whose}`, map } : [];
  });
}

/** Of the whole run, since another rank may be the one that explains a spike. */
function spikeEvents(processes: readonly ProcessState[]) {
  return findingsOf(processes).flatMap(({ finding, process }) =>
    (isSpike(finding) ? (finding.spikes ?? []) : []).map((step) => {
      const isLasting = finding.severity !== "info" && step === finding.step;
      const text = describeFinding(step === finding.step ? finding : { ...finding, module: "" });
      return {
        kind: isLasting ? ("finding" as const) : ("spike" as const),
        ...at(step),
        text: isLasting ? `${text}, not recovered` : text,
        finding: { process: process.id, id: finding.id },
      };
    }),
  );
}

const at = (step: number) => ({ first: step, last: step });
const lengthOf = ({ first, last }: StepRange) => last - first + 1;

/** A thinned record may lack most steps of an old stretch. */
function countSteps(count: number, processes: ProcessState[]): string {
  const isThinned = processes.some(({ start }) => start?.thinned);
  return `${isThinned ? "at least " : ""}${counted(count, "step")}`;
}

const describeSkips = (count: number, processes: ProcessState[]) =>
  `the scaler skipped ${countSteps(count, processes)}`;

function eventsOf(process: ProcessState): ListedEvent[] {
  const { metrics, findings } = process;
  return [
    ...[...findings.values()].flatMap(({ finding }): ListedEvent[] => {
      if (finding.step === undefined || finding.severity === "info" || isSpike(finding)) return [];
      const ref = { process: process.id, id: finding.id };
      return [
        { kind: "finding", ...at(finding.step), text: describeFinding(finding), finding: ref },
      ];
    }),
    ...metrics.nonFinite.map(
      (range): ListedEvent => ({
        kind: "nonFinite",
        ...range,
        text: `NaN or Inf on ${countSteps(lengthOf(range), [process])}`,
      }),
    ),
    ...metrics.skipped.map(
      (range): ListedEvent => ({
        kind: "skipped",
        ...range,
        text: describeSkips(lengthOf(range), [process]),
      }),
    ),
    ...checkpointEvents(process),
  ];
}

function restartEvents(attempts: ProcessState[]): ListedEvent[] {
  return attempts.slice(1).flatMap(({ metrics }, index) => {
    const [step] = metrics.table.steps;
    return step === undefined ? [] : { kind: "restart", ...at(step), text: `restart ${index + 1}` };
  });
}

/** A scaler skips now and then for as long as it runs, which would bury the other events. */
function withSkipsSummed(ofKind: ListedEvent[], attempts: ProcessState[]): ListedEvent[] {
  if (ofKind[0]?.kind !== "skipped" || ofKind.length <= SKIPS_LISTED) return ofKind;
  const count = ofKind.reduce((sum, range) => sum + lengthOf(range), 0);
  const text = describeSkips(count, attempts);
  return joinRanges(ofKind, Infinity).map((range) => ({ ...range, kind: "skipped", text }));
}

/** One for each checkpoint, however many files it has. */
function checkpointEvents({ checkpoints, restores }: ProcessState): ListedEvent[] {
  // The probe counts from 0 until it knows that a load was a resume.
  const resumedAt = restores.find(({ from }) => from === undefined)?.step ?? 0;
  return groupBy(checkpoints, ({ action, step }) => `${action} ${step}`).flatMap((files) => {
    const [{ action, step }] = files as [EventOf<"checkpoint">];
    const when = at(step || resumedAt);
    return checkpointsAmong(files.map(({ path }) => path)).map((path) => ({
      kind: "checkpoint",
      ...when,
      text: `${action === "save" ? "saved" : "loaded"} ${checkpointName(path)}`,
      path,
    }));
  });
}

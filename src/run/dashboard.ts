// What the dashboard page draws. Its size does not grow with the length of the run.
import { checkpointsAmong } from "../checkpoint/saves";
import type { EventOf } from "../protocol/events";
import { counted } from "../protocol/format";
import { checkpointName, describeFinding } from "./describe";
import type { HeadroomMap } from "./headroom-history";
import { groupBy } from "./incidents/attempts";
import type { ProcessState } from "./process";
import { joinRanges, type Line, type StepRange } from "./series";
import { wholeGradNorm } from "./shards";

/** About one for every two pixels of a full-size chart. */
const BUCKETS = 600;
const LISTED_PER_KIND = 50;

export type Metric = "loss" | "gradNorm" | "lossScale";
export type MarkKind = "skipped" | "nonFinite" | "finding" | "checkpoint";

export interface Chart {
  metric: Metric;
  title: string;
  /** `latest` is absent for an optimizer that has yet to take the step that is held. */
  lines: (Line & { optimizer: number; latest?: number })[];
}

export interface Mark extends StepRange {
  kind: MarkKind;
}

export interface ListedEvent extends Mark {
  text: string;
  /** A checkpoint's file. */
  path?: string;
}

export interface Dashboard {
  charts: Chart[];
  marks: Mark[];
  headroom?: HeadroomMap;
  /** Latest first. */
  events: ListedEvent[];
  /** How many earlier events the list leaves out. */
  unlisted: number;
}

export function dashboardOf(
  process: ProcessState,
  processes: readonly ProcessState[] = [process],
): Dashboard {
  const { metrics } = process;
  const kinds = eventsByKind(process);
  const gap = Math.floor((metrics.latestStep ?? 0) / BUCKETS);
  const events = kinds.flatMap((ofKind) => ofKind.slice(-LISTED_PER_KIND));
  return {
    charts: chartsOf(process, processes),
    headroom: process.headroom.map(),
    marks: kinds.flatMap((ofKind) => {
      const kind = ofKind[0]?.kind;
      return kind ? joinRanges(ofKind, gap).map(({ first, last }) => ({ kind, first, last })) : [];
    }),
    events: events.sort((a, b) => b.first - a.first),
    unlisted: kinds.reduce((sum, ofKind) => sum + ofKind.length, 0) - events.length,
  };
}

function chartsOf(process: ProcessState, processes: readonly ProcessState[]): Chart[] {
  const { optimizers, sharesScale } = process.metrics;
  const heldAt = process.stop?.step;
  const wholeNorms = [...optimizers.keys()].map((it) => wholeGradNorm(process, processes, it));
  const isOfShard = process.layout?.sharded && wholeNorms.includes(undefined);
  const clips = [...optimizers.values()].some(({ latest }) => "unclippedGradNorm" in latest);
  const norm = clips ? "Gradient norm, unclipped" : "Gradient norm";
  const titles: [Metric, string][] = [
    ["loss", "Loss"],
    ["gradNorm", isOfShard ? "Gradient norm of this rank's shard" : norm],
    ["lossScale", "Loss scale"],
  ];
  return titles.flatMap(([metric, title]) => {
    const lines = [...optimizers].flatMap(([optimizer, own], index) => {
      if (metric === "lossScale" && sharesScale && optimizer > 0) return [];
      const series = (metric === "gradNorm" && !isOfShard && wholeNorms[index]) || own[metric];
      if (series.latest === undefined) return [];
      const latest = heldAt === undefined || own.latest.step === heldAt ? series.latest : undefined;
      return { optimizer, latest, ...series.thinned(BUCKETS) };
    });
    return lines.length > 0 ? { metric, title, lines } : [];
  });
}

function eventsByKind(process: ProcessState): ListedEvent[][] {
  const { metrics, findings } = process;
  const at = (step: number) => ({ first: step, last: step });
  const steps = ({ first, last }: StepRange) => counted(last - first + 1, "step");
  return [
    [...findings.values()].flatMap(({ finding }): ListedEvent[] => {
      if (finding.step === undefined || finding.severity === "info") return [];
      return [{ kind: "finding", ...at(finding.step), text: describeFinding(finding) }];
    }),
    metrics.nonFinite.map((range) => ({
      kind: "nonFinite",
      ...range,
      text: `NaN or Inf on ${steps(range)}`,
    })),
    metrics.skipped.map((range) => ({
      kind: "skipped",
      ...range,
      text: `the scaler skipped ${steps(range)}`,
    })),
    checkpointEvents(process),
  ];
}

/** One for each checkpoint, however many files it has. */
function checkpointEvents({ checkpoints, restores }: ProcessState): ListedEvent[] {
  // The probe counts from 0 until it knows that a load was a resume.
  const resumedAt = restores.find(({ from }) => from === undefined)?.step ?? 0;
  return groupBy(checkpoints, ({ action, step }) => `${action} ${step}`).flatMap((files) => {
    const [{ action, step }] = files as [EventOf<"checkpoint">];
    const at = step || resumedAt;
    return checkpointsAmong(files.map(({ path }) => path)).map((path) => ({
      kind: "checkpoint",
      first: at,
      last: at,
      text: `${action === "save" ? "saved" : "loaded"} ${checkpointName(path)}`,
      path,
    }));
  });
}
